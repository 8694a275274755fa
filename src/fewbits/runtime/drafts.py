"""Speculative decoding: guesses from the text so far, or from a draft model.

Tokens are still chosen one at a time, by the usual sampler, from the model's own logits. A guess is
accepted if it is the token that was chosen, and then the logits after it are there already. So the
output is the same as without a draft, although the number of guesses depends on measured times.
"""

import time
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from fewbits.runtime.draft_length import Acceptance, Guess, PassTime, worth_checking
from fewbits.runtime.pages import MOST_GUESSES, CachedSequence
from fewbits.runtime.runner import Runner
from fewbits.runtime.steps import Array

# For each length of a match, how often the token after it comes again.
_MATCHES = {1: 0.2, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.7, 8: 0.8, 12: 0.88, 20: 0.95}
_MATCH_OF = [max(n for n in _MATCHES if n <= max(1, length)) for length in range(40)]
_CONFIDENCE_STEPS = 10
_SURE = 0.8  # A lookup that is this likely to be right saves running the draft model.
_LONGEST_REST = 256  # the most passes between two trials of a draft that does not pay
_ANY = Guess(0, "model", 0.6)  # stands for a draft model's next guess, whose confidence is unknown


class Guesses:
    """What the drafts keep about one sequence."""

    def __init__(self, sequence: CachedSequence) -> None:
        self.sequence, self.tokens = sequence, sequence.tokens
        self.most = 0.0  # the length that the tokens and the guesses may reach
        self._characters = ""  # one for each token, since Python searches strings fastest
        self.draft: CachedSequence | None = None  # the draft model's, which may end in guesses
        self.chain: tuple[list[int], Array] = [], None  # a head's guesses, and its hidden state
        # A guess that was not worth a row has no logits, but its outcome is still counted.
        self.ahead: list[Guess] = []

    @property
    def room(self) -> int:
        return int(min(MOST_GUESSES, self.most - len(self.tokens)))

    def look_up(self) -> list[Guess]:
        """Proposes what followed the latest of the longest matches of the text's end."""
        self._characters += "".join(chr(max(0, x)) for x in self.tokens[len(self._characters) :])
        text, matched, after = self._characters, 0, len(self._characters) - 1
        for length in _MATCHES:
            if (start := text.rfind(text[-length:], 0, after)) < 0:
                break
            matched, after = length, start + length
        if not matched or self.room <= 0:
            return []
        tokens = islice(cycle(map(ord, text[after : after + self.room])), self.room)
        kinds = _MATCH_OF[matched:]
        return [Guess(token, n, _MATCHES[n]) for token, n in zip(tokens, kinds, strict=False)]


