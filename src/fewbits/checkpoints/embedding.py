"""Finding an embedding model's description, in sentence-transformers' files or a GGUF's keys."""

import os
from pathlib import Path
from typing import Any

from fewbits.checkpoints import sentence_transformers
from fewbits.checkpoints.pipeline import Pipeline
from fewbits.checkpoints.sources import Source, is_gguf


def is_embedder(source: Source) -> bool:
    """Tells whether a source's files say that it gives embeddings, whatever its config's class."""
    if is_gguf(source):
        return read_pipeline(source) is not None
    return sentence_transformers.describes_embedder(source)


def read_pipeline(source: Source) -> Pipeline | None:
    """Returns a source's description, if it has one. Raises if fewbits cannot apply all of it."""
    if not is_gguf(source):
        return sentence_transformers.read(source)
    from fewbits.checkpoints.gguf import embedding  # It is slow to import.
    from fewbits.checkpoints.gguf.file import GgufFile

    return embedding.read(GgufFile(Path(source)))


def gives_embeddings(model: Any) -> bool:
    """Tells whether a model or a skeleton is an embedder, by its files or by its lack of a head."""
    if not hasattr(model, "base_model") or not hasattr(model, "config"):
        return False
    is_bare = model.base_model is model or "EncoderModel" in type(model).__name__
    if is_bare and not model.config.is_encoder_decoder:
        return True
    return bool(model.name_or_path) and is_embedder(model.name_or_path)


def pipeline_of(model: Any) -> Pipeline | None:
    """Returns the description of a model or a skeleton, or None if it is not an embedder."""
    if not gives_embeddings(model):
        return None
    return (read_pipeline(model.name_or_path) if model.name_or_path else None) or Pipeline()


def drop_head(config: Any, source: Source) -> None:
    """Makes the config of an embedder that is built on a decoder name the class without a head.

    Such a model keeps its ancestor's class in its config, often without the head's weights.
    """
    import transformers

    names = config.architectures or ()
    generates = [hasattr(getattr(transformers, str(name), None), "generate") for name in names]
    if all(generates) and not config.is_encoder_decoder and is_embedder(source):
        config.architectures = [transformers.MODEL_MAPPING[type(config)].__name__]


def save_pipeline(source: Source, folder: Path, width: int) -> None:
    """Writes sentence-transformers' files for `source` beside a transformer saved in `folder`.

    width: The size of the transformer's hidden states.
    """
    if not is_gguf(source):
        sentence_transformers.copy(os.fspath(source), folder)
    elif pipeline := read_pipeline(source):
        sentence_transformers.write(pipeline, folder, width)
