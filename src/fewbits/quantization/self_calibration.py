"""Calibration text that a language model writes itself, so that no data set is needed."""

import math
import tomllib
from collections.abc import Iterable
from functools import partial
from importlib.resources import files
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from fewbits.checkpoints.embedding import gives_embeddings
from fewbits.errors import InputError
from fewbits.execution.batches import inference, is_causal, longest_context, text_config
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext, Tensors
from fewbits.inference.cache_choice import formats_for
from fewbits.inference.generate import generate
from fewbits.inference.kv_cache import set_cache_format
from fewbits.inference.prepare import prepare_for_inference
from fewbits.inference.runners import graph_runner
from fewbits.kernels.base.memory import release_free_memory
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.apply import apply_recipe
from fewbits.runtime.text.chat_template import ChatTemplate

_SEQUENCE_TOKENS = 160  # Short sequences give more variety for the same number of tokens.
_BATCH_SIZE = 36  # A decode step reads the weights once for all the sequences of a batch.
_CHAT_SHARE = 1 / 3
_TOP_K = 200  # It cuts off the unlikeliest tokens, but is wide enough to keep the text varied.


def self_calibration_batches(
    original: FloatModel, tokenizer: Any, run_context: RunContext, tokens: int
) -> list[object]:
    """Returns about `tokens` tokens sampled from the model, as batches of one sequence each.

    The seeds are fixed, so the text is the same every time. A 6-bit copy of the model generates it,
    which is faster than the original, and takes a fifth of its memory.
    """
    if not is_causal(original.model) or gives_embeddings(original.model):
        raise InputError(
            f"gptq and distillation need sample inputs, and a {type(original.model).__name__} "
            "cannot write its own; pass calibration=, or method='search'"
        )
    sample = partial(_sample_text, original, tokenizer, run_context, tokens)
    ids = run_context.run_step(f"self-calibration-{tokens}", sample)["ids"]
    release_free_memory()
    return [*ids.split(1)]


def narrow_copy(original: FloatModel, run_context: RunContext) -> Any:
    """Returns a 6-bit copy of the model that is ready to generate, and never stops early."""

    def track(items: list[Any], _: str) -> Iterable[Any]:
        return run_context.track(items, "Copying") if original.is_streamed else items

    model = original.copy()
    apply_recipe(
        model, original, Recipe("int6:g32", "int6:g32"), "nearest", None, RunContext(track)
    )
    prepare_for_inference(model, Recipe(kv_cache=None))
    model.generation_config = type(model.generation_config)()  # The default has no stop tokens.
    if (runner := graph_runner(model)) and not runner.graph.new_host_state:
        set_cache_format(model, formats_for(model, Recipe("int4:g32")))
    return model


def _sample_text(
    original: FloatModel, tokenizer: Any, run_context: RunContext, tokens: int
) -> Tensors:
    model = narrow_copy(original, run_context)
    # A batch goes on until its shortest prompt is continued in full, so the longest needs room.
    room = (longest_context(model) or math.inf) * (1 if tokenizer is None else 3 / 5)
    length = max(2, int(min(_SEQUENCE_TOKENS, tokens, room)))
    kinds = _openings(model, tokenizer, max(1, tokens // length), length * 2 // 3)
    every = (each[i : i + _BATCH_SIZE] for each in kinds for i in range(0, len(each), _BATCH_SIZE))
    # Each batch is seeded by its index, so the text does not depend on the number of ranks.
    batches = run_context.ranks.shard([*enumerate(every)])
    steps = sum(length - min(map(len, prompts)) + 1 for _, prompts in batches)
    progress = iter(run_context.track([*range(steps)], "Sampling") if steps else ())
    streamer = SimpleNamespace(put=lambda _: next(progress, None), end=lambda: None)
    with inference(model):
        written = [_continued(model, prompts, length, seed, streamer) for seed, prompts in batches]
    next(progress, None)  # This completes the progress bar.
    return {"ids": torch.cat(run_context.ranks.unshard(written))}


def _continued(
    model: Any, prompts: list[list[int]], length: int, seed: int, streamer: object
) -> torch.Tensor:
    """Returns a row of `length` tokens for each prompt."""
    rows = [*map(torch.tensor, prompts)]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    whole = generate(
        model,
        ids.clamp(min=0),
        length - min(map(len, prompts)),
        attention_mask=ids >= 0,
        do_sample=True,
        top_k=_TOP_K,
        generator=torch.Generator().manual_seed(seed),
        streamer=streamer,
        draft=None,
    ).cpu()
    return whole.gather(1, (ids < 0).sum(1, keepdim=True) + torch.arange(length))


def _openings(model: Any, tokenizer: Any, count: int, longest: int) -> list[list[list[int]]]:
    """Returns `count` prompts of up to `longest` tokens, in a list of documents and one of chats.

    Without a tokenizer, each is the first valid BOS or EOS token of the config, or 0.
    """
    config, names = text_config(model), ("bos_token_id", "eos_token_id")
    settings = (getattr(each, name, None) for name in names for each in (config, model.config))
    marks = (i for each in settings for i in (each if isinstance(each, list) else [each]))
    start = next((i for i in marks if isinstance(i, int) and 0 <= i < config.vocab_size), 0)
    if tokenizer is None:
        return [[[start]] * count]
    texts = tomllib.loads((files(__package__) / "openings.toml").read_text(encoding="utf-8"))
    chats = round(count * _CHAT_SHARE) if tokenizer.chat_template else 0
    documents = islice(cycle(texts["documents"]), count - chats)
    requests = islice(cycle(texts["requests"]), chats)
    template = ChatTemplate(tokenizer)
    turns = [template.ids([{"role": "user", "content": request}]) for request in requests]
    for ids in turns:  # A long prompt loses its middle, where the template's instructions are.
        del ids[longest // 4 : longest // 4 + max(0, len(ids) - longest)]
    return [[tokenizer(text)["input_ids"][:longest] or [start] for text in documents], turns]
