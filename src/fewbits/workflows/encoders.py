"""Tells which models are served as embedders or as rerankers, and holds what both need."""

from typing import Any, Literal

import torch

from fewbits.checkpoints.embedding import cross_encoder_of, pipeline_of
from fewbits.checkpoints.sentence_transformers import score_activation
from fewbits.checkpoints.sources import origin_of
from fewbits.contents.pipeline import CrossEncoder, Pipeline
from fewbits.errors import InputError
from fewbits.evaluation.pooling import embedding, transformer_of
from fewbits.execution.batches import longest_input, text_config
from fewbits.execution.text_encoder import TextEncoder
from fewbits.inference.batched import BatchedModel
from fewbits.modules.meta_model import skeleton
from fewbits.runtime.worker import Worker
from fewbits.workflows.encoder_queue import EncoderQueue

_UNSTATED_LENGTH = 4096  # the most tokens of an input, for a model that states no limit


def kind_of(config: Any) -> Literal["embedding", "rerank"] | None:
    """Says what a model gives, without reading its weights. None is for any other model.

    It raises for a classifier or a cross-encoder that cannot rerank.
    """
    if reranker_of(model := skeleton(config)):
        return "rerank"
    return "embedding" if pipeline_of(model) else None


def reranker_of(model: Any) -> tuple[CrossEncoder, str] | None:
    """Returns a reranker's description, and the class of torch.nn that its scores go through."""
    encoder, name, source = cross_encoder_of(model), type(model).__name__, origin_of(model)
    is_classifier = name.endswith("ForSequenceClassification")
    if encoder and encoder.pipeline.pooling:
        states = torch.zeros(1, text_config(model).hidden_size)
        scores = len(embedding(states, encoder.pipeline))
    elif encoder and encoder.token_ids:
        scores, size = 1, text_config(model).vocab_size
        if not (model.can_generate() and all(0 <= each < size for each in encoder.token_ids)):
            raise InputError(f"the LogitScore of {source} names logits that its {name} lacks")
    elif is_classifier:
        scores = model.config.num_labels
    elif encoder:
        raise InputError(f"{source} is a {name}, which gives a pair no score, and so cannot rerank")
    else:
        return None
    if scores != 1 or not encoder:
        raise InputError(
            f"{source} is a classifier with {scores} labels; a reranker gives one score for a pair"
        )
    return encoder, score_activation(source, model.config)


class Encoder:
    """Any thread but the worker's may call it. The constructor waits for a few short passes."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        pipeline: Pipeline,
        context: int | None,
        worker: Worker,
        most_requests: int,
    ) -> None:
        longest, described = longest_input(model.eval()), pipeline.max_seq_length
        if context and longest and context > longest:
            raise InputError(f"this model takes {longest} tokens at once; lower the context")
        stated: int = described or tokenizer.model_max_length  # It is huge if there is no limit.
        self._own_limit = min(stated, longest or described or _UNSTATED_LENGTH)
        self.context: int = context or self._own_limit
        self._model = transformer_of(model) if pipeline.pooling else model
        self._pipeline, self._encoder = pipeline, TextEncoder(tokenizer, pipeline)
        self._batched = worker.submit(BatchedModel, self._model, not pipeline.pooling).result()
        self._queue = EncoderQueue(self._batched, worker, most_requests)
        self.is_batched = self._batched.is_batched

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of requests that are running, and that are waiting."""
        return self._queue.load


def require_finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise InputError("the model's outputs are not finite; try wider activations or compute")
    return values
