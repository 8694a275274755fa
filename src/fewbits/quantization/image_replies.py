"""Replies that a vision-language model writes itself, to questions about images."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from fewbits.execution.batches import inference, longest_context
from fewbits.execution.float_model import FloatModel
from fewbits.execution.multimodal import Exchange
from fewbits.execution.run_context import RunContext, Tensors
from fewbits.kernels.base.memory import release_free_memory
from fewbits.quantization.self_calibration import narrow_copy

REPLY_TOKENS = 96
_FEWEST_TOKENS = 8  # A reply that ended at once would show nothing of its image.


class Question(NamedTuple):
    prompt: Mapping[str, torch.Tensor]  # a processor's output for one image
    caption: torch.Tensor | None  # token ids that take the place of the model's reply


def answered(
    questions: list[Question], original: FloatModel, run_context: RunContext
) -> list[object]:
    """Returns an `Exchange` for each question. A reply is sampled with a fixed seed."""
    prompts = [prompt for prompt, caption in questions if caption is None]
    write = partial(_write_replies, prompts, original, run_context)
    written = run_context.keyed_by(*prompts).run_step("replies", write) if prompts else {}
    release_free_memory()
    replies = (written[str(index)] for index in range(len(prompts)))
    return [
        Exchange(prompt, next(replies) if caption is None else caption)
        for prompt, caption in questions
    ]


def _write_replies(prompts: list[Any], original: FloatModel, run_context: RunContext) -> Tensors:
    model, replies = narrow_copy(original, run_context), []
    settings, device = original.model.generation_config, original.device
    for seed, prompt in run_context.track(run_context.ranks.shard([*enumerate(prompts)]), "Asking"):
        start = prompt["input_ids"].shape[1]
        room = (longest_context(model) or start + REPLY_TOKENS) - start
        # A placeholder in a reply would have no image to stand for.
        banned = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        with inference(model), torch.random.fork_rng([device] * (device.type == "cuda")):
            torch.manual_seed(seed)
            ids = model.generate(
                **{name: values.to(device) for name, values in prompt.items()},
                max_new_tokens=min(REPLY_TOKENS, room),
                min_new_tokens=min(_FEWEST_TOKENS, room),
                do_sample=True,
                eos_token_id=settings.eos_token_id,
                pad_token_id=0,  # One sequence is never padded, but transformers warns without it.
                suppress_tokens=[token for token in banned if token is not None],
            )
        replies.append(ids[0, start:].cpu())
    return {str(index): ids for index, ids in enumerate(run_context.ranks.unshard(replies))}
