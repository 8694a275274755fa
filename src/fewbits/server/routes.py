"""What a protocol's file gives the app, and what it gets for each request."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from starlette.requests import ClientDisconnect

from fewbits.server.errors import ApiError
from fewbits.server.fields import Request
from fewbits.server.images import ImageSource
from fewbits.server.models import Kind
from fewbits.server.monitoring import Record

_T = TypeVar("_T")
Document = dict[str, Any]
Answer = Document | AsyncIterator[Document]  # a whole response, or the events of a stream


@dataclass
class Exchange:
    """One checked request, on its way to its response."""

    name: str  # the model's
    model: Any
    client: object  # Only requests of one client share cached prefixes.
    gone: asyncio.Future[None]  # It is done once the client has gone, or has its response.
    images: ImageSource
    record: Record

    async def result(self, work: Future[_T]) -> _T:
        """Waits for work on another thread, unless the client goes first."""
        either: list[asyncio.Future[Any]] = [waiting := asyncio.wrap_future(work), self.gone]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not waiting.done():
            waiting.cancel()
            raise ClientDisconnect
        return waiting.result()


class Route(NamedTuple):
    path: str
    fields: type[Request]
    kind: Kind  # of the model that serves it
    answer: Callable[[Any, Exchange], Awaitable[Answer]]
    error: Callable[[ApiError], Document] = lambda error: error.body
    stream_end: str = ""  # what follows a stream's last event
