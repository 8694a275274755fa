"""Generates tokens, in a minimal loop where that will do, and otherwise through transformers."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers

from fewbits.checkpoints.sources import located
from fewbits.errors import InputError, InputTypeError
from fewbits.inference.decoding import Stopping, decode_loop
from fewbits.inference.drafts import LOOKUP, as_draft
from fewbits.inference.forwards import cached_tokens, forward_for
from fewbits.inference.kv_cache import CACHE, cache_format_of
from fewbits.inference.sampling import Sampler
from fewbits.inference.speculation import speculating, warn_of_unused_draft
from fewbits.tensors.core.inputs import as_plain

# The generation settings that our own loop follows, or that do not concern it.
_FOLLOWED = {
    "bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p",
    "repetition_penalty", "max_length", "max_new_tokens", "min_length", "min_new_tokens",
    "transformers_version", "early_stopping", "length_penalty", "renormalize_logits",
    "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size",
}  # fmt: skip
# The settings that transformers is kept from acting on, and the value that turns each off.
_TURNED_OFF = {
    # One sequence is generated for each prompt, a token at a time.
    "num_beams": 1, "num_beam_groups": 1, "diversity_penalty": 0.0, "num_return_sequences": 1,
    "penalty_alpha": None, "dola_layers": None, "constraints": None, "force_words_ids": None,
    "low_memory": None, "prompt_lookup_num_tokens": None, "assistant_early_exit": None,
    "use_mtp": False, "is_assistant": False,
    # Only ids are returned, and they start with the prompts as they were given.
    "return_dict_in_generate": False, "output_scores": False, "output_logits": False,
    "output_attentions": False, "output_hidden_states": False, "token_healing": False,
    # Both loops get these as stopping criteria.
    "stop_strings": None, "max_time": None,
    # Training often leaves this False, which would only make each step repeat the prefill.
    "use_cache": True,
}  # fmt: skip
# The sampling filters that only the path through transformers applies.
_WARPERS = {
    "top_h": transformers.TopHLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}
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
    draft: Any = LOOKUP,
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
        draft: What guesses tokens for speculative decoding: "lookup" in the text so far, a smaller
            model with the same tokenizer, or None. It changes the speed, and never the tokens.

    A model with `stop_strings` needs its tokenizer, which is read from its `name_or_path`.
    """
    return continue_prompts(
        model,
        None,
        input_ids,
        max_new_tokens,
        do_sample,
        attention_mask=attention_mask,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        generator=generator,
        min_new_tokens=min_new_tokens,
        eos_token_id=eos_token_id,
        pad_token_id=pad_token_id,
        cache=cache,
        streamer=streamer,
        draft=draft,
    )


def continue_prompts(
    model: Any,
    tokenizer: Any,
    input_ids: object,
    max_new_tokens: int,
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
    draft: Any = LOOKUP,
) -> torch.Tensor:
    """Does what `generate` does, with the tokenizer for stop strings if the caller has one."""
    if not (hasattr(model, "generate") and hasattr(model, "generation_config")):
        raise InputTypeError(f"{type(model).__name__} is not a model that generates text")
    if max_new_tokens < 1 or not 0 <= min_new_tokens <= max_new_tokens:
        raise InputError("max_new_tokens is at least 1, and min_new_tokens from 0 to that")
    if not do_sample and (temperature, top_k, top_p) != (None, None, None):
        raise InputError("temperature, top_k and top_p need do_sample=True")

    own, draft = model.generation_config, as_draft(draft, model)
    sampler = Sampler.of(own, do_sample, temperature, top_k, top_p, generator)
    ends, padding = eos_and_padding(model, eos_token_id, pad_token_id)
    ids, mask = _prompts(model, input_ids, attention_mask, None if padding in ends else padding)
    if cache is not None and cache.get_seq_length() >= ids.shape[1]:
        raise InputError(
            f"the cache holds {cache.get_seq_length()} tokens, so the prompts must be those and at "
            "least one more; or use a new cache"
        )

    prompt_tokens = 1 if model.config.is_encoder_decoder else ids.shape[1]
    min_tokens = min_new_tokens or _configured_min_tokens(own, prompt_tokens)
    # Nothing can cut one token short, and preparing stop strings takes longer than many a prompt.
    criteria = _criteria(model, tokenizer) if max_new_tokens > 1 else []
    stopping = Stopping(
        max_new_tokens,
        min(min_tokens, max_new_tokens),
        ends,
        padding,
        transformers.StoppingCriteriaList(criteria),
    )

    with torch.no_grad():
        if _has_usual_settings(model, do_sample) and (forward := forward_for(model, cache)):
            with torch.inference_mode(forward.keeps_tensors_to_itself), torch.no_grad():
                past = cached_tokens(forward)
                with speculating(forward, draft, ids, mask, max_new_tokens) as step:
                    generated = decode_loop(
                        model, step, past, ids, mask, sampler, stopping, streamer
                    )
            return torch.cat([ids, torch.tensor(generated).T], 1)
        warn_of_unused_draft(draft, "this model generates through transformers")
        return _through_transformers(model, ids, mask, cache, sampler, stopping, streamer)


