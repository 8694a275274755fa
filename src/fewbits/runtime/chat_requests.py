"""The one request for a chat reply, which every protocol, command and `Engine.chat` makes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, get_args

from fewbits.errors import InputError
from fewbits.runtime.forms.dialect import Dialect
from fewbits.runtime.forms.grammar import answer_grammar, reply_grammar
from fewbits.runtime.forms.history import own_form, rewritten
from fewbits.runtime.forms.layout import Layout, Stage
from fewbits.runtime.forms.parser import FormParser
from fewbits.runtime.forms.table import ALL_MARKERS, HERMES, THINK, markers_in
from fewbits.runtime.forms.tools import ToolChoice, as_tool_choice, callable_tools, checked_tools
from fewbits.runtime.images import Prompt, Shown, with_images
from fewbits.runtime.requests import Parser, Settings, Structure
from fewbits.runtime.text.chat_template import ChatTemplate, Message
from fewbits.runtime.text.detokenizer import decoded
from fewbits.utils.files import require_unicode

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
# Templates have one of these switches, or none if their model always or never reasons.
_SWITCHES = "enable_thinking", "thinking"
# transformers would take these for its own options, or they are the request's own fields.
_RESERVED = {"messages", "conversation", "tools", "chat_template", "template", "self", "tokenize"}
_RESERVED |= {"add_generation_prompt", "continue_final_message", "tokenizer_kwargs"}
_RESERVED |= {"padding", "truncation", "max_length"}
_TAIL_TOKENS = 32  # enough for a marker that is spelled byte by byte

# Makes a parser from the tokenizer's `response_template`, given the prompt, the tools, the stop
# strings and whether calls are limited to one.
OtherParser = Callable[[Any, list[int], list[Message], list[str], bool], Parser]


@dataclass(frozen=True)
class ChatRequest:
    """Messages and tools are in the form of OpenAI's chat completions."""

    messages: Sequence[Message]
    tools: Sequence[Message] = ()
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # the tokens after which reasoning is ended
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    prefill: str = ""  # the start of the answer, which the model goes on from
    images: Sequence[Shown] = ()  # one for each part of the type "image"

    def __post_init__(self) -> None:
        if isinstance(self.messages, str) or not self.messages:
            raise InputError("messages must be a list that is not empty")
        if not all(isinstance(x, Mapping) and "role" in x for x in self.messages):
            raise InputError("each message must be a dict with a role")
        if not all(
            isinstance(x, Mapping) and x.get("type") in ("text", "image") for x in self.parts
        ):
            raise InputError("each part of a message must have the type text or image")
        as_tool_choice(self.tool_choice)  # This raises if it is malformed.
        if self.reasoning_effort not in (None, *EFFORTS):
            raise InputError(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
        if not isinstance(self.reasoning_budget or 0, int) or (self.reasoning_budget or 0) < 0:
            raise InputError("reasoning_budget must be a count of tokens")
        for name in self.chat_template_kwargs:
            if name in _RESERVED or name.startswith("return_") or name.endswith("_token"):
                raise InputError(f"chat_template_kwargs cannot set {name:.200}")

    @cached_property
    def parts(self) -> list[Any]:
        """The parts of all the messages whose content is a list."""
        contents = (x["content"] for x in self.messages if isinstance(x.get("content"), list))
        return [part for content in contents for part in content]

    @property
    def choice(self) -> ToolChoice:
        return as_tool_choice(self.tool_choice)

    @cached_property
    def offered(self) -> list[Message]:
        """The tools that the model is shown. It raises if one is malformed."""
        return [] if self.tool_choice == "none" else checked_tools(self.tools)


class ChatFormat:
    """Turns requests into prompts, and says how their replies are to be held and read."""

    def __init__(self, tokenizer: Any, other_parser: OtherParser | None = None) -> None:
        self._tokenizer, self._other_parser = tokenizer, other_parser
        self._template = ChatTemplate(tokenizer)
        self._dialect = Dialect(self._template)

    @property
    def reasons(self) -> bool:
        """Whether the chat template shows that its model can reason."""
        return self._dialect.reasoning is not None

    def prompt(self, request: ChatRequest, limit: int | None = None) -> Prompt:
        return self._prompt(request, limit, self._is_read_by_other(request, False))[0]

    def prepare(
        self, request: ChatRequest, settings: Settings, limit: int | None = None
    ) -> tuple[Prompt, Settings]:
        """Returns what the engine takes. A prompt far longer than `limit` is refused early."""
        is_held = (settings.json_schema, settings.regex, settings.grammar) != (None,) * 3
        if request.prefill and (is_held or request.choice.mode == "required"):
            raise InputError("a reply that is begun cannot be held to a schema or a required tool")
        if sum(part["type"] == "image" for part in request.parts) != len(request.images):
            raise InputError("a conversation with images goes through its processor, to `submit`")
        is_other = self._is_read_by_other(request, is_held)
        prompt, stage = self._prompt(request, limit, is_other)
        # A stop string that names a token is looked for among the tokens, in all of the reply.
        added = self._template.added.tokens.values()
        names = [x.content for x in added if x.special or x.content in ALL_MARKERS]
        stops = [x for x in settings.stop if not any(name in x for name in names)]
        settings = replace(settings, stop=[x for x in settings.stop if x not in stops])
        if is_other and self._other_parser:
            given = [*prompt.ids], request.offered, stops, not request.parallel_tool_calls
            parser = partial(self._other_parser, self._tokenizer, *given)
            return prompt, replace(settings, structure=Structure(parser))
        layout = self._layout(request, stage, is_held, stops)
        grammar = (
            reply_grammar(layout, answer_grammar(settings)) if is_held or layout.tools else None
        )
        budget = math.inf if request.reasoning_budget is None else request.reasoning_budget
        end = self._encoded(layout.reasoning.end) if budget < math.inf else []
        structure = Structure(partial(FormParser, layout), grammar, budget, end, stage == "answer")
        return prompt, replace(settings, structure=structure)

    def _is_read_by_other(self, request: ChatRequest, is_held: bool) -> bool:
        """Tells whether only the tokenizer knows the model's form, and no grammar is needed."""
        fields = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", ())
        if not (fields and self._other_parser) or is_held or request.prefill:
            return False
        if not (tools := request.offered):
            has_reasoning = bool({"reasoning_content", "thinking"} & {*fields})
            return has_reasoning and not self.reasons and request.reasoning_budget is None
        is_strict = any(tool["function"].get("strict") for tool in tools)
        is_free = request.tool_choice == "auto" and not is_strict
        is_unknown = self._dialect.calls is None and self._template.shows_tools
        return is_free and is_unknown and "tool_calls" in fields

    def _prompt(
        self, request: ChatRequest, limit: int | None, is_other: bool
    ) -> tuple[Prompt, Stage]:
        dialect, form = self._dialect, self._dialect.reasoning or THINK
        variables = self._variables(request)
        is_off = variables.get("enable_thinking") is False
        variables = {name: value for name, value in variables.items() if dialect.reads(name)}
        tools = [{**x, "function": {**x["function"]}} for x in request.offered]
        for tool in tools:  # It is meant for the server, and not for the model.
            tool["function"].pop("strict", None)
        ids = self._template.ids(
            request.messages,
            tools,
            limit=limit,
            images=[image[:2] for image in request.images],
            variables=variables,
            rewrite=partial(rewritten, dialect, is_other, variables),
        )
        tail = decoded(self._tokenizer, ids[-_TAIL_TOKENS:], False).rstrip()
        is_open = tail.endswith(form.start.rstrip())
        is_closed = tail.endswith(form.end) and not form.answers
        stage: Stage = "reasoning" if is_open else "body" if is_closed or is_off else "start"
        if is_off or request.prefill:
            # Where the template has no switch, an empty block tells the model that it has reasoned.
            lacks_switch = self.reasons and not dialect.reads("enable_thinking")
            if is_open or (lacks_switch and not is_closed):
                ids += self._encoded(("" if is_open else form.start) + form.end + form.gap)
            stage = "body"
        if request.prefill:
            require_unicode(request.prefill, "the start of the reply")
            ids += self._encoded("".join(form.answers[:1]))
            ids, stage = ids + self._template.ids_of_text(request.prefill, limit), "answer"
        return with_images(ids, request.images), stage

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        """Returns the template's variables. A switch among them outranks the effort."""
        given, effort = {**request.chat_template_kwargs}, request.reasoning_effort
        switches = [given[name] for name in _SWITCHES if isinstance(given.get(name), bool)]
        if switches and not switches[0]:
            effort = "none"
        elif switches and effort in (None, "none"):
            effort = "medium"
        if not effort:
            return given
        variables: dict[str, Any] = dict.fromkeys(_SWITCHES, effort != "none")
        if known := (self._dialect.reasoning or THINK).efforts:
            effort = sorted([effort, *known], key=EFFORTS.index)[1]
        # These two only turn reasoning off and on, so a template need not know their names.
        if effort not in ("none", "medium") or self._dialect.takes_effort(effort):
            variables["reasoning_effort"] = effort
        return variables | given

    def _encoded(self, text: str) -> list[int]:
        return self._template.added.encode_after_token(text)

    def _layout(
        self, request: ChatRequest, stage: Stage, is_held: bool, stops: list[str]
    ) -> Layout:
        reasoning, offered = self._dialect.reasoning or THINK, request.offered
        calls = (offered and own_form(self._dialect)) or HERMES
        mode, allowed, is_named = request.choice
        must_call = mode == "required"
        # A model that was not taught this form needs all the help that the grammar can give.
        holds_all = must_call or bool(offered and not own_form(self._dialect))
        tools = callable_tools(offered, allowed, calls, holds_all)
        if must_call and not tools:
            raise InputError("tool_choice asks for a call, but there are no tools")
        # Free text may always start by reasoning, so that none is ever taken for the answer.
        if not (must_call or is_held):
            stage = "start" if stage == "body" else stage
        elif stage == "start" and not self.reasons:
            stage = "body"
        names = markers_in((reasoning, calls if tools else ()))
        added = {i: x for i, x in self._template.added.tokens.items() if x.content in names}
        return Layout(
            {token.content: index for index, token in added.items()},
            [token.content for token in added.values() if token.special],
            reasoning,
            stage,
            calls,
            tools,
            must_call,
            is_named or not request.parallel_tool_calls,
            is_held,
            stops,
        )
