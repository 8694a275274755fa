"""Writing sampling settings and end-of-turn tokens to GGUF."""

import warnings
from typing import Any

import numpy as np

from fewbits.gguf.file.ends import OLLAMA_KEY, ends_in, named_ends
from fewbits.gguf.file.sampling import SAMPLING, SUPPRESSED
from fewbits.inference.turns import configured_ends, turn_ends

_END_KEYS = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
# These change no token that is written, or are each request's to choose.
_NEEDLESS = (
    "_from_model_config", "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id",
    "do_sample", "use_cache", "cache_implementation", "max_length", "max_new_tokens",
    "output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate",
    "decoder_start_token_id",
)  # fmt: skip


def write(values: dict[str, Any], settings: Any, tokenizer: Any) -> list[str]:
    """Adds what GGUF has keys for to a tokenizer's metadata, and returns the names of the rest."""
    for name, key in SAMPLING.items():
        if (value := getattr(settings, name)) is not None:
            values[key] = np.int32(value) if name == "top_k" else float(value)
    if settings.suppress_tokens:
        values[SUPPRESSED] = [*settings.suppress_tokens]
    held = *SAMPLING, "suppress_tokens", *_NEEDLESS
    names = [name for name in settings.to_diff_dict() if name not in held]
    return names + [f"the end token {end}" for end in _write_ends(values, settings, tokenizer)]


def _write_ends(values: dict[str, Any], settings: Any, tokenizer: Any) -> list[int]:
    """Makes llama.cpp end a reply where fewbits would. Returns the ends that find no key."""
    size, named = len(values["tokenizer.ggml.tokens"]), named_ends(tokenizer.get_vocab())
    ends = [end for end in turn_ends(tokenizer, settings) if 0 <= end < size]
    # Those that llama.cpp knows by name get a key only if one is left, for its older releases.
    waiting = [end for end in configured_ends(settings) if end in named and end in ends]
    waiting += [end for end in ends if end not in named]
    waiting = [end for end in waiting if end != values.get(_END_KEYS[0])]
    for key in _END_KEYS:
        if key not in values and waiting:
            values[key] = waiting.pop()
    lost = [end for end in waiting if end not in named]
    if len(kept := [end for end in ends if end not in lost]) > 1:
        values[OLLAMA_KEY] = kept
    return lost


def missing_ends(values: dict[str, Any], settings: Any, tokenizer: Any) -> dict[str, int]:
    """Returns keys for the ends that another file's metadata lacks, as a base model's may."""
    size, known = len(values.get("tokenizer.ggml.tokens", ())), ends_in(values)
    ends = [end for end in turn_ends(tokenizer, settings) if 0 <= end < size and end not in known]
    added = dict(zip((key for key in _END_KEYS if key not in values), reversed(ends), strict=False))
    for end in (end for end in ends if end not in added.values()):
        warnings.warn(f"GGUF has no place for the end token {end}", stacklevel=1)
    return added
