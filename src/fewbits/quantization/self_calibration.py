"""Calibration text that a language model writes itself, so that no data set is needed."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from fewbits.errors import InputError
from fewbits.execution.batches import inference, is_causal, longest_context, text_config
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext, Tensors, untracked
from fewbits.inference.chat import turn_opening
from fewbits.inference.fused_forward import fused_body
from fewbits.inference.generate import generate
from fewbits.inference.kv_cache import set_cache_format
from fewbits.inference.prepare import prepare_for_inference
from fewbits.kernels.base.memory import release_free_memory
from fewbits.numeric.formats import as_format
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.apply import apply_recipe

USUAL_TOKENS = 8192
_LENGTH, _AT_ONCE = 256, 8


def self_calibration_batches(
    original: FloatModel, tokenizer: Any, run_context: RunContext, tokens: int = USUAL_TOKENS
) -> list[object]:
    """Batches of one sequence each, the same every time. An int8 copy writes them."""
    if not is_causal(original.model):
        raise InputError(
            f"gptq needs sample inputs, and a {type(original.model).__name__} cannot write its "
            "own; pass calibration=, or method='search'"
        )
    ids = run_context.once(
        f"own-text-{tokens}", partial(_write, original, tokenizer, run_context, tokens)
    )
    release_free_memory()
    return [*ids["ids"].split(1)]


def _write(original: FloatModel, tokenizer: Any, run_context: RunContext, tokens: int) -> Tensors:
    quiet = RunContext(
        lambda items, _: run_context.track(items, "Copying") if original.is_streamed else items
    )
    writer = original.copy()
    apply_recipe(writer, original, Recipe("int8:g32"), "nearest", None, quiet)
    prepare_for_inference(writer, None)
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
        for first, size in run_context.ranks.share(groups)
    ]
    steps = sum(length - prompt.shape[1] + 1 for _, prompt in prompts)
    ticks = iter((run_context.track if steps else untracked)([*range(steps)], "Sampling"))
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
    return {"ids": torch.cat(run_context.ranks.join(written))}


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
