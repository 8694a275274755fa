"""Reads a model's generation settings, for every way of generating."""

from functools import partial
from typing import Any

import torch
import transformers

from fewbits.errors import InputError
from fewbits.inference.turns import configured_ends
from fewbits.runtime.requests import ModelSettings, Processor

# The settings that the engine applies itself, or that do not concern it.
_OURS = {
    "eos_token_id", "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty",
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings", "max_time",
    "early_stopping", "length_penalty", "renormalize_logits", "cache_implementation",
    "cache_config", "max_cache_len", "prefill_chunk_size",
}  # fmt: skip
_TOKENS = {"bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"}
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
    # Training often leaves this False, which would only make each step repeat the prefill.
    "use_cache": True,
}  # fmt: skip
_WARPERS = {
    "top_h": transformers.TopHLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}
_KNOWN = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
_PROCESSED = _KNOWN - _OURS - _TOKENS - _TURNED_OFF.keys()


def read_settings(model: Any, ends: list[int] | None = None) -> ModelSettings:
    """Files are often written for programs that turn a setting off by a value out of its range."""
    own = model.generation_config
    ends = configured_ends(own) if ends is None else ends
    strings = [own.stop_strings] if isinstance(own.stop_strings, str) else own.stop_strings or []
    if not isinstance(strings, list | tuple) or not all(isinstance(each, str) for each in strings):
        raise InputError(f"the model's stop_strings must be a list of strings, not {strings!r}")
    return ModelSettings(
        ends,
        [*filter(None, strings)],
        own.temperature if (own.temperature or 0) > 0 else 1,
        1 if own.top_p == 0 else max(0, int(own.top_k or 0)),  # At least one token is kept.
        own.top_p if 0 < (own.top_p or 0) < 1 else 1,
        own.min_p if 0 < (own.min_p or 0) <= 1 else 0,
        own.repetition_penalty if (own.repetition_penalty or 0) > 0 else 1,
        max(0, int(own.min_new_tokens or 0)),
        int(own.min_length or 0) if own.min_new_tokens is None else 0,
        torch.inf if own.max_time is None else own.max_time,
        partial(_processor, model, ends) if _processed(model) else None,
        not model.config.is_encoder_decoder,
    )


def _processed(model: Any) -> set[str]:
    """Returns the model's settings that transformers' logits processors apply."""
    own = vars(model.generation_config)
    return {name for name in _PROCESSED if own.get(name) not in (None, [])}


def overrides(model: Any, max_new_tokens: int) -> dict[str, Any]:
    """Returns the arguments with which `model.generate` ignores all of the model's settings."""
    given = (x for x in _KNOWN - _TOKENS if getattr(model.generation_config, x) is not None)
    off = {name: _TURNED_OFF.get(name) for name in given}
    return off | {"max_new_tokens": max_new_tokens, "do_sample": False}


def _processor(
    model: Any, ends: list[int], prompt: list[int], count: int, samples: bool
) -> Processor:
    own, ids = model.generation_config, torch.tensor([prompt], device=model.device)
    kept = _processed(model) - _WARPERS.keys()
    options = {k: v for k, v in overrides(model, count).items() if k not in kept}
    # `generate` hands the processors that it has built to a custom loop, with the first tokens.
    start, processors = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        custom_generate=lambda _, input_ids, logits_processor, **__: (input_ids, logits_processor),
        **options | {"eos_token_id": ends or None},
    )
    values = ((kind, getattr(own, name, None)) for name, kind in _WARPERS.items())
    processors += [kind(value) for kind, value in values if samples and 0 < (value or 0) < 1]

    @torch.no_grad()
    def process(tokens: list[int], logits: Any) -> Any:
        seen = torch.cat([start, start.new_tensor([tokens])], 1)
        return processors(seen, torch.tensor(logits[None], device=start.device))[0].cpu().numpy()

    return process
