"""Translating sampling settings and end-of-turn tokens to and from GGUF."""

from typing import Any

import gguf

from fewbits.checkpoints.gguf.ends import OLLAMA_KEY, named_ends
from fewbits.errors import InputError
from fewbits.inference.turns import configured_ends, turn_ends
from fewbits.utils.schemas import require_schema

# transformers' name for each setting that llama.cpp takes from the file, and the key's last part.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_SCHEMA = {f"general.sampling.{key}": float for key in _SAMPLING.values()} | {_SUPPRESSED: [int]}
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
    for name, key in _SAMPLING.items():
        is_used = settings.do_sample or name == "repetition_penalty"
        if is_used and (value := getattr(settings, name)) is not None:
            getattr(writer, f"add_sampling_{key}")(value)
    if settings.suppress_tokens:
        writer.add_array(_SUPPRESSED, [*settings.suppress_tokens])
    held = *_SAMPLING, "suppress_tokens", *_NEEDLESS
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


def restore(settings: Any, values: dict[str, Any]) -> None:
    """Sets a generation config's sampling settings from a file's metadata."""
    require_schema(values, _SCHEMA, "")
    keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING.items()}
    found = {name: round(values[key], 6) for name, key in keys.items() if key in values}  # float32
    if (penalty := found.pop("repetition_penalty", None)) is not None:
        if penalty <= 0:
            raise InputError(f"its {keys['repetition_penalty']} cannot be {penalty}")
        settings.repetition_penalty = float(penalty)
    if suppressed := values.get(_SUPPRESSED):
        settings.suppress_tokens = suppressed
    # llama.cpp is greedy at a temperature of 0 or less, and takes a filter past its range as off.
    if found and found.get("temperature", 1) > 0:
        settings.do_sample = True
        for name, value in found.items():
            value = max(value, 0) if name in ("temperature", "top_k") else min(max(value, 0), 1)
            setattr(settings, name, int(value) if name == "top_k" else float(value))
