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

from fewbits.checkpoints.embedding import gives_embeddings, is_embedder
from fewbits.errors import InputError
from fewbits.execution.batches import inference, longest_context
from fewbits.inference.chat_template import ChatTemplate
from fewbits.inference.detokenizer import Detokenizer
from fewbits.inference.generate import continue_prompts, generate, stop_strings_of
from fewbits.inference.prompts import encode
from fewbits.inference.turns import turn_ends
from fewbits.modules.meta_model import model_class, skeleton
from fewbits.utils.limits import USUAL_CONTEXT


@dataclass(frozen=True)
class Reply:
    text: str
    ids: list[int]
    has_ended: bool  # whether the model ended it, and not a limit
    tokens_per_second: float | None  # of decode; None for a single token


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
    return wanted or min(USUAL_CONTEXT, longest or USUAL_CONTEXT)


def prompt_ids(tokenizer: Any, prompt: str, config: Any) -> list[int]:
    """Tokenizes a prompt, as a user's turn if the tokenizer has a chat template."""
    longest = longest_context(config)
    if tokenizer.chat_template:
        ids = ChatTemplate(tokenizer).ids([{"role": "user", "content": prompt}])
    else:
        ids = encode(tokenizer, prompt)
    if longest and len(ids) >= longest:
        raise InputError(f"the prompt has {len(ids)} tokens, but this model takes {longest} in all")
    return ids


class _EndedError(Exception):
    """Ends a reply between two tokens."""


class _Stream:
    """A streamer for `generate`: it times each token, and passes on the new text."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        ends: list[int],
        on_text: Callable[[str], None] | None,
        is_interrupted: Callable[[], bool],
    ) -> None:
        self.times: list[float] = []
        self.ids: list[int] = []
        self.text, self.has_ended = "", False
        self._detokenizer, self._ends, self._on_text = detokenizer, ends, on_text
        self._is_interrupted, self._prompt_seen = is_interrupted, False

    def put(self, ids: torch.Tensor) -> None:
        if not self._prompt_seen:
            self._prompt_seen = True
            return
        self.times.append(time.perf_counter())
        self.ids.append(token := int(ids))
        self._show("" if token in self._ends else self._detokenizer.add(token))
        self.has_ended = token in self._ends or self._detokenizer.has_stopped
        if self.has_ended or self._is_interrupted():
            self.end()
            raise _EndedError

    def end(self) -> None:
        self._show(self._detokenizer.end())

    def _show(self, piece: str) -> None:
        self.text += piece
        if self._on_text:
            self._on_text(piece)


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
    context = () if tokenizer.chat_template or model.config.is_encoder_decoder else prompt
    detokenizer = Detokenizer(tokenizer, stop_strings_of(model), context)
    ends = turn_ends(tokenizer, model.generation_config)
    stream = _Stream(detokenizer, ends, on_text, is_interrupted)
    with inference(model), suppress(_EndedError):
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
    return Reply(stream.text, stream.ids, stream.has_ended, 1 / typical(steps) if steps else None)


def prefill_speed(model: Any, ids: list[int]) -> float:
    """Returns the tokens per second at which the model prefills this prompt."""
    with inference(model):
        start = time.perf_counter()
        generate(model, ids, 1, attention_mask=[1] * len(ids)).cpu()  # The copy waits for a GPU.
    return len(ids) / (time.perf_counter() - start)
