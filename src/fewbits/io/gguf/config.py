"""Translating a model's config to and from GGUF's metadata, by the table of architectures."""

import warnings
from typing import Any

import transformers

from fewbits.checkpoints.gguf.file import GgufFile
from fewbits.errors import InputError
from fewbits.io.gguf.architecture import HEAD, Architecture, text_config
from fewbits.io.gguf.architectures import ARCHITECTURES, READ_AS, entry_name
from fewbits.io.gguf.settings import Metadata, Values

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
_SAMPLING = "temp", "top_k", "top_p", "min_p", "penalty_repeat"
_LANGUAGE_MODELS = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"


def architecture_of_model(model: Any) -> Architecture:
    """Returns the model's entry in the table, or raises if it has none."""
    config, name = text_config(model), type(model).__name__
    if (architecture := ARCHITECTURES.get(entry_name(config))) is None:
        known = ", ".join(each.removesuffix("_text") for each in ARCHITECTURES if " " not in each)
        raise InputError(
            f"fewbits cannot write {name} ({config.model_type}) as GGUF by itself; it knows "
            f"{known}. If llama.cpp runs this model, pass any GGUF file of it with --like"
        )
    if architecture.head == "none":
        if model.base_model is not model and not name.endswith("ForMaskedLM"):
            raise InputError(f"fewbits writes encoders to GGUF without a head, so not {name}")
    elif not name.endswith(_LANGUAGE_MODELS):
        raise InputError(
            f"fewbits writes {config.model_type} to GGUF as a language model, not {name}"
        )
    return architecture


def metadata_of(config: Any, architecture: Architecture) -> Values:
    """Returns the keys and the computed tensors that describe a text model's config."""
    values: Values = {"block_count": config.num_hidden_layers, "vocab_size": config.vocab_size}
    for setting in architecture.settings:
        values |= setting.write(config)
    return {key: value for key, value in values.items() if value is not None}


def entry_of_file(file: Metadata) -> tuple[str, Architecture]:
    """Returns the model type that a file is read as, and its entry in the table."""
    named = {key: each for key, each in ARCHITECTURES.items() if each.name == file.architecture}
    if not named:
        known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES.values()))
        raise InputError(
            f"its architecture is {file.architecture}; of GGUF's, fewbits runs {known}"
        )
    for key, architecture in named.items():
        if architecture.matches(file):
            return READ_AS.get(key, key), architecture
    raise InputError(f"it is another kind of {file.architecture} than {', '.join(named)}")


def config_of(gguf: GgufFile) -> Any:
    """Builds a transformers config from a file's metadata, or raises if none would be faithful."""
    file = Metadata(gguf)
    model_type, architecture = entry_of_file(file)
    if file.get("attention.causal", bool, True) != (architecture.head != "none"):
        wanted = "not causal" if architecture.head != "none" else "causal"
        raise InputError(f"its attention is {wanted}, which fewbits does not run in {model_type}")
    if file.get("expert_count", int, 0) and not any("ffn_gate_inp" in x for x in file.shapes):
        raise InputError("it is a mixture of experts, but has no router")
    if "token_embd.weight" not in file.shapes:
        raise InputError("it lacks token_embd.weight")
    # The last blocks may predict further tokens, for speculation. transformers has no such layers.
    layers = file.get("block_count", int) - file.get("nextn_predict_layers", int, 0)
    for count in layers, file.get("decoder_block_count", int, 1):
        if not 0 < count <= len(file.shapes):
            raise InputError(f"it claims {count:,} layers of {len(file.shapes)} tensors")
    fields = _tokens(file) | {
        "num_hidden_layers": layers,
        "vocab_size": file.shapes["token_embd.weight"][0],
        "tie_word_embeddings": HEAD not in file.shapes,
    }
    for setting in architecture.settings:
        fields |= setting.read(file, fields)
    for key in _SAMPLING:
        file.get(f"general.sampling.{key}", float, None)
    if unread := [key for key, usual in _UNREAD.items() if file.unread.get(key, usual) != usual]:
        warnings.warn(
            f"like llama.cpp, fewbits runs {file.architecture} without this file's "
            + ", ".join(unread),
            stacklevel=1,
        )
    try:
        config = transformers.AutoConfig.for_model(model_type, **fields)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise InputError(f"its metadata makes no {model_type} config: {error}") from None
    causal: Any = architecture.model or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config.architectures = [architecture.model or causal.__name__]
    config.name_or_path, config.quantization_config = str(gguf.path), {"quant_method": "gguf"}
    return config


def _tokens(file: Metadata) -> Values:
    def token(name: str) -> Any:
        return file.get(f"tokenizer.ggml.{name}_token_id", (int,), None)

    ends = [*dict.fromkeys(end for end in map(token, ("eos", "eom", "eot")) if end is not None)]
    eos = ends if len(ends) > 1 else next(iter(ends), None)
    return {"bos_token_id": token("bos"), "eos_token_id": eos, "pad_token_id": None}
