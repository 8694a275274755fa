"""`generate`: a loop with next to nothing between one token and the next."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fewbits.models.fusion import FusedBody, fused_body
from fewbits.models.kv_cache import CACHE, FLOAT32, CacheHook, KVCache, cache_format_of
from fewbits.models.llama_family import is_stock
from fewbits.models.sampling import Sampler
from fewbits.tensors.inputs import as_plain

# The generation settings that the lean loop follows or that do not concern it.
_FOLLOWED = {
    "bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p",
    "repetition_penalty", "max_length", "max_new_tokens", "use_cache", "transformers_version",
    "output_attentions", "output_hidden_states",
}  # fmt: skip
_WARPERS = {
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}


@dataclass(frozen=True)
class _Limits:
    most: int
    least: int
    ends: list[int]
    padding: int | None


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
) -> torch.Tensor:
    """The prompts with their continuations, as `model.generate` returns them.

    input_ids: a row for each prompt, padded on the left, with `attention_mask` 0 at the padding.
    temperature, top_k, top_p, eos_token_id, pad_token_id: by default the model's own.
    generator: the source of sampling; by default torch's global one.
    cache: a KVCache to fill. If it holds the start of the prompts already, that is not read again.
    streamer: as in transformers, `put` gets the prompts and then each step's tokens.
    """
    if not (hasattr(model, "generate") and hasattr(model, "generation_config")):
        raise TypeError(f"{type(model).__name__} is not a model that generates text")
    if max_new_tokens < 1 or not 0 <= min_new_tokens <= max_new_tokens:
        raise ValueError("max_new_tokens is at least 1, and min_new_tokens from 0 to that")
    if not do_sample and (temperature, top_k, top_p) != (None, None, None):
        raise ValueError("temperature, top_k and top_p need do_sample=True")

    def setting(name: str, given: Any, usual: Any) -> Any:
        choices = given, getattr(model.generation_config, name, None), usual
        return next((choice for choice in choices if choice is not None), None)

    tuning = (
        setting("temperature", temperature, 1.0),
        setting("top_k", top_k, 50),
        setting("top_p", top_p, 1.0),
    )
    sampler = Sampler(do_sample, *tuning, generator)
    ends = torch.tensor(setting("eos_token_id", eos_token_id, [])).flatten().tolist()
    padding = setting("pad_token_id", pad_token_id, ends[0] if ends else None)
    limits = _Limits(max_new_tokens, min_new_tokens, ends, padding)
    ids, mask = _prompts(model, input_ids, attention_mask, limits)
    if cache is not None and cache.get_seq_length() >= ids.shape[1]:
        raise ValueError(
            f"the cache holds {cache.get_seq_length()} tokens, so the prompts must be those and at "
            "least one more; or use a new cache"
        )

    with torch.no_grad():
        if body := _lean_body(model):
            used = (
                KVCache(model.config, cache_format_of(model) or FLOAT32) if cache is None else cache
            )
            if body.takes(used):
                with torch.inference_mode():
                    written = _lean_loop(model, body, ids, mask, used, sampler, limits, streamer)
                return torch.cat([ids, torch.tensor(written).T], 1)
        return _through_transformers(model, ids, mask, cache, sampler, limits, streamer)


def _prompts(
    model: Any, input_ids: object, attention_mask: object, limits: _Limits
) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(input_ids, str):
        raise TypeError("generate takes token ids, not text; tokenize it first")
    ids = torch.atleast_2d(as_plain(input_ids)).to(model.device)
    if ids.ndim != 2 or ids.numel() == 0 or ids.is_floating_point():
        raise ValueError(
            f"input_ids are integers, [prompts, tokens]; not {ids.dtype} {list(ids.shape)}"
        )
    size = model.get_input_embeddings().weight.shape[0]
    if ids.min() < 0 or ids.max() >= size:
        raise ValueError(f"token ids must be from 0 to {size - 1}; is this the model's tokenizer?")
    if attention_mask is not None:
        mask = torch.atleast_2d(as_plain(attention_mask)).to(ids.device) != 0
    else:
        is_telling = limits.padding is not None and limits.padding not in limits.ends
        mask = ids != limits.padding if is_telling else torch.ones_like(ids, dtype=torch.bool)
    if mask.shape != ids.shape:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, but input_ids {list(ids.shape)}"
        )
    if not model.config.is_encoder_decoder and not mask[:, -1].all():
        raise ValueError("a prompt ends in padding; pad on the left, with padding_side='left'")
    return ids.long(), mask.long()


def _lean_body(model: Any) -> FusedBody | None:
    """The fused body, if skipping the model's own `forward` and `generate` changes nothing."""
    body = fused_body(model)
    if body is None or not is_stock(model, model.config, "ForCausalLM") or "forward" in vars(model):
        return None
    tables = (
        table for m in (model, model.model) for table in (m._forward_hooks, m._forward_pre_hooks)
    )
    if any(not isinstance(hook, CacheHook) for table in tables for hook in table.values()):
        return None
    settings = model.generation_config.to_diff_dict()
    if any(name not in _FOLLOWED and not name.startswith("_") for name in settings):
        return None
    return None if body.obstacle() else body


