"""Chooses the next token from logits."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch

from fewbits.errors import InputError


def _in_float32(setting: float) -> float:
    """Keeps a positive setting from becoming 0 or infinity. Beyond this, it has its full effect."""
    return min(max(setting, 1e-30), 1e30)


def penalize_repetition(logits: torch.Tensor, seen: torch.Tensor, penalty: float) -> None:
    """Lowers, in place, the logits of the tokens that each row has seen, as transformers does."""
    used, penalty = logits.gather(1, seen), _in_float32(penalty)
    logits.scatter_(1, seen, torch.where(used < 0, used * penalty, used / penalty))


def _likeliest(scores: torch.Tensor, probs: torch.Tensor, mass: float) -> torch.Tensor:
    """Returns, in order, enough of the likeliest tokens to hold this mass, without a full sort."""
    values = probs.numpy()
    # The tokens below the last floor hold less than the rest of the mass, however many they are.
    for floor in 1e-4, 1e-5, 1e-6, (1 - mass) / values.shape[1]:
        tokens = np.flatnonzero((values >= floor).any(0))
        kept = values.take(tokens, 1)
        if kept.sum(1, where=kept >= floor, dtype=np.float64).min() >= mass:
            break
    return torch.from_numpy(tokens[np.argsort(-scores.numpy().take(tokens, 1))])


@dataclass(frozen=True)
class Sampler:
    """Takes the likeliest token, or samples with a temperature, top-k and top-p."""

    do_sample: bool
    temperature: float
    top_k: int  # 0 keeps all
    top_p: float
    generator: torch.Generator | None = None
    min_p: float = 0  # A token needs this share of the likeliest one's probability.

    @classmethod
    def of(
        cls,
        settings: Any,
        do_sample: bool,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        generator: torch.Generator | None,
    ) -> Self:
        """Makes a sampler, taking each argument that is None from a model's generation settings.

        Those are often written for other programs, which turn a setting off by a value out of its
        range, such as a top_k of -1. Only a given value is refused for that.
        """
        if not do_sample:
            return cls(False, 1.0, 0, 1.0)
        if temperature is None:
            temperature = settings.temperature if (settings.temperature or 0) > 0 else 1.0
        if top_k is None:
            # transformers' own default is 50.
            top_k = 50 if settings.top_k is None else max(0, int(settings.top_k))
        if top_p is None:
            top_p = settings.top_p if 0 < (settings.top_p or 0) < 1 else 1.0
            if settings.top_p == 0:  # transformers always keeps at least one token.
                top_k = 1
        return cls(True, temperature, top_k, top_p, generator)

    def __post_init__(self) -> None:
        if self.do_sample and not 0 < self.temperature < torch.inf:
            raise InputError(
                f"the temperature must be finite and above 0, not {self.temperature}; without "
                "sampling, the likeliest token is taken"
            )
        if not isinstance(self.top_k, Integral) or self.top_k < 0:
            raise InputError(f"top-k must be a count of tokens, or 0 for all; not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns one token for each row of logits."""
        # NumPy's argmax is ten times as fast, and finds a NaN too.
        values = logits.float().cpu().numpy()
        likeliest = values.argmax(-1)
        largest = [row[token] for row, token in zip(values, likeliest, strict=True)]
        if not all(abs(logit) < torch.inf for logit in largest):
            raise InputError("the model's logits are not finite; try wider activations or compute")
        if not self.do_sample:
            return torch.from_numpy(likeliest).to(logits.device)
        scores, tokens = torch.from_numpy(values), None
        if self.top_k:
            scores, tokens = scores.topk(min(self.top_k, values.shape[-1]))
        # With the largest at 0, no temperature can make it overflow.
        shifted = scores - torch.from_numpy(np.array(largest))[:, None]
        probs = shifted.div_(_in_float32(self.temperature)).softmax(-1)
        if self.top_p < 1:
            if tokens is None:
                tokens = _likeliest(scores, probs, self.top_p)
                probs = probs.gather(1, tokens)
            probs = probs.masked_fill(probs.cumsum(-1) - probs >= _in_float32(self.top_p), 0)
        if self.min_p:
            probs = probs.masked_fill(probs < self.min_p * probs.amax(-1, keepdim=True), 0)
        device = "cpu" if self.generator is None else self.generator.device
        choice = torch.multinomial(probs.to(device), 1, generator=self.generator).cpu()
        return (choice if tokens is None else tokens.gather(1, choice))[:, 0].to(logits.device)
