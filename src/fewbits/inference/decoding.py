"""A minimal loop of prefill and decode, which spends far less time in Python than transformers'."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fewbits.inference.sampling import Sampler, penalize_repetition

# A `Forward`, or anything that is called like one.
NextLogits = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class Stopping:
    """When a sequence ends, and what fills it afterwards."""

    max_tokens: int
    min_tokens: int
    eos_ids: list[int]
    pad_id: int | None
    criteria: Any  # transformers' stopping criteria, besides the length and the EOS tokens


def decode_loop(
    model: Any,
    forward: NextLogits,
    past: int,
    ids: torch.Tensor,
    mask: torch.Tensor,
    sampler: Sampler,
    stopping: Stopping,
    streamer: Any,
) -> list[list[int]]:
    """Prefills and then decodes. Returns the tokens of each step. `past` tokens are cached."""
    penalty = model.generation_config.repetition_penalty or 1
    positions, new_ids = (mask.cumsum(1) - 1).clamp(min=0)[:, past:], ids[:, past:]
    padded = None if mask.all() else mask
    # Padding is no repetition, so each row's last token stands in for it.
    penalized = ids.where(mask.bool(), ids[:, -1:])
    generated: list[list[int]] = []
    is_done = [False] * len(ids)
    if streamer is not None:
        streamer.put(ids)
    while True:
        logits = forward(new_ids, positions, padded)
        if penalty != 1:
            penalize_repetition(logits, penalized, penalty)
        if len(generated) < stopping.min_tokens:
            ends = [end for end in stopping.eos_ids if 0 <= end < logits.shape[1]]
            logits.numpy()[:, ends] = -torch.inf
        chosen = zip(sampler(logits).tolist(), is_done, strict=True)
        # As in transformers, a finished row is padded only if some token ends sequences.
        tokens = [stopping.pad_id if done and stopping.eos_ids else token for token, done in chosen]
        generated.append(tokens)  # type: ignore[arg-type]
        is_done = [
            done or token in stopping.eos_ids for token, done in zip(tokens, is_done, strict=True)
        ]
        new_ids, positions = torch.tensor([[token] for token in tokens]), positions[:, -1:] + 1
        if streamer is not None:
            streamer.put(new_ids[:, 0])
        if stopping.criteria:
            ids = torch.cat([ids, new_ids], 1)
            stops = zip(stopping.criteria(ids, logits).tolist(), is_done, strict=True)
            is_done = [*map(any, stops)]
        if all(is_done) or len(generated) == stopping.max_tokens:
            break
        penalized = penalized if penalty == 1 else torch.cat([penalized, new_ids], 1)
        padded = None if padded is None else torch.cat([padded, torch.ones_like(new_ids)], 1)
    if streamer is not None:
        streamer.end()
    return generated
