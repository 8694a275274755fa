"""The tokens at which a model's turn ends."""

from typing import Any

from fewbits.gguf.file.ends import named_ends
from fewbits.runtime.text.chat_template import ChatTemplate


def configured_ends(generation_config: Any) -> list[int]:
    given = getattr(generation_config, "eos_token_id", None)
    return [] if given is None else [given] if isinstance(given, int) else [*given]


def turn_ends(tokenizer: Any, generation_config: Any) -> list[int]:
    """Returns the model's own end tokens, and then those that its tokenizer shows to be such.

    A fine-tune often keeps the config of its base model, which knows nothing of turns.
    """
    added = tokenizer.get_added_vocab()
    found = *configured_ends(generation_config), tokenizer.eos_token_id, *named_ends(added)
    ends = [*dict.fromkeys(token for token in found if token is not None)]
    template = str(tokenizer.chat_template or "")
    # Only a template that writes no known end shows one. Others' may close a part of a reply.
    written = {name: token for name, token in added.items() if name in template}
    if template and not named_ends(written) and {*ends}.isdisjoint(written.values()):
        after_reply = ChatTemplate(tokenizer).separators[1]
        ends += after_reply[:1] if {*ends}.isdisjoint(after_reply) else []
    return ends
