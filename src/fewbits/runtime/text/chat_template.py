"""Turns a conversation into tokens, for the commands, the server and calibration alike."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from fewbits.errors import InputError
from fewbits.runtime.text.escapes import AddedTokens, whole_escape
from fewbits.runtime.text.prompts import encode

Message = dict[str, Any]  # in the form of OpenAI's chat completions
Rewrite = Callable[[list[Message], Any], tuple[list[Message], Any]]

# These stand for the messages of a trial conversation. No template holds them.
_FIRST, _SECOND, _THIRD = "\ue000", "\ue001", "\ue002"
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Finds it.",
        "parameters": {
            "type": "object",
            "properties": {"where": {"type": "string", "description": "A place."}},
            "required": ["where"],
        },
    },
}
_EDGE = 64  # characters, which are more than a token's name has
# A template looks these up, and so must find them as they are.
_FIELDS = {"type", "function", "name", "description", "parameters", "arguments", "id"}
_FIELDS |= {"properties", "required", "items", "enum"}
_SHORT_ID = 9  # Mistral's templates refuse a call whose id has any other length.


class UnshownToolsError(InputError):
    """The chat template leaves the tools out of the prompt."""


class ChatTemplate:
    """A tokenizer's chat template. Its ids are transformers' own, but text always stays text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def ids(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        *,
        limit: int | None = None,
        opens_reply: bool = True,
        images: Sequence[tuple[str, str]] = (),
        variables: Mapping[str, Any] | None = None,
        rewrite: Rewrite | None = None,
    ) -> list[int]:
        """Tokenizes a conversation, by default up to the start of the model's next reply.

        limit: A conversation that has far more tokens is refused before it is all tokenized.
        images: For each image, the token that the template writes, and the text that replaces it.
        variables: These go to the template, as `enable_thinking` does.
        rewrite: Changes the messages and the tools. Text that it adds may spell any token.
        """
        if not self._tokenizer.chat_template:
            raise InputError("this model has no chat template, so it takes only plain text")

        def rendered(turns: list[Message], tools: Any, variables: dict[str, Any]) -> str:
            if rewrite:
                turns, tools = rewrite(turns, tools)
                turns = [*map(self._as_turn, turns)]
            text = self._render(turns, tools, opens_reply, variables)
            if tools and not self.shows_tools:
                raise UnshownToolsError("this model's chat template does not show it tools")
            return _expanded(text, images)

        turns = [*map(self._as_turn, messages)]
        given = turns, [*tools] if tools else None, {**(variables or {})}
        ids = encode(self._tokenizer, rendered(*given), limit, add_special_tokens=False)
        if limit is not None:  # Text that the template drops has not been counted yet.
            self.added.require_few(json.dumps(given, ensure_ascii=False, default=str), limit)
        # In any turn, an image's token would take the place that the template has given the image.
        held = self._special & {i for texts in images for i, *_ in self.added.find("".join(texts))}
        others = self._escaped_names(given[1]), self._escaped(given[2], self._markup)
        escaped = [self._escaped_turn(x, held) for x in turns], *others
        return ids if escaped == given else self.added.encode(rendered(*escaped))

    def ids_of_text(self, text: str, limit: int | None) -> list[int]:
        """Tokenizes text that goes on from a prompt, and in which nothing is an added token."""
        encode(self._tokenizer, text, limit)  # This refuses one that is far too long.
        return self.added.encode_plain(text)

    @cached_property
    def source(self) -> str:
        template = self._tokenizer.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else str(template)

    def trial(self, messages: Sequence[Message], tools: Any = None, variables: Any = None) -> str:
        """Renders a conversation that shows what the template takes. It is empty on failure."""
        return self._trial([*map(self._as_turn, messages)], tools, variables)

    @cached_property
    def added(self) -> AddedTokens:
        return AddedTokens(self._tokenizer)

    def text_around(self, count: int) -> list[str]:
        """Returns the template's own text before, between and after the first three messages."""
        roles = zip(("user", "assistant", "user")[:count], (_FIRST, _SECOND, _THIRD), strict=False)
        turns = [self._as_turn({"role": role, "content": text}) for role, text in roles]
        pieces = [self._render(turns)]
        for text in (_FIRST, _SECOND, _THIRD)[:count]:
            pieces[-1:] = pieces[-1].partition(text)[::2]
        return pieces

    @cached_property
    def separators(self) -> tuple[list[int], list[int]]:
        """The added tokens that follow a user's message, and those that follow a reply."""
        try:
            pieces = self.text_around(3)
        except InputError:  # The template needs more than text, such as a system prompt.
            return [], []
        after_user, after_reply = (
            [i for i, _, _ in self.added.find(piece) if self.added.tokens[i].content.strip()]
            for piece in pieces[1:3]
        )
        return after_user, after_reply

    def _render(
        self,
        turns: list[Message],
        tools: Any = None,
        opens_reply: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        options = {**(variables or {})}
        options |= {"tools": tools, "add_generation_prompt": opens_reply, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(turns, **options))
        except Exception as error:  # A template is a program, and the request is its input.
            what = "a user's turn" if len(turns) == 1 else "a conversation"
            raise InputError(f"the model's chat template fails on {what}: {error}") from None

    def _trial(self, turns: list[Message], tools: Any = None, variables: Any = None) -> str:
        with suppress(InputError):
            return self._render(turns, tools, True, variables)
        return ""

    # The form in which the template takes a message.

    def _as_turn(self, message: Message) -> Message:
        # Templates ask whether a field is there, and clients send empty ones.
        turn = {name: value for name, value in message.items() if value not in (None, [])}
        content, calls = turn.get("content", ""), turn.get("tool_calls", [])
        if not (isinstance(content, str | list) and isinstance(calls, list)):
            raise InputError(
                "a message's content must be text or a list, and its tool_calls a list"
            )
        turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
        turn["content"] = self._as_content(content)
        if calls:
            turn["tool_calls"] = [_as_call(call, *self._call_form) for call in calls]
        if "tool_call_id" in turn and self._call_form[1]:
            turn["tool_call_id"] = _short_id(str(turn["tool_call_id"]))
        return turn

    def _as_content(self, content: Any) -> Any:
        if not isinstance(content, str):
            if not all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
                return content
            content = "\n".join(part["text"] for part in content)
        return [{"type": "text", "text": content}] if self._needs_parts else content

    @cached_property
    def _needs_parts(self) -> bool:
        """A vision-language model's template may read only a list of parts, and drop a string."""
        as_string, as_parts = (
            _FIRST in self._trial([{"role": "user", "content": content}])
            for content in (_FIRST, [{"type": "text", "text": _FIRST}])
        )
        return as_parts and not as_string

    @cached_property
    def shows_tools(self) -> bool:
        turns = [self._as_turn({"role": "user", "content": _FIRST})]
        shown = self._trial(turns, [TRIAL_TOOL])
        return not shown or shown != self._trial(turns)

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether a call's arguments must be JSON text, and whether its id must be short."""
        for is_text, is_short in (False, False), (True, False), (False, True), (True, True):
            function = {"name": "find", "arguments": '{"where": "Oslo"}'}
            call = _as_call({"id": "call_1", "function": function}, is_text, is_short)
            turns = [
                {"role": "user", "content": self._as_content(_FIRST)},
                {"role": "assistant", "content": self._as_content(""), "tool_calls": [call]},
                {"role": "tool", "content": self._as_content(_THIRD), "tool_call_id": call["id"]},
            ]
            text = self._trial(turns, [TRIAL_TOOL])
            # A template that expects text prints a dictionary as Python does.
            if "Oslo" in text and "{'where'" not in text:
                return is_text, is_short
        return False, False

    # The tokens that each kind of text may not spell.

    @cached_property
    def _turn_marks(self) -> set[int]:
        """The tokens that end or start a turn. Some, as DeepSeek's, are not marked as special."""
        after_user, after_reply = self.separators
        ends = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        return {*after_user[:1], *after_reply, *ends} - {None}

    @cached_property
    def _special(self) -> set[int]:
        return self._turn_marks | {i for i, token in self.added.tokens.items() if token.special}

    @cached_property
    def _markup(self) -> set[int]:
        """The special tokens, and any other that the template writes, such as </tool_response>."""
        tokens = self.added.tokens.items()
        written = {i for i, x in tokens if x.content.strip() and x.content in self.source}
        return self._special | written

    def _escaped_turn(self, turn: Message, also: set[int]) -> Message:
        # A system prompt or an earlier reply may need a token such as Gemma 4's <|think|>.
        by_role = dict.fromkeys(("system", "assistant"), self._turn_marks) | {"user": self._special}
        tokens = by_role.get(turn["role"], self._markup) | also
        return {
            name: self._escaped_names(value)
            if name == "tool_calls"
            else self._escaped(value, tokens)
            for name, value in turn.items()
        }

    def _escaped_names(self, value: Any) -> Any:
        """Escapes tools or calls, whose names and keys a template may put in angle brackets."""

        def escaped(text: str) -> str:
            own = self.added.escape(text, self._markup)
            edges = own if len(own) < 2 * _EDGE else f"{own[:_EDGE]} {own[-_EDGE:]}"
            made = {token for token, _, _ in self.added.find(f"<{edges}> </{edges}>")}
            return own if text in _FIELDS or made.isdisjoint(self._markup) else whole_escape(text)

        return _map_strings(escaped, value)

    def _escaped(self, value: Any, tokens: set[int]) -> Any:
        return _map_strings(lambda text: self.added.escape(text, tokens), value)


def _expanded(text: str, images: Sequence[tuple[str, str]]) -> str:
    done = list[str]()
    for token, expansion in images:
        before, found, text = text.partition(token)
        if not found:
            raise InputError("this model's chat template leaves images out of the prompt")
        done += before, expansion
    return "".join([*done, text])


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(change, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, each) for each in value]
    # A lone surrogate gets here only in a field that the template drops.
    return change(value.encode(errors="replace").decode()) if isinstance(value, str) else value


def _as_call(call: Any, is_text: bool, is_short: bool) -> Message:
    """Returns a tool call whose arguments are JSON text, or else a dictionary."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise InputError("a tool call needs a function with a name")
    arguments = function.get("arguments") or "{}"
    if is_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif not is_text and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # A model may have written something else.
            arguments = json.loads(arguments)
        # A call that was cut short must not make the template fail on every later turn.
        arguments = arguments if isinstance(arguments, dict) else {}
    label = {"id": _short_id(str(call["id"])) if is_short else call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return label | {"type": "function", "function": function}


def _short_id(given: str) -> str:
    is_short = len(given) == _SHORT_ID and given.isalnum()
    return given if is_short else hashlib.sha256(ascii(given).encode()).hexdigest()[:_SHORT_ID]
