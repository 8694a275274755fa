"""Writing an embedding model's pipeline, so that llama.cpp gives sentence-transformers' vectors."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fewbits.contents.pipeline import Dense, Pipeline
from fewbits.errors import InputError
from fewbits.gguf.file import embedding
from fewbits.gguf.file.reader import GgufFile
from fewbits.gguf.model.architecture import Architecture
from fewbits.gguf.model.settings import Values

_SAME_LAYERS = 0.995  # the least cosine between two Dense layers that only rounding sets apart


def with_length(pipeline: Pipeline, tokenizer: Any, context: int) -> Pipeline:
    """Returns the pipeline with the length at which sentence-transformers cuts a text."""
    if getattr(tokenizer, "truncation_side", "") == "left":
        raise embedding.refusal("truncation_side, as a long text would lose its end")
    stated = pipeline.max_seq_length or getattr(tokenizer, "model_max_length", context)
    return replace(pipeline, max_seq_length=int(min(stated, context)))


def metadata_for(pipeline: Pipeline, architecture: Architecture, width: int) -> Values:
    """Returns keys and tensors, or raises if llama.cpp would not apply all of the pipeline."""
    values = embedding.own_values(pipeline)
    values["pooling_type"] = int(embedding.POOLING[pipeline.pooling[0]])
    # llama.cpp's server refuses a longer text, and Ollama cuts it.
    values["context_length"] = pipeline.max_seq_length
    if (layer := embedding.folded(pipeline, width)) is None:
        return values
    (weight, bias), name = layer, architecture.projection
    if name is None:
        raise embedding.refusal(f"{_linear_steps(pipeline)} in its {architecture.name}")
    values |= {f"{name}.weight": weight, "embedding_length_out": len(weight)}
    if architecture.name != "gemma-embedding":
        return values | ({f"{name}.bias": bias} if bias.any() else {})
    if bias.any():
        raise embedding.refusal(f"Dense module's bias in its {architecture.name}")
    return values | {"dense_2_feat_in": width, "dense_2_feat_out": len(weight)}


def _linear_steps(pipeline: Pipeline) -> str:
    has_dense = any(isinstance(step, Dense) for step in pipeline.steps)
    return "Dense module" if has_dense else "truncate_dim"


def require_same(pipeline: Pipeline, file: GgufFile, width: int) -> None:
    """Raises unless llama.cpp applies this pipeline to a file that has the metadata of `file`."""
    embedding.own_values(pipeline)
    theirs = embedding.read(file)
    if theirs is None or theirs.pooling != pipeline.pooling:
        raise _unlike(file, f"pooling by {pipeline.pooling[0]}")
    lowers = file.values.get("tokenizer.ggml.normalizer.lowercase", True)
    is_wordpiece = file.values.get("tokenizer.ggml.model") == "bert"
    if pipeline.do_lower_case and not (is_wordpiece and lowers):
        raise _unlike(file, "do_lower_case")
    layers = [embedding.folded(each, width) for each in (pipeline, theirs)]
    a, b = (torch.from_numpy(np.column_stack(x)) if x else torch.ones(1) for x in layers)
    if a.shape != b.shape or torch.cosine_similarity(a.flatten(), b.flatten(), 0) < _SAME_LAYERS:
        raise _unlike(file, _linear_steps(pipeline) if layers[0] else "vector without Dense layers")


def _unlike(file: GgufFile, what: str) -> InputError:
    return InputError(
        f"{file.path} does not give this model's {what}, so llama.cpp's embeddings would be wrong; "
        "give --like a file that does, or choose another kind of file"
    )
