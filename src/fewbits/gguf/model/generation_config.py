"""Writing sampling settings and end-of-turn tokens to GGUF."""

import warnings
from typing import Any

import gguf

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


def write(writer: gguf.GGUFWriter, settings: Any, tokenizer: Any) -> list[str]:
    """Writes what GGUF has keys for, after the tokenizer, and returns the names of the rest."""
    for name, key in SAMPLING.items():
        is_used = settings.do_sample or name == "repetition_penalty"
        if is_used and (value := getattr(settings, name)) is not None:
            getattr(writer, f"add_sampling_{key}")(value)
    if settings.suppress_tokens:
        writer.add_array(SUPPRESSED, [*settings.suppress_tokens])
    held = *SAMPLING, "suppress_tokens", *_NEEDLESS
    names = [name for name in settings.to_diff_dict() if name not in held]
    return names + [f"the end token {end}" for end in _write_ends(writer, settings, tokenizer)]


def _write_ends(writer: gguf.GGUFWriter, settings: Any, tokenizer: Any) -> list[int]:
    """Makes llama.cpp end a reply where fewbits would. Returns the ends that find no key."""
    written = {key: entry.value for key, entry in writer.kv_data[0].items()}
    size, named = len(written["tokenizer.ggml.tokens"]), named_ends(tokenizer.get_vocab())
    ends = [end for end in turn_ends(tokenizer, settings) if 0 <= end < size]
    # Those that llama.cpp knows by name get a key only if one is left, for its older releases.
    waiting = [end for end in configured_ends(settings) if end in named and end in ends]
    waiting += [end for end in ends if end not in named]
    waiting = [end for end in waiting if end != written.get(_END_KEYS[0])]
    for key in _END_KEYS:
        if key not in written and waiting:
            writer.add_uint32(key, waiting.pop())
    lost = [end for end in waiting if end not in named]
    if len(kept := [end for end in ends if end not in lost]) > 1:
        writer.add_array(OLLAMA_KEY, kept)
    return lost


def missing_ends(values: dict[str, Any], settings: Any, tokenizer: Any) -> dict[str, int]:
    """Returns keys for the ends that another file's metadata lacks, as a base model's may."""
    size, known = len(values.get("tokenizer.ggml.tokens", ())), ends_in(values)
    ends = [end for end in turn_ends(tokenizer, settings) if 0 <= end < size and end not in known]
    added = dict(zip((key for key in _END_KEYS if key not in values), reversed(ends), strict=False))
    for end in (end for end in ends if end not in added.values()):
        warnings.warn(f"GGUF has no place for the end token {end}", stacklevel=1)
    return added
