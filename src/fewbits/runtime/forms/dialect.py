"""Finds a chat template's forms, and what it leaves out, by rendering trial conversations."""

import re
from functools import cached_property
from typing import Any

from fewbits.runtime.forms.table import (
    CALL_FORMS,
    REASONING_FORMS,
    Bracketed,
    CallForm,
    ReasoningForm,
    Tagged,
)
from fewbits.runtime.text.chat_template import TRIAL_TOOL, ChatTemplate, Message

_SOUGHT, _RESULT = "\ue003", "\ue004"  # No template holds these.
_CALL = {"id": "call_1", "function": {"name": "find", "arguments": {"where": "Oslo"}}}
_ASKING, _ANSWERING = ({"role": role, "content": "A"} for role in ("user", "assistant"))
_SYSTEM = {"role": "system", "content": _SOUGHT}


def _openings(form: CallForm) -> list[str]:
    """Returns each way in which the trial call starts in a form, up to its first key."""
    match form.arguments:
        case Tagged(before, after, _):
            key = f"{before}where{after}"
        case Bracketed(brackets, assignment):
            key = f"{brackets[0]}where{assignment}"
        case None:
            key = "{"
    return [f"{start}find{middle}{key}" for start in form.starts for middle in form.middles]


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self._source = template, template.source

    def reads(self, variable: str) -> bool:
        return variable in self._words

    @cached_property
    def _words(self) -> set[str]:
        return {*re.findall(r"\w+", self._source)}

    @cached_property
    def reasoning(self) -> ReasoningForm | None:
        return next((form for form in REASONING_FORMS if form.sign in self._source), None)

    @cached_property
    def calls(self) -> CallForm | None:
        """The form of the model's calls, if it is a known one."""
        shown = self._with_call()
        # The longest match wins, since one form may hold all of another.
        written = (form for form in CALL_FORMS if not form.tools_field)
        found = {x: form for form in written for x in _openings(form) if x in shown}
        if found:
            return found[max(found, key=len)]
        signed = (form for form in CALL_FORMS if form.sign and form.sign in self._source)
        return next(
            (x for x in signed if not self.shows_calls or f"{x.starts[0]}find" in shown), None
        )

    def _with_call(self, *before: Message, role: str = "tool", **fields: str) -> str:
        calling: Message = {"role": "assistant", "tool_calls": [_CALL], **fields}
        result = {"role": role, "content": _RESULT, "tool_call_id": _CALL["id"]}
        return self.template.trial([*before, _ASKING, calling, result], [TRIAL_TOOL])

    @cached_property
    def shows_calls(self) -> bool:
        return "Oslo" in self._with_call()

    @cached_property
    def shows_results(self) -> bool:
        """SmolLM3's template shows one as if the user had said it, and the model calls again."""
        return _RESULT in (shown := self._with_call()) and shown != self._with_call(role="user")

    @cached_property
    def takes_text_beside_reasoning(self) -> bool:
        """gpt-oss's template refuses a call that has both."""
        return bool(self._with_call(content="A", reasoning_content="B") or not self._with_call())

    @cached_property
    def shows_system(self) -> bool:
        return _SOUGHT in self.template.trial([_SYSTEM, _ASKING])

    @cached_property
    def shows_system_after_result(self) -> bool:
        """Mistral Nemo's template shows it only within a last message of the user's."""
        return _SOUGHT in self._with_call(_SYSTEM)

    def omits_reasoning(self, system: list[Message], variables: dict[str, Any]) -> bool:
        """Tells whether the model reasons, but an earlier reply gets not even an empty block."""
        if self.reasoning is None:
            return False
        reply = {"role": "assistant", "content": _SOUGHT, "reasoning_content": "A"}
        shown = self.template.trial(
            [*system, _ASKING | {"content": _RESULT}, reply, _ASKING], None, variables
        )
        opening = shown.partition(_RESULT)[2].partition(_SOUGHT)[0]
        return self.reasoning.end not in opening

    def takes_effort(self, effort: str) -> bool:
        return bool(self.template.trial([_ASKING], variables={"reasoning_effort": effort}))

    @cached_property
    def shows_later_system(self) -> bool:
        first = _SYSTEM | {"content": "A"}
        return _SOUGHT in self.template.trial([first, _ASKING, _ANSWERING, _SYSTEM, _ASKING])
