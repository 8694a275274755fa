"""OpenAI's /v1/responses. Nothing is stored, so a client sends the whole conversation."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Annotated, Literal

from pydantic import AliasChoices, ConfigDict, Field

from fewbits.runtime.chat_requests import ChatRequest, Effort
from fewbits.server.errors import ApiError, unsupported
from fewbits.server.fields import CACHE_MARKS, Fields, Generation, JsonObject, List, OneOf, ToolMode
from fewbits.server.generation import Block, Replies, image_part, settings_of
from fewbits.server.routes import Answer, Document, Exchange, Route
from fewbits.utils.limits import REQUEST_MESSAGES, REQUEST_TOOLS

_NOT_STORED = "the server stores nothing, so set store to false and send the whole conversation"
_LABELS = "id", "status"  # An item that is sent back has these.


class InputText(Fields):
    ignored = (*CACHE_MARKS, "annotations", "logprobs", "parsed")
    type: Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class InputImage(Fields):
    ignored = (*CACHE_MARKS, "detail")
    type: Literal["input_image"]
    image_url: str


_Part = Annotated[InputText | InputImage, OneOf()]
_Content = Annotated[str | List[_Part], OneOf("a string or a list of parts")]


class MessageItem(Fields):
    ignored = (*_LABELS, "phase")
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class ReasoningItem(Fields):
    ignored = (*_LABELS, "encrypted_content")  # Only OpenAI can read that.
    type: Literal["reasoning"]
    content: List[InputText] = []
    summary: List[InputText] = []


class CallItem(Fields):
    ignored = (*_LABELS, "parsed_arguments")
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class OutputItem(Fields):
    ignored = (*_LABELS, "name")
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class ItemReference(Fields):
    ignored = _LABELS
    type: Literal["item_reference"]


_Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem | ItemReference, OneOf()]
_Items = Annotated[List[_Item], Field(min_length=1, max_length=REQUEST_MESSAGES)]


class FunctionTool(Fields):
    ignored = (*CACHE_MARKS, "output_schema")
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class WebSearch(Fields):
    """Codex offers it by default. A model need never use a tool, and here it is not shown this."""

    model_config = ConfigDict(extra="ignore")
    type: Literal["web_search"]


_Tool = Annotated[FunctionTool | WebSearch, OneOf()]


class SomeTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[List[FunctionTool], Field(max_length=REQUEST_TOOLS)]


class TextFormat(Fields):
    ignored = "description", "strict"  # A schema is always enforced.
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: JsonObject | None = Field(default=None, alias="schema")


class TextOptions(Fields):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Fields):
    ignored = "summary", "generate_summary"  # The reasoning comes whole.
    effort: Effort | None = None


class Responses(Generation):
    # The first is about OpenAI's own tools, and the last is a label of Codex's.
    ignored = (*Generation.ignored, "max_tool_calls", "stream_options", "client_metadata")
    input: Annotated[str | _Items, OneOf("a string or a list of items")]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[List[_Tool], Field(max_length=REQUEST_TOOLS)] = []
    tool_choice: Annotated[ToolMode | FunctionTool | SomeTools, OneOf("a string")] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: JsonObject = {}
    # These take only the values that ask for nothing.
    include: List[Literal["reasoning.encrypted_content"]] = []
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    previous_response_id: str | None = None


def _as_parts(content: str | list[InputText | InputImage]) -> list[Document]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "text", "text": x.text} if isinstance(x, InputText) else image_part(x.image_url)
        for x in content
    ]


def _as_messages(request: Responses) -> list[Document]:
    """A reply is one message to a chat template, and several items here."""
    system = request.instructions
    messages: list[Document] = [{"role": "system", "content": system}] if system else []
    items = request.input
    for item in [MessageItem(role="user", content=items)] if isinstance(items, str) else items:
        if isinstance(item, ItemReference):
            raise unsupported("item_reference", _NOT_STORED)
        if isinstance(item, OutputItem):
            result = {"role": "tool", "tool_call_id": item.call_id}
            messages.append(result | {"content": _as_parts(item.output)})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _as_parts(item.content)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            reply = messages[-1]
            if isinstance(item, MessageItem):
                reply["content"] += _as_parts(item.content)
            elif isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                reply["tool_calls"].append({"id": item.call_id, "function": function})
            elif text := "\n".join(part.text for part in item.content or item.summary):
                reply["reasoning_content"] = reply.get("reasoning_content", "") + text
    return messages


def _as_request(request: Responses) -> ChatRequest:
    choice = request.tool_choice
    return ChatRequest(
        _as_messages(request),
        [{"function": tool.model_dump(exclude={"type"})} for tool in request.tools],
        choice if isinstance(choice, str) else choice.model_dump(),
        request.parallel_tool_calls,
        request.reasoning.effort,
        chat_template_kwargs=request.chat_template_kwargs,
    )


def _part(block: Block) -> Document:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block, label: str, status: str) -> Document:
    head = {"id": label, "status": status}
    if block.kind == "call":
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return {"type": "function_call", **head, **call}
    content = [] if status == "in_progress" else [_part(block)]
    if block.kind == "reasoning":
        return {"type": "reasoning", **head, "summary": [], "content": content}
    return {"type": "message", **head, "role": "assistant", "content": content}


def _block_events(
    step: str, block: Block, delta: str, item: Document
) -> Iterator[tuple[str, Document]]:
    name = {"reasoning": "reasoning_text", "text": "output_text"}.get(block.kind, "")
    whole = {"output_index": block.index, "item": item}
    place: Document = {"output_index": block.index, "item_id": item["id"]}
    place |= {"content_index": 0} if name else {}
    scores: Document = {"logprobs": []} if block.kind == "text" else {}
    if step == "start":
        yield "output_item.added", whole
        if name:
            yield "content_part.added", place | {"part": _part(block)}
    elif step == "delta":
        yield f"{name or 'function_call_arguments'}.delta", place | scores | {"delta": delta}
    else:
        if name:
            yield f"{name}.done", place | scores | {"text": block.text}
            yield "content_part.done", place | {"part": _part(block)}
        else:
            call = {"name": block.name, "arguments": block.text}
            yield "function_call_arguments.done", place | call
        yield "output_item.done", whole


async def _events(
    request: Responses, exchange: Exchange, replies: Replies
) -> AsyncIterator[tuple[str, Document]]:
    label, (job,) = uuid.uuid4().hex, replies.jobs
    echoed = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
    echoed |= {"temperature", "top_p", "text", "reasoning", "truncation"}
    response = request.model_dump(include=echoed, by_alias=True, exclude_none=True, warnings=False)
    response |= {"id": f"resp_{label}", "object": "response", "created_at": int(time.time())}
    response |= {"model": exchange.name, "store": False, "error": None, "incomplete_details": None}
    for name in "created", "in_progress":
        yield name, {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    output: list[Document] = []
    async for step, block, delta in replies.blocks():
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        status = "in_progress" if step != "stop" else "incomplete" if block.is_cut else "completed"
        item = _item(block, f"{prefix}_{label}{block.index}", status)
        output += [item] * (step == "stop")
        for event in _block_events(step, block, delta, item):
            yield event
    work, status = exchange.record.work(), "completed"
    if job.finish_reason == "length":
        status, response["incomplete_details"] = "incomplete", {"reason": "max_output_tokens"}
    response["usage"] = {
        "input_tokens": work.prompt,
        "input_tokens_details": {"cached_tokens": work.cached, "cache_write_tokens": 0},
        "output_tokens": work.generated,
        "output_tokens_details": {"reasoning_tokens": work.reasoning},
        "total_tokens": work.prompt + work.generated,
    }
    response |= {"status": status, "output": output, "timings": work.timings}
    yield status, {"response": response}


async def _respond(request: Responses, exchange: Exchange) -> Answer:
    if request.previous_response_id:
        raise unsupported("previous_response_id", _NOT_STORED)
    request.tools = [tool for tool in request.tools if isinstance(tool, FunctionTool)]
    kind, schema = request.text.format.type, request.text.format.schema_
    if (kind == "json_schema") != (schema is not None):
        raise unsupported("text.format", "the type json_schema goes with a schema")
    schema = {"type": "object"} if kind == "json_object" else schema
    settings = settings_of(request, exchange, request.max_output_tokens, json_schema=schema)
    await (replies := Replies(exchange)).start_chat(_as_request(request), settings)
    events, numbers = _events(request, exchange, replies), count()
    if request.stream:
        return (
            {"type": f"response.{name}", "sequence_number": next(numbers)} | fields
            async for name, fields in events
        )
    async for _, last in events:  # noqa: B007
        pass
    return dict(last["response"])


def _error(error: ApiError) -> Document:
    """In a stream, clients look for the fields at the top, and elsewhere under `error`."""
    return error.body["error"] | error.body | {"type": "error"}


ROUTES = [Route("/v1/responses", Responses, "text", _respond, _error)]
