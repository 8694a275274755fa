"""Chooses the next token from logits."""

from typing import NamedTuple

import numpy as np

from fewbits.errors import InputError
from fewbits.runtime.requests import Score
from fewbits.runtime.steps import Array

_BLOCK = 512  # A draw picks a block of tokens first, since a running sum over all is slow.
_LEAST_EXPONENT = -80  # A smaller weight would be subnormal, which is slow, and is never drawn.


def in_float32(setting: float) -> np.float32:
    """Keeps a positive setting from becoming 0 or infinity. Beyond this, it has its full effect."""
    return np.float32(min(max(setting, 1e-30), 1e30))


class Sampler(NamedTuple):
    """Applies its settings in the order that transformers does. A temperature of 0 is greedy."""

    temperature: float
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float  # A token needs this share of the likeliest one's probability.
    random: np.random.Generator

    def __call__(self, logits: Array) -> int:
        likeliest = int(logits.argmax())  # This finds a NaN too.
        if not abs(largest := logits[likeliest]) < np.inf:
            raise InputError("the model's logits are not finite; try wider activations or compute")
        if not self.temperature:
            return likeliest
        tokens = None
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore"):
            weights = logits - largest
            weights /= in_float32(self.temperature)
        np.exp(np.maximum(weights, _LEAST_EXPONENT, out=weights), out=weights)
        mass = self.top_p * float(weights.sum()) if self.top_p < 1 else None
        if self.min_p:
            weights *= weights >= self.min_p
        choice = self._draw(weights) if mass is None else self._draw_within(logits, weights, mass)
        return choice if tokens is None else int(tokens[choice])

    def _draw_within(self, logits: Array, weights: Array, mass: float) -> int:
        """Draws from the likeliest tokens that hold this mass, without sorting them.

        A token is one of them if those that are likelier hold less. If a drawn one is not, then
        neither is any that is less likely, and the next draw is among the rest.
        """
        while True:
            choice = self._draw(weights)
            is_likelier = logits > logits[choice]
            np.greater_equal(logits[:choice], logits[choice], out=is_likelier[:choice])
            weights *= is_likelier
            if not (above := float(weights.sum())) or above < mass:
                return choice

    def _draw(self, weights: Array) -> int:
        blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        first = _BLOCK * self._pick(blocks)
        return first + self._pick(weights[first : first + _BLOCK])

    def _pick(self, weights: Array) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(sums[-1] * (1 - self.random.random())))


def score(logits: Array, token: int, count: int) -> Score:
    """Scores a token, beside the `count` likeliest."""
    shifted = logits - logits.max()
    total = np.log(np.exp(np.maximum(shifted, _LEAST_EXPONENT)).sum())
    logprobs = np.maximum(shifted - total, -9999)  # JSON has no infinity.
    top: Array = np.argpartition(-logprobs, min(count, len(logits)) - 1)[:count] if count else []
    ranked = sorted(((int(x), float(logprobs[x])) for x in top), key=lambda x: (-x[1], x[0]))
    return Score(token, float(logprobs[token]), ranked)
