"""Calibration text that a language model writes itself, so that no data set is needed."""

from collections.abc import Iterable
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import torch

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

_SEQUENCE_TOKENS = 256  # Short sequences give more variety for the same number of tokens.
_BATCH_SIZE = 16  # A decode step reads the weights once for all the sequences of a batch.
_CODE_OPENING = "```python\n"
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
    apply_recipe(model, original, Recipe("int6:g32"), "nearest", None, RunContext(track))
    prepare_for_inference(model, Recipe(kv_cache=None))
    model.generation_config = type(model.generation_config)()  # The default has no stop tokens.
    if (runner := graph_runner(model)) and not runner.graph.new_host_state:
        set_cache_format(model, formats_for(model, Recipe("int4:g32")))
    return model


def _sample_text(
    original: FloatModel, tokenizer: Any, run_context: RunContext, tokens: int
) -> Tensors:
    model = narrow_copy(original, run_context)
    length = min(_SEQUENCE_TOKENS, max(2, tokens), longest_context(model) or _SEQUENCE_TOKENS)
    count = -(-tokens // length)
    openings = [x for x in _openings(model, tokenizer) if len(x) < length // 2 or len(x) == 1]
    size = min(_BATCH_SIZE, -(-count // len(openings)))
    # The batches take turns among the openings. Each is seeded by the index of its first sequence,
    # so the text does not depend on the number of ranks.
    prompts = [
        (first, torch.tensor([opening] * min(size, count - first)))
        for first, opening in zip(range(0, count, size), cycle(openings))
    ]
    prompts = run_context.ranks.shard(prompts)
    steps = sum(length - prompt.shape[1] + 1 for _, prompt in prompts)
    progress = iter(run_context.track([*range(steps)], "Sampling") if steps else ())
    streamer = SimpleNamespace(put=lambda _: next(progress, None), end=lambda: None)
    with inference(model):
        batches = [
            generate(
                model,
                prompt,
                length - prompt.shape[1],
                do_sample=True,
                top_k=_TOP_K,
                generator=torch.Generator().manual_seed(seed),
                streamer=streamer,
                draft=None,
            ).cpu()
            for seed, prompt in prompts
        ]
    next(progress, None)  # This completes the progress bar.
    return {"ids": torch.cat(run_context.ranks.unshard(batches))}


def _openings(model: Any, tokenizer: Any) -> list[list[int]]:
    """Returns prompts that start a document, a chat model's turn of the user, and a program.

    Without a tokenizer, the only prompt is the first valid BOS or EOS token of the config, or 0.
    """
    config, names = text_config(model), ("bos_token_id", "eos_token_id")
    settings = (getattr(each, name, None) for name in names for each in (config, model.config))
    ids = (i for each in settings for i in (each if isinstance(each, list) else [each]))
    start = next((i for i in ids if isinstance(i, int) and 0 <= i < config.vocab_size), 0)
    if tokenizer is None:
        return [[start]]
    openings = [tokenizer("\n")["input_ids"][:2] or [start]]
    if tokenizer.chat_template:
        opening = ChatTemplate(tokenizer).text_around(1)[0]
        openings.append(tokenizer.encode(opening, add_special_tokens=False))
    # A model that knows no code goes on from this in prose.
    openings.append(tokenizer(_CODE_OPENING)["input_ids"])
    openings.append(openings[0])  # Prose varies most, and so takes a second turn.
    if len(openings[0]) > 1:  # The shortest sequences have room for a prompt of one token only.
        openings.append([start])
    return [opening for opening in openings if opening]
