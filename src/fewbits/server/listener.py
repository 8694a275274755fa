"""The server's socket, and the uvicorn that runs on it."""

import gc
import ipaddress
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from fewbits.errors import InputError
from fewbits.server.connection import Connection

_BACKLOG = 2048


class Listener:
    """Takes its port at once, so that a busy one is refused before a model loads."""

    def __init__(self, host: str, port: int) -> None:
        if not host.strip():
            raise InputError("the host is empty; give an address such as 127.0.0.1")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # With the protocol named, asyncio turns off Nagle's algorithm, which would delay tokens.
        self._socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        if os.name == "posix":  # On Windows, this would take a port that is in use.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._socket.bind((host, port))
        except (OSError, TypeError) as error:
            self._socket.close()
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"cannot listen on {host}, port {port}: {cause}; choose another --host or --port"
            ) from None
        address, port = self._socket.getsockname()[:2]
        self.is_loopback = ipaddress.ip_address(address).is_loopback
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def close(self) -> None:
        self._socket.close()

    def run(self, app: Any, announce: Callable[[], None]) -> None:
        """Serves until a signal comes, and then until the open requests have been answered."""
        config = uvicorn.Config(
            app, http=Connection, ws="none", lifespan="off", log_level="warning"
        )
        server = uvicorn.Server(config)
        # A full collection would walk all of torch's and transformers' objects, and stop the loop.
        gc.freeze()
        # uvicorn raises a signal again once it has stopped, but an orderly stop is a success.
        before = {
            number: signal.signal(number, lambda *_: setattr(server, "should_exit", True))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            self._socket.listen(_BACKLOG)
            announce()
            server.run([self._socket])
        finally:
            gc.unfreeze()
            for number, handler in before.items():
                signal.signal(number, handler)
