"""The two kinds of draft model: a smaller model, and a model's own prediction head."""

from fewbits.runtime.draft_length import Guess
from fewbits.runtime.drafts import Drafter, DraftModel, Guesses, likeliest
from fewbits.runtime.pages import MOST_GUESSES, CachedSequence
from fewbits.runtime.prediction import PredictingRunner
from fewbits.runtime.prefixes import common_length
from fewbits.runtime.runner import Chunk, Runner
from fewbits.runtime.store import MOST_ROWS, Store

DRAFTS_SHARE = 0.25  # of the cache memory, which a smaller model gets


class SmallerModel(DraftModel):
    """Has its own memory, in which it follows each text."""

    def __init__(self, runner: Runner, context: float, memory: float, shares: bool) -> None:
        super().__init__()
        self._runner, self._context, self.store = runner, context, Store(runner, memory, shares)

    def _has_room(self, text: Guesses, guesses: int) -> bool:
        return guesses < text.room and len(text.tokens) + guesses <= self._context

    def _catch_up(self, text: Guesses) -> bool:
        draft = text.draft or CachedSequence([], len(text.tokens), text.sequence.scope)
        right = max(0, len(draft.tokens) - MOST_GUESSES - 1)
        # Models that share a tokenizer may pad their vocabularies differently, and a draft sees
        # no image.
        seen = [min(max(0, x), self._runner.vocabulary - 1) for x in text.tokens[right:]]
        draft.tokens[right:], known = seen, draft.tokens[right : draft.computed]
        right += common_length(known, seen[:-1])
        if text.draft is None:
            self.store.open(draft, len(draft.tokens) - 1)
        elif right < draft.computed:
            self.store.commit(draft, right)
        text.draft, unread = draft, draft.tokens[draft.computed : -1]
        if len(unread) > 1:
            chunk = Chunk(draft, unread[:MOST_ROWS], 0, False)  # No other reply stalls for long.
            if self.store.reserve(draft, len(chunk.tokens)):
                self._runner.run([chunk], self.store.places)
                self.store.commit(draft, draft.computed + len(chunk.tokens))
        return len(draft.tokens) - draft.computed <= 2

    def _has_memory(self, text: Guesses) -> bool:
        assert text.draft is not None
        return self.store.reserve(text.draft, len(text.draft.tokens) - text.draft.computed)

    def _guess(self, texts: list[Guesses], vocabulary: int) -> list[Guess]:
        chunks = [
            Chunk(x, x.tokens[x.computed :], 1, True, len(x.tokens) - len(text.tokens) + 1)
            for text in texts
            if (x := text.draft)
        ]
        found = [likeliest(x[:vocabulary]) for x in self._runner.run(chunks, self.store.places)]
        for (draft, *_), guess in zip(chunks, found, strict=True):
            self.store.commit(draft, len(draft.tokens))
            draft.tokens.append(guess.token)
        return found

    def close(self, text: Guesses) -> None:
        if text.draft:
            self.store.close(text.draft)


class PredictionHead(DraftModel):
    """Runs in the memory of the model that it guesses for."""

    def __init__(self, runner: PredictingRunner, store: Store) -> None:
        super().__init__()
        self._runner, self._store = runner, store

    def _catch_up(self, text: Guesses) -> bool:
        text.chain = [], self._runner.hidden_before(text.sequence)
        return True

    def _has_memory(self, text: Guesses) -> bool:
        return self._store.reserve(text.sequence, len(text.chain[0]) + 1)

    def _guess(self, texts: list[Guesses], vocabulary: int) -> list[Guess]:
        asked = [(text.sequence, *text.chain) for text in texts]
        logits, tokens, states = self._runner.guess(asked, self._store.places)
        found = [likeliest(row, tokens) for row in logits]
        for text, guess, state in zip(texts, found, states, strict=True):
            text.chain = [*text.chain[0], guess.token], state
        return found


def drafter_of(
    runner: Runner, store: Store, smaller: tuple[Runner, float] | None, memory: float
) -> Drafter:
    """smaller: a draft model and its longest context. Its keys and values get `memory` bytes."""
    if isinstance(runner, PredictingRunner):
        return Drafter(runner, PredictionHead(runner, store))
    return Drafter(runner, smaller and SmallerModel(*smaller, memory, store.shares))
