"""What one reply may hold, and in which forms. Its grammar and its parser both follow this."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from fewbits.runtime.forms.schemas import Parameters
from fewbits.runtime.forms.table import MARKER, CallForm, ReasoningForm

# Where the prompt leaves off. At "start" the model may reason, and at "body" it no longer may.
Stage = Literal["start", "reasoning", "body", "answer"]


class Layout(NamedTuple):
    tokens: Mapping[str, int]  # the id of each of the forms' markers that is a token
    hidden: Sequence[str]  # those of them that are special, and so are never shown as text
    reasoning: ReasoningForm
    stage: Stage
    calls: CallForm
    tools: Mapping[str, Parameters]  # those that may be called
    must_call: bool = False
    calls_once: bool = False
    is_answer_held: bool = False  # whether a grammar of the user's holds the answer
    stops: Sequence[str] = ()  # These end the answer, and mean nothing in reasoning or a call.

    @property
    def has_free_text(self) -> bool:
        return not (self.must_call or self.is_answer_held)

    @property
    def starts(self) -> list[str]:
        return [*self.calls.starts] if self.tools else []

    def triggers(self, start: str) -> list[str]:
        """Returns the texts at which free text becomes a call.

        A start without a marker could be ordinary text, until a tool's name has followed it.
        """
        if marker := MARKER.match(start):
            return [marker[0]]
        return [start + name + middle for name in self.tools for middle in self.calls.middles]
