"""Turns a prompt into a streamed reply, through the model's chat template, and times it."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers
from jinja2 import TemplateError

from fewbits.errors import InputError
from fewbits.execution.batches import inference, is_causal, longest_context, text_config
from fewbits.inference.detokenizer import Detokenizer
from fewbits.inference.generate import continue_prompts, generate
from fewbits.modules.meta_model import model_class, skeleton
from fewbits.utils.files import require_unicode
from fewbits.utils.limits import USUAL_CONTEXT

_PLACEHOLDER = "\ue000"  # a character that no chat template holds


@dataclass(frozen=True)
class Reply:
    text: str
    ids: list[int]
    tokens_per_second: float | None  # of decode; None for a single token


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


def usable_context(config: Any, wanted: int | None) -> int:
    """Returns the most tokens of a sequence whose cache is kept, after checking a wanted number."""
    longest, rope = longest_context(config), getattr(text_config(config), "rope_parameters", None)
    # Beyond its first limit, LongRoPE rotates every position anew, which voids a cache.
    if rope and rope.get("rope_type") == "longrope":
        longest = rope.get("original_max_position_embeddings", longest)
    if wanted is not None and not 2 <= wanted <= (longest or wanted):
        raise InputError(f"this model's context is from 2 to {longest} tokens, not {wanted}")
    return wanted or min(USUAL_CONTEXT, longest or USUAL_CONTEXT)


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


def conversation_ids(tokenizer: Any, turns: list[dict[str, Any]], **options: object) -> list[int]:
    """Tokenizes a conversation, up to the start of the model's next reply."""
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template, so it can only continue plain text")
    options |= {"add_generation_prompt": True, "tokenize": False}
    text = _apply_template(tokenizer, _kept_form(tokenizer, turns), **options)
    require_unicode(text, "the conversation")
    return [*tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]]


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
        ids = conversation_ids(tokenizer, [{"role": "user", "content": prompt}])
    else:
        ids = [*tokenizer(require_unicode(prompt, "the prompt"))["input_ids"]]
    longest = longest_context(config)
    if longest and len(ids) >= longest:
        raise InputError(f"the prompt has {len(ids)} tokens, but this model takes {longest} in all")
    return ids


class _InterruptedError(Exception):
    """Ends a reply between two tokens."""


class _Stream:
    """A streamer for `generate`: it times each token, and passes on the new text."""

    def __init__(
        self,
        tokenizer: Any,
        on_text: Callable[[str], None] | None,
        is_interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        self.times: list[float] = []
        self.ids: list[int] = []
        self._detokenizer, self._on_text = Detokenizer(tokenizer), on_text or (lambda _: None)
        self._is_interrupted, self._prompt_seen = is_interrupted, False

    text = property(lambda self: self._detokenizer.text)

    def put(self, ids: torch.Tensor) -> None:
        if not self._prompt_seen:
            self._prompt_seen = True
            return
        self.times.append(time.perf_counter())
        for token in ids.flatten().tolist():
            self.ids.append(token)
            self._on_text(self._detokenizer.add(token))
        if self._is_interrupted():
            self.end()
            raise _InterruptedError

    def end(self) -> None:
        self._on_text(self._detokenizer.end())


def reply(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    max_new_tokens: int,
    on_text: Callable[[str], None] | None = None,
    is_interrupted: Callable[[], bool] = lambda: False,
    draft: Any = None,
    **options: Any,
) -> Reply:
    """Generates until the model stops or its context is full. `on_text` gets each new piece."""
    if longest := longest_context(model.config):
        max_new_tokens = min(max_new_tokens, longest - len(prompt))
    stream = _Stream(tokenizer, on_text, is_interrupted)
    with inference(model), suppress(_InterruptedError):
        continue_prompts(
            model,
            tokenizer,
            prompt,
            max_new_tokens,
            attention_mask=[1] * len(prompt),
            streamer=stream,
            draft=draft,
            **options,
        )
    steps = [later - earlier for earlier, later in pairwise(stream.times)]
    # With a draft, most tokens may take no pass of their own.
    typical = statistics.median if draft is None else statistics.fmean
    return Reply(stream.text, stream.ids, 1 / typical(steps) if steps else None)


def prefill_speed(model: Any, ids: list[int]) -> float:
    """Returns the tokens per second at which the model prefills this prompt."""
    with inference(model):
        start = time.perf_counter()
        generate(model, ids, 1, attention_mask=[1] * len(ids)).cpu()  # The copy waits for a GPU.
    return len(ids) / (time.perf_counter() - start)
