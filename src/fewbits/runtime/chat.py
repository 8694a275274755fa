"""Turns what a user typed into a prompt that fits the model's context."""

from collections.abc import Sequence
from typing import Any

from fewbits.errors import InputError
from fewbits.runtime.chat_requests import ChatFormat, ChatRequest
from fewbits.runtime.images import Shown
from fewbits.runtime.text.chat_template import Message
from fewbits.runtime.text.prompts import encode

_UNSTATED_CONTEXT = 2**20  # of a model that states no limit, such as a recurrent one


def usable_context(longest: int | None, wanted: int | None) -> int:
    """Returns the most tokens of a sequence whose cache is kept, after checking a wanted number."""
    if wanted is not None and not 2 <= wanted <= (longest or wanted):
        allowed = f"from 2 to {longest} for this model" if longest else "at least 2"
        raise InputError(f"--context must be {allowed}, not {wanted}")
    return wanted or longest or _UNSTATED_CONTEXT


def user_turn(text: str, images: Sequence[Shown] = ()) -> Message:
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def opening(system: str | None) -> list[Message]:
    return [{"role": "system", "content": system}] if system else []


def effort_of(thinks: bool | None) -> str | None:
    """Returns the reasoning effort that turns reasoning on or off, or leaves it to the template."""
    return None if thinks is None else "medium" if thinks else "none"


def prompt_ids(
    tokenizer: Any, prompt: str, longest: int | None, images: Sequence[Shown] = ()
) -> list[int]:
    """Tokenizes a prompt, as a user's turn if the tokenizer has a chat template."""
    if tokenizer.chat_template:
        request = ChatRequest([user_turn(prompt, images)], images=images)
        ids = [*ChatFormat(tokenizer).prompt(request).ids]
    else:
        ids = encode(tokenizer, "".join(each.text for each in images) + prompt)
    require_room(ids, longest)
    return ids


def require_room(ids: Sequence[int], longest: int | None) -> None:
    if longest and len(ids) >= longest:
        raise InputError(f"the prompt has {len(ids)} tokens, but this model takes {longest} in all")
