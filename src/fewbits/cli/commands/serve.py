"""`fewbits serve`: OpenAI's and Anthropic's HTTP interfaces."""

import os
import re
import secrets
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Option

from fewbits.cli import running
from fewbits.cli.render.terminal import complain, printable
from fewbits.errors import InputError
from fewbits.numeric.budgets import parse_size
from fewbits.utils.limits import MAX_BATCH, MAX_QUEUE

_LIBRARIES = "fastapi", "uvicorn", "prometheus_client"
_LOG_SECONDS = 2  # for which a stop waits, if no one reads the log


def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="Each is a hub id, a folder or a GGUF file: a language model, an embedding model "
            "or a reranker.",
        ),
    ],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The port. 0 takes a free one.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            envvar="FEWBITS_API_KEY",
            help="The key that clients must send. Default: none, or a new one if --host lets other "
            "machines in.",
        ),
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Let other machines in without a key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        Option(
            metavar="URL",
            help="An origin whose web pages may call the server, or * for any. It may be repeated.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A name under which a proxy reaches a server that has no key. It may be repeated.",
        ),
    ] = None,
    allow_image_host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A host from which the server may fetch a request's images. It may be repeated.",
        ),
    ] = None,
    name: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT",
            help="The name that clients ask for, given once for each model. Default: MODEL.",
        ),
    ] = None,
    draft: running.Draft = "auto",
    context: running.Context = None,
    max_batch: Annotated[
        int, Option(min=1, metavar="N", help="The most replies that are generated at once.")
    ] = MAX_BATCH,
    max_queue: Annotated[
        int, Option(min=0, metavar="N", help="The most requests that wait. More get status 429.")
    ] = MAX_QUEUE,
    cache_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The memory for all KV caches. Default: half of what the weights leave.",
        ),
    ] = None,
    max_body: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The largest request body. Default: 4MB, or 32MB if a model takes images.",
        ),
    ] = None,
    *,
    loading: running.Loading,
) -> None:
    """Serve models through the APIs of OpenAI and Anthropic.

    A model that is not quantized runs as it is, unless an option such as --weights gives a format.
    Ctrl-C or SIGTERM lets the running replies end, and then stops.
    """
    if not all(map(find_spec, _LIBRARIES)):
        raise InputError(f"serving needs more libraries: pip install {' '.join(_LIBRARIES)}")
    if api_key is not None and not re.fullmatch("[!-~]([ -~]*[!-~])?", api_key):
        raise InputError("an API key is printable ASCII text, with no space at its ends")
    if api_key and no_api_key:
        raise InputError("--no-api-key contradicts --api-key or FEWBITS_API_KEY; drop one of them")
    body_bytes, cache_bytes = (x if x is None else parse_size(x) for x in (max_body, cache_memory))

    from fewbits.cli.serving import Offer
    from fewbits.runtime.engine import Limits
    from fewbits.runtime.worker import Worker
    from fewbits.server.access import Access, as_host, as_origin
    from fewbits.server.listener import Listener

    offer = Offer(models, name, draft, loading)
    origins, hosts = {*map(as_origin, allow_origin or ())}, {*map(as_host, allow_host or ())}
    image_hosts = {as_host(each).strip("[]") for each in allow_image_host or ()}
    with closing(Listener(host, port)) as listener, offer, ExitStack() as stack:
        from fewbits.server.app import create_app

        served = offer.start(Limits(context, max_batch, max_queue, cache_bytes))
        if not (api_key or no_api_key or listener.is_loopback):
            api_key = secrets.token_hex(24)
            complain(
                f"other machines can reach {host}, so clients must send the API key below; "
                "--api-key sets your own, and --no-api-key runs without one",
                "note",
            )
            complain(api_key, "API key")
        if body_bytes is None:
            body_bytes = 32_000_000 if offer.takes_images else 4_000_000
        hosts.add(host.lower())
        access = Access(api_key, body_bytes, origins, hosts, listener.is_loopback, image_hosts)
        # A pipe that no one reads would otherwise stop the server once it is full.
        stack.callback((logger := Worker("fewbits log")).close, _LOG_SECONDS)

        def log(line: str) -> None:
            logger.submit(os.write, 2, f"{printable(line)}\n".encode())

        def announce() -> None:
            for each, facts in served:
                complain(f"{each.name} at {listener.url}/v1, {facts}", "serving")

        listener.run(create_app([each for each, _ in served], access, log), announce)
