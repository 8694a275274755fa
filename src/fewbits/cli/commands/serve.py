"""`fewbits serve`: OpenAI's HTTP interface."""

import re
import secrets
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from fewbits.cli import running
from fewbits.cli.render.terminal import complain
from fewbits.errors import InputError
from fewbits.numeric.budgets import format_size, parse_size
from fewbits.utils.limits import MAX_BATCH, MAX_QUEUE


def serve(
    model: running.Model,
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
    name: Annotated[
        str | None, Option(metavar="TEXT", help="The name that clients ask for. Default: MODEL.")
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
    max_body: Annotated[str, Option(metavar="SIZE", help="The largest request body.")] = "4MB",
    *,
    loading: running.Loading,
) -> None:
    """Serve a language model or an embedding model through an OpenAI-compatible API.

    A model that is not quantized runs as it is, unless an option such as --weights gives a format.
    Ctrl-C or SIGTERM lets the running replies end, and then stops.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise InputError("serving needs FastAPI and uvicorn: pip install fastapi uvicorn")
    if api_key is not None and not re.fullmatch("[!-~]([ -~]*[!-~])?", api_key):
        raise InputError("an API key is printable ASCII text, with no space at its ends")
    if api_key and no_api_key:
        raise InputError("--no-api-key contradicts --api-key or FEWBITS_API_KEY; drop one of them")
    body_bytes = parse_size(max_body)
    cache_bytes = None if cache_memory is None else parse_size(cache_memory)

    from fewbits.cli.runnable import Runnable
    from fewbits.server.access import Access, as_host, as_origin
    from fewbits.server.listener import Listener

    runnable = Runnable(model, draft, loading)
    origins, hosts = {*map(as_origin, allow_origin or ())}, {*map(as_host, allow_host or ())}
    with closing(Listener(host, port)) as listener, runnable:
        from fewbits.runtime.engine import Limits
        from fewbits.server.app import Service, create_app
        from fewbits.server.completions import TextService

        service: Service
        if runnable.is_embedder:
            from fewbits.inference.adapter import describe_path
            from fewbits.server.embeddings import EmbeddingService
            from fewbits.workflows.embedder import Embedder

            if runnable.has_draft_model:
                raise InputError(f"{model} gives embeddings, and so takes no draft")
            embedder = Embedder(loaded := runnable.load(False), runnable.tokenizer, context)
            service = EmbeddingService(embedder, max_batch + max_queue)
            room, path = "", describe_path(loaded)
        else:
            engine = runnable.engine(Limits(context, max_batch, max_queue, cache_bytes)).start()
            service, path = TextService(engine, runnable.tokenizer, runnable.family), runnable.path
            room = f", {max_batch} replies at once, {format_size(engine.cache_memory)} of cache"
        names = [name] if name else [model, Path(model).absolute().name]
        if not (api_key or no_api_key or listener.is_loopback):
            api_key = secrets.token_hex(24)
            complain(
                f"other machines can reach {host}, so clients must send the API key below; "
                "--api-key sets your own, and --no-api-key runs without one",
                "note",
            )
            complain(api_key, "API key")
        access = Access(
            names, api_key, body_bytes, origins, {*hosts, host.lower()}, listener.is_loopback
        )
        limited = f"a context of {service.context} tokens{room}; {path}"
        try:
            listener.run(
                create_app(service, access),
                lambda: complain(f"{names[0]} at {listener.url}/v1, with {limited}", "serving"),
            )
        finally:
            service.close()
