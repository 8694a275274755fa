"""A conversation with a chat model, whose cache is kept from turn to turn."""

from collections.abc import Callable
from typing import Any

from fewbits.errors import InputError
from fewbits.inference import chat
from fewbits.inference.chat_template import ChatTemplate
from fewbits.inference.kv_cache import croppable_cache
from fewbits.inference.prefixes import common_length


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}] if system else []


def require_chat(tokenizer: Any, system: str | None, context: int) -> None:
    """Raises unless the chat template takes this system prompt, and that leaves room to talk."""
    ids = ChatTemplate(tokenizer).ids([*_opening(system), {"role": "user", "content": "Hi"}])
    if len(ids) > context - context // 4:
        raise InputError(
            f"--context {context} is too short, since {len(ids)} tokens start the conversation"
        )


class Conversation:
    """Keeps the messages. When the context fills, the oldest exchanges are forgotten.

    A prompt may take the context less the room for a reply, which is at most a quarter of it. Once
    it would take more, exchanges are dropped until it takes half, since what is left has to be
    prefilled again. The system prompt always stays.
    """

    def __init__(
        self, model: Any, tokenizer: Any, system: str | None, context: int, max_new_tokens: int
    ) -> None:
        self._model, self._tokenizer, self._template = model, tokenizer, ChatTemplate(tokenizer)
        self._context, self._max_new_tokens = context, max_new_tokens
        self._system = _opening(system)
        self._messages: list[dict[str, Any]] = []
        self._cache = croppable_cache(model)
        self._cached: list[int] = []

    def reset(self) -> None:
        self._messages = []

    def _ids(self, messages: list[dict[str, Any]]) -> list[int]:
        return self._template.ids(self._system + messages)

    def say(
        self,
        text: str,
        on_text: Callable[[str], None],
        on_note: Callable[[str], None],
        is_interrupted: Callable[[], bool] = lambda: False,
        **options: Any,
    ) -> str | None:
        """Adds the user's message and the model's reply. Returns what cut that short, if anything.

        options: those of `generate`.
        """
        messages = [*self._messages, {"role": "user", "content": text}]
        most = self._context - max(1, min(self._max_new_tokens, self._context // 4))
        if (alone := len(self._ids(messages[-1:]))) > most:
            raise InputError(
                f"that makes a prompt of {alone} tokens, and the context has room for {most}; "
                "shorten it, or raise --context if the model takes more"
            )
        ids, dropped = self._ids(messages), 0
        if len(ids) > most:
            while len(ids) > self._context // 2 and len(messages) > 1:
                messages, dropped = messages[2:], dropped + 1
                ids = self._ids(messages)
            on_note(f"the context is full, so the oldest exchanges are forgotten: {dropped}")
        if self._cache is not None:
            held = self._cache.get_seq_length()
            kept = min(common_length(self._cached, ids), held, len(ids) - 1)
            if kept < held:
                self._cache.crop(kept - held)
        count = min(self._max_new_tokens, self._context - len(ids))
        model, tokenizer, self._cached = self._model, self._tokenizer, []
        options |= {"cache": self._cache, "is_interrupted": is_interrupted}
        reply = chat.reply(model, tokenizer, ids, count, on_text, **options)
        self._messages = [*messages, {"role": "assistant", "content": reply.text}]
        self._cached = ids + reply.ids
        if is_interrupted():
            return "the reply was stopped"
        if reply.has_ended:
            return None
        limit = "--max-new-tokens" if count == self._max_new_tokens else "--context"
        return f"the reply was cut at {count} tokens, by {limit}"
