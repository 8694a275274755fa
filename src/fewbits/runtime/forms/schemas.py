"""JSON schemas: which of them llguidance can enforce, and what they allow."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from types import NoneType
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from fewbits.runtime.forms.compiler import LIMITS, SchemaError, on_deep_stack, refusal
from fewbits.utils.limits import SCHEMA_OBJECTS

Schema = dict[str, Any]

# With one way to write the separators, more tokens are forced, and a reply cannot run on in spaces.
# This also replaces any options of the schema's own, which could turn enforcement off.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_ANY_ESCAPE = {"json_allow_general_unicode_escapes": True}
_NO_UNICODE_ESCAPE = {"json_allowed_escapes": 'nrbtf\\"'}
_HOLD_ONE = "items", "additionalItems", "additionalProperties"
_HOLD_LISTS = "items", "prefixItems", "anyOf", "oneOf", "allOf"
_HOLD_MAPS = "properties", "patternProperties", "$defs", "definitions"
_NUMBERS = "const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_KEYWORDS = {*_HOLD_ONE, *_HOLD_LISTS, *_HOLD_MAPS[:2], *_NUMBERS, "$ref", "type", "required"}
_KEYWORDS |= {"pattern", "format", "multipleOf"}
_KEYWORDS |= {f"{x}{what}" for x in ("min", "max") for what in ("Length", "Items", "Properties")}
# llguidance's messages name the keyword, but for those that hold one of these phrases.
_MEANT = {"regex parse": "pattern", "Pointer": "$ref", "Resource": "$ref", "is empty": "enum"}
_MEANT |= {"patternProperty": "patternProperties", "min/max": "minProperties or maxProperties"}
_MEANT |= {"$dynamicAnchor": "itself, or a meta-schema that a $ref names"}
_LARGEST_EXACT = 2**53  # llguidance holds numbers as float64.
_LIMITS_OF_TYPES = -(2**63), 2**63 - 1, 2**64 - 1  # It keeps these, as it clamps to 64 bits.
_TYPES: dict[str, list[type]] = {"null": [NoneType], "boolean": [bool], "string": [str]}
_TYPES |= {"integer": [int], "number": [int, float], "array": [list], "object": [dict]}
_ROOT = "#/$defs/tool"
_MOST_FOLLOWED = 64  # references, in looking for the alternatives of one value


def json_grammar(schema: Any) -> str:
    """Returns a schema as an expression of a Lark grammar."""
    whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
    # With an escape, a further key could repeat a listed one, and replace its checked value.
    can_repeat = any(map(_has_known_and_other_keys, _parts(whole)))
    style = _STYLE | (_NO_UNICODE_ESCAPE if can_repeat else _ANY_ESCAPE)
    return f"%json {json.dumps(whole | {'x-guidance': style})}"


def _has_known_and_other_keys(schema: Schema) -> bool:
    is_open = schema.get("additionalProperties") is not False
    has_listed = bool(schema.get("properties") or schema.get("required"))
    return (is_open and has_listed) or "patternProperties" in schema


def require_enforceable(schema: Any, what: str) -> None:
    """Raises unless every text that the schema's grammar allows is a valid instance."""
    try:
        grammar = f"start: {json_grammar(schema)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"{what} is not JSON: {error}") from None
    if grammar.count("{") > SCHEMA_OBJECTS:
        raise refusal(what, f"it has over {SCHEMA_OBJECTS:,} objects")
    if fault := on_deep_stack(lambda: LLMatcher.validate_grammar(grammar, limits=LIMITS)):
        reason = str(refusal(what, fault))
        meant = next((f" (in {x})" for phrase, x in _MEANT.items() if phrase in reason), "")
        raise SchemaError(reason + meant)
    for each in _parts(schema):
        for name in _NUMBERS:
            is_limit = name in ("minimum", "maximum") and each.get(name) in _LIMITS_OF_TYPES
            if _has_inexact_integer(each.get(name)) and not is_limit:
                raise refusal(what, f"{name} holds an integer beyond 2^53")
        # A grammar cannot keep a model from writing one key twice.
        if isinstance(least := each.get("minProperties"), int | float):
            required = each.get("required")
            if least > 1 + (len(required) if isinstance(required, list) else 0):
                raise refusal(what, "minProperties may ask for one more than the required ones")


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST_EXACT


def _parts(schema: Any) -> Iterator[Schema]:
    """Yields a schema, and all that are nested in it."""
    if not isinstance(schema, dict):
        return
    yield schema
    for name, value in schema.items():
        if name in _HOLD_MAPS and isinstance(value, dict):
            inner = [*value.values()]
        elif name in _HOLD_LISTS and isinstance(value, list):
            inner = value
        else:
            inner = [value] * (name in _HOLD_ONE)
        for each in inner:
            yield from _parts(each)


