"""Puts a task's requests to a model, in batches that share their prefixes."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from fewbits.evaluation.accuracy import Answer, TaskFacts
from fewbits.execution.run_context import Track
from fewbits.inference.engine import engine_for
from fewbits.runtime.engine import Limits
from fewbits.runtime.job import Job
from fewbits.runtime.requests import Settings
from fewbits.utils.limits import MAX_BATCH

Request = tuple[Sequence[int], Settings]


class Asking(NamedTuple):
    """How questions are put. A setting that is None is left to the task."""

    tokenizer: Any
    context: int
    limit: int  # of a task's examples
    uses_chat: bool | None
    reply_tokens: int | None

    def drawn(self, count: int) -> list[int]:
        """Returns the indices of a fixed random sample, whose start a lower limit also gives.

        The first examples would not do, since files are often sorted by subject or by difficulty.
        """
        return random.Random(0).sample(range(count), count)[: self.limit]


class Task(Protocol):
    """Its prompts are made once, so every model gets the same tokens."""

    facts: TaskFacts
    requests: list[Request]

    def graded(self, jobs: Sequence[Job]) -> list[Answer]:
        """Takes the result of each request, and returns the answer to each example."""


def replies(
    model: Any, tokenizer: Any, requests: list[Request], track: Track, label: str
) -> Iterator[Job]:
    """Yields the finished job of each request in turn, while later ones keep the batch full."""
    engine = engine_for(model, tokenizer, None, Limits(max_batch=MAX_BATCH))
    waiting, jobs = iter(requests), deque[Job]()
    for _ in track(requests, label):
        while not (jobs and jobs[0].has_ended):
            for request in islice(waiting, MAX_BATCH - sum(engine.load)):
                jobs += engine.submit([request])
            engine.step()
        yield jobs.popleft().result()
