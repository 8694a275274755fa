"""Multi-token prediction: a head that guesses from the model's own last hidden state."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fewbits.runtime.batch import Batch, Places
from fewbits.runtime.graph import Graph, Rotary
from fewbits.runtime.pages import MOST_GUESSES, CachedSequence
from fewbits.runtime.runner import Chunk, Device, GraphRunner
from fewbits.runtime.steps import Array, Buffer, Step

_RECENT_TOKENS = 48
_MOST_UNLISTED = 0.25  # of a text's recent tokens, above which it needs the whole vocabulary


class Vocabulary(NamedTuple):
    """Steps that give the logits of some tokens, or of all."""

    steps: list[Step]
    logits: Buffer
    tokens: Array | None = None


class Predictor(NamedTuple):
    """Steps that take a token and the hidden state of the one before, and guess the next token."""

    state: Buffer  # The steps leave the next hidden state in it.
    steps: list[Step]
    output: Buffer  # what a vocabulary reads
    rotaries: Mapping[Hashable, Rotary | None]
    # These append the head's own keys. A head without them reads those of the model.
    appending: list[Step]
    whole: Vocabulary
    shortlist: Vocabulary | None = None


class PredictingRunner(GraphRunner):
    """Keeps a head's keys in the model's own pages, and appends them in the model's own passes.

    They are then shared, evicted and taken back with the model's, and a head never has to catch up.
    """

    def __init__(self, graph: Graph, device: Device, alignment: int, predictor: Predictor) -> None:
        super().__init__(graph, device, alignment, predictor.appending)
        self.predictor, output = predictor, predictor.output
        self._appending = device.compile(predictor.appending, [predictor.state])
        self._guessing = device.compile(predictor.steps, [predictor.state, output])
        self._vocabularies = [
            (each, device.compile(each.steps, [output, each.logits]))
            for each in filter(None, (predictor.shortlist, predictor.whole))
        ]
        self._is_listed = np.zeros(self.vocabulary, bool)
        self._is_listed[self._vocabularies[0][0].tokens] = True

    def hidden_before(self, sequence: CachedSequence) -> Array:
        """Returns the last computed token's hidden state. After a cached prefix, it is zeros."""
        first, rows = sequence.hidden or (0, ())
        return rows[index] if 0 <= (index := sequence.computed - 1 - first) < len(rows) else 0

    def _see(self, chunks: list[Chunk], hidden: Array, batch: Batch, is_whole: bool) -> None:
        if is_whole and self.predictor.appending:
            before, row = self.device.empty(hidden.shape), 0
            before[1:] = hidden[:-1]
            for chunk in chunks:
                before[row], row = self.hidden_before(chunk.sequence), row + len(chunk.tokens)
            self._appending.run([before], batch)
        end = 0
        for chunk, span in zip(chunks, batch.spans, strict=True):
            end, count = end + span.tokens, min(span.tokens, MOST_GUESSES + 1)
            first = chunk.sequence.computed + len(chunk.tokens) - count
            chunk.sequence.hidden = first, hidden[[*range(end - count, end)]]

    def guess(
        self, texts: list[tuple[CachedSequence, list[int], Array]], places: Places
    ) -> tuple[Array, Array | None, Array]:
        """Takes sequences, each with its guesses so far and the hidden state before the last token.

        Returns logits, the token of each of their columns, and the next hidden states.
        """
        predictor, empty, chunks = self.predictor, self.device.empty, []
        state, output = (empty((len(texts), x.width)) for x in (predictor.state, predictor.output))
        has_keys = bool(predictor.appending)
        for row, (sequence, guesses, hidden) in enumerate(texts):
            # A head without keys asks every time from the position after the model's last key.
            ahead = replace(
                sequence, computed=sequence.computed + (len(guesses) if has_keys else -1)
            )
            chunks.append(Chunk(ahead, (guesses or sequence.tokens)[-1:], 1, True))
            state[row] = hidden
        batch = self._batch(chunks, [1] * len(chunks), places, 1 - has_keys, predictor.rotaries)
        self._guessing.run([state, output], batch)
        recent = [max(0, x) for sequence, *_ in texts for x in sequence.tokens[-_RECENT_TOKENS:]]
        is_unusual = 1 - self._is_listed[recent].mean() > _MOST_UNLISTED
        vocabulary, program = self._vocabularies[-int(is_unusual)]
        program.run([output, logits := empty((len(texts), vocabulary.logits.width))], batch)
        return self.device.numpy(logits), vocabulary.tokens, state