class Parameters:
    """A tool's schema, taken apart for the forms that do not write arguments as JSON.

    is_held: whether the grammar holds a call to the schema, or only to the form's syntax.
    """

    def __init__(self, schema: Schema, is_held: bool) -> None:
        self.is_held, self.schema = is_held, schema
        # A part of it becomes a schema of its own, which then holds the whole among its $defs.
        self._moved = json.loads(json.dumps(schema))
        for each in _parts(self._moved):
            if isinstance(target := each.get("$ref"), str) and target[:2] in ("#", "#/"):
                each["$ref"] = _ROOT + target[1:]
        self._document = {"$defs": {"tool": self._moved}}
        choices = self.alternatives(self._moved)
        self.top = choices[0] if len(choices) == 1 else {"anyOf": choices}

    def json_grammar(self, part: Any) -> str:
        has_references = any("$ref" in each for each in _parts(part))
        return json_grammar(self._document | {"allOf": [part]} if has_references else part)

    def alternatives(self, schema: Any, seen: set[str] | None = None) -> list[Schema]:
        """Returns schemas without annotations, of which a value must match one."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        own = {name: value for name, value in schema.items() if name in _KEYWORDS}
        seen = set() if seen is None else seen
        if own.keys() == {"$ref"} and (target := str(own["$ref"])).startswith(_ROOT):
            if target in seen or len(seen) == _MOST_FOLLOWED:
                return [] if target in seen else [own]
            seen.add(target)
            with suppress(LookupError, TypeError, ValueError):
                return self.alternatives(reduce(_step, target.split("/")[1:], self._document), seen)
        if own.keys() == {"anyOf"} and isinstance(own["anyOf"], list):
            return [each for part in own["anyOf"] for each in self.alternatives(part, seen)]
        if isinstance(own.get("type"), list) and own.keys().isdisjoint(("enum", "const")):
            return [own | {"type": kind} for kind in own["type"]]
        return [own]

    def of(self, key: str) -> Any:
        """Returns the schema of an argument."""
        return property_of(self.top, key)

    def bare_text(self, schema: Any) -> Callable[[Any], bool] | None:
        """Says how a value between tags is read. None means that it is always JSON.

        Otherwise it is a string as it stands, unless it is JSON that passes the returned test.
        """
        choices = self.alternatives(schema)
        others = [each for each in choices if not is_text(each) and words_of(each) is None]
        kinds = {kind for each in others for kind in self._kinds(each)}
        if self.is_held:
            # Whatever the grammar lets the model write must be valid however it is read.
            is_free = {} in choices or {"type": "string"} in choices
            words = [word for each in choices for word in words_of(each) or ()]
            is_plain = all(x.keys() <= {"type"} for x in others) and not any(
                "<" in x for x in words
            )
            if not (is_plain and (is_free or (others != choices and kinds <= {bool, NoneType}))):
                return None
        elif others == choices and str not in kinds:
            return lambda _: True  # The model may break the schema, and still means JSON.
        kinds -= {str}
        return (lambda value: type(value) in kinds) if kinds else is_never_json

    def _kinds(self, schema: Schema, depth: int = 0) -> set[type]:
        """Returns the types that a schema's values may have, or more."""
        if isinstance(
            listed := [schema["const"]] if "const" in schema else schema.get("enum"), list
        ):
            return {*map(type, listed)}
        if isinstance(kind := schema.get("type"), str) and kind in _TYPES:
            return {*_TYPES[kind]}
        parts = next((x for name in _HOLD_LISTS[2:] if isinstance(x := schema.get(name), list)), [])
        choices = [each for part in parts[: 16 * (depth < 2)] for each in self.alternatives(part)]
        if choices:
            return {kind for each in choices for kind in self._kinds(each, depth + 1)}
        is_string = not schema.keys().isdisjoint(("pattern", "format", "minLength", "maxLength"))
        return {str} if is_string else {kind for each in _TYPES.values() for kind in each}


def is_never_json(_: Any) -> bool:
    return False


def is_text(schema: Schema) -> bool:
    """Tells whether a schema allows strings alone, and asks no more of them than a length."""
    return schema.get("type") == "string" and schema.keys() <= {"type", "minLength", "maxLength"}


def _step(node: Any, name: str) -> Any:
    name = unquote(name).replace("~1", "/").replace("~0", "~")
    return node[int(name) if isinstance(node, list) else name]


def property_of(schema: Schema, key: str) -> Any:
    listed = schema.get("properties")
    is_listed = isinstance(listed, dict) and key in listed
    return schema["properties"][key] if is_listed else schema.get("additionalProperties", True)


def words_of(schema: Schema) -> list[str] | None:
    """Returns the strings that a schema lists, if it allows nothing else."""
    if schema.get("type", "string") != "string" or len(schema.keys() - {"type"}) != 1:
        return None
    words = [schema["const"]] if "const" in schema else schema.get("enum")
    return words if isinstance(words, list) and all(isinstance(x, str) for x in words) else None
