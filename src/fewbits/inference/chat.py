"""What the commands that generate text need to know of a model, before they load it."""

from typing import Any

import transformers

from fewbits.checkpoints.embedding import gives_embeddings, is_embedder
from fewbits.errors import InputError
from fewbits.modules.meta_model import model_class, skeleton


def generates_text(model: Any) -> bool:
    """Tells whether a model answers text with text, as a decoder or an encoder-decoder."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and model.main_input_name == "input_ids" and not gives_embeddings(model)


def require_language_model(config: Any, source: str) -> None:
    """Raises unless the config is that of a model which continues text."""
    if is_embedder(source):
        raise InputError(
            f"{source} is an embedding model, and generates no text; `fewbits serve` gives its "
            "embeddings"
        )
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    found = model_class(config)
    is_listed = causal is not None and found in (causal, transformers.AutoModelForCausalLM)
    # Most vision-language models are not listed, though they continue text too.
    if not is_listed and not generates_text(skeleton(config)):
        raise InputError(
            f"{source} is a {found.__name__}, and this command needs a model that generates text"
        )
