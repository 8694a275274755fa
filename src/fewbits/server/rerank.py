"""/v1/rerank, as Cohere and Jina define it, and as llama.cpp and vLLM serve it."""

from functools import partial
from typing import Annotated

from pydantic import Field

from fewbits.server.embeddings import Encoding
from fewbits.server.fields import Fields, List, OneOf
from fewbits.server.routes import Answer, Document, Exchange, Route
from fewbits.utils.limits import REQUEST_INPUTS


class Passage(Fields):
    text: str


_Document = Annotated[str | Passage, OneOf("a string, or an object with a text")]


class Rerank(Encoding):
    query: str
    documents: Annotated[List[_Document], Field(min_length=1, max_length=REQUEST_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None


async def _rerank(request: Rerank, exchange: Exchange) -> Answer:
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    submit = partial(exchange.model.submit, request.query, texts)
    scores, head = await request.results(exchange, submit, request.max_tokens_per_doc)

    def entry(index: int) -> Document:
        document = {"document": {"text": texts[index]}} if request.return_documents else {}
        score = exchange.model.relevance(scores[index])
        return {"index": index, "relevance_score": score, **document}

    ranked = sorted(range(len(texts)), key=lambda index: -scores[index])
    return head | {"results": [*map(entry, ranked[: request.top_n])]}


ROUTES = [Route("/v1/rerank", Rerank, "rerank", _rerank)]
