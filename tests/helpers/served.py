"""Starts `fewbits serve` on a free port of this machine, or its app in this process."""

import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import httpx2
import openai
from starlette.testclient import TestClient

from fewbits.inference.engine import Limits, engine_for
from fewbits.server.access import Access
from fewbits.server.app import create_app
from fewbits.server.completions import TextService

KEY = "secret"


@contextmanager
def started(*arguments):
    """Gives the process and its address, once it is ready."""
    command = [sys.executable, "-m", "fewbits", "serve", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while not (
                found := re.search(r"serving: .* at (http://127.0.0.1:\d+)", "".join(lines))
            ):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            yield process, found[1]
        finally:
            process.kill()


@contextmanager
def served(model, *options):
    headers = {"Authorization": f"Bearer {KEY}"}
    with (
        started(model, "--port", 0, "--api-key", KEY, *options) as (process, url),
        httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http,
        openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client,
    ):
        yield SimpleNamespace(process=process, http=http, client=client)


@contextmanager
def text_service(model, tokenizer, context=256):
    engine = engine_for(model, tokenizer, None, Limits(context, 4, 8)).start()
    with closing(TextService(engine, tokenizer, model.config)) as service:
        yield service


def app_client(service, key=None, **access):
    """Returns an HTTP client of the service's app, in which the model's name is "m"."""
    app = create_app(service, Access(["m"], key, 4_000_000, **access))
    return TestClient(app, "http://localhost:8000")


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)
