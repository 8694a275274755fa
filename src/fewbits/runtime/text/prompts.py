"""Tokenizes a prompt, and refuses one that is too long without tokenizing all of it."""

from typing import Any

from fewbits.runtime.requests import TooLongError
from fewbits.utils.files import require_unicode

_CHARACTERS_A_TOKEN = 6  # Most texts have fewer, and so are tokenized only once.
_MARGIN = 1024  # tokens. Cutting a text changes only its last few.


def encode(
    tokenizer: Any, text: str, limit: int | None = None, add_special_tokens: bool = True
) -> list[int]:
    """Returns the text's ids, or raises if its start alone has far more than `limit`."""
    require_unicode(text, "the prompt")
    end = len(text) if limit is None else _CHARACTERS_A_TOKEN * (limit + _MARGIN)
    while True:
        ids = tokenizer.encode(text[:end], add_special_tokens=add_special_tokens, verbose=False)
        if limit is None or end >= len(text):
            return [*ids]
        if len(ids) > limit + _MARGIN:
            raise too_long(f"over {limit}", limit)
        end *= 2


def too_long(tokens: object, context: int, reply: int | None = None) -> TooLongError:
    more = f" and the reply up to {reply}" if reply else ""
    return TooLongError(
        f"the prompt has {tokens} tokens{more}, but the context holds {context} in all; shorten "
        "it, or raise --context if the model takes more"
    )
