"""OpenAI's /v1/completions, and what its chat completions have in common with it."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from fewbits.runtime.job import Job
from fewbits.runtime.requests import Score, Settings, Update
from fewbits.runtime.text.detokenizer import decoded, token_text
from fewbits.server.errors import unsupported
from fewbits.server.fields import (
    Fields,
    Generation,
    Inputs,
    JsonObject,
    OneOf,
    Stop,
    Stops,
    as_list,
)
from fewbits.server.generation import Replies, settings_of
from fewbits.server.routes import Answer, Document, Exchange, Route

_DEFAULT_TOKENS = 16  # OpenAI's default, which chat does not have
DONE = "data: [DONE]\n\n"
_Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, le=20)]
_BiasedId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Biases = Annotated[
    dict[_BiasedId, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)
]
_Entry = tuple[int, float | None, list[tuple[int, float]]]  # a `Score`, or a token without one


class StreamOptions(Fields):
    ignored = ("include_obfuscation",)  # It pads the events.
    include_usage: bool = False


class NamedSchema(Fields):
    ignored = "name", "description", "strict"  # A schema is always enforced.
    schema_: JsonObject | bool = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Choices(Generation):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop: Annotated[Stop | Stops, OneOf("a string or a list of strings")] = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: _Biases = {}
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None
    grammar: str | None = None

    async def settings(self, exchange: Exchange, most: int | None, **more: Any) -> Settings:
        if self.stream_options and not self.stream:
            raise unsupported("stream_options", "it needs stream to be true")
        kind, named = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != (named is not None):
            raise unsupported("response_format", "the type json_schema goes with a json_schema")
        more |= {"json_schema": None if kind == "text" else (named or NamedSchema()).schema_}
        more |= self.model_dump(include={"stop", "regex", "grammar"})
        more |= self.model_dump(include={"presence_penalty", "frequency_penalty"})

        def made() -> Settings:
            biases = {int(token): bias for token, bias in self.logit_bias.items()}
            return settings_of(self, exchange, most, logit_bias=biases, **more)

        return await asyncio.to_thread(made)  # A logit_bias may list a whole vocabulary.


class Completion(Choices):
    prompt: Inputs
    echo: bool = False
    logprobs: Count | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class Choice(Protocol):
    def whole(self) -> Document:
        """Returns the choice of a finished job."""

    def chunks(self, update: Update) -> list[Document]:
        """Returns the choices that stream an update."""


async def with_choices(
    request: Choices,
    exchange: Exchange,
    replies: Replies,
    new_choice: Callable[[int, Job], Choice],
    head: Document,
) -> Answer:
    choices = [new_choice(*each) for each in enumerate(replies.jobs)]
    head |= {"model": exchange.name, "created": int(time.time())}

    def figures() -> Document:
        work = exchange.record.work()
        usage = {"prompt_tokens": work.prompt, "completion_tokens": work.generated}
        details = {
            "total_tokens": work.prompt + work.generated,
            "prompt_tokens_details": {"cached_tokens": work.cached},
            "completion_tokens_details": {"reasoning_tokens": work.reasoning},
        }
        return {"usage": usage | details, "timings": work.timings}

    async def stream() -> AsyncIterator[Document]:
        async for index, update in replies.updates():
            for chunk in choices[index].chunks(update):
                event = head | {"choices": [{"index": index} | chunk]}
                yield event | {"timings": figures()["timings"]} if chunk["finish_reason"] else event
        if request.stream_options and request.stream_options.include_usage:
            yield head | {"choices": []} | figures()

    if request.stream:
        return stream()
    await replies.finish()
    whole = await asyncio.to_thread(lambda: [choice.whole() for choice in choices])
    return head | {"choices": [{"index": i} | choice for i, choice in enumerate(whole)]} | figures()


@dataclass
class _TextChoice:
    job: Job
    tokenizer: Any
    has_scores: bool
    echo: object  # the prompt as it was given, if the text starts with it
    offset: int = 0

    def whole(self) -> Document:
        return self._part(self.job.text, self.job.scores, self.job.finish_reason)

    def chunks(self, update: Update) -> list[Document]:
        part = self._part(update.text, [update.score] if update.score else [], update.finish_reason)
        return [part] if any(part.values()) else []

    def _part(self, text: str, scores: list[Score], reason: str | None) -> Document:
        entries: list[_Entry] = [*scores]
        if (echo := self.echo) is not None:
            job, self.echo = self.job, None
            text = (echo if isinstance(echo, str) else decoded(self.tokenizer, job.prompt)) + text
            # Nothing comes before the first token, so it has no probability.
            entries = [(job.prompt[0], None, []), *job.prompt_scores, *entries]
        logprobs = self._logprobs(entries) if self.has_scores else None
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, entries: list[_Entry]) -> Document:
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        columns: dict[str, list[Any]] = {name: [] for name in names}
        for token, logprob, top in entries:
            text = token_text(self.tokenizer, token)
            likeliest: dict[str, float | None] = {}
            # Parts of characters all have the same text, under which the likeliest is kept.
            for each, value in [*top, (token, logprob)]:
                likeliest.setdefault(token_text(self.tokenizer, each), value)
            row = text, logprob, None if logprob is None else likeliest, self.offset
            for column, item in zip(columns.values(), row, strict=True):
                column.append(item)
            self.offset += len(text)
        return columns


async def _complete(request: Completion, exchange: Exchange) -> Answer:
    if request.best_of not in (None, 1, request.n):
        raise unsupported("best_of", "fewbits does not rank choices, so it must equal n")
    most = _DEFAULT_TOKENS if request.max_tokens is None else request.max_tokens
    more = {"logprobs": request.logprobs, "scores_prompt": request.echo}
    prompts, replies = as_list(request.prompt), Replies(exchange, request.stream)
    await replies.start(prompts, await request.settings(exchange, most, **more), request.n)

    def choice(index: int, job: Job) -> Choice:
        echo = prompts[index // request.n] if request.echo else None
        return _TextChoice(job, exchange.model.tokenizer, request.logprobs is not None, echo)

    head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion"}
    return await with_choices(request, exchange, replies, choice, head)


ROUTES = [Route("/v1/completions", Completion, "text", _complete, stream_end=DONE)]
