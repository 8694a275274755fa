"""`generate`: runs the engine's loop on the caller's thread, until a batch of prompts is done."""

import math
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fewbits.checkpoints.sources import is_gguf, local_folder, located, origin_of
from fewbits.errors import InputError, InputTypeError
from fewbits.inference.cache_store import CacheStore
from fewbits.inference.images import beside_text, prompts_of, require_images, require_known
from fewbits.inference.kv_cache import adopt, cache_format_of, cache_layers
from fewbits.inference.model_runners import PaddedRunner
from fewbits.inference.runners import AUTO, as_draft, drafter_for, graph_runner, without_peft
from fewbits.inference.settings import read_settings
from fewbits.runtime.images import IMAGES_NEED_A_GRAPH, Prompt
from fewbits.runtime.job import Job
from fewbits.runtime.replies import Reply
from fewbits.runtime.requests import ModelSettings, Settings
from fewbits.runtime.scheduler import Scheduler
from fewbits.runtime.store import Store
from fewbits.tensors.core.inputs import as_plain

# Each model's tokenizer, with the name or path that it was loaded from.
_TOKENIZERS: WeakKeyDictionary[Any, tuple[str, Any]] = WeakKeyDictionary()


def generate(
    model: Any,
    input_ids: object,
    max_new_tokens: int = 256,
    do_sample: bool = False,
    *,
    attention_mask: object = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
    min_new_tokens: int = 0,
    eos_token_id: int | list[int] | None = None,
    pad_token_id: int | None = None,
    cache: Any = None,
    streamer: Any = None,
    draft: Any = AUTO,
    **inputs: Any,
) -> torch.Tensor:
    """Returns the prompts with their continuations, as `model.generate` returns them.

    Args:
        input_ids: A row for each prompt, padded on the left. `attention_mask` is 0 at the padding.
        temperature: The default is the model's own. So are those of `top_k`, `top_p`,
            `eos_token_id` and `pad_token_id`.
        generator: The random generator for sampling. The default is torch's global one.
        cache: A KVCache to fill. If it already holds the start of the prompts, that part is not run
            again.
        streamer: As in transformers, its `put` gets the prompts and then each step's tokens.
        draft: What guesses tokens for speculative decoding: "lookup" in the text so far, "mtp" for
            the model's own prediction head, a smaller model with the same tokenizer, or None.
            "auto" takes the head if there is one. It changes the speed, and never the tokens.
        **inputs: The rest of a processor's outputs, such as `pixel_values`. `input_ids` may also be
            the whole of those outputs.

    A model with `stop_strings` needs its tokenizer, which is read from its `name_or_path`.
    """
    if not (hasattr(model, "generate") and hasattr(model, "generation_config")):
        raise InputTypeError(f"{type(model).__name__} is not a model that generates text")
    if isinstance(input_ids, Mapping):
        inputs = {"attention_mask": attention_mask, **input_ids, **inputs}
        input_ids, attention_mask = inputs.pop("input_ids", ()), inputs.pop("attention_mask")
    require_known(model, inputs)
    if max_new_tokens < 1 or not 0 <= min_new_tokens <= max_new_tokens:
        raise InputError("max_new_tokens is at least 1, and min_new_tokens from 0 to that")
    if not do_sample and (temperature, top_k, top_p) != (None, None, None):
        raise InputError("temperature, top_k and top_p need do_sample=True")

    if temperature is not None and not 0 < temperature < math.inf:
        raise InputError(
            f"the temperature must be finite and above 0, not {temperature}; without sampling, the "
            "likeliest token is taken"
        )

    given = None if eos_token_id is None else torch.as_tensor(eos_token_id).flatten().tolist()
    own, draft = read_settings(model, given), as_draft(draft, model)
    padding = _padding(model, own) if pad_token_id is None else pad_token_id
    ids, mask = _prompts(model, input_ids, attention_mask, None if padding in own.ends else padding)
    if cache is not None and cache.get_seq_length() >= ids.shape[1]:
        raise InputError(
            f"the cache holds {cache.get_seq_length()} tokens, so the prompts must be those and at "
            "least one more; or use a new cache"
        )

    has_images = bool(beside_text(inputs))
    scheduler = _scheduler(model, ids, mask, cache, draft, padding or 0, has_images)
    if has_images:
        prompts = prompts_of(model, inputs | {"input_ids": ids, "attention_mask": mask})
    else:
        rows = zip(ids.cpu(), mask.cpu().bool(), strict=True)
        prompts = [Prompt(x[is_real].tolist()) for x, is_real in rows]

    # As in transformers, min_length counts padding, and not an encoder's tokens.
    length = ids.shape[1] if own.continues_prompt else 1
    least = min_new_tokens or own.min_new_tokens or own.min_length - length
    tokenizer = _tokenizer_of(model) if own.stop and max_new_tokens > 1 else None
    replies, device = [], "cpu" if generator is None else generator.device
    seeds = torch.randint(2**62, [len(ids) * do_sample], generator=generator, device=device)
    own = own._replace(min_length=0)
    for row, (prompt, images) in enumerate(prompts):
        sampling = (temperature, top_k, top_p, None, int(seeds[row])) if do_sample else ()
        settings = Settings(max_new_tokens, *sampling, min_new_tokens=max(0, least))
        replies.append(
            Reply(Job([*prompt], None), settings, own, max_new_tokens, tokenizer, images)
        )

    start = ids if own.continues_prompt else ids.new_full((len(ids), 1), _decoder_start(model))
    steps = []
    if streamer is not None:
        streamer.put(start.cpu())
    for tokens in _steps(scheduler, replies, padding or 0):
        steps.append(tokens)
        if streamer is not None:
            streamer.put(torch.tensor(tokens))
    if streamer is not None:
        streamer.end()
    return torch.cat([start, start.new_tensor(steps).T], 1)


