"""Scores documents for a query, as sentence-transformers' `CrossEncoder.predict` does."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fewbits.errors import InputError
from fewbits.evaluation.tasks import Ranking
from fewbits.execution.batches import check_inputs
from fewbits.inference.batched import Tokens
from fewbits.runtime.requests import TooLongError
from fewbits.runtime.worker import Worker
from fewbits.utils.files import require_unicode
from fewbits.workflows.encoder_queue import EncoderJob
from fewbits.workflows.encoders import Encoder, require_finite, reranker_of


class Reranker(Encoder):
    """context: The most tokens of a query and a document together. By default it is the model's."""

    def __init__(
        self, model: Any, tokenizer: Any, context: int | None, worker: Worker, most_requests: int
    ) -> None:
        if (described := reranker_of(model)) is None:
            raise InputError(f"{type(model).__name__} is no reranker")
        self._task, self._activation = Ranking(described[0]), getattr(torch.nn, described[1])()
        super().__init__(model, tokenizer, self._task.pipeline, context, worker, most_requests)

    def submit(
        self,
        query: str,
        documents: Sequence[str],
        truncates: bool | None = None,
        most_tokens: int | None = None,
    ) -> EncoderJob:
        """Checks a request and queues it. Its results are floats, after the model's activation.

        truncates: False refuses a pair that is longer than the context, which is otherwise cut.
        most_tokens: Each document is first cut to this many.
        """
        if not query:
            raise InputError("the query is empty")
        if most_tokens is not None and most_tokens < 1:
            raise InputError(f"{most_tokens} tokens leave no room for a text; allow more")
        require_unicode(query, "the query")

        def pairs() -> Iterator[Tokens]:
            texts = (require_unicode(each, "a document") for each in documents)
            for pair, is_cut in self._encoder.pairs(query, texts, self.context, most_tokens):
                if is_cut and truncates is False:
                    raise TooLongError(
                        "the query and a document are too long for the context, which holds "
                        f"{self.context}"
                    )
                check_inputs(self._model, [torch.tensor([pair["input_ids"]])])
                yield pair

        return self._queue.submit(pairs(), self._score)

    def _score(self, _: Tokens, output: Any) -> float:
        (score,) = self._task.read(output, None)
        return float(self._activation(require_finite(score)))

    def relevance(self, score: float) -> float:
        """Maps a score to one from 0 to 1, by a sigmoid unless the model has applied its own."""
        if isinstance(self._activation, torch.nn.Sigmoid):
            return score
        small = math.exp(-abs(score))  # It cannot overflow.
        return (1 if score > 0 else small) / (1 + small)
