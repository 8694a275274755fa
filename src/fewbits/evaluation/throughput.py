"""Timing a model's prefill and decode, or its forward pass if it does not generate text."""

import copy
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from fewbits.execution.batches import inference, longest_context, main_output, run, token_ids
from fewbits.inference.engine import engine_for
from fewbits.inference.generate import generate
from fewbits.runtime.chat import prompt_ids
from fewbits.runtime.engine import EngineLoop, Limits
from fewbits.runtime.requests import Settings
from fewbits.runtime.timed_reply import reply
from fewbits.tensors.core.tensor import Tensor

QUESTION = "What is a tensor?"  # the prompt for a chat model
_OPENING = "The best way to learn a language is"  # the prompt for a base model
# Both lengths are short, because every quantize and compare command times each of its models.
_REPLY_TOKENS = 24
_PREFILL_TOKENS = 256
_FEW_STEPS = 5
_ANY_MEMORY = 2**62  # So short a reply needs no limit.
_REPEATS = 3  # the fewest whose median ignores a slow first call


@dataclass(frozen=True)
class TimedRun:
    """A language model's sample reply and speeds, or else another model's batches a second."""

    text: str | None = None
    tokens_per_second: float | None = None  # the speed of decode
    prompt_tokens_per_second: float | None = None  # the speed of prefill
    batches_per_second: float | None = None


class ThroughputTest:
    """Times models on the same inputs. Only a causal language model is given a tokenizer."""

    def __init__(self, batches: list[object], tokenizer: Any, config: Any, context: int) -> None:
        self._batches, self._tokenizer, self._context = batches, tokenizer, context
        self.prompt = None
        if tokenizer is not None:
            self.prompt = QUESTION if tokenizer.chat_template else _OPENING
            self._prompt_ids = prompt_ids(tokenizer, self.prompt, longest_context(config))

    def run(self, model: Any) -> TimedRun:
        if self._tokenizer is None:
            return TimedRun(batches_per_second=_batch_rate(model, self._batches[:1]))
        ids: Any = token_ids(self._batches[0])
        prompt = ids[:1, : min(_PREFILL_TOKENS, self._context - 1)]
        with _as_it_is_run(model):
            job, steps = reply(self._engine(model), self._prompt_ids, Settings(_REPLY_TOKENS))
            for _ in range(1 if prompt.is_cpu else 2):  # A GPU's first call compiles its kernels.
                start = time.perf_counter()
                generate(model, prompt, 1, attention_mask=torch.ones_like(prompt), draft=None)
            prefill = prompt.shape[1] / (time.perf_counter() - start)
        # A chat's reply does not go on from its prompt, so SentencePiece's first space is dropped.
        text = job.text.removeprefix(" ") if self._tokenizer.chat_template else job.text
        return TimedRun(text, 1 / statistics.median(steps) if steps else None, prefill)

    def decode_only(self, model: Any) -> TimedRun:
        """Times a few steps after one token, since a large model takes long over any prompt."""
        settings = Settings(_FEW_STEPS + 1, min_new_tokens=_FEW_STEPS + 1)
        with _as_it_is_run(model):
            _, steps = reply(self._engine(model), self._prompt_ids[:1], settings)
        return TimedRun(tokens_per_second=1 / statistics.median(steps) if steps else None)

    def _engine(self, model: Any) -> EngineLoop:
        return engine_for(model, self._tokenizer, None, Limits(cache_memory=_ANY_MEMORY))

    def run_in_bfloat16(self, original: Any) -> TimedRun:
        """Times a bfloat16 copy of a float model. On many processors that is the faster way."""
        narrow = {
            id(p): torch.nn.Parameter(p.detach().bfloat16(), requires_grad=False)
            for p in original.parameters()
            if p.is_floating_point()
        }
        try:
            return self.run(copy.deepcopy(original, narrow))
        except RuntimeError as error:  # Some of torch's operators have no bfloat16 kernel.
            reason = str(error).partition("\n")[0]
            message = f"the original does not run in bfloat16, so it is timed in float32: {reason}"
            warnings.warn(message, stacklevel=2)
            return TimedRun()


@contextmanager
def _as_it_is_run(model: Any) -> Iterator[None]:
    """A float model is the baseline, and a hook keeps it to transformers' own code."""
    is_float = not any(isinstance(each, Tensor) for each in model.parameters())
    hook = model.register_forward_pre_hook(lambda *_: None) if is_float else nullcontext()
    with hook, inference(model):
        yield


def _batch_rate(model: Any, batches: list[object]) -> float | None:
    """Returns the median speed of a forward pass, or None if there are no batches."""
    times = []
    with inference(model):
        for batch in batches * _REPEATS:
            start = time.perf_counter()
            main_output(run(model, batch))[0].sum().item()  # Reading a value waits for a GPU.
            times.append(time.perf_counter() - start)
    return 1 / statistics.median(times) if times else None
