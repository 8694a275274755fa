"""Finding an embedding model's description, in sentence-transformers' files or a GGUF's keys."""

from pathlib import Path
from typing import Any

from fewbits.checkpoints import sentence_transformers
from fewbits.checkpoints.sources import Source, gguf_file, is_gguf, origin_of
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


def is_bare(model: Any) -> bool:
    """Tells whether a model ends at its hidden states."""
    has_no_head = model.base_model is model or "EncoderModel" in type(model).__name__
    return has_no_head and not model.config.is_encoder_decoder


def gives_embeddings(model: Any) -> bool:
    """Tells whether a model or a skeleton is an embedder, by its files or by its lack of a head."""
    if not hasattr(model, "base_model") or not hasattr(model, "config"):
        return False
    return is_bare(model) or (bool(source := origin_of(model)) and is_embedder(source))


def pipeline_of(model: Any) -> Pipeline | None:
    """Returns the description of a model or a skeleton, or None if it is not an embedder."""
    if not gives_embeddings(model):
        return None
    if not (source := origin_of(model)):
        return Pipeline()
    if sentence_transformers.Files(source).is_cross_encoder:
        raise InputError(f"{source} is a cross-encoder, which scores pairs and gives no embeddings")
    return read_pipeline(source) or Pipeline()


def cross_encoder_of(model: Any) -> CrossEncoder | None:
    """Returns the description of a model that takes pairs of texts, or None for any other."""
    if not hasattr(model, "base_model") or getattr(model, "main_input_name", "") != "input_ids":
        return None
    source, config, name = origin_of(model), model.config, type(model).__name__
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
    files = sentence_transformers.Files(source)
    if not (files.is_embedder and any(each.kind == "Pooling" for each in files.modules)):
        return
    kind = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(config), None)
    # T5's encoder alone saves a config that no longer calls itself an encoder-decoder.
    if not (config.is_encoder_decoder or getattr(kind, "__name__", "").endswith("EncoderModel")):
        kind = transformers.MODEL_MAPPING.get(type(config), None)
    if isinstance(kind, type):
        config.architectures = [kind.__name__]


def save_pipeline(model: Any, folder: Path) -> None:
    """Writes the sentence-transformers files that came with a model which is saved in `folder`."""
    if (source := origin_of(model)) and not is_gguf(source):
        sentence_transformers.copy(source, folder)
    elif pipeline := source and read_pipeline(source):
        sentence_transformers.write(pipeline, folder, model.config.get_text_config().hidden_size)
