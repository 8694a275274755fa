"""The forms in which models write tool calls and reasoning. A new form is a new entry here.

A marker, such as <tool_call>, stands for the token of that name if the tokenizer has one, and
otherwise for its text.
"""

import re
from typing import NamedTuple

MARKER = re.compile(r"""</?[\w|:/"]+>|\[/?[A-Z_]+\]""")
TOOL_NAME = re.compile(r"""[^\s\x00-\x1f"\\<>(){}\[\]\ud800-\udfff]*""")  # No form goes on so.


class Tagged(NamedTuple):
    """Arguments that each have their own tags. A string stands between them without quotes."""

    before_key: str
    after_key: str
    after_value: str


class Bracketed(NamedTuple):
    """Arguments that are written nearly as JSON is, but with bare keys."""

    brackets: str
    assignment: str
    comma: str
    # This quote is never escaped, and nested objects have bare keys too. Without it, values are
    # written as in Python.
    quote: str = ""


class CallForm(NamedTuple):
    """A call is: start, name, middle, arguments, end. Several follow one another, or are a list.

    Of several starts or middles, a model may write any. The first is the usual one.
    """

    name: str
    starts: tuple[str, ...]
    middles: tuple[str, ...]
    end: str
    arguments: Tagged | Bracketed | None = None  # None is JSON.
    separator: str | None = None  # In a list, this comes between arguments and the next name.
    is_single: bool = False  # whether a reply holds only one call
    sign: str | None = None  # What a template holds, if it does not write whole calls itself.
    tools_field: str | None = None  # The template reads the tools from this system message's field.


_NAME, _ARGUMENTS = '{"name": "', ('", "arguments": ',)
_LISTED = f"}}, {_NAME}"

# Qwen 2.5 and 3, SmolLM3, Granite 4, and every model that has no form of its own.
HERMES = CallForm(
    "Hermes", (f"<tool_call>\n{_NAME}",), _ARGUMENTS, "}\n</tool_call>", sign="<tool_call>"
)
CALL_FORMS = (
    CallForm(
        "Qwen XML",
        ("<tool_call>\n<function=",),
        (">\n",),
        "</function>\n</tool_call>",
        Tagged("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    CallForm(
        "GLM 4.7",
        ("<tool_call>",),
        ("",),
        "</tool_call>",
        Tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    CallForm(
        "GLM 4.5",
        ("<tool_call>",),
        ("\n",),
        "</tool_call>",
        Tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    CallForm(
        "Gemma 4", ("<|tool_call>call:",), ("",), "<tool_call|>", Bracketed("{}", ":", ",", '<|"|>')
    ),
    CallForm(
        "Harmony",
        (
            "<|channel|>commentary to=functions.",
            "<|channel|>analysis to=functions.",
            " to=functions.",
        ),
        tuple(
            f"{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for kind in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
        ),
        "",
        is_single=True,
    ),
    CallForm("Mistral", ("[TOOL_CALLS]",), ("[ARGS]",), "", sign="[ARGS]"),
    CallForm(
        "Mistral JSON",
        (f"[TOOL_CALLS][{_NAME}", f"[TOOL_CALLS] [{_NAME}"),
        _ARGUMENTS,
        "}]",
        separator=_LISTED,
    ),
    CallForm(
        "Llama 3",
        (_NAME, f"<|python_tag|>{_NAME}", '{"type": "function", "name": "', '{"name":"'),
        ('", "parameters": ', '","parameters":'),
        "}",
        is_single=True,
    ),
    CallForm(
        "LFM2",
        ("<|tool_call_start|>[",),
        ("",),
        "]<|tool_call_end|>",
        Bracketed("()", "=", ", "),
        separator=", ",
        sign="List of tools: ",
    ),
    CallForm(
        "Phi 4",
        (f"<|tool_call|>[{_NAME}", f"functools[{_NAME}", f"[{_NAME}"),
        _ARGUMENTS,
        "}]<|/tool_call|>",
        separator=_LISTED,
        sign="<|/tool|>",
        tools_field="tools",
    ),
    CallForm(
        "Granite 3",
        (f"<|tool_call|>[{_NAME}", f"<tool_call>[{_NAME}"),
        _ARGUMENTS,
        "}]",
        separator=_LISTED,
        sign="<|tool_call|>",
    ),
    HERMES,
)


class ReasoningForm(NamedTuple):
    """Reasoning opens a reply, between `start` and `end`."""

    sign: str  # what a template holds if its model reasons so
    start: str
    end: str
    gap: str = ""  # what usually follows the end
    # With these, each part of a reply has a header and closes with `end`. They head an answer.
    answers: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()  # the headers of other text for the user
    efforts: tuple[str, ...] = ()  # the least and the greatest, if its models know no others


# A template that holds only the end merely strips such blocks from earlier replies.
THINK = ReasoningForm("<think>", "<think>", "</think>", "\n\n")
REASONING_FORMS = (
    ReasoningForm("<channel|>", "<|channel>thought\n", "<channel|>"),
    ReasoningForm(
        "<|channel|>analysis",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        remarks=("<|channel|>commentary<|message|>",),
        efforts=("low", "high"),
    ),
    ReasoningForm("[THINK]", "[THINK]", "[/THINK]"),
    ReasoningForm("seed:think>", "<seed:think>", "</seed:think>"),
    THINK,
)


def markers_in(form: object) -> list[str]:
    """Returns the markers in all of the strings of a form, or of several."""
    if isinstance(form, tuple):
        return [*dict.fromkeys(marker for part in form for marker in markers_in(part))]
    return MARKER.findall(form) if isinstance(form, str) else []


ALL_MARKERS = frozenset(markers_in((CALL_FORMS, REASONING_FORMS)))
