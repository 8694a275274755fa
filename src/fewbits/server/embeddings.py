"""OpenAI's /v1/embeddings."""

import asyncio
import base64
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from fewbits.server.errors import unsupported
from fewbits.server.fields import Inputs, Request, as_list
from fewbits.server.routes import Answer, Document, Exchange, Route


class Encoding(Request):
    ignored = ("keep_alive",)
    truncate: bool | None = None  # Ollama's field
    # vLLM's field, in which -1 is the model's own limit.
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None

    async def results(
        self, exchange: Exchange, submit: Callable[..., Any], each_document: int | None = None
    ) -> tuple[list[Any], Document]:
        """Returns the result for each input, and the fields that every such response has."""
        truncates, most = self.truncate, self.truncate_prompt_tokens
        if most == 0 or (most and truncates is False):
            raise unsupported(
                "truncate_prompt_tokens", "it must be -1 or a count, and truncate true"
            )
        if most == -1:
            truncates, most = True, None
        job = await asyncio.to_thread(
            submit, truncates=truncates, most_tokens=each_document or most
        )
        exchange.gone.add_done_callback(lambda _: job.cancel())
        exchange.record.encoding = job
        results, usage = await exchange.result(job.future), ("prompt_tokens", "total_tokens")
        head = {"object": "list", "model": exchange.name, "usage": dict.fromkeys(usage, job.tokens)}
        return results, head | {"timings": exchange.record.work().timings}


class Embeddings(Encoding):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    prompt_name: str | None = None


async def _embed(request: Embeddings, exchange: Exchange) -> Answer:
    inputs = as_list(request.input)
    submit = partial(exchange.model.submit, inputs, request.prompt_name, request.dimensions)
    vectors, head = await request.results(exchange, submit)

    def entry(index: int, vector: Any) -> Document:
        if request.encoding_format == "base64":
            values = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            values = vector.tolist()
        return {"object": "embedding", "index": index, "embedding": values}

    return head | {"data": await asyncio.to_thread(lambda: [entry(*x) for x in enumerate(vectors)])}


ROUTES = [Route("/v1/embeddings", Embeddings, "embedding", _embed)]
