"""Rewrites a conversation, so that a chat template leaves nothing of it out.

Many templates drop a call, a result or a late system message without a word, or know no tools.
"""

import json
from collections.abc import Iterator
from typing import Any

from fewbits.runtime.forms.dialect import Dialect
from fewbits.runtime.forms.table import HERMES, Bracketed, CallForm
from fewbits.runtime.text.chat_template import Message

_DESCRIPTION = """You can call the tools that are described here:
<tools>
{tools}
</tools>

To call one, write its name and its arguments in this form:
{example}

Its result then comes between <tool_response> tags. If no tool is needed, answer directly."""
_EXAMPLE = {"function": {"name": "TOOL_NAME", "arguments": {"PARAMETER": "VALUE"}}}
_JOINS = "joins"  # marks a message that may be joined to a neighbour of its new role


def own_form(dialect: Dialect) -> CallForm | None:
    """Returns the model's form of calls, unless it is unknown or the template shows no tools."""
    form = dialect.calls
    return form if form and (form.tools_field or dialect.template.shows_tools) else None


def rewritten(
    dialect: Dialect,
    is_trusted: bool,
    variables: dict[str, Any],
    turns: list[Message],
    tools: list[Message] | None,
) -> tuple[list[Message], list[Message] | None]:
    """Returns the messages and the tools to give the template.

    is_trusted: whether the template shows tools and calls well, though its form is unknown.
    """
    if not is_trusted and (tools or any(x["role"] == "tool" or "tool_calls" in x for x in turns)):
        form = own_form(dialect)
        if form and dialect.shows_calls:
            turns = [*_one_call_each(turns)] if form.is_single else turns
            if not dialect.takes_text_beside_reasoning:
                turns = [*map(_without_text_beside_reasoning, turns)]
        else:
            system = [turn for turn in turns[:1] if turn["role"] == "system"]
            if form and dialect.omits_reasoning(system, variables):
                turns = [_with_reasoning_as_text(turn, dialect) for turn in turns]
            turns = [_with_calls_as_text(turn, form or HERMES) for turn in turns]
        if not (form and dialect.shows_results):
            turns = [*map(_with_result_as_text, turns)]
        if tools and (not form or form.tools_field):
            turns, tools = _with_description(turns, tools, form), None
    return _with_system_shown(dialect, turns), tools


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _written(form: CallForm, calls: list[Message]) -> str:
    def call(name: str, arguments: Any) -> str:
        if isinstance(syntax := form.arguments, Bracketed) and isinstance(arguments, dict):
            pairs = (f"{key}{syntax.assignment}{_json(x)}" for key, x in arguments.items())
            arguments = syntax.comma.join(pairs).join(syntax.brackets)
        return (
            name + form.middles[0] + (arguments if isinstance(arguments, str) else _json(arguments))
        )

    between = form.separator or f"{form.end}\n{form.starts[0]}"
    return form.starts[0] + between.join(call(**each["function"]) for each in calls) + form.end


def _parts(*contents: Any) -> list[Message]:
    """Joins contents, each of which is text or a list of parts."""
    lists = ([{"type": "text", "text": x}] if isinstance(x, str) else x for x in contents)
    return [part for each in lists for part in each if part != {"type": "text", "text": ""}]


def _with_calls_as_text(turn: Message, form: CallForm) -> Message:
    if "tool_calls" not in turn:
        return turn
    content = _parts(turn["content"], _written(form, turn["tool_calls"]))
    return turn | {"content": content, "tool_calls": None}


def _with_reasoning_as_text(turn: Message, dialect: Dialect) -> Message:
    """After a call without a block of reasoning, SmolLM3 only ever repeats that call."""
    form, reasoning = dialect.reasoning, turn.get("reasoning_content", "")
    # Some clients do not send it back. With this switch, a model has also learned an empty block.
    if not (form and "tool_calls" in turn and (reasoning or dialect.reads("enable_thinking"))):
        return turn
    return turn | {"content": _parts(f"{form.start}\n{reasoning}\n{form.end}", turn["content"])}


def _with_result_as_text(turn: Message) -> Message:
    if turn["role"] != "tool":
        return turn
    content = _parts("<tool_response>", turn["content"], "</tool_response>")
    return {"role": "user", "content": content, _JOINS: True}


def _without_text_beside_reasoning(turn: Message) -> Message:
    if not {"tool_calls", "reasoning_content"} <= turn.keys():
        return turn
    texts = (part.get("text", "") for part in _parts(turn["reasoning_content"], turn["content"]))
    return turn | {"reasoning_content": "\n".join(texts), "content": ""}


def _one_call_each(turns: list[Message]) -> Iterator[Message]:
    """Divides a reply with several calls, and puts each result after its own call."""
    calls: dict[object, Message] = {}
    for turn in turns:
        if turn["role"] == "tool" and (call := calls.pop(turn.get("tool_call_id"), None)):
            yield call
        elif turn["role"] != "tool":
            yield from calls.values()
            first, *later = turn.get("tool_calls", [None])
            calling = {"role": "assistant", "content": ""}
            calls = {x.get("id", i): calling | {"tool_calls": [x]} for i, x in enumerate(later)}
            turn = turn | {"tool_calls": [first]} if later else turn
        yield turn
    yield from calls.values()


def _with_description(
    turns: list[Message], tools: list[Message], form: CallForm | None
) -> list[Message]:
    has_system = turns[0]["role"] == "system"
    system, *others = turns if has_system else [{"role": "system", "content": ""}, *turns]
    if form and form.tools_field:
        return [system | {form.tools_field: _json([x["function"] for x in tools])}, *others]
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    text = _DESCRIPTION.format(tools=listed, example=_written(HERMES, [_EXAMPLE]))
    return [system | {"content": _parts(system["content"], text)}, *others]


def _shows_system(dialect: Dialect, is_later: bool, last: Message) -> bool:
    if is_later:
        return dialect.shows_later_system
    return dialect.shows_system_after_result if last["role"] == "tool" else dialect.shows_system


def _with_system_shown(dialect: Dialect, turns: list[Message]) -> list[Message]:
    """Gives a system message that would be lost to the first one, or else to the user."""
    kept: list[Message] = []
    for turn in turns:
        if turn["role"] == "system" and not _shows_system(dialect, bool(kept), turns[-1]):
            follows_system = len(kept) == 1 and kept[0]["role"] == "system"
            turn = turn | {"role": "system" if follows_system else "user", _JOINS: True}
        last = kept[-1] if kept else {}
        # Some templates insist that the roles alternate.
        if last.get("role") == turn["role"] and (_JOINS in last or _JOINS in turn):
            last |= {"content": _parts(last["content"], turn["content"]), _JOINS: True}
        else:
            kept.append({**turn})
    return [{name: x for name, x in turn.items() if name != _JOINS} for turn in kept]
