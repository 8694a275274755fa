"""/v1/embeddings."""

import asyncio
import base64
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect

from fewbits.inference.requests import BusyError
from fewbits.server import schemas
from fewbits.server.app import Document, Handler
from fewbits.server.errors import ApiError
from fewbits.workflows.embedder import Embedder

_MOST_INPUTS = 2048  # as OpenAI's


class EmbeddingService:
    """Requests take turns, an input at a time, on one thread."""

    def __init__(self, embedder: Embedder, most_requests: int) -> None:
        self._embedder, self._most_requests, self._requests = embedder, most_requests, 0
        self._thread, self.context = ThreadPoolExecutor(1), embedder.context

    @property
    def handlers(self) -> Mapping[type[schemas.Request], Handler]:
        return {schemas.Embeddings: self._embed}

    @property
    def load(self) -> tuple[int, int]:
        return self._requests, 0

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _embed(
        self, request: schemas.Embeddings, name: str, gone: asyncio.Future[None]
    ) -> Document:
        if len(inputs := schemas.as_list(request.input)) > _MOST_INPUTS:
            raise ApiError(
                400, f"input has {len(inputs)} items; send {_MOST_INPUTS} at most", "input"
            )
        if self._requests >= self._most_requests:
            raise BusyError(f"the queue is full, with {self._requests} requests; try again soon")
        self._requests += 1
        data: list[Document] = []
        try:
            sequences = await asyncio.to_thread(lambda: [*map(self._embedder.token_ids, inputs)])
            for ids in sequences:
                if gone.done():
                    raise ClientDisconnect
                vector = await asyncio.wrap_future(self._thread.submit(self._embedder.embed, ids))
                encoded = base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
                embedding = encoded if request.encoding_format == "base64" else vector.tolist()
                data.append({"object": "embedding", "index": len(data), "embedding": embedding})
        finally:
            self._requests -= 1
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, sequences)))
        return {"object": "list", "model": name, "data": data, "usage": usage}
