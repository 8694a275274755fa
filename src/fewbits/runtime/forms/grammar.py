"""The grammar of a whole reply: its reasoning, and then its answer or its tool calls."""

import json
import re
from collections.abc import Callable

from llguidance import grammar_from, regex_to_lark

from fewbits.runtime.forms.argument_grammar import arguments_grammar
from fewbits.runtime.forms.compiler import refusal
from fewbits.runtime.forms.lark import TEXT, Lark, either, quoted
from fewbits.runtime.forms.layout import Layout
from fewbits.runtime.forms.schemas import json_grammar, require_enforceable
from fewbits.runtime.requests import Settings
from fewbits.utils.files import require_unicode
from fewbits.utils.limits import GBNF_RULES, GRAMMAR_CHARACTERS

_NEWLINES = r"/\n{1,2}/?"
_JSON_LEXEME = re.compile(r'"[^"]*"|[,:] ?|.')


def answer_grammar(settings: Settings) -> str | None:
    """Returns the Lark grammar to which the settings hold an answer, if they do."""
    if settings.json_schema is not None:
        require_enforceable(settings.json_schema, "the JSON schema")
        return f"start: {json_grammar(settings.json_schema)}"
    if settings.regex is not None:
        # Without this option, \d would match the digits of every script.
        pattern = regex_to_lark(_checked(settings.regex, "regex"), "d")
        return f"start: /{pattern}/" if pattern else 'start: ""'
    if settings.grammar is None:
        return None
    text = _checked(settings.grammar, "grammar").removeprefix("\ufeff")
    if text.count("::=") > GBNF_RULES:
        raise refusal("the grammar", f"it has over {GBNF_RULES:,} rules of GBNF; write it in Lark")
    try:
        return grammar_from("grammar", text)
    except ValueError as error:
        raise refusal("the grammar, which has no Lark rule named start,", str(error)) from None


def _checked(text: str, what: str) -> str:
    if len(text) > GRAMMAR_CHARACTERS:
        raise refusal(f"the {what}", f"it has over {GRAMMAR_CHARACTERS:,} characters")
    return require_unicode(text, f"the {what}")


def reply_grammar(layout: Layout, answer: str | None) -> str:
    """Returns what llguidance compiles. The user's grammar keeps its own names and options."""
    lark, form, stage = Lark(layout.tokens), layout.reasoning, layout.stage
    calls, is_free = _Calls(lark, layout) if layout.tools else None, layout.has_free_text
    text = f"{TEXT}?" if answer is None else "@answer"
    if form.answers and stage != "answer":
        # Any number of other messages may come before the last.
        headers = [*form.remarks * is_free, *[form.start] * (stage != "body")]
        others = (
            f"({either(map(lark.literal, headers))} {lark.after(form.end)})*" if headers else ""
        )
        lasts = [f"{either(map(lark.literal, form.answers))} {text}"] * (not layout.must_call)
        body = lark.rule(f"{others} {either([*lasts, *(calls.at_once() if calls else ())])}")
        start = f"{lark.after(form.end)} {body}" if stage == "reasoning" else body
    else:
        called = (calls.after_text() if is_free else calls.at_once()) if calls else []
        start = body = lark.rule(either([*[text] * (not layout.must_call), *called]))
        reasoning = f"{lark.after(form.end)} {quoted('' if is_free else form.gap)} {body}"
        if stage == "reasoning":
            start = reasoning
        elif stage == "start":
            opening = (
                lark.after(form.start, before=r"/[ \n]*/") if is_free else lark.literal(form.start)
            )
            start = f"{opening} {reasoning} | {body}"
    grammars = [{"lark_grammar": lark.source(start)}]
    grammars += [] if answer is None else [{"name": "answer", "lark_grammar": answer}]
    return json.dumps({"grammars": grammars})


class _Calls:
    def __init__(self, lark: Lark, layout: Layout) -> None:
        self._lark, self._layout, form = lark, layout, layout.calls
        self._arguments = {
            name: lark.rule(arguments_grammar(lark, form.arguments, parameters))
            for name, parameters in layout.tools.items()
        }
        heads = ((name, name + middle) for name in layout.tools for middle in form.middles)
        self._call = lark.rule(either(f"{lark.literal(x)} {self._arguments[n]}" for n, x in heads))
        self._start, end = either(map(lark.literal, layout.starts)), lark.literal(form.end)
        if layout.calls_once or form.is_single:
            self._rest = end
        elif form.separator:
            self._rest = f"({lark.literal(form.separator)} {self._call})* {end}"
        else:  # A newline may come before another call, and also before the end of the reply.
            self._rest = f"{end} ({_NEWLINES} {self._start} {self._call} {end})* {_NEWLINES}"
        self._rest = lark.rule(self._rest)

    def at_once(self) -> list[str]:
        layout = self._layout
        if layout.must_call or layout.reasoning.answers:
            return [f"{self._start} {self._call} {self._rest}"]
        # An answer in JSON may start as a call does. The lexer cannot go back, so both must be
        # made of the same lexemes.
        return self._begun(
            self._lark.literal, lambda x: " ".join(map(quoted, _JSON_LEXEME.findall(x)))
        )

    def after_text(self) -> list[str]:
        return self._begun(self._lark.after, lambda x: self._lark.after(x, x))

    def _begun(self, marked: Callable[[str], str], bare: Callable[[str], str]) -> list[str]:
        """Takes the expression of a start that has a marker, and that of any other's trigger."""
        layout, found = self._layout, []
        for start in layout.starts:
            if (triggers := layout.triggers(start))[0] in start:
                found += [f"{marked(start)} {self._call} {self._rest}"]
                continue
            arguments = (x for x in self._arguments.values() for _ in layout.calls.middles)
            for trigger, own in zip(triggers, arguments, strict=True):
                found += [f"{bare(trigger)} {own} {self._rest}"]
        return found
