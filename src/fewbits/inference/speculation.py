"""Speculative decoding: a draft guesses some tokens, and one pass computes the logits after each.

Tokens are still chosen one at a time, by the usual sampler, from the model's own logits. A guess is
accepted if it is the token that was chosen, and then the logits after it are there already. Each
row of a pass gets the very logits that it gets alone. So the output is the same as without a draft,
also when it is sampled from a seed, although the number of guesses depends on measured times.
"""

import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fewbits.inference.decoding import NextLogits
from fewbits.inference.draft_length import Acceptance, Guess, PassTime, worth_checking
from fewbits.inference.drafts import LOOKUP, DraftModel, Text
from fewbits.inference.forwards import (
    DirectForward,
    Forward,
    crop_to,
    decode_together,
    shares_passes,
)

_SURE = 0.8  # A lookup that is this likely to be right saves running the draft model.
_TIMES: WeakKeyDictionary[object, PassTime] = WeakKeyDictionary()  # by decoder
UNSHARED = "this model's tokens cannot share a pass, which needs a decoder that is fused as a whole"


class Continuation:
    """A sequence that is being decoded. Its cache must hold all of `tokens`, or all but the last.

    most: the most tokens that it will have, those given included.
    """

    def __init__(
        self, speculator: "Speculator", forward: Forward, tokens: list[int], most: int
    ) -> None:
        self._speculator, self.forward, self.text = speculator, forward, Text(tokens, most)
        self.logits: torch.Tensor | None = None  # of the next token; None until a pass gives them
        # A guess that was not worth a row has no logits, but its outcome is still counted.
        self.ahead: deque[tuple[Guess, torch.Tensor | None]] = deque()

    def append(self, token: int) -> None:
        self.text.tokens.append(token)
        self.logits = None
        if self.ahead:
            guess, logits = self.ahead.popleft()
            self._speculator.record(guess, guess.token == token)
            if guess.token == token:
                self.logits = logits
            else:
                self.ahead.clear()


class Speculator:
    """Runs the decode passes of one model, with as many of a draft's guesses as pay."""

    def __init__(self, draft: Any) -> None:
        self._draft, self._acceptance = draft, Acceptance()
        self._model: DraftModel | None = None

    def record(self, guess: Guess, is_right: bool) -> None:
        self._acceptance.record(guess, is_right)
        if self._model:
            self._model.record(guess, is_right)

    def run(self, sequences: Sequence[Continuation]) -> None:
        """Gives each of the sequences its `logits`, and perhaps some for later tokens."""
        first, texts = sequences[0].forward, [each.text for each in sequences]
        guesses: list[list[Guess]] = [[] for _ in texts]
        counts, times = [0] * len(texts), PassTime()
        if self._draft is not None and isinstance(first, DirectForward) and shares_passes(first):
            times = _TIMES.setdefault(first.decoder, times)
            guesses, spent = self._propose(texts, times)
            counts = worth_checking([*map(self._acceptance.chances, guesses)], times, spent)
            for each in sequences:
                crop_to(each.forward, len(each.text.tokens) - 1)
        tokens = [
            [text.tokens[-1], *(guess.token for guess in each[:count])]
            for text, each, count in zip(texts, guesses, counts, strict=True)
        ]
        start = time.perf_counter()
        results = decode_together([each.forward for each in sequences], tokens)
        times.record(len(texts) + sum(counts), time.perf_counter() - start)
        for each, own, logits in zip(sequences, guesses, results, strict=True):
            each.logits, *later = logits.split(1) if len(logits) > 1 else [logits]
            each.ahead = deque(zip_longest(own[: len(logits)], later))
        if self._model is None and self._draft not in (None, LOOKUP):
            self._model = DraftModel(self._draft, results[0].shape[1], self._acceptance)

    def _propose(self, texts: list[Text], times: PassTime) -> tuple[list[list[Guess]], float]:
        """Returns each text's guesses, and the seconds that a draft model took."""
        guesses = [text.look_up() for text in texts]
        if self._model is None or not times.one_row:
            return guesses, 0
        chances = (self._acceptance.chance(each[0]) if each else 0 for each in guesses)
        unsure = [index for index, chance in enumerate(chances) if chance < _SURE]
        others = len(texts) - len(unsure)
        drafted, spent = self._model.propose([texts[index] for index in unsure], others, times)
        for index, each in zip(unsure, drafted, strict=True):
            guesses[index] = each or guesses[index]
        return guesses, spent


def warn_of_unused_draft(draft: Any, reason: str) -> None:
    """Warns if `draft` is a model. Lookup is the default, and is used only where it pays."""
    if draft not in (None, LOOKUP):
        warnings.warn(f"the draft is not used: {reason}", stacklevel=3)


@contextmanager
def speculating(
    forward: Forward, draft: Any, ids: torch.Tensor, mask: torch.Tensor, max_new_tokens: int
) -> Iterator[NextLogits]:
    """Gives a stand-in for `forward`, whose first call prefills and whose later calls decode."""
    is_one_sequence = len(ids) == 1 and bool(mask.all())
    if draft is None or not (is_one_sequence and shares_passes(forward)):
        reason = UNSHARED if is_one_sequence else "speculation takes one prompt, without padding"
        warn_of_unused_draft(draft, reason)
        yield forward
        return
    speculator, is_prefilled = Speculator(draft), False
    sequence = Continuation(speculator, forward, ids[0].tolist(), ids.shape[1] + max_new_tokens)

    def step(new: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        nonlocal is_prefilled
        if not is_prefilled:
            is_prefilled = True
            return forward(new, positions, mask)
        sequence.append(int(new))
        if sequence.logits is None:
            speculator.run([sequence])
        assert sequence.logits is not None
        return sequence.logits

    try:
        yield step
    finally:
        crop_to(forward, len(sequence.text.tokens))  # This drops the guesses that were not reached.
