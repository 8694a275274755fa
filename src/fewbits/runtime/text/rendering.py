"""Renders a chat template as transformers does, without importing that library.

A template comes with a model and is not trusted, so it runs in Jinja's sandbox on plain data.
"""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_REASONING = "reasoning_content", "thinking", "reasoning"  # the fields for it, by precedence


class _Generation(Extension):
    """The tag with which a template marks replies for training. Here it only writes its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


class _Namespace(Namespace):
    """Refuses private names, with which a template could pose as one of Python's own objects."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        Namespace.__setitem__(self, name, value)


def _dictionary(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Stands for the class `dict`, whose unbound methods would get round the sandbox."""
    return dict(*args, **kwargs)


vars(_dictionary)["fromkeys"] = dict.fromkeys


def _fail(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's own filter, which escapes HTML."""
    layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {
        "raise_exception": _fail,
        "strftime_now": lambda format: datetime.now().strftime(format),
        "dict": _dictionary,
        "namespace": _Namespace,
    }
    return sandbox.from_string(source)


def _as_seen(message: dict[str, Any]) -> dict[str, Any]:
    """Drops empty fields, and gives a reply's reasoning both names that templates read it by."""
    given = {name: value for name, value in message.items() if value is not None}
    for name in filter(given.__contains__, _REASONING):
        return {"thinking": given[name]} | given | {"reasoning_content": given[name]}
    return given


def render(
    template: str | dict[str, str], messages: list[dict[str, Any]], /, **variables: Any
) -> str:
    """template: one template, or several by name. All other arguments are JSON values."""
    if isinstance(template, dict):
        name = "default"
        if variables.get("tools") is not None and "tool_use" in template:
            name = "tool_use"
        if name not in template:
            raise ValueError(f"it has the templates {', '.join(sorted(template))}, and no default")
        template = template[name]
    if not messages:
        raise ValueError("there are no messages")
    defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
    return _compiled(template).render(defaults | variables, messages=[*map(_as_seen, messages)])
