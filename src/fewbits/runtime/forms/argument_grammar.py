"""The grammar of a call's arguments, in each form.

Where a form writes a value in a way of its own, that is allowed if the schema asks no more than a
type, a length or a list of strings. Any other value is written as JSON, which the parser reads in
every form.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from fewbits.runtime.forms.compiler import refusal
from fewbits.runtime.forms.lark import Lark, either, quoted
from fewbits.runtime.forms.schemas import (
    Parameters,
    Schema,
    is_text,
    json_grammar,
    property_of,
    words_of,
)
from fewbits.runtime.forms.table import Bracketed, Tagged

_OBJECT = {"type", "properties", "required", "additionalProperties"}
_BARE_KEY, _TAGGED_KEY = r"[\w$.@-]+", r"[^<>\n]+"
_CONSTANTS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_DEEPEST = 32  # Values that are nested further are written as JSON.
_ANY_TYPE = "string", "number", "boolean", "null", "array", "object"


def _python_string(quote: str, least: int, most: int | None) -> str:
    escape = r"""\\(["'\\\/bfnrt]|u([0-9a-cA-Ce-fE-F][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})"""
    return rf"/{quote}([^{quote}\\]|{escape}){{{least},{'' if most is None else most}}}{quote}/"


def _lengths(schema: Schema) -> tuple[int, int | None]:
    return int(schema.get("minLength", 0)), (most := schema.get("maxLength")) and int(most)


def _constants_of(schema: Schema) -> tuple[str, ...]:
    return _CONSTANTS.get(str(schema.get("type")), ()) if schema.keys() == {"type"} else ()


def require_writable(parameters: Parameters, what: str) -> None:
    """Raises unless a form without JSON's braces can hold the arguments to their schema."""
    if others := sorted(parameters.top.keys() - _OBJECT):
        raise refusal(what, f"this model's calls take {', '.join(others)} only within a property")
    for key in *parameters.top.get("properties", ()), *parameters.top.get("required", ()):
        if not re.fullmatch(_TAGGED_KEY, key):
            raise refusal(what, f"this model's calls cannot name the property {key!r}")


def arguments_grammar(lark: Lark, form: Tagged | Bracketed | None, given: Parameters) -> str:
    parameters = given if given.is_held else Parameters({}, False)
    if form is None:
        # A tool takes no argument that it does not list, though its schema seldom says so.
        top, schema = parameters.top, parameters.schema | {"type": "object"}
        unlisted = {*top.get("required", ())} - {*top.get("properties", ())}
        is_plain = top.keys() <= _OBJECT and not unlisted
        closed = {"additionalProperties": False} if is_plain and "properties" in schema else {}
        return json_grammar(closed | schema)
    writer = _Writer(lark, form, parameters)
    if isinstance(form, Tagged):
        return writer.members(parameters.top, writer.tagged, "")
    return writer.bracketed(parameters.top, form.brackets, form.assignment)


class _Writer:
    def __init__(self, lark: Lark, form: Tagged | Bracketed, parameters: Parameters) -> None:
        self._lark, self._parameters, self._depth = lark, parameters, 0
        self._form: Any = form
        self._quote = form.quote if isinstance(form, Bracketed) else ""

    def members(self, schema: Schema, member: Callable[[str | None, Any], str], comma: str) -> str:
        """Returns an object's properties in their order, or any properties if it lists none."""
        required, lark = schema.get("required", ()), self._lark
        keys = [*dict.fromkeys([*schema.get("properties", ()), *required])]
        keys = [key for key in keys if self._parameters.alternatives(property_of(schema, key))]
        if not keys:
            if (other := schema.get("additionalProperties", "properties" not in schema)) is False:
                return '""'
            one = lark.rule(member(None, other))
            return f"({one} ({comma} {one})*)?"
        # Gemma's template sorts the keys, so its models write them so.
        first = later = '""'
        for key in reversed(sorted(keys, key=str.lower) if self._quote else keys):
            one = lark.rule(member(key, property_of(schema, key)))
            if key in required:
                first, later = lark.rule(f"{one} {later}"), lark.rule(f"{comma} {one} {later}")
            else:
                first = lark.rule(f"{one} {later} | {first}")
                later = lark.rule(f"({comma} {one})? {later}")
        return first

    def tagged(self, key: str | None, schema: Any) -> str:
        lark, (before, after, end) = self._lark, self._form
        head = f"{lark.literal(before)} /{_TAGGED_KEY}/ {lark.literal(after)}"
        head = head if key is None else lark.literal(before, key, after)
        choices, is_bare = self._parameters.alternatives(schema), self._parameters.bare_text(schema)
        if is_bare and ({} in choices or {"type": "string"} in choices):
            return f"{head} {lark.after(end)}"
        values: list[str] = []
        for each in choices:
            if words := (words_of(each) if is_bare else None) or _constants_of(each):
                # A word and its tag are one lexeme, as the lexer cannot go back to a shorter word.
                values += (lark.literal("", word, end) for word in words)
            elif is_bare:
                values += [self._text_before(end, each)]
            else:
                values += [f"{self._parameters.json_grammar(each)} {lark.literal(end)}"]
        return f"{head} {either(values)}"

    def _text_before(self, end: str, schema: Schema) -> str:
        is_free = (lengths := _lengths(schema)) == (0, None)
        return self._lark.after(end) if is_free else self._lark.sized(end, *lengths)

    def bracketed(self, schema: Schema, brackets: str, assignment: str) -> str:
        def member(key: str | None, value: Any) -> str:
            if key is None:
                head = f"(/{_BARE_KEY}/ | {self._string({})}) {quoted(assignment)}"
            else:
                is_bare = re.fullmatch(_BARE_KEY, key) and (self._quote or brackets == "()")
                head = quoted((key if is_bare else json.dumps(key)) + assignment)
            return f"{head} {self._value(value)}"

        opening, closing = map(quoted, brackets)
        return f"{opening} {self.members(schema, member, quoted(self._form.comma))} {closing}"

    def _string(self, schema: Schema) -> str:
        if self._quote:
            return f"{self._lark.literal(self._quote)} {self._text_before(self._quote, schema)}"
        return either(_python_string(quote, *_lengths(schema)) for quote in "\"'")

    def _value(self, schema: Any) -> str:
        # A rule gets its name before its body, so that a schema may refer to itself.
        choices = self._parameters.alternatives(schema)
        whole = self._parameters.schema if "$ref" in json.dumps(choices) else None
        name, is_new = self._lark.name(json.dumps([choices, whole and id(whole)]))
        if is_new:
            choices = [{"type": kind} for kind in _ANY_TYPE] if {} in choices else choices
            self._depth += 1
            write = self._alternative if self._depth < _DEEPEST else self._parameters.json_grammar
            self._lark.define(name, either(map(write, choices)))
            self._depth -= 1
        return name

    def _alternative(self, schema: Schema) -> str:
        kind, keywords, quote = schema.get("type"), schema.keys() - {"type"}, self._quote
        if (words := words_of(schema)) and not (quote and any(quote in x for x in words)):
            if quote:
                return either(self._lark.literal(quote, x, quote) for x in words)
            single = (f"'{x}'" for x in words if re.fullmatch(r"[\w ./-]*", x))
            return either(
                map(quoted, [*(json.dumps(x, ensure_ascii=False) for x in words), *single])
            )
        if is_text(schema):
            return self._string(schema)
        if constants := _constants_of(schema):
            return either(map(quoted, constants))
        items = schema.get("items", True)
        if kind == "array" and keywords <= {"items"} and (items is True or isinstance(items, dict)):
            item = self._value(items)
            return f'"[" ({item} ({quoted(self._form.comma)} {item})*)? "]"'
        required = (property_of(schema, key) for key in schema.get("required", ()))
        if (
            kind == "object"
            and keywords <= _OBJECT
            and all(map(self._parameters.alternatives, required))
        ):
            return self.bracketed(schema, "{}", ":" if self._quote else ": ")
        return self._parameters.json_grammar(schema)
