"""Finds the tool calls in a reply, with transformers' parser for the model."""

import json
from typing import Any, NamedTuple

from fewbits.compat.transformers_serving import parse_response, response_template
from fewbits.errors import InputError
from fewbits.runtime.text.detokenizer import decoded


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


class ToolParser:
    """The constructor raises if transformers cannot parse this model's calls."""

    def __init__(self, tokenizer: Any, config: Any, tools: list[dict[str, Any]]) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._template = response_template(tokenizer, config)
        if "tool_calls" not in (self._template or {}).get("fields", ()):
            raise InputError(
                "transformers cannot parse this model's tool calls, since its tokenizer has no "
                "response_template for them"
            )

    def parse(self, prompt: list[int], reply: list[int]) -> tuple[str | None, list[ToolCall]]:
        """Returns the text beside the calls, and the calls. A malformed call stays plain text."""
        before, text = (decoded(self._tokenizer, ids, False) for ids in (prompt, reply))
        try:
            message = parse_response(text, self._template, before, self._tools)
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [ToolCall(str(f["name"]), _as_json(f.get("arguments", {}))) for f in functions]
        except (ValueError, KeyError, TypeError):
            return None, []
        return message.get("content"), calls


def _as_json(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
