"""The part of transformers' own server that knows how each family of models writes a tool call."""

from typing import Any


def response_template(tokenizer: Any, config: Any) -> dict[str, Any] | None:
    """Returns the tokenizer's template for parsing replies, or else that of the model's family."""
    from transformers.cli.serving import utils  # This import is slow.

    # Older releases of transformers know no families.
    of_family = getattr(utils, "get_response_template", lambda *_: None)
    return getattr(tokenizer, "response_template", None) or of_family(tokenizer, config)
