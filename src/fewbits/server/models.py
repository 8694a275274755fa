"""The models that a server offers, and which of them a request means."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from fewbits.server.errors import ApiError

if TYPE_CHECKING:
    from fewbits.workflows.embedder import Embedder
    from fewbits.workflows.language_model import LanguageModel
    from fewbits.workflows.reranker import Reranker

Kind = Literal["text", "embedding", "rerank"]
_PURPOSES = {"text": "generates text", "embedding": "gives embeddings", "rerank": "reranks"}


@dataclass(frozen=True)
class Served:
    names: Sequence[str]  # by which a client may ask for it. The first is its own.
    kind: Kind
    model: "LanguageModel | Embedder | Reranker"

    @property
    def name(self) -> str:
        return self.names[0]


def named(models: Sequence[Served], name: str) -> Served:
    """A model's own name comes before another's short one."""
    found = [each for each in models if each.name == name] or [x for x in models if name in x.names]
    if len(found) != 1:
        own = ", ".join(repr(each.name) for each in models)
        message = f"this server has the model{'s' * (len(models) > 1)} {own}, not {name!r:.200}"
        raise ApiError(404, message, "model", "model_not_found")
    return found[0]


def chosen(models: Sequence[Served], name: str | None, kind: Kind) -> Served:
    """Without a name, it is the first model that can serve the route."""
    able = [each for each in models if each.kind == kind]
    found = named(models, name) if name is not None else (able or models)[0]
    if found.kind != kind:
        remedy = f"ask for {able[0].name!r}" if able else "this server has none"
        message = f"{found.name!r} only {_PURPOSES[found.kind]}, and this route needs a model that"
        raise ApiError(400, f"{message} {_PURPOSES[kind]}; {remedy}", "model")
    return found
