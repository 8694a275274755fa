"""One client's connection, which is dropped if the client stalls."""

import asyncio
import json
import socket
from contextlib import suppress

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from fewbits.server.errors import ApiError

STALL_SECONDS = 10
_BYTES_A_SECOND = 1000  # A slower client stalls too, only later.
_TICK = 0.5
_LAST_SEND_BUFFER = 1 << 14


class Connection(H11Protocol):
    """uvicorn times out only the pause between two requests, and this times every other wait.

    The time that the server spends waiting for the client is counted, and traffic earns it back.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._waited, self._unsent, self._is_stopping = 0.0, 0, False
        self._timer = self.loop.call_later(_TICK, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_stopping:
            self._credit(len(data))
        super().data_received(data)

    def resume_writing(self) -> None:
        self._waited = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._waited = 0
        super().on_response_complete()

    def shutdown(self) -> None:
        self._is_stopping = True
        # Megabytes of buffer would hide that a stream is unread until all of it was generated.
        own = self.transport.get_extra_info("socket")
        with suppress(OSError):  # The client has just gone.
            own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LAST_SEND_BUFFER)
        super().shutdown()

    def _credit(self, count: int) -> None:
        self._waited = max(0, self._waited - count / _BYTES_A_SECOND)

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._credit(max(0, self._unsent - unsent))
        self._unsent = unsent
        expects_more = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        # Reading pauses while a large body waits for its turn, which is no fault of the client's.
        if unsent or (expects_more and (self.transport.is_reading() or self._is_stopping)):
            self._waited += _TICK
        if self._waited < STALL_SECONDS:
            self._timer = self.loop.call_later(_TICK, self._check)
            return
        if not unsent and (self.conn.our_state is h11.SEND_RESPONSE or self.conn.trailing_data[0]):
            self.transport.write(_timeout_response())
        self.transport.abort()


def _timeout_response() -> bytes:
    message = f"the request stalled for {STALL_SECONDS} seconds before it was complete"
    body = json.dumps(ApiError(408, message, code="request_timeout").body)
    head = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    return f"HTTP/1.1 408 Request Timeout\r\n{head}\r\n\r\n{body}".encode()
