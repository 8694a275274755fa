"""A conversation with a chat model, whose earlier turns the engine has cached."""

from collections.abc import Callable
from dataclasses import replace

from fewbits.errors import InputError
from fewbits.runtime.chat import effort_of, opening, user_turn
from fewbits.runtime.chat_requests import ChatFormat, ChatRequest
from fewbits.runtime.engine import EngineLoop
from fewbits.runtime.images import Prompt, Shown
from fewbits.runtime.requests import Settings, Update
from fewbits.runtime.text.chat_template import Message
from fewbits.runtime.timed_reply import reply

_Turn = tuple[Message, list[Shown]]


def require_chat(chat: ChatFormat, system: str | None, context: int) -> None:
    """Raises unless the chat template takes this system prompt, and that leaves room to talk."""
    ids = chat.prompt(ChatRequest([*opening(system), user_turn("Hi")])).ids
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
        self, engine: EngineLoop, chat: ChatFormat, system: str | None, settings: Settings
    ) -> None:
        self._engine, self._chat = engine, chat
        self._settings, self._context = settings, engine.most_tokens
        self.thinks: bool | None = None  # None leaves it to the chat template.
        self._max_new_tokens = settings.max_new_tokens or self._context
        self._system = opening(system)
        self._messages: list[_Turn] = []
        self.images: list[Shown] = []  # These go with the next message.

    def reset(self) -> None:
        self._messages, self.images = [], []

    def _request(self, messages: list[_Turn]) -> ChatRequest:
        images = [image for _, own in messages for image in own]
        turns = self._system + [turn for turn, _ in messages]
        return ChatRequest(turns, reasoning_effort=effort_of(self.thinks), images=images)

    def _prompt(self, messages: list[_Turn]) -> Prompt:
        return self._chat.prompt(self._request(messages))

    def say(
        self,
        text: str,
        on_update: Callable[[Update], None],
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
        prompt, settings = self._chat.prepare(self._request(messages), self._settings)
        job, _ = reply(self._engine, prompt, settings, on_update, is_interrupted)
        if (seed := self._settings.seed) is not None:  # Each reply gets other random numbers.
            self._settings = replace(self._settings, seed=seed + 1)
        self._messages = [*messages, (job.message, [])]
        if job.finish_reason != "length":
            return "the reply was stopped" if job.finish_reason == "cancelled" else None
        limit = "--max-new-tokens" if len(job.ids) == self._max_new_tokens else "--context"
        return f"the reply was cut at {len(job.ids)} tokens, by {limit}"
