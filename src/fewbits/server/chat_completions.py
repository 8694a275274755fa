"""OpenAI's /v1/chat/completions."""

import uuid
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from fewbits.runtime.chat_requests import ChatRequest, Effort
from fewbits.runtime.job import Job
from fewbits.runtime.requests import Score, Update
from fewbits.runtime.text.detokenizer import token_bytes, token_text
from fewbits.server.completions import DONE, Choice, Choices, Count, with_choices
from fewbits.server.errors import ApiError, unsupported
from fewbits.server.fields import CACHE_MARKS, Fields, JsonObject, List, OneOf, ToolMode
from fewbits.server.generation import Replies, image_part
from fewbits.server.routes import Answer, Document, Exchange, Route
from fewbits.utils.limits import REQUEST_MESSAGES, REQUEST_TOOLS


class TextPart(Fields):
    ignored = (*CACHE_MARKS, "annotations")
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ImageUrl(Fields):
    ignored = ("detail",)  # The model's own processor chooses the size.
    url: str


class ImagePart(Fields):
    ignored = CACHE_MARKS
    type: Literal["image_url"]
    image_url: ImageUrl


_Part = Annotated[TextPart | ImagePart, OneOf()]
_Content = Annotated[str | List[_Part], OneOf("a string or a list of parts")]


class Called(Fields):
    ignored = ("parsed_arguments",)  # The openai client adds this copy of the arguments.
    name: str
    arguments: str


class ToolCall(Fields):
    ignored = ("index",)  # A client may send a call back as it was streamed.
    id: str
    type: Literal["function"] = "function"
    function: Called


class ChatMessage(Fields):
    # OpenAI, its client and LiteLLM add the last three to a reply, and no model reads them.
    ignored = (*CACHE_MARKS, "annotations", "parsed", "provider_specific_fields")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and Ollama's name for it
    name: str | None = None
    tool_calls: List[ToolCall] = []
    tool_call_id: str | None = None


class Function(Fields):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Fields):
    ignored = CACHE_MARKS
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[List[Tool], Field(max_length=REQUEST_TOOLS)]


class ChosenTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Chat(Choices):
    messages: Annotated[List[ChatMessage], Field(min_length=1, max_length=REQUEST_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Count | None = None
    tools: Annotated[List[Tool], Field(max_length=REQUEST_TOOLS)] = []
    tool_choice: Annotated[ToolMode | Tool | ChosenTools, OneOf("a string")] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning_budget: Annotated[int, Field(ge=0)] | None = None
    chat_template_kwargs: JsonObject = {}
    # These take only the values that ask for nothing.
    modalities: List[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"
    function_call: Literal["auto", "none"] = "none"


def _as_part(part: TextPart | ImagePart) -> Document:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    return image_part(part.image_url.url)


def _as_message(index: int, message: ChatMessage) -> Document:
    """Returns a message with one name for each of its fields."""
    fields = message.model_dump(exclude_none=True, exclude={"content", "refusal", "reasoning"})
    content = message.content or message.refusal or message.content
    if content is not None:
        fields["content"] = content if isinstance(content, str) else [*map(_as_part, content)]
    if message.reasoning is not None:
        fields.setdefault("reasoning_content", message.reasoning)
    if not (message.tool_calls or {"content", "reasoning_content"} & fields.keys()):
        raise ApiError(400, f"messages.{index} has no content", f"messages.{index}.content")
    return fields


def _as_request(request: Chat) -> ChatRequest:
    choice = request.tool_choice
    return ChatRequest(
        [_as_message(*each) for each in enumerate(request.messages)],
        [tool.model_dump(exclude_none=True) for tool in request.tools],
        choice if isinstance(choice, str) else choice.model_dump(),
        request.parallel_tool_calls,
        request.reasoning_effort,
        request.reasoning_budget,
        request.chat_template_kwargs,
    )


@dataclass
class _ChatChoice:
    job: Job
    tokenizer: Any
    has_scores: bool
    has_begun: bool = False

    def whole(self) -> Document:
        job, logprobs = self.job, self._logprobs(self.job.scores)
        return {"message": job.message, "logprobs": logprobs, "finish_reason": job.finish_reason}

    def chunks(self, update: Update) -> list[Document]:
        calls: list[Document] = []
        for index, name, arguments in update.calls:
            calls.append({"index": index, "function": {"arguments": arguments}})
            if name is not None:
                calls[-1] |= {"id": self.job.tool_calls[index].id, "type": "function"}
                calls[-1]["function"]["name"] = name
        parts = {"reasoning_content": update.reasoning, "content": update.text, "tool_calls": calls}
        delta: Document = {name: part for name, part in parts.items() if part}
        if not self.has_begun:
            delta, self.has_begun = {"role": "assistant", "content": ""} | delta, True
        logprobs = self._logprobs([update.score] if update.score else [])
        reason = update.finish_reason
        found = [{"delta": delta, "logprobs": logprobs, "finish_reason": None}]
        last: list[Document] = [{"delta": {}, "logprobs": None, "finish_reason": reason}]
        return found * bool(delta or update.score) + last * bool(reason)

    def _logprobs(self, scores: list[Score]) -> Document | None:
        def entry(token: int, logprob: float) -> Document:
            text, data = token_text(self.tokenizer, token), token_bytes(self.tokenizer, token)
            return {"token": text, "logprob": logprob, "bytes": [*data]}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
            for token, logprob, top in scores
        ]
        return {"content": content} if self.has_scores else None


async def _chat(request: Chat, exchange: Exchange) -> Answer:
    if request.top_logprobs and not request.logprobs:
        raise unsupported("top_logprobs", "it needs logprobs to be true")
    limits = {request.max_completion_tokens, request.max_tokens} - {None}
    if len(limits) > 1:
        raise unsupported("max_tokens", "it differs from max_completion_tokens")
    count = (request.top_logprobs or 0) if request.logprobs else None
    settings = await request.settings(exchange, next(iter(limits), None), logprobs=count)
    replies = Replies(exchange, request.stream)
    await replies.start_chat(_as_request(request), settings, request.n)

    def choice(_: int, job: Job) -> Choice:
        return _ChatChoice(job, exchange.model.tokenizer, request.logprobs)

    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind}
    return await with_choices(request, exchange, replies, choice, head)


ROUTES = [Route("/v1/chat/completions", Chat, "text", _chat, stream_end=DONE)]
