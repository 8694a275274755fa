"""The routes, and the order of the checks that every request passes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from fewbits.server import schemas
from fewbits.server.access import Access
from fewbits.server.bodies import BodyReader
from fewbits.server.errors import ApiError, as_api_error

Document = dict[str, Any]
# Takes a checked request, the model's name, and a future that is done once the client has gone.
Handler = Callable[
    [Any, str, "asyncio.Future[None]"], Awaitable[Document | AsyncIterator[Document]]
]
Handlers = Mapping[type[schemas.Request], Handler]

_ROUTES: dict[str, type[schemas.Request]] = {
    "/v1/chat/completions": schemas.Chat,
    "/v1/completions": schemas.Completion,
    "/v1/embeddings": schemas.Embeddings,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Service(Protocol):
    context: int
    handlers: Handlers

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of requests that are running, and that are waiting."""

    def close(self) -> None: ...


def create_app(service: Service, access: Access) -> ASGIApp:
    app, bodies = FastAPI(openapi_url=None), BodyReader(access.max_body)
    card = {"id": access.names[0], "object": "model", "created": int(time.time())}
    card |= {"owned_by": "fewbits", "max_model_len": service.context}
    watchers: set[asyncio.Task[None]] = set()  # The event loop does not keep its tasks alive.

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: Exception) -> Response:
        return _error_response(error)

    @app.get("/health")
    async def health() -> Document:
        return {"status": "ok", **dict(zip(("running", "waiting"), service.load, strict=True))}

    @app.get("/v1/models")
    async def models(request: Request) -> Document:
        access.check_key(request.headers)
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Document:
        access.check_key(request.headers)
        access.check_name(name)
        return card

    def add_route(path: str, schema: type[schemas.Request]) -> None:
        @app.post(path)
        async def answer(request: Request) -> Response:
            try:
                access.check_key(request.headers)
                access.check_content_type(request.headers)
                fields = await bodies.read(request, schema)
                access.check_name(fields.model)
                fields.user = _identity(request, fields.user)
                if schema not in service.handlers:
                    served = (each for each, kind in _ROUTES.items() if kind in service.handlers)
                    raise ApiError(400, f"this model serves only {' and '.join(served)}")
                watchers.add(gone := asyncio.create_task(_until_gone(request)))
                gone.add_done_callback(watchers.discard)
                result = await service.handlers[schema](fields, access.names[0], gone)
                if isinstance(result, dict):
                    return JSONResponse(result)
                headers = {"Cache-Control": "no-cache"}
                return StreamingResponse(_events(result), 200, headers, "text/event-stream")
            except ClientDisconnect:
                return Response(status_code=400)
            except Exception as error:
                return _error_response(error)

    for route in _ROUTES.items():
        add_route(*route)
    return _guarded(app, access)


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
            answer = _error_response(error)
        await answer(scope, receive, send)

    return guard


def _identity(request: Request, user: str | None) -> str:
    """Tells clients apart by their address and key, as well as by the user that they name."""
    address = request.client and request.client.host
    return json.dumps([address, request.headers.get("authorization"), user])


async def _until_gone(request: Request) -> None:
    """Returns once the client has disconnected, or the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _error_response(error: Exception) -> Response:
    known = as_api_error(error)
    return JSONResponse(known.body, known.status, _HEADERS.get(known.status))


async def _events(documents: AsyncIterator[Document]) -> AsyncIterator[str]:
    try:
        async for document in documents:
            yield f"data: {json.dumps(document)}\n\n"
    except Exception as error:
        yield f"data: {json.dumps(as_api_error(error).body)}\n\n"
    yield "data: [DONE]\n\n"
