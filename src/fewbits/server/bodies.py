"""Reads and validates the bodies of requests, in bounded time and memory however many arrive."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np
from pydantic_core import from_json
from starlette.requests import Request

from fewbits.server import fields
from fewbits.server.errors import ApiError
from fewbits.utils.limits import REQUEST_CONTAINERS

_SMALL_BODY = 1 << 16
_LARGE_BODIES = 8  # The rest wait in their sockets, and hold up no small one.


class BodyReader:
    def __init__(self, max_body: int) -> None:
        self._max_body, self._large = max_body, asyncio.Semaphore(_LARGE_BODIES)
        self._parsing = asyncio.Lock()

    async def read(self, request: Request, schema: type[fields.Request]) -> fields.Request:
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            message = f"the Content-Encoding is {encoding:.200}; send the body uncompressed"
            raise ApiError(415, message, code="unsupported_media_type")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async with AsyncExitStack() as held:
            async for piece in request.stream():
                if len(body) <= _SMALL_BODY < len(body) + len(piece):
                    await held.enter_async_context(self._large)
                body += piece
                self._check_size(len(body))
            if len(body) <= _SMALL_BODY:
                return _parsed(body, schema)
            # Parsing holds the GIL, so more threads would only delay the event loop further.
            async with self._parsing:
                return await asyncio.to_thread(_parsed, body, schema)

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            message = f"the body is over {self._max_body:,} bytes, which is the server's --max-body"
            raise ApiError(413, message, code="request_too_large")


def _containers(body: bytearray) -> int:
    """Counts the arrays and objects of a JSON text, which cost far more to build than the rest."""
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quoted = np.logical_xor.accumulate(text == ord('"'))
    return int(np.count_nonzero(((text == ord("[")) | (text == ord("{"))) & ~is_quoted))


def _parsed(body: bytearray, schema: type[fields.Request]) -> fields.Request:
    if (count := _containers(body)) > REQUEST_CONTAINERS:
        message = f"the body has {count:,} arrays and objects; send {REQUEST_CONTAINERS:,} at most"
        raise ApiError(400, message)
    try:
        document = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ApiError(400, "the body is nested more than 200 levels deep") from None
        raise ApiError(400, f"the body is not JSON: {error}") from None
    return schema.model_validate(document)
