"""Making a language model write, and timing it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers
from jinja2 import TemplateError

from fewbits.errors import InputError
from fewbits.execution.batches import inference, is_causal, longest_context
from fewbits.inference.generate import continue_prompts, generate
from fewbits.modules.meta_model import model_class, skeleton

_MARK = "\ue000"  # a character that no chat template holds


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    tokens_per_second: float | None  # from the median step after the first; None without one


def require_language_model(config: Any, source: str) -> None:
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    found = model_class(config)
    is_listed = causal is not None and found in (causal, transformers.AutoModelForCausalLM)
    # Most vision-language models are not listed, though they continue text too.
    if not is_listed and not is_causal(skeleton(config)):
        raise InputError(
            f"{source} is a {found.__name__}, and this command needs a causal language model"
        )


def _apply_template(tokenizer: Any, turns: list[dict[str, Any]], **options: object) -> Any:
    try:
        return tokenizer.apply_chat_template(turns, **options)
    except (TemplateError, ValueError) as error:
        raise InputError(f"the model's chat template fails on a user's turn: {error}") from None


def _user_turn(tokenizer: Any, text: str) -> list[dict[str, Any]]:
    """A vision-language model's template may read only a list of parts, and drop a bare string."""

    def keeps(content: object) -> bool:
        turn = [{"role": "user", "content": content}]
        return _MARK in _apply_template(tokenizer, turn, tokenize=False)

    needs_parts = not keeps(_MARK) and keeps([{"type": "text", "text": _MARK}])
    return [{"role": "user", "content": [{"type": "text", "text": text}] if needs_parts else text}]


def turn_opening(tokenizer: Any) -> str:
    """What the chat template puts before a user's first words."""
    turn = _apply_template(tokenizer, _user_turn(tokenizer, _MARK), tokenize=False)
    return str(turn.partition(_MARK)[0])


def prompt_ids(tokenizer: Any, prompt: str, config: Any) -> list[int]:
    """The prompt as a user's turn where the tokenizer has a chat template, and else as it is."""
    if tokenizer.chat_template:
        turn = _user_turn(tokenizer, prompt)
        encoded = _apply_template(tokenizer, turn, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    ids, longest = list(encoded["input_ids"]), longest_context(config)
    if longest and len(ids) >= longest:
        raise InputError(f"the prompt has {len(ids)} tokens, but this model takes {longest} in all")
    return ids


class _Stream:
    """A streamer for `generate`: it times each token, and passes on the new text."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None] | None) -> None:
        self.times: list[float] = []
        self.ids: list[int] = []
        self.text = ""
        self._tokenizer, self._on_text, self._prompt_seen = tokenizer, on_text, False

    def put(self, ids: torch.Tensor) -> None:
        if self._prompt_seen:
            self.times.append(time.perf_counter())
            self.ids += ids.flatten().tolist()
            if self._on_text:
                self._advance(self._decoded().rstrip("\ufffd"))  # a character may span tokens
        self._prompt_seen = True

    def end(self) -> None:
        self._advance(self._decoded())

    def _decoded(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(self.ids, **options))

    def _advance(self, text: str) -> None:
        if self._on_text:
            self._on_text(text[len(self.text) :])
        self.text = max(self.text, text, key=len)


def reply(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    max_new_tokens: int,
    on_text: Callable[[str], None] | None = None,
    **sampling: Any,
) -> Reply:
    """Writes until the model stops or its context is full."""
    if longest := longest_context(model.config):
        max_new_tokens = min(max_new_tokens, longest - len(prompt))
    stream = _Stream(tokenizer, on_text)
    with inference(model):
        continue_prompts(
            model,
            tokenizer,
            prompt,
            max_new_tokens,
            attention_mask=[1] * len(prompt),
            streamer=stream,
            **sampling,
        )
    steps = [later - earlier for earlier, later in pairwise(stream.times)]
    return Reply(stream.text, len(stream.ids), 1 / statistics.median(steps) if steps else None)


def prefill_speed(model: Any, ids: list[int]) -> float:
    """Tokens a second when the model takes in a prompt."""
    with inference(model):
        start = time.perf_counter()
        generate(model, ids, 1, attention_mask=[1] * len(ids)).cpu()  # which waits for a GPU
    return len(ids) / (time.perf_counter() - start)