def _lean_loop(
    model: Any,
    body: FusedBody,
    ids: torch.Tensor,
    mask: torch.Tensor,
    cache: Any,
    sampler: Sampler,
    limits: _Limits,
    streamer: Any,
) -> list[list[int]]:
    embed, head = model.model.embed_tokens, model.lm_head
    penalty = model.generation_config.repetition_penalty or 1
    past = cache.get_seq_length()
    positions, fresh = (mask.cumsum(1) - 1).clamp(min=0)[:, past:], ids[:, past:]
    padded = None if mask.all() else mask
    written: list[list[int]] = []
    is_done = [False] * len(ids)
    if streamer is not None:
        streamer.put(ids)
    while True:
        hidden = body.run(embed(fresh), cache, positions, padded)
        logits = head(hidden[:, -1])
        if penalty != 1:
            used = logits.gather(1, ids)
            logits.scatter_(1, ids, torch.where(used < 0, used * penalty, used / penalty))
        if len(written) < limits.least and limits.ends:
            logits.numpy()[:, limits.ends] = -torch.inf
        chosen = zip(sampler(logits).tolist(), is_done, strict=True)
        tokens = [limits.padding if done else token for token, done in chosen]
        written.append(tokens)  # type: ignore[arg-type]
        is_done = [
            done or token in limits.ends for token, done in zip(tokens, is_done, strict=True)
        ]
        fresh, positions = torch.tensor([[token] for token in tokens]), positions[:, -1:] + 1
        if streamer is not None:
            streamer.put(fresh[:, 0])
        if all(is_done) or len(written) == limits.most:
            break
        ids = ids if penalty == 1 else torch.cat([ids, fresh], 1)
        padded = None if padded is None else torch.cat([padded, torch.ones_like(fresh)], 1)
    if streamer is not None:
        streamer.end()
    return written


def _through_transformers(
    model: Any,
    ids: torch.Tensor,
    mask: torch.Tensor,
    cache: Any,
    sampler: Sampler,
    limits: _Limits,
    streamer: Any,
) -> torch.Tensor:
    # transformers applies these only when it samples itself.
    settings = (
        (kind, getattr(model.generation_config, name, None)) for name, kind in _WARPERS.items()
    )
    warpers = [kind(value) for kind, value in settings if sampler.do_sample and value and value < 1]

    def keep_only_the_choice(written: Any, logits: Any) -> torch.Tensor:
        for warper in warpers:
            logits = warper(written, logits)
        return torch.full_like(logits, -torch.inf).scatter_(1, sampler(logits)[:, None], 0)

    output: torch.Tensor = model.generate(
        input_ids=ids,
        attention_mask=mask,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        max_new_tokens=limits.most,
        min_new_tokens=limits.least,
        eos_token_id=limits.ends or None,
        pad_token_id=limits.padding,
        logits_processor=[keep_only_the_choice],
        streamer=streamer,
        return_dict_in_generate=False,
        **({} if cache is None else {CACHE: cache}),
    )
    return output
