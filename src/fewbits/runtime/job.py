"""A reply as its caller sees it, while it is generated and afterwards."""

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Event
from typing import Any, NamedTuple, Self

from fewbits.runtime.requests import FinishReason, Score, Update


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # a JSON object, which is incomplete if the reply was cut short
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")


class Timings(NamedTuple):
    """The seconds that a reply spent in the queue, on its prompt, and on its own tokens."""

    queue: float
    prefill: float
    decode: float


class Job:
    """A request that an engine has taken. Iterating over it gives the text as it is generated."""

    def __init__(self, prompt: list[int], listener: Callable[[Update], object] | None) -> None:
        self.prompt = prompt
        self.text = self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.ids: list[int] = []  # with the token that ended the reply
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []  # from the token at `first_scored` on
        self.cached_tokens = 0  # those of the prompt that another request had prefilled
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop: str | None = None  # the stop string that ended it
        self.is_cancelled = False
        # These are on the monotonic clock. A reply is prefilled once it has its first logits.
        self.submitted = time.monotonic()
        self.started: float | None = None
        self.prefilled: float | None = None
        self.ended: float | None = None
        self._error: Exception | None = None
        self._listener, self._ended = listener, Event()
        self._updates: SimpleQueue[Update] = SimpleQueue()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    @property
    def timings(self) -> Timings:
        end = self.ended or time.monotonic()
        started, prefilled = self.started or end, self.prefilled or end
        return Timings(started - self.submitted, prefilled - started, end - prefilled)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, which can be added to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.text or None
            message["tool_calls"] = [
                {
                    "id": x.id,
                    "type": "function",
                    "function": {"name": x.name, "arguments": x.arguments},
                }
                for x in self.tool_calls
            ]
        return message

    def cancel(self) -> None:
        """Ends the reply before the engine's next pass. It does nothing to a finished one."""
        self.is_cancelled = True

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end of the reply, and raises the error that ended it, if one did."""
        if not self._ended.wait(timeout):
            raise TimeoutError(f"the reply did not end within {timeout} seconds")
        if self._error:
            raise self._error
        return self

    def updates(self) -> Iterator[Update]:
        """Yields each part as it is generated, with its `reasoning`, `text` and `calls`."""
        while not (self.has_ended and self._updates.empty()):
            yield (update := self._updates.get())
            if update.is_last:
                break
        self.result()

    def __iter__(self) -> Iterator[str]:
        return (update.text for update in self.updates() if update.text)

    def send(self, update: Update) -> None:
        """Takes the next part from the engine's thread."""
        self.text += update.text
        self.reasoning += update.reasoning
        for call, name, arguments in update.calls:
            self.tool_calls += [] if name is None else [ToolCall(name)]
            self.tool_calls[call].arguments += arguments
        self.scores += [update.score] if update.score else []
        self.finish_reason, self._error = update.finish_reason, update.error
        self._updates.put(update)
        if update.is_last:
            self.ended = time.monotonic()
            self._ended.set()
        if self._listener:
            self._listener(update)
