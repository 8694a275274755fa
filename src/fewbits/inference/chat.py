"""What the commands that generate text need to know of a model, before they load it."""

from collections.abc import Sequence
from typing import Any

import transformers

from fewbits.checkpoints.embedding import gives_embeddings, is_embedder
from fewbits.errors import InputError
from fewbits.execution.batches import longest_context
from fewbits.inference.images import Shown
from fewbits.modules.meta_model import model_class, skeleton
from fewbits.runtime.text.chat_template import ChatTemplate, Message
from fewbits.runtime.text.prompts import encode

_UNSTATED_CONTEXT = 2**20  # of a model that states no limit, such as a recurrent one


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


def usable_context(config: Any, wanted: int | None) -> int:
    """Returns the most tokens of a sequence whose cache is kept, after checking a wanted number."""
    longest = longest_context(config)
    if wanted is not None and not 2 <= wanted <= (longest or wanted):
        raise InputError(f"--context must be from 2 to {longest} for this model, not {wanted}")
    return wanted or longest or _UNSTATED_CONTEXT


def user_turn(text: str, images: Sequence[Shown] = ()) -> Message:
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def prompt_ids(tokenizer: Any, prompt: str, config: Any, images: Sequence[Shown] = ()) -> list[int]:
    """Tokenizes a prompt, as a user's turn if the tokenizer has a chat template."""
    longest, expansions = longest_context(config), [each[:2] for each in images]
    if tokenizer.chat_template:
        ids = ChatTemplate(tokenizer).ids([user_turn(prompt, images)], images=expansions)
    else:
        ids = encode(tokenizer, "".join(each.text for each in images) + prompt)
    if longest and len(ids) >= longest:
        raise InputError(f"the prompt has {len(ids)} tokens, but this model takes {longest} in all")
    return ids
