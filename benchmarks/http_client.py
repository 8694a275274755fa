"""Starts a server with OpenAI's HTTP interface on this machine, and times its replies."""

import json
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple
from urllib.request import Request, urlopen


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_token: float  # the seconds until it came
    decode: float  # the seconds from then to the end


class Run(NamedTuple):
    replies: list[Reply]
    seconds: float

    @property
    def decode_rate(self) -> float:
        return sum(r.tokens - 1 for r in self.replies) / sum(r.decode for r in self.replies)

    @property
    def whole_rate(self) -> float:
        return sum(reply.tokens for reply in self.replies) / self.seconds

    @property
    def first_token(self) -> float:
        return statistics.median(reply.first_token for reply in self.replies)


@contextmanager
def started(command: list[str]) -> Iterator[tuple[str, int]]:
    """Starts a server on a free local port, and gives its address and process id when ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*command, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not _is_ready(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(command)} ended:\n{log.read()}")
                time.sleep(0.2)
            yield url, server.pid
        finally:
            server.terminate()
            server.wait()


def _is_ready(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/health"):
        return True
    return False


def ask(url: str, tokens: int, prompt: str, schema: dict | None = None) -> Reply:
    """Streams a greedy reply. The client is bare, since it shares the cores with the server."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    headers = {"Content-Type": "application/json"}
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    start, first, text = time.perf_counter(), None, ""
    with urlopen(request) as lines:
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            first = first or (time.perf_counter() if text else None)
    counts = event["usage"]["prompt_tokens"], event["usage"]["completion_tokens"]
    end = time.perf_counter()
    first = first or end  # A short reply may end before it has any text.
    return Reply(text, *counts, first - start, end - first)


def ask_all(
    url: str, clients: int, prompts: list[str], tokens: int, schema: dict | None = None
) -> Run:
    """Warms the server up, and then has this many clients share the prompts."""
    ask(url, 8, "Hello.", schema)
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        replies = [*pool.map(partial(ask, url, tokens, schema=schema), prompts)]
        return Run(replies, time.perf_counter() - start)
