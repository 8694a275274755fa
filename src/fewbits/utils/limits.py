"""The most that fewbits reads. Each is far above real use, and is checked before the work."""

from fewbits.errors import InputError

TENSORS = 1_000_000  # in a checkpoint; safetensors itself limits a header to 100 MB
LAYERS = 10_000  # transformers makes lists as long as a config says
JSON_CHARACTERS = 100_000_000
RECIPE_CHARACTERS = 4_000_000
OVERRIDES = 50_000
TEXT_CHARACTERS = 500_000_000
GGUF_ENTRIES = 100_000  # of tensors, and of keys
GGUF_ITEMS = 4_000_000  # of all arrays together
GGUF_TEXT_BYTES = 1 << 26


def require_at_most(count: int, most: int, what: str) -> int:
    if count > most:
        raise InputError(f"it claims {count:,} {what}, and fewbits reads at most {most:,}")
    return int(count)