def _scheduler(
    model: Any,
    ids: torch.Tensor,
    mask: torch.Tensor,
    cache: Any,
    draft: Any,
    padding: int,
    has_images: bool,
) -> Scheduler:
    store: Store | None = None
    # A module in torch takes a padded batch at once, where the engine gives it one sequence at a
    # time. A cache has to end up with the padding in it.
    fused = graph_runner(model, draft if cache is None else None)
    if has_images:
        require_images(model.config)
        if cache is not None:
            raise InputError("generate fills no cache with images; an Engine reuses their keys")
        if not (fused and fused.takes_images):
            raise InputError(IMAGES_NEED_A_GRAPH)
        store = Store(fused)
    elif fused and cache is not None:
        if format := cache_format_of(without_peft(model)):
            adopt(cache, len(cache_layers(model.config)), format)
        store = CacheStore.of(fused, cache) if len(ids) == 1 and mask.all() else None
    elif fused and (len(ids) == 1 or fused.alignment == 1 or not fused.is_on_core):
        store = Store(fused)
    runner = fused if fused and store else PaddedRunner(model, ids, mask, cache, padding)
    store = store or Store(runner)
    drafter = drafter_for(runner, store, draft, math.inf)
    return Scheduler(runner, store, drafter, len(ids), interleaves=False)


def _steps(scheduler: Scheduler, replies: list[Reply], padding: int) -> Iterator[list[int]]:
    """Yields a token for each reply, as soon as all have one. Those that have ended get padding."""
    jobs, done = [reply.job for reply in replies], 0
    scheduler.add(replies)
    while scheduler.waiting or scheduler.running:
        scheduler.step()
        unfinished = [len(job.ids) for job in jobs if not (job.has_ended and job.result())]
        for step in range(done, done := min(unfinished or [max(len(job.ids) for job in jobs)])):
            yield [job.ids[step] if step < len(job.ids) else padding for job in jobs]


def _padding(model: Any, own: ModelSettings) -> int | None:
    """Returns the token that fills a sequence after its end."""
    size = model.get_input_embeddings().weight.shape[0]
    # Padding is fed back to the model, and some models name a token that they lack, such as -1.
    named = model.generation_config.pad_token_id, *own.ends
    valid = (each for each in named if each is not None and 0 <= each < size)
    return next(valid, 0 if own.ends else None)


def _decoder_start(model: Any) -> int:
    own = model.generation_config
    return int(
        own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id
    )


def _tokenizer_of(model: Any) -> Any:
    from fewbits.checkpoints.tokenizers import find_tokenizer  # This import is slow.

    source = origin_of(model)
    known, tokenizer = _TOKENIZERS.get(model, (None, None))
    if known != source:
        is_here = is_gguf(source) or local_folder(source)
        tokenizer = find_tokenizer(located(source)) if is_here else None
    if tokenizer is None:
        cause = f"{source} has none" if source else "its name_or_path is empty"
        raise InputError(
            f"the model's stop_strings need its tokenizer, but {cause}; set model.name_or_path to "
            "a folder with the tokenizer, or model.generation_config.stop_strings to None"
        )
    _TOKENIZERS[model] = source, tokenizer
    return tokenizer


def _prompts(
    model: Any, input_ids: object, attention_mask: object, padding: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns checked ids and their mask, which by default is 0 at the token `padding`."""
    if isinstance(input_ids, str):
        raise InputTypeError("generate takes token ids, not text; tokenize it first")
    ids = torch.atleast_2d(as_plain(input_ids)).to(model.device)
    if ids.ndim != 2 or ids.numel() == 0 or ids.is_floating_point():
        raise InputError(
            f"input_ids are integers, [prompts, tokens]; not {ids.dtype} {list(ids.shape)}"
        )
    size = model.get_input_embeddings().weight.shape[0]
    if ids.min() < 0 or ids.max() >= size:
        raise InputError(f"token ids must be from 0 to {size - 1}; is this the model's tokenizer?")
    if attention_mask is not None:
        mask = torch.atleast_2d(as_plain(attention_mask)).to(ids.device) != 0
    else:
        mask = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids != padding
    if mask.shape != ids.shape:
        raise InputError(
            f"attention_mask has shape {list(mask.shape)}, but input_ids {list(ids.shape)}"
        )
    if not model.config.is_encoder_decoder and not mask[:, -1].all():
        raise InputError("a prompt ends in padding; pad on the left, with padding_side='left'")
    return ids.long(), mask.long()
