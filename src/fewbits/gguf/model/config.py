"""Translating a model's config to and from GGUF's metadata, by the table of architectures."""

import warnings
from typing import Any

from gguf import PoolingType
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
)

from fewbits.errors import InputError
from fewbits.gguf.file import embedding
from fewbits.gguf.file.ends import ends_in
from fewbits.gguf.file.reader import GgufFile
from fewbits.gguf.model.architecture import HEAD, Architecture, text_config
from fewbits.gguf.model.architectures import ARCHITECTURES, READ_AS, entry_name
from fewbits.gguf.model.predictors import COUNT
from fewbits.gguf.model.settings import Metadata, Values
from fewbits.gguf.model.towers import whole_fields
from fewbits.modules.prediction_heads import LAYOUTS

# llama.cpp reads these for some architectures alone. Each is given with the value that it assumes.
_UNREAD = {
    "attention.sliding_window": 0,
    "attention.scale": 0,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
# Keys that start so mark layers which llama.cpp runs only from left to right.
_ONE_WAY = "attention.sliding_window", "ssm.", "shortconv."
_LANGUAGE_MODELS = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"


def architecture_of_model(model: Any) -> Architecture:
    """Returns the model's entry in the table, or raises if it has none."""
    config, name = text_config(model), type(model).__name__
    if (architecture := ARCHITECTURES.get(entry_name(model))) is None:
        known = ", ".join(each.removesuffix("_text") for each in ARCHITECTURES if " " not in each)
        raise InputError(
            f"fewbits cannot write {name} ({config.model_type}) as GGUF by itself; it knows "
            f"{known}. If llama.cpp runs this model, pass any GGUF file of it with --like"
        )
    is_bare = model.base_model is model and not config.is_encoder_decoder
    if name.endswith("ForSequenceClassification"):
        raise InputError(
            f"fewbits writes no reranker or classifier to GGUF, and so not {name} with its head; "
            "choose another kind of file"
        )
    if architecture.head == "none":
        if not is_bare and not name.endswith("ForMaskedLM"):
            raise InputError(f"fewbits writes encoders to GGUF without a head, so not {name}")
    elif is_bare and not architecture.model:
        if architecture.head == "required":
            raise InputError(f"llama.cpp's {architecture.name} needs a head, which {name} lacks")
    elif not name.endswith(_LANGUAGE_MODELS):
        raise InputError(
            f"fewbits writes {config.model_type} to GGUF as a language model, not {name}"
        )
    return architecture


def metadata_of(model: Any, architecture: Architecture) -> Values:
    """Returns the keys and the computed tensors that describe a model's config."""
    config = text_config(model)
    values: Values = {"block_count": config.num_hidden_layers, "vocab_size": config.vocab_size}
    for setting in architecture.settings:
        values |= setting.write(config)
    for setting in architecture.outer:
        values |= setting.write(model.config)
    if not getattr(config, "is_causal", True) and architecture.head != "none":
        if any(key.startswith(_ONE_WAY) for key in values):
            raise InputError(f"llama.cpp cannot run {config.model_type} with is_causal=False")
        values["attention.causal"] = False
    return {key: value for key, value in values.items() if value is not None}


def entry_of_file(file: Metadata) -> tuple[str, Architecture]:
    """Returns the model type that a file is read as, and its entry in the table."""
    named = {key: each for key, each in ARCHITECTURES.items() if each.name == file.architecture}
    if file.architecture == "clip":
        raise InputError("it is a projector, which is read with its model; give the model's file")
    if not named:
        known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES.values()))
        raise InputError(
            f"its architecture is {file.architecture}; of GGUF's, fewbits runs {known}"
        )
    for key, architecture in named.items():
        if architecture.matches(file):
            key = key if file.has_projector else READ_AS.get(key, key)
            return key.partition(" ")[0], architecture
    raise InputError(f"it is another kind of {file.architecture} than {', '.join(named)}")


def config_of(gguf: GgufFile) -> Any:
    """Builds a transformers config from a file's metadata, or raises if none would be faithful."""
    file = Metadata(gguf)
    model_type, architecture = entry_of_file(file)
    if embedding.pooling_in(gguf) == PoolingType.RANK:
        raise InputError("it is a reranker (pooling_type RANK), which fewbits does not read")
    is_embedder, is_encoder = embedding.is_embedder(gguf), architecture.head == "none"
    is_causal = file.get("attention.causal", bool, architecture.name != "gemma-embedding")
    is_one_way = not is_embedder or any(key.startswith(_ONE_WAY) for key in file.unread)
    if is_causal if is_encoder else not is_causal and is_one_way:
        wanted = "causal" if is_causal else "not causal"
        raise InputError(f"its attention is {wanted}, which fewbits does not run in {model_type}")
    if file.get("expert_count", int, 0) and not any("ffn_gate_inp" in x for x in file.shapes):
        raise InputError("it is a mixture of experts, but has no router")
    if "token_embd.weight" not in file.shapes:
        raise InputError("it lacks token_embd.weight")
    predictors = 0 if architecture.is_draft else file.get(COUNT, int, 0)
    layers = file.get("block_count", int) - predictors
    for count in layers, layers + predictors, file.get("decoder_block_count", int, 1):
        if not 0 < count <= len(file.shapes):
            raise InputError(f"it claims {count:,} layers of {len(file.shapes)} tensors")
    ends = ends_in(gguf.values)[: 1 if is_encoder or is_embedder else None]
    fields = {
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id", int | None, None),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": None,
        "num_hidden_layers": layers,
        "vocab_size": file.shapes["token_embd.weight"][0],
        "tie_word_embeddings": HEAD not in file.shapes,
    }
    for setting in architecture.settings:
        fields |= setting.read(file, fields)
    if layout := LAYOUTS.get(model_type):
        fields[layout.field] = predictors
    if not is_causal and not is_encoder:
        fields["is_causal"] = False
    if outer := {k: x for each in architecture.outer for k, x in each.read(file, fields).items()}:
        fields = outer | {"text_config": fields}
    if unread := [key for key, usual in _UNREAD.items() if file.unread.get(key, usual) != usual]:
        warnings.warn(
            f"like llama.cpp, fewbits runs {file.architecture} without this file's "
            + ", ".join(unread),
            stacklevel=1,
        )
    classes: Any = MODEL_MAPPING if is_embedder else MODEL_FOR_CAUSAL_LM_MAPPING
    if projector := gguf.projector:
        try:
            model_type, fields = whole_fields(gguf, projector, fields | {"model_type": model_type})
        except InputError as error:
            raise InputError(f"{projector.path.name}: {error}") from None
        classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    try:
        config = AutoConfig.for_model(model_type, **fields)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise InputError(f"its metadata makes no {model_type} config: {error}") from None
    config.architectures = [architecture.model or classes[type(config)].__name__]
    config.name_or_path, config.quantization_config = str(gguf.path), {"quant_method": "gguf"}
    return config
