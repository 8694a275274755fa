"""Hands a request to a language model's engine, and brings its updates to the event loop."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from starlette.requests import ClientDisconnect

from fewbits.runtime.chat_requests import ChatRequest
from fewbits.runtime.images import Prompt
from fewbits.runtime.job import Job
from fewbits.runtime.requests import Settings, Update
from fewbits.runtime.text.prompts import too_long
from fewbits.server.errors import ApiError
from fewbits.server.fields import Generation
from fewbits.server.routes import Exchange
from fewbits.utils.limits import REQUEST_CONTAINERS, REQUEST_IMAGES


def settings_of(request: Generation, exchange: Exchange, most: int | None, **more: Any) -> Settings:
    return Settings(
        most,
        temperature=0 if request.top_p == 0 else request.temperature,
        top_k=request.top_k and max(0, request.top_k),
        top_p=request.top_p or None,
        min_p=request.min_p,
        seed=request.seed,
        repetition_penalty=request.repetition_penalty,
        clamps_to_context=True,
        cache_scope=(exchange.client, request.user, request.safety_identifier),
        **more,
    )


@dataclass
class Block:
    """A run of reasoning or of text, or one call, as the Responses and Messages APIs list them."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    text: str = ""  # so far. For a call it is the arguments.
    name: str = ""
    call_id: str = ""
    is_cut: bool = False  # whether the reply ran out of tokens in it


class Replies:
    """The jobs of one request. They are cancelled when its client goes.

    streams: False brings only each job's last update, which spares the event loop the others.
    """

    def __init__(self, exchange: Exchange, streams: bool = True) -> None:
        self._streams = streams
        self._exchange, self._queue = exchange, asyncio.Queue[tuple[int, Update]]()
        self.jobs: list[Job] = []

    async def start(self, prompts: Sequence[Any], settings: Settings, n: int = 1) -> None:
        """Queues `n` replies to each prompt."""
        exchange, loop = self._exchange, asyncio.get_running_loop()
        exchange.model.engine.require_room(len(prompts) * n)

        def listener(index: int, update: Update) -> None:
            if self._streams or update.is_last:
                with suppress(RuntimeError):  # The loop has closed, after a second Ctrl-C.
                    loop.call_soon_threadsafe(self._queue.put_nowait, (index, update))

        def submit() -> list[Job]:
            seeded = [settings] * n
            if (seed := settings.seed) is not None:
                seeded = [replace(settings, seed=seed + i) for i in range(n)]
            asked = [(prompt, each) for prompt in prompts for each in seeded]
            return [*exchange.model.engine.submit(asked, listener)]

        self.jobs = jobs = await asyncio.to_thread(submit)
        exchange.gone.add_done_callback(lambda _: [*map(Job.cancel, jobs)])
        exchange.record.jobs, exchange.record.choices = jobs, n

    async def start_chat(self, request: ChatRequest, settings: Settings, n: int = 1) -> None:
        model = self._exchange.model
        model.engine.require_room(n)
        request = await _with_images(request, self._exchange, model.context)
        prompt, settings = await asyncio.to_thread(
            model.chat.prepare, request, settings, model.context
        )
        await self.start([prompt], settings, n)

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        left = len(self.jobs)
        while left:
            index, update = await self._queue.get()
            if update.error:
                raise update.error
            if update.finish_reason == "cancelled":
                raise ClientDisconnect
            left -= update.is_last
            yield index, update

    async def finish(self) -> None:
        async for _ in self.updates():
            pass

    async def blocks(self) -> AsyncIterator[tuple[Literal["start", "delta", "stop"], Block, str]]:
        """Yields what happens to each block of a single reply, with a delta's text."""
        block = None
        async for _, update in self.updates():
            parts = [(Block("reasoning", 0), update.reasoning), (Block("text", 0), update.text)]
            for call, name, arguments in update.calls:
                label = self.jobs[0].tool_calls[call].id
                parts.append((Block("call", 0, "", name or "", label), arguments))
            for new, text in parts:
                if not (text or new.name):
                    continue
                if block is None or (block.kind, block.call_id) != (new.kind, new.call_id):
                    if block:
                        yield "stop", block, ""
                    block = replace(new, index=block.index + 1 if block else 0)
                    yield "start", block, ""
                if text:
                    block.text += text
                    yield "delta", block, text
        if block:
            block.is_cut = self.jobs[0].finish_reason == "length"
            yield "stop", block, ""


async def prompt_of(request: ChatRequest, exchange: Exchange, limit: int) -> Prompt:
    request = await _with_images(request, exchange, limit)
    prompt: Prompt = await asyncio.to_thread(exchange.model.chat.prompt, request, limit)
    return prompt


def image_part(url: str) -> dict[str, str]:
    """Returns the part of a message that stands for an image, until the image has been read."""
    return {"type": "image", "url": url}


async def _with_images(request: ChatRequest, exchange: Exchange, limit: int) -> ChatRequest:
    """Checks the conversation, and runs the vision tower last, since that may take minutes."""
    _check_arguments(request)
    if not (urls := [part.pop("url") for part in request.parts if "url" in part]):
        return request
    if len(urls) > REQUEST_IMAGES:
        raise ApiError(400, f"that is {len(urls):,} images; send {REQUEST_IMAGES} at most")
    model, shown = exchange.model, []
    model.require_images()
    labels = [f"image {number}" for number in range(1, len(urls) + 1)]
    files = await asyncio.to_thread(lambda: [*map(exchange.images.read, urls, labels)])
    tokens = len((await asyncio.to_thread(model.chat.prompt, request, limit)).ids)
    for data, label in zip(files, labels, strict=True):
        if tokens >= limit:
            raise too_long(f"over {tokens}", limit)
        shown.append(await exchange.result(model.show(data, label, exchange.client)))
        tokens += len(shown[-1].prompt.ids) - 1
    return replace(request, images=shown)


def _check_arguments(request: ChatRequest) -> None:
    """Bounds the JSON inside strings, which a chat template parses, as the body itself is."""
    calls = (call for message in request.messages for call in message.get("tool_calls", ()))
    texts = (x for call in calls if isinstance(x := call["function"]["arguments"], str))
    if (count := sum(text.count("[") + text.count("{") for text in texts)) > REQUEST_CONTAINERS:
        message = f"the tool calls open {count:,} brackets; send {REQUEST_CONTAINERS:,} at most"
        raise ApiError(400, message, "messages")
