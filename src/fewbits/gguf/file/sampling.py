"""The sampling settings in a GGUF file's metadata."""

from typing import Any

from fewbits.contents.listing import Finite
from fewbits.errors import InputError
from fewbits.utils.schemas import check_keys

# transformers' name for each setting that llama.cpp takes from the file, and its key.
SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
SUPPRESSED = "tokenizer.ggml.suppress_tokens"


def restore(settings: Any, values: dict[str, Any]) -> None:
    """Sets a generation config's sampling settings from a file's metadata."""
    check_keys(values, dict.fromkeys(SAMPLING.values(), Finite) | {SUPPRESSED: list[int]})
    # Rounding gives back the decimals that float32 has changed.
    found = {name: round(values[key], 6) for name, key in SAMPLING.items() if key in values}
    if (penalty := found.pop("repetition_penalty", None)) is not None:
        if penalty <= 0:
            raise InputError(f"its {SAMPLING['repetition_penalty']} cannot be {penalty}")
        settings.repetition_penalty = float(penalty)
    if suppressed := values.get(SUPPRESSED):
        settings.suppress_tokens = suppressed
    # llama.cpp is greedy at a temperature of 0 or less, and takes a filter past its range as off.
    if found and found.get("temperature", 1) > 0:
        settings.do_sample = True
        for name, value in found.items():
            value = max(value, 0) if name in ("temperature", "top_k") else min(max(value, 0), 1)
            setattr(settings, name, int(value) if name == "top_k" else float(value))
