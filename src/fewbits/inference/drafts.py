"""The sources of proposed tokens: the text so far, and a smaller model."""

import time
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch

from fewbits.errors import InputError, InputTypeError
from fewbits.execution.batches import is_causal, longest_context
from fewbits.inference.draft_length import Acceptance, Guess, PassTime
from fewbits.inference.forwards import (
    Forward,
    cached_tokens,
    crop_to,
    decode_together,
    forward_for,
    through_model,
)
from fewbits.inference.kv_cache import croppable_cache

LOOKUP = "lookup"
MOST_GUESSES = 15
# For each length of a match, how often the token after it comes again.
_MATCHES = {1: 0.2, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.7, 8: 0.8, 12: 0.88, 20: 0.95}
_MATCH_OF = [max(n for n in _MATCHES if n <= max(1, length)) for length in range(40)]
_CONFIDENCE_STEPS = 10
# Models that share a tokenizer pad their vocabularies differently, by far less than this share.
_MOST_PADDING = 0.01
_MOST_CATCHING_UP = 512  # the tokens that a draft reads in one step, so that no other reply stalls
_LONGEST_REST = 256  # the most passes between two trials of a draft that does not pay
_ANY = Guess(0, "model", 0.6)  # stands for a draft model's next guess, whose confidence is unknown


def as_draft(draft: Any, model: Any) -> Any:
    """Returns None, `LOOKUP` or a model, after checking that it can draft for `model`."""
    if draft is None:
        return None
    if isinstance(draft, str):
        if (name := draft.strip().lower()) not in (LOOKUP, "none"):
            raise InputError(f'a draft is a loaded model, "lookup" or None, not {draft!r}')
        return LOOKUP if name == LOOKUP else None
    if not is_causal(draft):
        raise InputTypeError(f"a {type(draft).__name__} continues no text, and so cannot draft")
    ours, theirs = _vocabulary(model), _vocabulary(draft)
    if abs(ours - theirs) > _MOST_PADDING * ours:
        raise InputError(
            f"the draft has {theirs} tokens and the model {ours}; they need the same tokenizer"
        )
    if croppable_cache(draft) is None or through_model(draft, None) is None:
        raise InputError(
            f"a {draft.config.model_type} model cannot take tokens back, and so cannot draft"
        )
    return draft


def _vocabulary(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


class Text:
    """One sequence's tokens so far, with what the drafts keep about them."""

    def __init__(self, tokens: list[int], most: int) -> None:
        self.tokens, self._most = [*tokens], most
        self._characters = ""  # one for each token, since Python searches strings fastest
        self.draft: Forward | None = None
        self.drafted: list[int] = []  # the guesses at the end of the draft's cache

    @property
    def room(self) -> int:
        """The number of guesses that could be used. The last token needs no logits."""
        return min(MOST_GUESSES, self._most - len(self.tokens) - 1)

    def look_up(self) -> list[Guess]:
        """Proposes what followed the latest of the longest matches of the text's end."""
        self._characters += "".join(map(chr, self.tokens[len(self._characters) :]))
        text, matched, after = self._characters, 0, len(self._characters) - 1
        for length in _MATCHES:
            if (start := text.rfind(text[-length:], 0, after)) < 0:
                break
            matched, after = length, start + length
        if not matched or self.room <= 0:
            return []
        tokens = islice(cycle(self.tokens[after : after + self.room]), self.room)
        kinds = _MATCH_OF[matched:]
        return [Guess(token, n, _MATCHES[n]) for token, n in zip(tokens, kinds, strict=False)]


class DraftModel:
    """Proposes a smaller model's likeliest tokens, for as long as one more is expected to pay."""

    def __init__(self, model: Any, vocabulary: int, acceptance: Acceptance) -> None:
        self._model, self._acceptance, self._time = model, acceptance, PassTime()
        self._vocabulary = min(vocabulary, _vocabulary(model))
        self._context = longest_context(model) or torch.inf
        self._rest = self._resting = 0

    def record(self, guess: Guess, is_right: bool) -> None:
        if isinstance(guess.kind, tuple):
            self._acceptance.record(_ANY, is_right)

    def propose(
        self, texts: Sequence[Text], others: int, target: PassTime
    ) -> tuple[list[list[Guess]], float]:
        """Returns each text's guesses and their time. `others` sequences share the next pass."""
        guesses: list[list[Guess]] = [[] for _ in texts]
        chances = dict.fromkeys(range(len(texts)), 1.0)  # that all of a text's guesses are right
        rows, tokens, spent = len(texts) + others, float(len(texts) + others), 0.0
        while True:
            # A guess is worth its row only if it is likely enough.
            rate, likely = tokens / (spent + target.seconds(rows)), self._acceptance.chance(_ANY)
            row_time = target.seconds(2) - target.seconds(1)
            able = [i for i in chances if self._has_room(texts[i], len(guesses[i]))]
            chosen = [i for i in able if chances[i] * likely > rate * row_time]
            cost = self._time.seconds(len(chosen)) + row_time * len(chosen)
            pays = likely * sum(chances[i] for i in chosen) > rate * cost
            if not spent and able:
                chosen = chosen if pays else able
                pays = self._is_due(pays)
                chosen = [i for i in chosen if pays and self._catch_up(texts[i])]
            if not (pays and chosen):
                return guesses, spent
            start = time.perf_counter()
            found = self._guess([texts[i] for i in chosen], [guesses[i] for i in chosen])
            spent += (seconds := time.perf_counter() - start)
            self._time.record(len(chosen), seconds)
            for index, guess in zip(chosen, found, strict=True):
                guesses[index].append(guess)
                chances[index] *= self._acceptance.chance(guess)
            chances = {index: chances[index] for index in chosen}
            rows, tokens = rows + len(chosen), tokens + sum(chances.values())

    def _has_room(self, text: Text, guesses: int) -> bool:
        return guesses < text.room and len(text.tokens) + guesses <= self._context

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

    def _catch_up(self, text: Text) -> bool:
        """Drops wrong guesses from the draft's cache, and tells whether it is now near the end."""
        if text.draft is None:
            cache = croppable_cache(self._model)
            text.draft = forward_for(self._model, cache) or through_model(self._model, cache)
        assert text.draft is not None
        right = cached_tokens(text.draft) - len(text.drafted)
        for token, guessed in zip(text.tokens[right:-1], text.drafted, strict=False):
            if token != guessed:
                break
            right += 1
        crop_to(text.draft, right)
        text.drafted = []
        if len(unread := text.tokens[right:-1]) > 1:
            text.draft.read(self._known(unread[:_MOST_CATCHING_UP]))
        return len(unread) <= _MOST_CATCHING_UP

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._vocabulary - 1) for token in tokens]

    def _guess(self, texts: list[Text], before: list[list[Guess]]) -> list[Guess]:
        """Runs the draft for one step on each text, which goes on with its guesses so far."""
        forwards: list[Any] = [text.draft for text in texts]
        new = [
            [each[-1].token] if each else self._known(text.tokens[cached_tokens(forward) :])
            for text, forward, each in zip(texts, forwards, before, strict=True)
        ]
        found = []
        for text, each, logits in zip(texts, before, decode_together(forwards, new), strict=True):
            text.drafted = [guess.token for guess in each]
            probabilities = logits[-1, : self._vocabulary].softmax(0).nan_to_num_(0).numpy()
            token = int(probabilities.argmax())
            step = round(_CONFIDENCE_STEPS * float(probabilities[token]))
            found.append(Guess(token, ("model", step), 0.2 + 0.75 * step / _CONFIDENCE_STEPS))
        return found
