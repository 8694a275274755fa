"""Finding an embedding model's description, in sentence-transformers' files or a GGUF's keys."""

import os
from pathlib import Path
from typing import Any

from fewbits.checkpoints import sentence_transformers
from fewbits.checkpoints.sources import Source, gguf_file, is_gguf
from fewbits.contents.pipeline import CrossEncoder, Pipeline
from fewbits.errors import InputError


def is_embedder(source: Source) -> bool:
    """Tells whether a source's files say that it gives embeddings, whatever its config's class."""
    if is_gguf(source):
        return read_pipeline(source) is not None
    return sentence_transformers.Files(source).is_embedder


def read_pipeline(source: Source) -> Pipeline | None:
    """Returns a source's description, if it has one. Raises if fewbits cannot apply all of it."""
    if (file := gguf_file(source)) is None:
        return sentence_transformers.read(source)
    from fewbits.gguf.file import embedding  # It is slow to import.

    return embedding.read(file)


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
    if not (source := model.name_or_path):
        return Pipeline()
    if sentence_transformers.Files(source).is_cross_encoder:
        raise InputError(f"{source} is a cross-encoder, which scores pairs and gives no embeddings")
    return read_pipeline(source) or Pipeline()


def cross_encoder_of(model: Any) -> CrossEncoder | None:
    """Returns the description of a model that takes pairs of texts, or None for any other."""
    if not hasattr(model, "base_model") or getattr(model, "main_input_name", "") != "input_ids":
        return None
    source, config, name = model.name_or_path, model.config, type(model).__name__
    if source and (described := sentence_transformers.read_cross_encoder(source)):
        return described
    takes_pairs = name.endswith("ForSequenceClassification") and (
        config.num_labels == 1
        or hasattr(config, "sentence_transformers")
        or any("entail" in str(label).lower() for label in config.id2label.values())
    )
    return CrossEncoder() if takes_pairs or name.endswith("ForQuestionAnswering") else None


def drop_head(config: Any, source: Source) -> None:
    """Makes an embedder's config name the class that sentence-transformers runs, with no head.

    Many keep their ancestor's class in their config, such as Qwen3ForCausalLM or MPNetForMaskedLM,
    and often lack its head's weights. What fewbits saved has the class that it names.
    """
    import transformers

    settings = getattr(config, "quantization_config", None) or {}
    if dict(settings).get("quant_method") == "fewbits":
        return
    files, has_decoder = sentence_transformers.Files(source), config.is_encoder_decoder
    if not (files.is_embedder and any(each.kind == "Pooling" for each in files.modules)):
        return
    bare = (
        transformers.MODEL_FOR_TEXT_ENCODING_MAPPING if has_decoder else transformers.MODEL_MAPPING
    )
    if isinstance(kind := bare.get(type(config), None), type):
        config.architectures = [kind.__name__]


def save_pipeline(source: Source, folder: Path, width: int) -> None:
    """Writes sentence-transformers' files for `source` beside a transformer saved in `folder`.

    width: The size of the transformer's hidden states.
    """
    if not is_gguf(source):
        sentence_transformers.copy(os.fspath(source), folder)
    elif pipeline := read_pipeline(source):
        sentence_transformers.write(pipeline, folder, width)
