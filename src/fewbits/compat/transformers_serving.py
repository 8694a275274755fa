"""The part of transformers' own server that knows how each family of models writes a tool call."""

import inspect
from functools import cache
from types import SimpleNamespace
from typing import Any


def response_template(tokenizer: Any, config: Any) -> dict[str, Any] | None:
    """Returns the tokenizer's template for parsing replies, or else that of the model's family."""
    from transformers.cli.serving import utils  # This import is slow.

    # In transformers 5.17 it takes a model, of which it reads only the config.
    takes_model = "model" in inspect.signature(utils.get_response_template).parameters
    given: Any = SimpleNamespace(config=config) if takes_model else config
    return utils.get_response_template(tokenizer, given)


def parse_response(text: str, template: Any, prefix: str, tools: list[Any]) -> Any:
    """Parses a reply. Only a tokenizer has this method, though for text it needs no vocabulary."""
    return _empty_tokenizer().parse_response(text, template, prefix=prefix, tools=tools)


@cache
def _empty_tokenizer() -> Any:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
