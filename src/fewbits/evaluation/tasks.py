"""What users take from an embedder or a reranker, and how far it is from the original's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch

from fewbits.checkpoints.embedding import read_pipeline
from fewbits.contents.pipeline import CrossEncoder, Pipeline
from fewbits.errors import InputError
from fewbits.evaluation.pooling import embedding
from fewbits.execution.batches import main_output, unpadded_positions

_RANKED_AT_ONCE = 1024  # Comparing each score with each other takes the square of their number.


class Results(NamedTuple):
    """A row for each input, of the model and of the reference."""

    ours: torch.Tensor
    theirs: torch.Tensor


class Task(Protocol):
    @property
    def sentences(self) -> Sequence[object]:
        """More batches, on which only the task is measured."""

    def of(self, model: Any) -> "Task":
        """Returns the task as this model's own files define it."""

    def read(self, output: Any, batch: object) -> list[torch.Tensor]:
        """Returns the result of each input of a batch, or none if the output has no such thing."""

    def figures(self, results: list[Results]) -> dict[str, Any]:
        """Returns fields of `Report`, from the results of the batches and of any sentences."""


@dataclass(frozen=True)
class Embedding:
    """The cosine between the vectors that come out of the whole pipeline.

    The lower of the means over batches and over sentences is reported, since a few long windows
    would count for little among the sentences.
    """

    pipeline: Pipeline
    sentences: Sequence[object] = ()
    unpooled: int = 0  # the tokens of a prompt that is not pooled

    def of(self, model: Any) -> "Embedding":
        own = read_pipeline(model.name_or_path) if getattr(model, "name_or_path", "") else None
        return replace(self, pipeline=own or self.pipeline)

    def read(self, output: Any, batch: object) -> list[torch.Tensor]:
        states = output.get("last_hidden_state") if isinstance(output, Mapping) else None
        if states is None or states.ndim != 3:
            return []
        rows = zip(states, unpadded_positions(states, batch), strict=True)
        return [embedding(x[mask], self.pipeline, self.unpooled) for x, mask in rows if mask.any()]

    def figures(self, results: list[Results]) -> dict[str, Any]:
        ours, theirs = (len(each[0]) for each in results[0])
        if ours != theirs:
            raise InputError(f"the embeddings have {ours} values, and the original's {theirs}")
        cosines = [torch.cosine_similarity(*each, eps=1e-30).clamp(max=1) for each in results]
        return {
            "cosine": min(float(each.mean()) for each in cosines),
            "pooling": " and ".join(self.pipeline.pooling),
            "inputs": sum(map(len, cosines)),
        }


@dataclass(frozen=True)
class Ranking:
    """The scores of a model that gives one number for an input, and their order.

    The scores are taken before any sigmoid, which would hide the errors far from the middle.
    """

    encoder: CrossEncoder = CrossEncoder()  # noqa: RUF009 (It is frozen.)
    groups: Sequence[int] = ()  # each query's number of passages; without them, all are one group
    sentences: Sequence[object] = ()

    def of(self, model: Any) -> "Ranking":
        return self

    def read(self, output: Any, batch: object) -> list[torch.Tensor]:
        if self.encoder.pipeline.pooling:
            scores = Embedding(self.encoder.pipeline).read(output, batch)
        elif tokens := self.encoder.token_ids:
            rows = zip(output.logits, unpadded_positions(output.logits, batch), strict=True)
            logits = [row[mask][-1, [*tokens]] for row, mask in rows]
            scores = [each[:1] - each[1:].sum() for each in logits]
        else:
            values, _ = main_output(output)
            scores = [*values] if values.shape[1:] == (1,) else []
        return [score.cpu().double() for score in scores if len(score) == 1]

    def figures(self, results: list[Results]) -> dict[str, Any]:
        scores = torch.cat(results[0], 1)
        alike = ordered = spread = 0.0
        same_first = []
        for group in scores.split([*self.groups] or _RANKED_AT_ONCE):
            ours, theirs = ((each[:, None] - each).sign() for each in group.T)
            alike, ordered = alike + (ours * theirs > 0).sum(), ordered + (theirs != 0).sum()
            spread += (group[:, 1] - group[:, 1].mean()).square().sum()
            same_first.append(bool(group[group[:, 0].argmax(), 1] == group[:, 1].max()))
        errors = scores[:, 0] - scores[:, 1]
        figures = {"inputs": len(scores), "score_error": float(errors.square().mean().sqrt())}
        if ordered:
            figures["score_spread"] = float(spread / len(scores)) ** 0.5
            figures["order"] = float(alike / ordered)
        if ordered and self.groups:
            figures["same_best"] = sum(same_first) / len(same_first)
        return figures
