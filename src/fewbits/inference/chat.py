"""Turns a prompt into a streamed reply, through the model's chat template, and times it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from tokenizers.decoders import ByteLevel, DecodeStream

from fewbits.compat.model_internals import decodes_by_backend_alone
from fewbits.errors import InputError
from fewbits.execution.batches import inference, is_causal, longest_context
from fewbits.inference.generate import continue_prompts, generate
from fewbits.modules.meta_model import model_class, skeleton

_PLACEHOLDER = "\ue000"  # a character that no chat template holds


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    tokens_per_second: float | None  # by the median decode step; None for a single token


def require_language_model(config: Any, source: str) -> None:
    """Raises unless the config is that of a model which continues text."""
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
    except (TemplateError, ValueError, TypeError) as error:
        what = "a user's turn" if len(turns) == 1 else "a conversation"
        raise InputError(f"the model's chat template fails on {what}: {error}") from None


def _kept_form(tokenizer: Any, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages with their text in a form that the chat template keeps.

    A vision-language model's template may read only a list of parts, and drop a bare string.
    """

    def keeps(content: object) -> bool:
        turn = [{"role": "user", "content": content}]
        return _PLACEHOLDER in _apply_template(tokenizer, turn, tokenize=False)

    def parts(content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    needs_parts = not keeps(_PLACEHOLDER) and keeps(parts(_PLACEHOLDER))
    return [turn | {"content": parts(turn["content"])} for turn in turns] if needs_parts else turns


def _user_turn(tokenizer: Any, text: str) -> list[dict[str, Any]]:
    return _kept_form(tokenizer, [{"role": "user", "content": text}])


def chat_text(tokenizer: Any, turns: list[dict[str, Any]]) -> str:
    """Returns a whole conversation as the model would see it."""
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template; give it plain text")
    return str(_apply_template(tokenizer, _kept_form(tokenizer, turns), tokenize=False))


def turn_opening(tokenizer: Any) -> str:
    """Returns the text that the chat template puts before a user's first words."""
    turn = _apply_template(tokenizer, _user_turn(tokenizer, _PLACEHOLDER), tokenize=False)
    return str(turn.partition(_PLACEHOLDER)[0])


def reply_opening(tokenizer: Any) -> str:
    """Returns the text that the chat template puts between a user's words and the reply's."""
    turns = [{"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant")]
    return chat_text(tokenizer, turns).partition(_PLACEHOLDER)[2].partition(_PLACEHOLDER)[0]


def prompt_ids(tokenizer: Any, prompt: str, config: Any) -> list[int]:
    """Tokenizes a prompt, as a user's turn if the tokenizer has a chat template."""
    if tokenizer.chat_template:
        turn = _user_turn(tokenizer, prompt)
        encoded = _apply_template(tokenizer, turn, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    ids, longest = list(encoded["input_ids"]), longest_context(config)
    if longest and len(ids) >= longest:
        raise InputError(f"the prompt has {len(ids)} tokens, but this model takes {longest} in all")
    return ids


def _decodes_incrementally(tokenizer: Any) -> bool:
    """Tells whether `DecodeStream` gives the same text as decoding all the tokens again.

    That holds for byte-level BPE. With SentencePiece's byte fallback, a later byte can change the
    text before it, and `DecodeStream` then raises.
    """
    if not decodes_by_backend_alone(tokenizer):
        return False
    return isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)


class _Stream:
    """A streamer for `generate`: it times each token, and passes on the new text."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None] | None) -> None:
        self.times: list[float] = []
        self.ids: list[int] = []
        self.text = ""
        self._tokenizer, self._on_text, self._prompt_seen = tokenizer, on_text, False
        is_incremental = on_text is not None and _decodes_incrementally(tokenizer)
        self._decoder = DecodeStream(skip_special_tokens=True) if is_incremental else None

    def put(self, ids: torch.Tensor) -> None:
        if not self._prompt_seen:
            self._prompt_seen = True
            return
        self.times.append(time.perf_counter())
        new = ids.flatten().tolist()
        self.ids += new
        if self._decoder is not None:
            chunk = self._decoder.step(self._tokenizer.backend_tokenizer, new)
            self._advance(self.text + (chunk or ""))
        elif self._on_text:
            # A character whose bytes span tokens is held back until it is complete.
            self._advance(self._decoded().rstrip("\ufffd"))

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
    """Generates until the model stops or its context is full. `on_text` gets each new piece."""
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
    """Returns the tokens per second at which the model prefills this prompt."""
    with inference(model):
        start = time.perf_counter()
        generate(model, ids, 1, attention_mask=[1] * len(ids)).cpu()  # The copy waits for a GPU.
    return len(ids) / (time.perf_counter() - start)
