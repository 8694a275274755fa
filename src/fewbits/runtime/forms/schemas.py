"""JSON schemas: which of them llguidance can enforce, and what they allow."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from fewbits.runtime.forms.compiler import LIMITS, SchemaError, on_deep_stack, refusal
from fewbits.utils.limits import SCHEMA_OBJECTS

Schema = dict[str, Any]

# With one way to write the separators, more tokens are forced, and a reply cannot run on in spaces.
# This also replaces any options of the schema's own, which could turn enforcement off.
_STYLE = {
    "x-guidance": {
        "item_separator": ", ",
        "key_separator": ": ",
        "whitespace_flexible": False,
        "json_allow_general_unicode_escapes": True,
    }
}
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
_ROOT = "#/$defs/tool"
_MOST_FOLLOWED = 64  # references, in looking for the alternatives of one value


def json_grammar(schema: Any) -> str:
    """Returns a schema as an expression of a Lark grammar."""
    whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return f"%json {json.dumps(whole | _STYLE)}"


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
        others = [x for x in choices if x != {"type": "string"} and words_of(x) is None]
        kinds = [x.get("type") for x in others]
        if self.is_held:
            if len(others) == len(choices) and {} not in others:
                return None
            if any(x.keys() - {"type"} for x in others):
                return None
        elif others:
            kinds = [x for x in kinds if x != "string"]
            # A model may break a schema that it is not held to, and its meaning is then still JSON.
            if len(kinds) == len(choices) and all(isinstance(x, str) for x in kinds):
                return lambda _: True
        if not kinds:
            return is_never_json
        return lambda value: not isinstance(value, str) and any(_is_a(value, x) for x in kinds)


def is_never_json(_: Any) -> bool:
    return False


def _is_a(value: Any, kind: Any) -> bool:
    types: dict[str, list[type]] = {
        "null": [type(None)],
        "boolean": [bool],
        "integer": [int],
        "number": [int, float],
    }
    types |= {"array": [list], "object": [dict]}
    return not isinstance(kind, str) or type(value) in types.get(kind, ())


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
