"""Calibrating a chat model on plain text, with some of that text put into its chat template.

A template's tokens are in every prompt, and give activations that prose never does. Rounding that
has not seen them is free to put its error there.
"""

import warnings
from typing import Any

import torch

from fewbits.errors import InputError
from fewbits.runtime.text.chat_template import ChatTemplate

_PERIOD = 8  # The first of every so many windows is rewritten.
_CHAT_TOKENS = 192  # of the text, in each chat; a quarter are the user's


def with_chat_turns(windows: list[Any], tokenizer: Any) -> list[Any]:
    """Returns the windows of token ids, with one in eight rewritten as chats of its own text.

    They are returned unchanged if there are fewer than eight, or if they hold chats already.
    """
    if not tokenizer.chat_template or len(windows) < _PERIOD:
        return windows
    try:
        opening = ChatTemplate(tokenizer).text_around(2)[1].strip()
        if any(opening in tokenizer.decode(window[0]) for window in windows):
            return windows
        return [
            window if index % _PERIOD else _as_chats(window, tokenizer)
            for index, window in enumerate(windows)
        ]
    except InputError as error:
        warnings.warn(f"calibration has no chat turns, because {error}", stacklevel=2)
        return windows


def _as_chats(window: torch.Tensor, tokenizer: Any) -> torch.Tensor:
    """Returns a window of at most the same length, whose text is dealt out among chats."""
    template, chats = ChatTemplate(tokenizer), []
    for ids in window[0].split(_CHAT_TOKENS):
        parts = ids.tensor_split([len(ids) // 4])
        request, reply = (tokenizer.decode(part, skip_special_tokens=True) for part in parts)
        turns = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        chats += template.ids(turns, opens_reply=False)
    return torch.tensor([chats[: window.shape[1]]])
