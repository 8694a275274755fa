"""The routes, and the order of the checks that every request passes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from http import HTTPMethod

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fewbits.server import chat_completions, completions, embeddings, messages, rerank, responses
from fewbits.server.access import Access
from fewbits.server.bodies import BodyReader
from fewbits.server.errors import ApiError, as_api_error
from fewbits.server.images import ImageSource
from fewbits.server.models import Served, chosen, named
from fewbits.server.monitoring import Monitor, Record
from fewbits.server.openapi import openapi
from fewbits.server.routes import Document, Exchange, Route

_PROTOCOLS = chat_completions, completions, responses, messages, embeddings, rerank
ROUTES: dict[str, Route] = {route.path: route for each in _PROTOCOLS for route in each.ROUTES}
_PATHS = {*ROUTES, "/health", "/metrics", "/openapi.json", "/v1/models"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_RECORD = "fewbits.record"
_PING_SECONDS = 10  # A long prompt's stream is silent for longer than clients and proxies wait.


def create_app(models: Sequence[Served], access: Access, log: Callable[[str], object]) -> ASGIApp:
    app, monitor = FastAPI(openapi_url=None), Monitor(models, log)
    bodies = BodyReader(access.max_body)
    images, created = ImageSource(access.image_hosts, access.max_body), int(time.time())
    watchers: set[asyncio.Task[None]] = set()  # The event loop does not keep its tasks alive.

    def card(served: Served) -> Document:
        """It has both OpenAI's fields and Anthropic's."""
        found = {"id": served.name, "object": "model", "created": created, "owned_by": "fewbits"}
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
        found |= {"type": "model", "display_name": served.name, "created_at": date}
        return found | {"kind": served.kind, "max_model_len": served.model.context}

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        response = _error_response(error, request.scope)
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    @app.get("/health")
    async def health() -> Document:
        running, waiting = map(sum, zip(*(each.model.load for each in models), strict=True))
        return {"status": "ok", "running": running, "waiting": waiting}

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        access.check_key(request.headers)
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json")
    def description(request: Request) -> Document:
        access.check_key(request.headers)
        return openapi(ROUTES.values())

    @app.get("/v1/models")
    async def cards(request: Request) -> Document:
        access.check_key(request.headers)
        return {"object": "list", "data": [*map(card, models)], "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def one_card(request: Request, name: str) -> Document:
        access.check_key(request.headers)
        return card(named(models, name))

    def add_route(route: Route) -> None:
        @app.post(route.path)
        async def answer(request: Request) -> Response:
            record: Record = request.scope[_RECORD]
            try:
                access.check_key(request.headers)
                access.check_content_type(request.headers)
                fields = await bodies.read(request, route.fields)
                served = chosen(models, fields.model, route.kind)
                record.model = served.name
                watchers.add(gone := asyncio.create_task(_until_gone(request)))
                gone.add_done_callback(watchers.discard)
                client = record.address, access.key_in(request.headers)
                exchange = Exchange(served.name, served.model, client, gone, images, record)
                if isinstance(result := await route.answer(fields, exchange), dict):
                    return _json_response(result)
                events, headers = _events(result, route, record), {"Cache-Control": "no-cache"}
                return StreamingResponse(events, 200, headers, "text/event-stream")
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                return _error_response(error, request.scope)

    for route in ROUTES.values():
        add_route(route)
    return _monitored(_guarded(app, access), monitor)


def _guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Lets in only the web pages that are allowed, on any path, and answers their preflights."""
    shared = CORSMiddleware(
        app,
        access.origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("Retry-After",),
    )

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp = shared
        try:
            if scope["type"] == "http":
                access.check_sender(Headers(scope=scope))
        except ApiError as error:
            answer = _error_response(error, scope)
        await answer(scope, receive, send)

    return guard


def _monitored(app: ASGIApp, monitor: Monitor) -> ASGIApp:
    async def watch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        path = "/v1/models" if scope["path"].startswith("/v1/models/") else scope["path"]
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        address = (scope.get("client") or "-")[0]
        scope[_RECORD] = record = Record(path if path in _PATHS else "other", method, address)

        async def noting(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            return await app(scope, receive, noting)
        finally:
            monitor.finish(record)

    return watch


async def _until_gone(request: Request) -> None:
    """Returns once the client has disconnected, or the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _json_response(document: Document, status: int = 200) -> Response:
    # It is ASCII, since an error may quote a lone surrogate, which has no UTF-8.
    body = json.dumps(document, allow_nan=False, separators=(",", ":"))
    return Response(body, status, _HEADERS.get(status), "application/json")


def _error_response(error: Exception, scope: Scope) -> Response:
    known, route = as_api_error(error), ROUTES.get(scope["path"])
    return _json_response(route.error(known) if route else known.body, known.status)


def _event(document: Document) -> str:
    name = f"event: {document['type']}\n" if "type" in document else ""
    return f"{name}data: {json.dumps(document)}\n\n"


async def _events(
    documents: AsyncIterator[Document], route: Route, record: Record
) -> AsyncIterator[str]:
    record.status = 499  # It stays so if the client leaves before the end.
    coming = asyncio.ensure_future(anext(documents, None))
    try:
        while True:
            if not (await asyncio.wait([coming], timeout=_PING_SECONDS))[0]:
                yield ": ping\n\n"
            elif (document := coming.result()) is None:
                record.status = 200
                break
            else:
                yield _event(document)
                coming = asyncio.ensure_future(anext(documents, None))
    except ClientDisconnect:
        return
    except Exception as error:
        record.status = (known := as_api_error(error)).status
        yield _event(route.error(known))
    finally:
        coming.cancel()
    yield route.stream_end
