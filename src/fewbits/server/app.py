"""The routes, with the checks that every request passes: its key, its size and its model's name."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fewbits.server import schemas
from fewbits.server.errors import ApiError, as_api_error

Document = dict[str, Any]
# Takes a checked request, the model's name, and a future that is done once the client has gone.
Handler = Callable[
    [Any, str, "asyncio.Future[None]"], Awaitable[Document | AsyncIterator[Document]]
]

_ROUTES: dict[str, type[schemas.Request]] = {
    "/v1/chat/completions": schemas.Chat,
    "/v1/completions": schemas.Completion,
    "/v1/embeddings": schemas.Embeddings,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Service(Protocol):
    context: int

    @property
    def handlers(self) -> Mapping[type[schemas.Request], Handler]: ...

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of requests that are running, and that are waiting."""


@dataclass(frozen=True)
class Access:
    names: list[str]  # by which a client may ask for the model. The first is its own.
    api_key: str | None
    max_body: int

    def check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self.api_key is None:
            return
        is_right = hmac.compare_digest(key.strip().encode(), self.api_key.encode())
        if not (is_right and scheme.lower() == "bearer"):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            message = f"this server has the model {self.names[0]!r}, not {name!r:.200}"
            raise ApiError(404, message, "model", "model_not_found")

    async def read_json(self, request: Request) -> object:
        body, size = bytearray(), int(request.headers.get("content-length", 0))
        pieces = request.stream()
        while size <= self.max_body and (piece := await anext(pieces, None)) is not None:
            body += piece
            size = max(size, len(body))
        if size > self.max_body:
            message = f"the body is over {self.max_body:,} bytes, the most that this server takes"
            raise ApiError(413, message, code="request_too_large")
        try:
            return from_json(bytes(body).removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None


def create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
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
        access.check_key(request)
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Document:
        access.check_key(request)
        access.check_name(name)
        return card

    def add_route(path: str, schema: type[schemas.Request]) -> None:
        @app.post(path)
        async def answer(request: Request) -> Response:
            try:
                access.check_key(request)
                fields = schema.model_validate(await access.read_json(request))
                access.check_name(fields.model)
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
    return app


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
