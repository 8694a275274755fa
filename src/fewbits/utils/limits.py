"""Limits on what fewbits reads, so that a damaged file cannot use up memory or time.

Each limit is far above real use, and is checked before the work that it bounds.
"""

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
REQUEST_CONTAINERS = 100_000  # the arrays and objects in the JSON of a request to the server
REQUEST_MESSAGES, REQUEST_TOOLS, REQUEST_INPUTS = 10_000, 2048, 2048
REQUEST_IMAGES = 100
GRAMMAR_CHARACTERS = 100_000  # of a grammar or a regular expression
GBNF_RULES = 1000  # The time to convert them to Lark grows with their square.
SCHEMA_OBJECTS = 10_000
COUNTED_TOKENS = 1_000_000  # of a prompt that is only counted, unless the context holds more

# The defaults of a server, which options can change.
MAX_BATCH, MAX_QUEUE = 16, 64


def require_at_most(count: int, most: int, what: str) -> int:
    """Returns `count`, or raises if it is above `most`. `what` names the things counted."""
    if count > most:
        raise InputError(f"it claims {count:,} {what}, and fewbits reads at most {most:,}")
    return int(count)


def memory_limit() -> int:
    """Returns the bytes that this process may use: the machine's, or its container's if fewer."""
    import proclimits

    budget, machine = proclimits.get_memory_budget(), proclimits.get_machine_memory_bytes()
    # A job object on Windows limits committed memory, which may exceed the machine's.
    if not (known := [size for size in (budget and budget.limit, machine) if size]):
        raise OSError("this system does not say how much memory it has")
    return min(known)
