"""The sampling settings in a GGUF file's metadata."""

from typing import Any

from fewbits.errors import InputError
from fewbits.utils.schemas import require_schema

# transformers' name for each setting that llama.cpp takes from the file, and the key's last part.
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_SCHEMA = {f"general.sampling.{key}": float for key in SAMPLING.values()} | {SUPPRESSED: [int]}


def restore(settings: Any, values: dict[str, Any]) -> None:
    """Sets a generation config's sampling settings from a file's metadata."""
    require_schema(values, _SCHEMA, "")
    keys = {name: f"general.sampling.{key}" for name, key in SAMPLING.items()}
    found = {name: round(values[key], 6) for name, key in keys.items() if key in values}  # float32
    if (penalty := found.pop("repetition_penalty", None)) is not None:
        if penalty <= 0:
            raise InputError(f"its {keys['repetition_penalty']} cannot be {penalty}")
        settings.repetition_penalty = float(penalty)
    if suppressed := values.get(SUPPRESSED):
        settings.suppress_tokens = suppressed
    # llama.cpp is greedy at a temperature of 0 or less, and takes a filter past its range as off.
    if found and found.get("temperature", 1) > 0:
        settings.do_sample = True
        for name, value in found.items():
            value = max(value, 0) if name in ("temperature", "top_k") else min(max(value, 0), 1)
            setattr(settings, name, int(value) if name == "top_k" else float(value))