def eos_and_padding(
    model: Any, eos_token_id: int | list[int] | None, pad_token_id: int | None
) -> tuple[list[int], int | None]:
    """Returns the tokens that end a sequence, and the one that pads it from there on."""
    own, size = model.generation_config, model.get_input_embeddings().weight.shape[0]
    given = own.eos_token_id if eos_token_id is None else eos_token_id
    ends = torch.as_tensor([] if given is None else given).flatten().tolist()
    if pad_token_id is not None:
        return ends, pad_token_id
    # Padding is fed back to the model, and some models name a token that they lack, such as -1.
    usable = (each for each in (own.pad_token_id, *ends) if each is not None and 0 <= each < size)
    return ends, next(usable, 0 if ends else None)


def _configured_min_tokens(settings: Any, prompt_tokens: int) -> int:
    if settings.min_new_tokens is not None:
        return max(0, int(settings.min_new_tokens))
    return max(0, int(settings.min_length or 0) - prompt_tokens)


def stop_strings_of(model: Any) -> list[str]:
    own = model.generation_config
    given = [own.stop_strings] if isinstance(own.stop_strings, str) else own.stop_strings or []
    if not isinstance(given, list | tuple) or not all(isinstance(each, str) for each in given):
        raise InputError(f"the model's stop_strings must be a list of strings, not {given!r}")
    return [*filter(None, given)]


def _criteria(model: Any, tokenizer: Any) -> list[Any]:
    """Returns stopping criteria for the model's stop strings and time limit."""
    own = model.generation_config
    criteria: list[Any] = []
    if strings := stop_strings_of(model):
        tokenizer = _tokenizer_of(model) if tokenizer is None else tokenizer
        try:
            criteria.append(transformers.StopStringCriteria(tokenizer, strings))
        except ValueError as error:  # No token spells the end of any of them.
            warnings.warn(f"the stop strings {strings} are ignored: {error}", stacklevel=4)
    if own.max_time is not None:
        criteria.append(transformers.MaxTimeCriteria(own.max_time))
    return criteria


def _tokenizer_of(model: Any) -> Any:
    from fewbits.checkpoints.tokenizers import find_tokenizer  # This import is slow.

    source = str(model.name_or_path or "")
    known, tokenizer = _TOKENIZERS.get(model, (None, None))
    if known != source:
        tokenizer = find_tokenizer(located(source)) if source else None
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


def _has_usual_settings(model: Any, do_sample: bool) -> bool:
    """Tells whether our own loop follows all of the model's generation settings."""
    harmless = {*_FOLLOWED, *_TURNED_OFF, *(() if do_sample else _WARPERS)}
    settings = model.generation_config.to_diff_dict()
    return all(name in harmless or name.startswith("_") for name in settings)


def _through_transformers(
    model: Any,
    ids: torch.Tensor,
    mask: torch.Tensor,
    cache: Any,
    sampler: Sampler,
    stopping: Stopping,
    streamer: Any,
) -> torch.Tensor:
    """Runs the model's own greedy `generate`, with our sampler as its last logits processor."""
    # transformers applies these only when it samples itself.
    settings = (
        (kind, getattr(model.generation_config, name, None)) for name, kind in _WARPERS.items()
    )
    warpers = [
        kind(value) for kind, value in settings if sampler.do_sample and 0 < (value or 0) < 1
    ]
    if watermark := model.generation_config.watermarking_config:
        # transformers would apply it after the choice, where it changes nothing.
        size = model.config.get_text_config().vocab_size
        warpers.append(watermark.construct_processor(size, ids.device))

    def keep_only_the_choice(generated: Any, logits: Any) -> torch.Tensor:
        for warper in warpers:
            logits = warper(generated, logits)
        return torch.full_like(logits, -torch.inf).scatter_(1, sampler(logits)[:, None], 0)

    output: torch.Tensor = model.generate(
        input_ids=ids,
        attention_mask=mask,
        do_sample=False,
        max_new_tokens=stopping.max_tokens,
        min_new_tokens=stopping.min_tokens,
        eos_token_id=stopping.eos_ids or None,
        pad_token_id=stopping.pad_id,
        logits_processor=[keep_only_the_choice],
        stopping_criteria=stopping.criteria,
        streamer=streamer,
        **_overrides(model, cache),
    )
    return output


def _overrides(model: Any, cache: Any) -> dict[str, Any]:
    """Returns arguments that turn off the model's settings which `generate` does not follow."""
    own = model.generation_config.to_diff_dict()
    # transformers refuses an empty list where it takes None, as for bad_words_ids.
    unset = {name for name, value in own.items() if value == []} - {"eos_token_id"}
    unset |= {"min_length", "max_length", "watermarking_config"}
    # Static and offloaded caches gain only on an accelerator, and cannot be in a recipe's format.
    is_ours = cache is not None or cache_format_of(model) is not None
    if is_ours or model.device.type == "cpu" or own.get("cache_implementation") == "quantized":
        unset |= {"cache_implementation", "cache_config", "max_cache_len"}
    if cache is not None:
        unset.add("prefill_chunk_size")  # Chunks start from the first token, whatever is cached.
    values: dict[str, Any] = dict.fromkeys(unset) | _TURNED_OFF
    values["repetition_penalty"] = float(own.get("repetition_penalty") or 1)
    overrides = {name: value for name, value in values.items() if name in own}
    return overrides if cache is None else overrides | {CACHE: cache}
