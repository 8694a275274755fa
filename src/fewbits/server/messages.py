"""Anthropic's /v1/messages, and its counting of tokens."""

import json
import re
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from pydantic import Field
from pydantic_core import from_json

from fewbits.runtime.chat_requests import ChatRequest, Effort
from fewbits.runtime.job import Job
from fewbits.server.errors import ApiError, unsupported
from fewbits.server.fields import Fields, Generation, JsonObject, List, OneOf, Stops
from fewbits.server.generation import Block, Replies, image_part, prompt_of, settings_of
from fewbits.server.routes import Answer, Document, Exchange, Route
from fewbits.utils.limits import COUNTED_TOKENS, REQUEST_MESSAGES, REQUEST_TOOLS

# Claude Code opens its system prompt with this, for Anthropic's accounts. It differs in
# each request, and would keep all that follows it from being cached.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:( \w+=[^;]*;)*\s*")
_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERRORS |= {413: "request_too_large", 429: "rate_limit_error", 500: "api_error"}


class TextBlock(Fields):
    ignored = "cache_control", "citations", "parsed_output"
    type: Literal["text"]
    text: str


class ImageData(Fields):
    ignored = ("media_type",)  # The file itself shows its kind.
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Fields):
    ignored = ("cache_control",)
    type: Literal["image"]
    source: ImageData


class ThinkingBlock(Fields):
    ignored = "signature", "data"  # Only Anthropic can read these.
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    ignored = "cache_control", "caller"
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


_Shown = Annotated[TextBlock | ImageBlock, OneOf()]
_TEXT_OR_BLOCKS = OneOf("a string or a list of blocks")


class ToolResultBlock(Fields):
    ignored = ("cache_control",)
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str | List[_Shown], _TEXT_OR_BLOCKS] = ""
    is_error: bool = False


_Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, OneOf()]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | List[_Block], _TEXT_OR_BLOCKS]


class ClientTool(Fields):
    # Arguments always stream, and every tool is shown from the start.
    ignored = "cache_control", "eager_input_streaming", "defer_loading"
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: JsonObject
    strict: bool | None = None
    input_examples: List[JsonObject] | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    ignored = ("display",)  # The reasoning comes whole.
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort = "medium"
    format: OutputFormat | None = None


class Metadata(Fields):
    user_id: str | None = None


