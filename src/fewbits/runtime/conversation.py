"""A conversation with a chat model, whose earlier turns the engine has cached."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fewbits.errors import InputError
from fewbits.runtime.chat import user_turn
from fewbits.runtime.engine import EngineLoop
from fewbits.runtime.images import Prompt, Shown, with_images
from fewbits.runtime.requests import Settings
from fewbits.runtime.text.chat_template import ChatTemplate, Message
from fewbits.runtime.timed_reply import reply

_Turn = tuple[Message, list[Shown]]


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
        self, engine: EngineLoop, tokenizer: Any, system: str | None, settings: Settings
    ) -> None:
        self._engine, self._template = engine, ChatTemplate(tokenizer)
        self._settings, self._context = replace(settings, is_reply=True), engine.most_tokens
        self._max_new_tokens = settings.max_new_tokens or self._context
        self._system = _opening(system)
        self._messages: list[_Turn] = []
        self.images: list[Shown] = []  # These go with the next message.

    def reset(self) -> None:
        self._messages, self.images = [], []

    def _prompt(self, messages: list[_Turn]) -> Prompt:
        images = [image for _, own in messages for image in own]
        turns = self._system + [turn for turn, _ in messages]
        return with_images(self._template.ids(turns, images=[x[:2] for x in images]), images)

    def say(
        self,
        text: str,
        on_text: Callable[[str], None],
        on_note: Callable[[str], None],
        is_interrupted: Callable[[], bool] = lambda: False,
    ) -> str | None:
        """Adds the user's message and the reply. Returns what cut the reply short, if anything."""
        messages = [*self._messages, (user_turn(text, self.images), self.images)]
        most = self._context - max(1, min(self._max_new_tokens, self._context // 4))
        if (alone := len(self._prompt(messages[-1:]).ids)) > most:
            advice = "shorten it"
            if len(self._prompt([(user_turn("?", self.images), self.images)]).ids) > most:
                self.images, advice = [], "its images are dropped, so show fewer"
            raise InputError(
                f"that makes a prompt of {alone} tokens, and the context has room for {most}; "
                f"{advice}, or raise --context if the model takes more"
            )
        prompt, dropped, self.images = self._prompt(messages), 0, []
        if len(prompt.ids) > most:
            while len(prompt.ids) > self._context // 2 and len(messages) > 1:
                messages, dropped = messages[2:], dropped + 1
                prompt = self._prompt(messages)
            on_note(f"the context is full, so the oldest exchanges are forgotten: {dropped}")
        job, _ = reply(self._engine, prompt, self._settings, on_text, is_interrupted)
        if (seed := self._settings.seed) is not None:  # Each reply gets other random numbers.
            self._settings = replace(self._settings, seed=seed + 1)
        self._messages = [*messages, ({"role": "assistant", "content": job.text}, [])]
        if job.finish_reason != "length":
            return "the reply was stopped" if job.finish_reason == "cancelled" else None
        limit = "--max-new-tokens" if len(job.ids) == self._max_new_tokens else "--context"
        return f"the reply was cut at {len(job.ids)} tokens, by {limit}"
