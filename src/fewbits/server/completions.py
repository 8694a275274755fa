"""/v1/chat/completions and /v1/completions: from a request to jobs, and on to a response."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

from starlette.requests import ClientDisconnect

from fewbits.errors import InputError
from fewbits.inference.tool_calls import ToolParser
from fewbits.runtime.engine import EngineLoop
from fewbits.runtime.requests import Job, Settings, Update
from fewbits.runtime.text.chat_template import ChatTemplate, UnshownToolsError
from fewbits.runtime.text.detokenizer import decoded
from fewbits.server import schemas
from fewbits.server.app import Document, Handlers
from fewbits.server.choices import ChatChoice, TextChoice
from fewbits.server.errors import ApiError, unsupported
from fewbits.utils.limits import REQUEST_CONTAINERS

_COMPLETION_TOKENS = 16  # OpenAI's default, which chat does not have
_THINK = "<think>"
_Answer = Document | AsyncIterator[Document]


async def _settings(request: schemas.Generation, max_tokens: int | None, **more: Any) -> Settings:
    """Reads the biases on a thread, since a logit_bias may list a whole vocabulary."""
    biases = await asyncio.to_thread(lambda: {int(k): v for k, v in request.logit_bias.items()})
    return Settings(
        max_tokens,
        temperature=0 if request.top_p == 0 else request.temperature,
        top_k=request.top_k and max(0, request.top_k),
        top_p=request.top_p or None,
        min_p=request.min_p,
        seed=request.seed,
        stop=request.stop,
        repetition_penalty=request.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=biases,
        clamps_to_context=True,
        cache_scope=(request.user, request.safety_identifier),
        **more,
    )


def _as_message(message: schemas.Message, index: int) -> Document:
    """Returns a message with one name for each of its fields."""
    fields = message.model_dump(exclude_none=True, exclude={"refusal", "reasoning"})
    if message.refusal and not message.content:
        fields["content"] = message.refusal
    if message.reasoning is not None:
        fields.setdefault("reasoning_content", message.reasoning)
    if not (message.tool_calls or {"content", "reasoning_content"} & fields.keys()):
        raise ApiError(400, f"messages.{index} has no content", f"messages.{index}.content")
    return fields


def _check_arguments(messages: list[schemas.Message]) -> None:
    """Bounds the JSON inside strings, which a chat template parses, as the body itself is."""
    texts = (call.function.arguments for message in messages for call in message.tool_calls)
    if (count := sum(text.count("[") + text.count("{") for text in texts)) > REQUEST_CONTAINERS:
        message = f"the tool calls open {count:,} brackets; send {REQUEST_CONTAINERS:,} at most"
        raise ApiError(400, message, "messages")


class TextService:
    def __init__(self, engine: EngineLoop, tokenizer: Any, config: Any) -> None:
        self._engine, self._tokenizer, self._config = engine, tokenizer, config
        self.context, self._template = engine.most_tokens, ChatTemplate(tokenizer)
        self.handlers: Handlers = {schemas.Chat: self._chat, schemas.Completion: self._complete}

    @property
    def load(self) -> tuple[int, int]:
        return self._engine.load

    def close(self) -> None:
        self._engine.close(cancel=True)

    def _chat_prompt(self, request: schemas.Chat) -> tuple[list[int], ToolParser | None]:
        _check_arguments(request.messages)
        messages = [_as_message(message, index) for index, message in enumerate(request.messages)]
        offered = [] if request.tool_choice == "none" else request.tools
        for index, tool in enumerate(offered):
            if tool.function.strict:
                reason = "fewbits cannot hold a call to its schema, so it must be false"
                raise unsupported(f"tools.{index}.function.strict", reason)
        tools = [tool.model_dump(exclude_none=True) for tool in offered]
        try:
            parser = ToolParser(self._tokenizer, self._config, tools) if tools else None
        except InputError as error:
            raise unsupported("tools", str(error)) from None
        # Templates have one of these two switches, or neither if the model does not reason.
        effort = request.reasoning_effort
        switches: dict[str, Any] = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        try:
            ids = self._template.ids(
                messages, tools, limit=self.context, **(switches if effort else {})
            )
        except UnshownToolsError as error:
            raise unsupported("tools", str(error)) from None
        if effort == "none" and decoded(self._tokenizer, ids[-8:], False).rstrip().endswith(_THINK):
            raise unsupported("reasoning_effort", "this model's chat template always has it reason")
        return ids, parser

    async def _chat(self, request: schemas.Chat, name: str, gone: asyncio.Future[None]) -> _Answer:
        if request.top_logprobs and not request.logprobs:
            raise unsupported("top_logprobs", "it needs logprobs to be true")
        limits = {request.max_completion_tokens, request.max_tokens} - {None}
        if len(limits) > 1:
            raise unsupported("max_tokens", "it differs from max_completion_tokens")
        count = (request.top_logprobs or 0) if request.logprobs else None
        settings = await _settings(request, next(iter(limits), None), logprobs=count, is_reply=True)
        ids, tools = await asyncio.to_thread(self._chat_prompt, request)

        def choice(job: Job, _: object) -> ChatChoice:
            most_calls = None if request.parallel_tool_calls else 1
            return ChatChoice(job, self._tokenizer, request.logprobs, tools, most_calls)

        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "model": name}
        return await self._answer(request, [ids], settings, choice, head, gone)

    async def _complete(
        self, request: schemas.Completion, name: str, gone: asyncio.Future[None]
    ) -> _Answer:
        if request.best_of not in (None, 1, request.n):
            raise unsupported("best_of", "fewbits does not rank choices, so it must equal n")
        tokens = _COMPLETION_TOKENS if request.max_tokens is None else request.max_tokens
        settings = await _settings(
            request, tokens, logprobs=request.logprobs, scores_prompt=request.echo
        )

        def choice(job: Job, prompt: object) -> TextChoice:
            has_scores = request.logprobs is not None
            return TextChoice(job, self._tokenizer, has_scores, prompt if request.echo else None)

        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "model": name}
        prompts = schemas.as_list(request.prompt)
        return await self._answer(request, prompts, settings, choice, head, gone)

    async def _answer(
        self,
        request: schemas.Generation,
        prompts: list[Any],
        settings: Settings,
        new_choice: Callable[[Job, object], ChatChoice | TextChoice],
        head: Document,
        gone: asyncio.Future[None],
    ) -> _Answer:
        if request.stream_options and not request.stream:
            raise unsupported("stream_options", "it needs stream to be true")
        self._engine.require_room(len(prompts) * request.n)
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Update]]()

        def listener(index: int, update: Update) -> None:
            if request.stream or update.is_last:
                with suppress(RuntimeError):  # The loop has closed, after a second Ctrl-C.
                    loop.call_soon_threadsafe(queue.put_nowait, (index, update))

        asked = [prompt for prompt in prompts for _ in range(request.n)]

        def submit() -> list[Job]:
            seeded = [settings] * request.n
            if (seed := settings.seed) is not None:
                seeded = [replace(settings, seed=seed + i) for i in range(request.n)]
            return self._engine.submit([*zip(asked, cycle(seeded))], listener)

        jobs = await asyncio.to_thread(submit)
        gone.add_done_callback(lambda _: [*map(Job.cancel, jobs)])
        choices = [new_choice(job, prompt) for job, prompt in zip(jobs, asked, strict=True)]
        head |= {"created": int(time.time())}

        async def updates() -> AsyncIterator[tuple[int, Update]]:
            left = len(jobs)
            while left:
                index, update = await queue.get()
                if update.error:
                    raise update.error
                left -= update.is_last
                if update.finish_reason == "cancelled":
                    return
                yield index, update

        def usage() -> Document:
            firsts, written = jobs[:: request.n], sum(len(job.ids) for job in jobs)
            read = sum(len(job.prompt) for job in firsts)
            counts = {"prompt_tokens": read, "completion_tokens": written}
            details = {"cached_tokens": sum(job.cached_tokens for job in firsts)}
            return counts | {"total_tokens": read + written, "prompt_tokens_details": details}

        async def stream() -> AsyncIterator[Document]:
            async for index, update in updates():
                for chunk in choices[index].chunks(update):
                    yield head | {"choices": [{"index": index} | chunk]}
            if request.stream_options and request.stream_options.include_usage:
                yield head | {"choices": [], "usage": usage()}

        if request.stream:
            return stream()
        async for _ in updates():
            pass
        if gone.done():
            raise ClientDisconnect
        whole = await asyncio.to_thread(lambda: [choice.whole() for choice in choices])
        listed = [{"index": index} | choice for index, choice in enumerate(whole)]
        return head | {"choices": listed, "usage": usage()}
