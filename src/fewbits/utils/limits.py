"""Limits on what fewbits reads, so that a damaged file cannot use up memory or time.

Each limit is far above real use, and is checked before the work that it bounds.
"""

import os

from fewbits.errors import InputError

TENSORS = 1_000_000  # the tensors of one checkpoint
LAYERS = 10_000  # transformers builds lists as long as a config says.
JSON_CHARACTERS = 100_000_000  # safetensors also limits a header to 100 MB.
RECIPE_CHARACTERS = 4_000_000
OVERRIDES = 50_000
TEXT_CHARACTERS = 500_000_000
GGUF_ENTRIES = 100_000  # the tensors of a file, and separately its metadata keys
GGUF_ITEMS = 4_000_000  # the items of all metadata arrays together
GGUF_TEXT_BYTES = 1 << 26

# The defaults of a server, which options can change.
USUAL_CONTEXT, MAX_BATCH, MAX_QUEUE = 4096, 16, 64


def require_at_most(count: int, most: int, what: str) -> int:
    """Returns `count`, or raises if it is above `most`. `what` names the things counted."""
    if count > most:
        raise InputError(f"it claims {count:,} {what}, and fewbits reads at most {most:,}")
    return int(count)


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
