"""Tells which models are served as embedders or as rerankers, and how long their inputs may be."""

from typing import Any, Literal

import torch

from fewbits.checkpoints.embedding import cross_encoder_of, pipeline_of
from fewbits.checkpoints.sentence_transformers import score_activation
from fewbits.checkpoints.sources import origin_of
from fewbits.contents.pipeline import CrossEncoder, Pipeline
from fewbits.errors import InputError
from fewbits.evaluation.pooling import embedding
from fewbits.execution.batches import longest_input, text_config
from fewbits.modules.meta_model import skeleton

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


def own_limit(model: Any, tokenizer: Any, pipeline: Pipeline, context: int | None) -> int:
    """Returns the most tokens of an input that a model states. Raises if `context` is too long."""
    longest, described = longest_input(model), pipeline.max_seq_length
    if context and longest and context > longest:
        raise InputError(f"this model takes {longest} tokens at once; lower the context")
    stated: int = described or tokenizer.model_max_length
    # A tokenizer with no limit states a huge one.
    return min(stated, longest or described or _UNSTATED_LENGTH)


def require_finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise InputError("the model's outputs are not finite; try wider activations or compute")
    return values
