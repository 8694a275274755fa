"""Divides a reply into reasoning, answer and tool calls while it is generated."""

import re
from contextlib import suppress

from fewbits.runtime.forms.argument_parser import ArgumentParser
from fewbits.runtime.forms.layout import Layout
from fewbits.runtime.forms.reader import Reader, Reading
from fewbits.runtime.forms.table import MARKER, TOOL_NAME
from fewbits.runtime.requests import CallPart, Update
from fewbits.runtime.text.detokenizer import StopStrings

_SPACES = re.compile(r"\s*")
# A marker's token is read as a surrogate, which no decoded text holds. So text that only spells
# the marker stays text, as it does for the grammar.
_FIRST_SURROGATE = 0xD800


class FormParser:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._reader, self._stops = layout, Reader(), StopStrings(layout.stops)
        self._signs = {name: chr(_FIRST_SURROGATE + i) for i, name in enumerate(layout.tokens)}
        self.markers = {layout.tokens[name]: sign for name, sign in self._signs.items()}
        # A marker that is out of place shows as it would without this parser.
        self._shown = {
            ord(x): "" if name in layout.hidden else name for name, x in self._signs.items()
        }
        self.is_reasoning = layout.stage == "reasoning"
        self._update, self._calls, self._reading = Update(), 0, self._reply()

    @property
    def stop(self) -> str | None:
        return self._stops.found

    def feed(self, text: str, is_last: bool) -> Update:
        self._reader.text += text
        self._reader.has_ended = is_last
        with suppress(EOFError):
            next(self._reading, None)
        if is_last:
            self._release()
        update, self._update = self._update, Update()
        return update

    def _marked(self, text: str) -> str:
        return MARKER.sub(lambda found: self._signs.get(found[0], found[0]), text)

    def _reply(self) -> Reading[None]:
        layout, reader, form = self._layout, self._reader, self._layout.reasoning
        start, end = self._marked(form.start), self._marked(form.end)
        starts = [*map(self._marked, layout.starts)]
        skipped = " \n" if layout.has_free_text else ""
        has_reasoned = layout.stage == "reasoning" or bool(
            layout.stage == "start" and (yield from reader.accept([start], skipped))
        )
        if has_reasoned:
            yield from self._reasoning(end)
        if form.answers and layout.stage != "answer":
            yield from self._messages(start, end, starts)
        else:
            if layout.has_free_text and layout.stage != "answer" and (has_reasoned or layout.tools):
                yield from reader.span(_SPACES)
            elif has_reasoned:
                yield from reader.accept([form.gap])
            triggers = [self._marked(x) for each in layout.starts for x in layout.triggers(each)]
            if layout.has_free_text:
                yield from reader.until(triggers, self._add_text, strips=bool(triggers))
            elif not layout.must_call and not (yield from reader.ahead(triggers)):
                yield from reader.until([], self._add_text)
        yield from self._tool_calls(starts)

    def _reasoning(self, end: str) -> Reading[None]:
        self.is_reasoning = True
        yield from self._reader.span(_SPACES)
        yield from self._reader.until([end], self._add_reasoning, strips=True)
        self.is_reasoning = False
        yield from self._reader.accept([end])

    def _messages(self, start: str, end: str, starts: list[str]) -> Reading[None]:
        """Reads parts that each have a header, until a call follows."""
        reader, form = self._reader, self._layout.reasoning
        headers = [start, *map(self._marked, (*form.answers, *form.remarks))]
        while (header := (yield from reader.ahead([*headers, *starts]))) not in starts:
            yield from reader.accept(headers)
            if header == start:
                yield from self._reasoning(end)
            else:
                yield from reader.until(
                    [] if self._layout.is_answer_held else [end], self._add_text
                )
                yield from reader.accept([end])

    def _tool_calls(self, starts: list[str]) -> Reading[None]:
        reader, form = self._reader, self._layout.calls
        arguments = ArgumentParser(reader, form.arguments, self._marked, self._add_arguments)
        self._release()
        while (yield from reader.accept(starts, "\n")) and self.stop is None:
            name = yield from reader.span(TOOL_NAME)
            yield from reader.peek()  # The name may have been cut short.
            self._update = self._update._replace(
                calls=(*self._update.calls, CallPart(self._calls, name, ""))
            )
            self._calls += 1
            if (yield from reader.accept([*map(self._marked, form.middles)])) is None:
                return
            yield from arguments.read(self._layout.tools[name])
            if form.separator:
                starts = [self._marked(form.separator)]
            else:
                yield from reader.accept([self._marked(form.end)])

    def _add_reasoning(self, text: str) -> None:
        self._update = self._update._replace(
            reasoning=self._update.reasoning + text.translate(self._shown)
        )

    def _add_text(self, text: str) -> None:
        if self.stop is None:
            shown = self._stops.add(text.translate(self._shown))
            self._update = self._update._replace(text=self._update.text + shown)

    def _release(self) -> None:
        """Shows the text that was held back because it might have begun a stop string."""
        held, self._stops.held = self._stops.held, ""
        self._update = self._update._replace(text=self._update.text + held)

    def _add_arguments(self, text: str) -> None:
        if text:
            *earlier, last = self._update.calls or [CallPart(self._calls - 1, None, "")]
            last = last._replace(arguments=last.arguments + text)
            self._update = self._update._replace(calls=(*earlier, last))
