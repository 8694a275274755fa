"""/v1/embeddings."""

import asyncio
import base64
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect

from fewbits.runtime.requests import BusyError
from fewbits.server import schemas
from fewbits.server.app import Document, Handlers
from fewbits.server.errors import ApiError, unsupported
from fewbits.workflows.embedder import Embedder

_T = TypeVar("_T")
_MOST_TOKENS = 2048 * 512  # of a request's inputs together, after each has been cut


class EmbeddingService:
    """Requests take turns, an input at a time, on one thread."""

    def __init__(self, embedder: Embedder, most_requests: int) -> None:
        self._embedder, self._most_requests, self._requests = embedder, most_requests, 0
        self._thread, self.context = ThreadPoolExecutor(1), embedder.context
        self.handlers: Handlers = {schemas.Embeddings: self._embed}

    @property
    def load(self) -> tuple[int, int]:
        return self._requests, 0

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _embed(
        self, request: schemas.Embeddings, name: str, gone: asyncio.Future[None]
    ) -> Document:
        inputs, prompt = schemas.as_list(request.input), self._embedder.prompt(request.prompt_name)
        if request.prompt_name is not None and not isinstance(inputs[0], str):
            raise unsupported("prompt_name", "token ids are the whole input, and get no prompt")
        if self._requests >= self._most_requests:
            raise BusyError(f"the queue is full, with {self._requests} requests; try again soon")
        self._requests += 1
        data: list[Document] = []
        sequences, tokens = [], 0
        try:
            for given in inputs:
                sequences.append(await self._turn(gone, self._embedder.token_ids, given, prompt))
                if (tokens := tokens + len(sequences[-1])) > _MOST_TOKENS:
                    message = f"input has over {_MOST_TOKENS:,} tokens; send it in several requests"
                    raise ApiError(400, message, "input")
            for ids in sequences:
                vector = await self._turn(gone, self._embedder.embed, ids, prompt)
                encoded = base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
                embedding = encoded if request.encoding_format == "base64" else vector.tolist()
                data.append({"object": "embedding", "index": len(data), "embedding": embedding})
        finally:
            self._requests -= 1
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
        return {"object": "list", "model": name, "data": data, "usage": usage}

    async def _turn(self, gone: asyncio.Future[None], work: Callable[..., _T], *args: object) -> _T:
        if gone.done():
            raise ClientDisconnect
        return await asyncio.wrap_future(self._thread.submit(work, *args))
