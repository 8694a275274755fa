"""Checks a request's tools, and decides how far the grammar holds a call to each of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fewbits.errors import InputError
from fewbits.runtime.forms.argument_grammar import require_writable
from fewbits.runtime.forms.compiler import SchemaError
from fewbits.runtime.forms.schemas import Parameters, require_enforceable
from fewbits.runtime.forms.table import TOOL_NAME, CallForm
from fewbits.runtime.text.chat_template import Message

_LONGEST_NAME = 256


class ToolChoice(NamedTuple):
    mode: str  # "auto", "none" or "required"
    allowed: Sequence[str] | None = None  # the names of the tools that may be called, if not all
    is_named: bool = False  # whether one tool is to be called once


def as_tool_choice(given: Any) -> ToolChoice:
    """Reads a mode, a tool's name, or an object of either of OpenAI's protocols."""
    match given:
        case "auto" | "none" | "required":
            return ToolChoice(given)
        case {"allowed_tools": some}:
            return as_tool_choice(some)
        case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
            return ToolChoice(mode, [*map(_name_of, tools)])
    return ToolChoice("required", [_name_of(given)], True)


def _name_of(tool: Any) -> str:
    match tool:
        case str(name) | {"name": str(name)} | {"function": {"name": str(name)}}:
            return name
    raise InputError("tool_choice must be auto, none, required, a tool, or allowed_tools")


def checked_tools(tools: Sequence[Message]) -> list[Message]:
    """Returns the tools with a description and parameters each, which some templates insist on."""
    found: dict[str, Message] = {}
    for tool in tools:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
            raise InputError('a tool is {"type": "function", "function": {"name": ..., ...}}')
        if not (0 < len(name) <= _LONGEST_NAME and TOOL_NAME.fullmatch(name)):
            raise InputError(
                f"the tool name {name!r:.200} must have 1 to {_LONGEST_NAME} characters, with no "
                "space, quote or bracket"
            )
        if name in found:
            raise InputError(f"two tools have the name {name!r}")
        given = {key: value for key, value in function.items() if value is not None}
        usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
        schema = (function := {"name": name, **usual, **given})["parameters"]
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise InputError(f"the parameters of the tool {name!r} must be the schema of an object")
        found[name] = {"type": "function", "function": function}
    return [*found.values()]


def callable_tools(
    tools: list[Message], allowed: Sequence[str] | None, form: CallForm, holds_all: bool
) -> dict[str, Parameters]:
    """holds_all: whether even a tool that is not strict is held to its schema, where it can be.

    A grammar fixes the order of the arguments, so a model that knows its form is better left free.
    """
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if tools and (unknown := [name for name in allowed or () if name not in functions]):
        raise InputError(f"tool_choice names {unknown[0]!r:.200}, which is not among the tools")
    found = {}
    for name, function in functions.items():
        if allowed is not None and name not in allowed:
            continue
        is_strict, what = bool(function.get("strict")), f"the schema of the strict tool {name!r}"
        parameters = Parameters(function["parameters"], is_strict or holds_all)
        try:
            if parameters.is_held:
                require_enforceable(parameters.schema, what)
            if parameters.is_held and form.arguments:
                require_writable(parameters, what)
        except SchemaError:
            if is_strict:
                raise
            parameters.is_held = False
        found[name] = parameters
    return found
