"""Reads a reply with transformers' parser, where only the tokenizer describes the model's form."""

import json
from typing import Any

from fewbits.compat.transformers_serving import response_parser
from fewbits.runtime.requests import CallPart, Update
from fewbits.runtime.text.detokenizer import StopStrings, decoded

_PREFIX_TOKENS = 1024  # The parser needs the prompt only from the start of the reply's turn.


class TemplateParser:
    """Text and reasoning stream, and a call comes once it is whole. A malformed one stays text."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        tools: list[dict[str, Any]],
        stops: list[str],
        calls_once: bool,
    ) -> None:
        added = tokenizer.added_tokens_decoder.items()
        self.markers = {index: str(token.content) for index, token in added if token.special}
        prefix = decoded(tokenizer, prompt[-_PREFIX_TOKENS:], False)
        self._parser = response_parser(tokenizer.response_template, prefix, tools)
        self._stops, self._calls_once, self._calls = StopStrings(stops), calls_once, 0
        self._unsent, self.is_reasoning = "", False

    @property
    def stop(self) -> str | None:
        return self._stops.found

    def feed(self, text: str, is_last: bool) -> Update:
        self._unsent += text
        update = Update(self._unsent)
        if self._parser:
            try:
                events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
                update = self._read(events)
            except (ValueError, LookupError, TypeError):
                self._parser = None
        self._unsent = self._unsent if self._parser else ""
        shown = self._stops.add(update.text)
        return update._replace(text=shown + self._stops.held * is_last)

    def _read(self, events: list[dict[str, Any]]) -> Update:
        text, reasoning, calls = "", "", list[CallPart]()
        for event in events:
            field, piece = event["field"], event.get("text", "")
            self.is_reasoning = field in ("reasoning_content", "thinking")
            if field == "tool_calls" and event["type"] == "region_close":
                for call in value if isinstance(value := event["value"], list) else [value]:
                    name, given = call["function"]["name"], call["function"].get("arguments", {})
                    if not isinstance(given, str):
                        given = json.dumps(given, ensure_ascii=False)
                    if not (self._calls_once and self._calls + len(calls)):
                        calls.append(CallPart(self._calls + len(calls), str(name), given))
                self._unsent = ""
            elif piece and (self.is_reasoning or field == "content"):
                reasoning += piece if self.is_reasoning else ""
                text += "" if self.is_reasoning else piece
                self._unsent = self._unsent.partition(piece)[2]
        self._calls += len(calls)
        return Update(text, reasoning=reasoning, calls=(*calls,))