class DraftModel:
    """Proposes a model's likeliest tokens, for as long as one more is expected to pay."""

    def __init__(self) -> None:
        self.acceptance, self._time = Acceptance(), PassTime()
        self._rest = self._resting = 0

    def propose(
        self, texts: Sequence[Guesses], others: int, target: PassTime, vocabulary: int
    ) -> tuple[list[list[Guess]], float]:
        """Returns each text's guesses and their time. `others` sequences share the next pass."""
        guesses: list[list[Guess]] = [[] for _ in texts]
        chances = dict.fromkeys(range(len(texts)), 1.0)  # that all of a text's guesses are right
        rows, tokens, spent = len(texts) + others, float(len(texts) + others), 0.0
        while True:
            # A guess is worth its row only if it is likely enough.
            rate, likely = tokens / (spent + target.seconds(rows)), self.acceptance.chance(_ANY)
            row_time = target.seconds(2) - target.seconds(1)
            able = [i for i in chances if self._has_room(texts[i], len(guesses[i]))]
            chosen = [i for i in able if chances[i] * likely > rate * row_time]
            cost = self._time.seconds(len(chosen)) + row_time * len(chosen)
            pays = likely * sum(chances[i] for i in chosen) > rate * cost
            if not spent and able:
                chosen = chosen if pays else able
                pays = self._is_due(pays)
                chosen = [i for i in chosen if pays and self._catch_up(texts[i])]
            chosen = [i for i in chosen if pays and self._has_memory(texts[i])]
            if not (pays and chosen):
                return guesses, spent
            start = time.perf_counter()
            found = self._guess([texts[i] for i in chosen], vocabulary)
            spent += (seconds := time.perf_counter() - start)
            self._time.record(len(chosen), seconds)
            for index, guess in zip(chosen, found, strict=True):
                guesses[index].append(guess)
                chances[index] *= self.acceptance.chance(guess)
            chances = {index: chances[index] for index in chosen}
            rows, tokens = rows + len(chosen), tokens + sum(chances.values())

    def _is_due(self, pays: bool) -> bool:
        """Tells whether to draft now. A draft that does not pay is tried ever more seldom."""
        if pays:
            self._rest = self._resting = 0
        elif self._resting:
            self._resting -= 1
            return False
        else:
            self._rest = self._resting = min(2 * self._rest + 1, _LONGEST_REST)
        return True

    def _has_room(self, text: Guesses, guesses: int) -> bool:
        return guesses < text.room

    def _catch_up(self, text: Guesses) -> bool:
        """Drops the wrong guesses, and tells whether the draft is now ready for this text."""
        raise NotImplementedError

    def _has_memory(self, text: Guesses) -> bool:
        raise NotImplementedError

    def _guess(self, texts: list[Guesses], vocabulary: int) -> list[Guess]:
        """Runs the draft for one step on each text, which goes on with its guesses so far."""
        raise NotImplementedError

    def close(self, text: Guesses) -> None:
        """Takes back the memory that the draft holds for a text."""


def likeliest(logits: Array, tokens: Array | None = None) -> Guess:
    """Returns a draft's guess, whose kind is how sure the draft is of it."""
    best = int(logits.argmax())
    total = np.exp(np.maximum(logits - logits[best], -80)).sum()
    step = round(_CONFIDENCE_STEPS / total) if total >= 1 else 0
    token = best if tokens is None else int(tokens[best])
    return Guess(token, ("model", step), 0.2 + 0.75 * step / _CONFIDENCE_STEPS)


class Drafter:
    """Proposes as many guesses as pay, for the model that `target` runs."""

    def __init__(self, target: Runner, model: DraftModel | None) -> None:
        self._time, self._vocabulary = target.pass_time or PassTime(), target.vocabulary
        self._model, self._acceptance = model, model.acceptance if model else Acceptance()

    def propose(self, texts: list[Guesses]) -> list[list[int]]:
        guesses, spent = [text.look_up() for text in texts], 0.0
        if self._model and self._time.one_row:
            chances = (self._acceptance.chance(each[0]) if each else 0 for each in guesses)
            unsure = [index for index, chance in enumerate(chances) if chance < _SURE]
            asked, others = [texts[index] for index in unsure], len(texts) - len(unsure)
            drafted, spent = self._model.propose(asked, others, self._time, self._vocabulary)
            for index, each in zip(unsure, drafted, strict=True):
                guesses[index] = each or guesses[index]
        counts = worth_checking([*map(self._acceptance.chances, guesses)], self._time, spent)
        for text, each, count in zip(texts, guesses, counts, strict=True):
            text.ahead = each[: count + 1]
        return [[x.token for x in each[:n]] for each, n in zip(guesses, counts, strict=True)]

    def learn(self, text: Guesses, tokens: list[int]) -> None:
        """Counts which of the text's guesses were right, from the tokens that a pass gave."""
        for guess, token in zip(text.ahead, tokens, strict=False):
            for kind in guess, *[_ANY] * isinstance(guess.kind, tuple):
                self._acceptance.record(kind, guess.token == token)
            if guess.token != token:
                break
        text.ahead = []

    def close(self, text: Guesses) -> None:
        if self._model:
            self._model.close(text)
        text.draft, text.ahead = None, []
