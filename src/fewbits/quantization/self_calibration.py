"""Calibration text that a language model writes itself, so that no data set is needed."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from fewbits.errors import InputError
from fewbits.kernels.base.memory import release_spare
from fewbits.execution.batches import inference, is_causal, longest_context, text_config
from fewbits.quantization.apply import convert
from fewbits.inference.generate import generate
from fewbits.inference.fused_forward import fused_body
from fewbits.inference.kv_cache import set_cache_format
from fewbits.execution.float_model import Original
from fewbits.inference.chat import turn_opening
from fewbits.execution.run_context import Tensors, Worker, untracked
from fewbits.numeric.formats import as_format
from fewbits.numeric.recipes import Recipe

USUAL_TOKENS = 8192
_LENGTH, _AT_ONCE = 256, 8


def own_text(
    original: Original, tokenizer: Any, worker: Worker, tokens: int = USUAL_TOKENS
) -> list[object]:
    """Batches of one sequence each, the same every time. An int8 copy writes them."""
    if not is_causal(original.model):
        raise InputError(
            f"gptq needs sample inputs, and a {type(original.model).__name__} cannot write its "
            "own; pass calibration=, or method='search'"
        )
    ids = worker.once(f"own-text-{tokens}", partial(_write, original, tokenizer, worker, tokens))
    release_spare()
    return [*ids["ids"].split(1)]


def _write(original: Original, tokenizer: Any, worker: Worker, tokens: int) -> Tensors:
    quiet = Worker(
        lambda items, _: worker.track(items, "Copying") if original.is_streamed else items
    )
    writer = convert(original.copy(), original, Recipe("int8:g32"), "nearest", None, quiet)
    writer.generation_config = type(writer.generation_config)()  # nothing ends a text early
    if fused_body(writer):
        set_cache_format(writer, as_format("int8:g32"))
    length = min(_LENGTH, max(2, tokens), longest_context(writer) or _LENGTH)
    count = -(-tokens // length)
    groups = [(first, min(_AT_ONCE, count - first)) for first in range(0, count, _AT_ONCE)]
    openings = [
        ids for ids in _openings(writer, tokenizer) if len(ids) < length // 2 or len(ids) == 1
    ]
    prompts = [
        (first, torch.tensor([openings[first // _AT_ONCE % len(openings)]] * size))
        for first, size in worker.ranks.share(groups)
    ]
    steps = sum(length - prompt.shape[1] + 1 for _, prompt in prompts)
    ticks = iter((worker.track if steps else untracked)([*range(steps)], "Sampling"))
    progress = SimpleNamespace(put=lambda _: next(ticks, None), end=lambda: None)
    with inference(writer):
        written = [
            generate(
                writer,
                prompt,
                length - prompt.shape[1],
                do_sample=True,
                top_k=200,
                generator=torch.Generator().manual_seed(seed),
                streamer=progress,
            ).cpu()
            for seed, prompt in prompts
        ]
    next(ticks, None)
    return {"ids": torch.cat(worker.ranks.join(written))}


def _openings(model: Any, tokenizer: Any) -> list[list[int]]:
    """The start of a document; and, for a chat model, that of a user's turn."""
    config, names = text_config(model), ("bos_token_id", "eos_token_id")
    given = (getattr(each, name, None) for name in names for each in (config, model.config))
    marks = (mark for each in given for mark in (each if isinstance(each, list) else [each]))
    start = next((m for m in marks if isinstance(m, int) and 0 <= m < config.vocab_size), 0)
    if tokenizer is None:
        return [[start]]
    openings = [tokenizer("\n")["input_ids"][:2] or [start]]
    if tokenizer.chat_template:
        openings.append(tokenizer.encode(turn_opening(tokenizer), add_special_tokens=False))
    return [*filter(None, openings), *([[start]] if len(openings[0]) > 1 else [])]
