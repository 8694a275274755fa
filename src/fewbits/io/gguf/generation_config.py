"""Translating sampling settings and end-of-turn tokens to and from GGUF."""

from typing import Any

import gguf

# transformers' name for each setting that llama.cpp takes from the file, and the key's last part.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_END_KEYS = "eot", "eom"  # beside the tokenizer's own end of sequence
# These change no token that is written, or are each request's to choose.
_NEEDLESS = (
    "_from_model_config", "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id",
    "do_sample", "use_cache", "cache_implementation", "max_length", "max_new_tokens",
    "output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate",
    "decoder_start_token_id",
)  # fmt: skip


def write(writer: gguf.GGUFWriter, settings: Any, tokenizer: Any) -> None:
    """Writes the end tokens and sampling settings that GGUF has keys for."""
    for key, index in zip(_END_KEYS, reversed(_other_ends(settings, tokenizer)), strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", index)
    for name, key in _SAMPLING.items():
        is_used = settings.do_sample or name == "repetition_penalty"
        if is_used and (value := getattr(settings, name)) is not None:
            getattr(writer, f"add_sampling_{key}")(value)


def left_out(settings: Any, tokenizer: Any) -> list[str]:
    """Names the settings that GGUF has no key for."""
    names = [name for name in settings.to_diff_dict() if name not in (*_SAMPLING, *_NEEDLESS)]
    ends = _other_ends(settings, tokenizer)[: -len(_END_KEYS)]
    return names + [f"the end token {index}" for index in ends]


def restore(settings: Any, values: dict[str, Any]) -> None:
    """Sets a generation config's sampling settings from a file's metadata."""
    for name, key in _SAMPLING.items():
        if (value := values.get(f"general.sampling.{key}")) is not None:
            setattr(settings, name, round(value, 6))  # It was stored as float32.
            if name != "repetition_penalty":
                settings.do_sample = True


def _other_ends(settings: Any, tokenizer: Any) -> list[int]:
    ends = settings.eos_token_id
    listed = ends if isinstance(ends, list) else [ends]
    return [end for end in listed if end not in (None, tokenizer.eos_token_id)]
