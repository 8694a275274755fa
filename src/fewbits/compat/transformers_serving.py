"""transformers' streaming parser of replies, which a tokenizer's `response_template` drives."""

from typing import Any


def response_parser(template: dict[str, Any], prefix: str, tools: list[Any]) -> Any:
    from transformers.utils.chat_parsing import ResponseParser  # This import is slow.

    return ResponseParser(template, prefix, tools=tools)
