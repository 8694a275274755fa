"""Turns a call's arguments into JSON while they arrive. The grammar has made them well formed."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from fewbits.runtime.forms.lark import through_marker
from fewbits.runtime.forms.reader import Reader, Reading
from fewbits.runtime.forms.schemas import Parameters, is_never_json
from fewbits.runtime.forms.table import Bracketed, Tagged

_WORD = re.compile(r"""[^\s"'<\[\](){},:=\ud800-\udfff]*""")  # a number, a constant or a bare key
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_PUNCTUATION = str.maketrans("()=", "{}:")


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


class ArgumentParser:
    """marked: Writes a part of a form as the reader sees it."""

    def __init__(
        self,
        reader: Reader,
        form: Tagged | Bracketed | None,
        marked: Callable[[str], str],
        emit: Callable[[str], None],
    ) -> None:
        self._reader, self._form, self._marked, self._emit = reader, form, marked, emit
        self._quote = marked(form.quote) if isinstance(form, Bracketed) else ""

    def read(self, parameters: Parameters) -> Reading[None]:
        if not isinstance(form := self._form, Tagged):
            return (yield from self._value())
        reader, separator = self._reader, ""
        before, after, end = map(self._marked, form)
        self._emit("{")
        while (yield from reader.accept([before])):
            pieces: list[str] = []
            yield from reader.until([after], pieces.append)
            yield from reader.accept([after])
            self._emit(f'{separator}"{_escaped(key := "".join(pieces))}": ')
            yield from self._tagged_value(parameters.bare_text(parameters.of(key)), form)
            if not (yield from reader.accept([end, end.lstrip()])):
                raise EOFError
            separator = ", "
        if not before.startswith(reader.text):  # A call that was cut short must not look whole.
            self._emit("}")

    def _tagged_value(
        self, is_meant: Callable[[object], bool] | None, form: Tagged
    ) -> Reading[None]:
        end = self._marked(through_marker(form.after_value))
        if is_meant is None:
            yield from self._value()
        elif is_meant is is_never_json:
            yield from self._bare_string([end, end.lstrip()])
        else:
            pieces: list[str] = []
            yield from self._reader.until([end, end.lstrip()], pieces.append)
            written = f'"{_escaped(text := "".join(pieces))}"'
            with suppress(ValueError, RecursionError):
                value = json.loads(_PYTHON.get(text.strip(), text), parse_constant=_refuse)
                if is_meant(value):
                    written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            self._emit(written)

    def _bare_string(self, ends: list[str]) -> Reading[None]:
        self._emit('"')
        yield from self._reader.until(ends, lambda text: self._emit(_escaped(text)))
        self._emit('"')

    def _value(self) -> Reading[None]:
        """Reads one value in JSON, Python's notation or Gemma's, which do not contradict."""
        reader, depth = self._reader, 0
        while True:
            if self._quote and (yield from reader.accept([self._quote])):
                yield from self._bare_string([self._quote])
                yield from reader.accept([self._quote])
            elif word := (yield from reader.span(_WORD)):
                is_key = (yield from reader.peek()) in ":="
                self._emit(f'"{_escaped(word)}"' if is_key else _PYTHON.get(word, word))
            elif (character := (yield from reader.take())) in "\"'":
                yield from self._quoted_string(character)
            else:
                depth += (character in "[{(") - (character in "]})")
                self._emit(character.translate(_PUNCTUATION))
            if not depth:
                return

    def _quoted_string(self, quote: str) -> Reading[None]:
        reader = self._reader
        self._emit('"')
        while (yield from reader.until([quote, "\\"], lambda x: self._emit(_escaped(x)))) != quote:
            yield from reader.take()
            self._emit("'" if (escaped := (yield from reader.take())) == "'" else f"\\{escaped}")
        yield from reader.take()
        self._emit('"')
