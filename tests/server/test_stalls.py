"""Clients that stall, against a server in this process whose timeout is short."""

import asyncio
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event, Thread
from types import SimpleNamespace

import pytest
import uvicorn
from served import app_of, wait_until

from fewbits.server import connection
from fewbits.server.app import ROUTES

STALL = 0.5
HEAD = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


def request(prompt, headers=""):
    body = json.dumps({"prompt": prompt})
    return f"{HEAD}{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


class Service:
    """The prompt says how it answers."""

    context, load = 8, (0, 0)

    def __init__(self):
        self.is_gone = Event()

    async def answer(self, request, exchange):
        (gone := exchange.gone).add_done_callback(lambda _: self.is_gone.set())

        async def endless():
            while not gone.done():
                yield {"text": "x" * 100_000}
                await asyncio.sleep(0)

        await asyncio.sleep(3 * STALL * (request.prompt == "slow"))
        return endless() if request.prompt == "endless" else {"text": "x" * len(request.prompt)}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", STALL)
    monkeypatch.setattr(connection, "_TICK", STALL / 10)
    service, path = Service(), "/v1/completions"
    monkeypatch.setitem(ROUTES, path, ROUTES[path]._replace(answer=service.answer))
    app = app_of(service)
    config = uvicorn.Config(app, http=connection.Connection, lifespan="off", log_config=None)
    running = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as own, ExitStack() as clients:
        address, thread = own.getsockname(), Thread(target=running.run, args=([own],), daemon=True)
        thread.start()

        def connect(sent):
            client = clients.enter_context(socket.create_connection(address, 60))
            client.sendall(sent)
            return client

        yield SimpleNamespace(connect=connect, service=service)
        running.should_exit = True  # The clients are still connected.
        thread.join(60)
        assert not thread.is_alive()


def received(client):
    with client.makefile("rb") as stream:
        return stream.read()


def test_a_request_that_stalls_is_told_so_and_an_idle_connection_is_closed(server):
    chunked = f"{HEAD}Transfer-Encoding: chunked\r\n\r\n1\r\n{{\r\n".encode()
    starts = b"P", HEAD.encode(), request("x")[:-3], chunked, request("x" * 200_000)[:-3]
    idle, second = server.connect(b""), server.connect(request("x") + b"POST /")
    for client in [*map(server.connect, starts)]:
        head, _, body = received(client).partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 408")
        assert "stalled" in json.loads(body)["error"]["message"]
    assert received(idle) == b""
    assert [part[:3] for part in received(second).split(b"HTTP/1.1 ")[1:]] == [b"200", b"408"]


def test_a_trickle_of_bytes_does_not_keep_a_connection(server):
    client = server.connect(f"{HEAD}X-Long: ".encode())

    def is_dropped():
        try:
            return not client.send(b"x")
        except ConnectionError:
            return True

    wait_until(is_dropped)


def test_a_stream_that_is_never_read_is_cancelled(server):
    server.connect(request("endless"))
    assert server.service.is_gone.wait(60)


def test_a_slow_reply_and_a_slow_upload_are_no_stalls(server):
    waiting = server.connect(request("slow", "Connection: close\r\n"))
    uploading, sent = server.connect(b""), request("x" * 60_000, "Connection: close\r\n")
    for start in range(0, len(sent), 1000):
        uploading.sendall(sent[start : start + 1000])
        time.sleep(STALL / 20)
    assert received(waiting).startswith(b"HTTP/1.1 200")
    assert received(uploading).startswith(b"HTTP/1.1 200")


def test_a_large_body_outlasts_those_that_stall_before_it(server):
    large = request("x" * 500_000, "Connection: close\r\n")
    with ThreadPoolExecutor(25) as pool:
        stalled = [pool.submit(server.connect, large[:-9]) for _ in range(24)]
        whole = pool.submit(server.connect, large)
        assert received(whole.result()).startswith(b"HTTP/1.1 200")
        assert {received(each.result())[:12] for each in stalled} == {b"HTTP/1.1 408"}
