"""What users take from an embedder or a reranker, and how far it is from the original's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fewbits.checkpoints.embedding import cross_encoder_of, pipeline_of, read_pipeline
from fewbits.checkpoints.sources import origin_of
from fewbits.contents.pipeline import CrossEncoder, Pipeline
from fewbits.errors import InputError
from fewbits.evaluation.pooling import embedding
from fewbits.execution.batches import main_output, unpadded_positions

_RANKED_AT_ONCE = 1024  # Comparing each score with each other takes the square of their number.

Results = tuple[torch.Tensor, ...]  # the model's and the reference's, with a row for each input


@dataclass(frozen=True)
class Embedding:
    """The cosine between the vectors that come out of the whole pipeline.

    The lower of the means over batches and over sentences is reported, since a few long windows
    would count for little among the sentences.
    """

    pipeline: Pipeline
    sentences: Sequence[object] = ()  # more batches, on which only the cosine is measured
    unpooled: int = 0  # the tokens of a prompt that is not pooled

    def of(self, model: Any) -> "Embedding":
        """Returns the task as this model's own files define it."""
        own = read_pipeline(source) if (source := origin_of(model)) else None
        return replace(self, pipeline=own or self.pipeline)

    def read(self, output: Any, batch: object) -> list[torch.Tensor]:
        """Returns the vector of each input of a batch, or none if the output has no states."""
        states = output.get("last_hidden_state") if isinstance(output, Mapping) else None
        if states is None or states.ndim != 3:
            return []
        rows = zip(states, unpadded_positions(states, batch), strict=True)
        return [embedding(x[mask], self.pipeline, self.unpooled) for x, mask in rows if mask.any()]

    def figures(self, results: list[Results]) -> dict[str, Any]:
        """Returns fields of `Report`, from the results of the batches and of any sentences."""
        ours, theirs = (len(each[0]) for each in results[0])
        if ours != theirs:
            raise InputError(f"the embeddings have {ours} values, and the original's {theirs}")
        cosines = [torch.cosine_similarity(a, b, eps=1e-30).clamp(max=1) for a, b in results]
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

    @property
    def pipeline(self) -> Pipeline:
        return self.encoder.pipeline

    def read(self, output: Any, batch: object) -> list[torch.Tensor]:
        """Returns the score of each input of a batch, or none if the output is no score."""
        if self.pipeline.pooling:
            scores = Embedding(self.pipeline).read(output, batch)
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


def task_of(model: Any) -> Embedding | Ranking:
    """Returns what to measure besides the outputs. A model with no score has nothing to rank."""
    encoder = cross_encoder_of(model)
    pipeline = None if encoder else pipeline_of(model)
    return Embedding(pipeline) if pipeline else Ranking(encoder or CrossEncoder())
