"""Starts `fewbits serve` on a free port of this machine, or its app in this process."""

import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import anthropic
import httpx2
import openai
from starlette.testclient import TestClient

from fewbits.inference.engine import Limits, engine_for
from fewbits.server.access import Access
from fewbits.server.app import create_app
from fewbits.server.models import Served
from fewbits.workflows.language_model import LanguageModel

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
        anthropic.Anthropic(
            base_url=url,
            api_key=KEY,
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        ) as other,
    ):
        yield SimpleNamespace(process=process, url=url, http=http, client=client, anthropic=other)


def language_model(model, tokenizer, context=256, draft=None):
    engine = engine_for(model, tokenizer, draft, Limits(context, 4, 8)).start()
    return closing(LanguageModel(engine, tokenizer))


def app_of(model, key=None, log=lambda _: None, **access):
    """Returns the app of one language model, whose name is "m"."""
    return create_app([Served(["m"], "text", model)], Access(key, 4_000_000, **access), log)


def app_client(model, key=None, **more):
    return TestClient(app_of(model, key, **more), "http://localhost:8000")


def clients_of(http):
    """Returns the openai and anthropic packages' clients, which send through `http`."""
    options = {"api_key": "-", "max_retries": 0, "http_client": http}
    return (
        openai.OpenAI(base_url="http://localhost/v1", **options),
        anthropic.Anthropic(base_url="http://localhost", **options),
    )


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)
