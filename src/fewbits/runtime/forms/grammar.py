"""The grammar of a whole reply: its reasoning, and then its answer or its tool calls."""

import json

from llguidance import grammar_from, regex_to_lark

from fewbits.runtime.forms.argument_grammar import arguments_grammar
from fewbits.runtime.forms.compiler import refusal
from fewbits.runtime.forms.lark import TEXT, Lark, either
from fewbits.runtime.forms.layout import Layout
from fewbits.runtime.forms.schemas import json_grammar, require_enforceable
from fewbits.runtime.requests import Settings
from fewbits.utils.files import require_unicode
from fewbits.utils.limits import GBNF_RULES, GRAMMAR_CHARACTERS


def answer_grammar(settings: Settings) -> str | None:
    """Returns the Lark grammar to which the settings hold an answer, if they do."""
    if settings.json_schema is not None:
        require_enforceable(settings.json_schema, "the JSON schema")
        return f"start: {json_grammar(settings.json_schema)}"
    if settings.regex is not None:
        return (
            f"start: /{regex_to_lark(_checked(settings.regex, 'regex'), 'd')}/"
            if settings.regex
            else 'start: ""'
        )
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
    lark, form = Lark(layout.tokens), layout.reasoning
    is_free = layout.has_free_text
    text = f"{TEXT}?" if answer is None else "@answer"
    has_headers = bool(form.answers) and layout.stage != "answer"
    header = either(map(lark.literal, form.answers)) if has_headers else ""
    bodies = [] if layout.must_call else [f"{header} {text}"]
    if layout.tools:
        calls = _Calls(lark, layout)
        if is_free and not form.answers:
            bodies += calls.after_text()
        else:
            bodies += [calls.at_once()]
        if is_free and form.remarks:
            remark = either(map(lark.literal, form.remarks)) if has_headers else ""
            bodies += [f"{remark} {lark.after(form.end)} {calls.at_once()}"]
    start = body = lark.rule(either(bodies))
    gap = "" if is_free or form.answers else r"/\n{1,2}/?"
    reasoning = f"{lark.after(form.end)} {gap} {body}"
    if layout.stage == "reasoning":
        start = reasoning
    elif layout.stage == "start":
        is_lazy = is_free and not form.answers
        opening = (
            lark.after(form.start, before=r"/[ \n]*/") if is_lazy else lark.literal(form.start)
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
        more = "" if layout.calls_once or form.between is None else lark.literal(form.between)
        self._rest = lark.rule(f"{more and f'({more} {self._call})*'} {lark.literal(form.end)}")

    def at_once(self) -> str:
        return f"{either(map(self._lark.literal, self._layout.starts))} {self._call} {self._rest}"

    def after_text(self) -> list[str]:
        lark, layout, found = self._lark, self._layout, []
        for start in layout.starts:
            if (triggers := layout.triggers(start))[0] in start:
                found += [f"{lark.after(start)} {self._call} {self._rest}"]
                continue
            arguments = (x for x in self._arguments.values() for _ in layout.calls.middles)
            for trigger, own in zip(triggers, arguments, strict=True):
                found += [f"{lark.after(trigger, trigger)} {own} {self._rest}"]
        return found