class Counting(Generation):
    # These say where and how fast Anthropic runs a request, and what it may drop to make room.
    ignored = "cache_control", "service_tier", "speed", "inference_geo", "context_management"
    messages: Annotated[List[Turn], Field(min_length=1, max_length=REQUEST_MESSAGES)]
    system: Annotated[str | List[TextBlock], _TEXT_OR_BLOCKS] = ""
    tools: Annotated[List[ClientTool], Field(max_length=REQUEST_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: JsonObject = {}


class Messages(Counting):
    max_tokens: Annotated[int, Field(ge=0)]
    stop_sequences: Stops = []
    metadata: Metadata = Metadata()


def _blocks(content: "str | list[_Block] | list[_Shown] | list[TextBlock]") -> list[_Block]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else [*content]


def _as_parts(blocks: list[_Block]) -> list[Document]:
    parts: list[Document] = []
    for block in blocks:
        if isinstance(block, TextBlock) and block.text:
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, ImageBlock):
            source = block.source
            url = source.url if source.type == "url" else f"data:;base64,{source.data}"
            parts.append(image_part(url))
    return parts


def _as_messages(request: Counting) -> list[Document]:
    texts = (_BILLING.sub("", part["text"]) for part in _as_parts(_blocks(request.system)))
    system = "\n".join(filter(None, texts))
    messages: list[Document] = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(request.messages):
        blocks, results = _blocks(turn.content), []
        message: Document = {"role": turn.role, "content": _as_parts(blocks), "tool_calls": []}
        for block in blocks:
            if isinstance(block, ToolResultBlock) and turn.role == "user":
                failure = _blocks("The call failed.") if block.is_error else []
                content = _as_parts(failure + _blocks(block.content))
                results.append(
                    {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
                )
            elif isinstance(block, ToolUseBlock) and turn.role == "assistant":
                function = {"name": block.name, "arguments": block.input}
                message["tool_calls"].append({"id": block.id, "function": function})
            elif isinstance(block, ThinkingBlock) and turn.role == "assistant":
                message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
            elif not isinstance(block, TextBlock | ImageBlock):
                raise unsupported(
                    f"messages.{index}", f"{block.type} is not for the role {turn.role}"
                )
        last = messages[-1] if messages and not results else {}
        if last.get("role") == turn.role != "system":  # The protocol takes such turns for one.
            for name, value in message.items():
                last[name] = last[name] + value if name in last and name != "role" else value
        else:
            messages += results + [message] * bool(message["content"] or not results)
    return messages


def _as_request(request: Counting) -> ChatRequest:
    messages, choice, prefill = _as_messages(request), request.tool_choice, ""
    if messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
        prefill = "".join(part.get("text", "") for part in messages.pop()["content"])
    if (choice.type == "tool") != (choice.name is not None):
        raise unsupported("tool_choice", "the type tool goes with a name")
    tools = (tool.model_dump(exclude={"type"}) for tool in request.tools)
    return ChatRequest(
        messages,
        [{"function": {"parameters": tool.pop("input_schema")} | tool} for tool in tools],
        {"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
        not choice.disable_parallel_tool_use,
        "none" if request.thinking.type == "disabled" else request.output_config.effort,
        request.thinking.budget_tokens,
        request.chat_template_kwargs,
        prefill,
    )


def _content(block: Block) -> Document:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        given = from_json(block.text or "{}", allow_partial=block.is_cut, allow_inf_nan=False)
        json.dumps(given, allow_nan=False)  # A number such as 1e999 has become infinite.
    except ValueError as error:
        raise ApiError(
            400, f"the model's call of {block.name} cannot be an object: {error}"
        ) from None
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": given}


def _delta(block: Block, text: str) -> Document:
    if block.kind == "call":
        return {"type": "input_json_delta", "partial_json": text}
    name = "text" if block.kind == "text" else "thinking"
    return {"type": f"{name}_delta", name: text}


def _ending(job: Job) -> Document:
    reasons = {"tool_calls": "tool_use", "length": "max_tokens"}
    reason = reasons.get(job.finish_reason or "", "stop_sequence" if job.stop else "end_turn")
    return {"stop_reason": reason, "stop_sequence": job.stop}


def _figures(exchange: Exchange) -> Document:
    work = exchange.record.work()
    usage = {"input_tokens": work.prompt - work.cached, "output_tokens": work.generated}
    cache = {"cache_read_input_tokens": work.cached, "cache_creation_input_tokens": 0}
    return {"usage": usage | cache, "timings": work.timings}


async def _events(head: Document, exchange: Exchange, replies: Replies) -> AsyncIterator[Document]:
    usage = {"input_tokens": len(replies.jobs[0].prompt), "output_tokens": 0}
    empty: Document = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield {"type": "message_start", "message": head | empty}
    async for step, block, text in replies.blocks():
        event = {"type": f"content_block_{step}", "index": block.index}
        if step == "start":
            event["content_block"] = _content(block)
        elif step == "delta":
            event["delta"] = _delta(block, text)
        yield event
    yield {"type": "message_delta", "delta": _ending(replies.jobs[0])} | _figures(exchange)
    yield {"type": "message_stop"}


async def _reply(request: Messages, exchange: Exchange) -> Answer:
    request.user = request.metadata.user_id or request.user
    format = request.output_config.format
    more = {"stop": request.stop_sequences, "json_schema": format and format.schema_}
    settings = settings_of(request, exchange, request.max_tokens, **more)
    await (replies := Replies(exchange)).start_chat(_as_request(request), settings)
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
    head["model"] = exchange.name
    if request.stream:
        return _events(head, exchange, replies)
    content = [_content(block) async for step, block, _ in replies.blocks() if step == "stop"]
    return head | {"content": content} | _ending(replies.jobs[0]) | _figures(exchange)


async def _count(request: Counting, exchange: Exchange) -> Answer:
    limit = max(COUNTED_TOKENS, exchange.model.context)
    return {"input_tokens": len((await prompt_of(_as_request(request), exchange, limit)).ids)}


def _error(error: ApiError) -> Document:
    kind = _ERRORS.get(error.status, "invalid_request_error")
    found: Document = {"type": kind, "message": str(error)}
    if error.body["error"]["param"] == "thread":
        # The client's tool runner asks for a stored conversation, and goes on without one at this.
        found["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": found}


ROUTES = [
    Route("/v1/messages", Messages, "text", _reply, _error),
    Route("/v1/messages/count_tokens", Counting, "text", _count, _error),
]
