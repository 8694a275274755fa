"""Streams one reply from the engine, and times it."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fewbits.runtime.engine import EngineThread
from fewbits.runtime.requests import Job, Settings


class TimedReply(NamedTuple):
    job: Job
    tokens_per_second: float | None  # of decode; None for a single token


def reply(
    engine: EngineThread,
    prompt: list[int],
    settings: Settings,
    on_text: Callable[[str], None] | None = None,
    is_interrupted: Callable[[], bool] = lambda: False,
) -> TimedReply:
    """Generates until the model stops or its context is full. `on_text` gets each new piece."""
    times: list[float] = []

    def note(*_: object) -> None:
        times.append(time.perf_counter())
        if is_interrupted():
            jobs[0].cancel()

    jobs: list[Job] = []
    jobs += engine.submit([(prompt, replace(settings, clamps_to_context=True))], note)
    for piece in jobs[0]:
        if on_text:
            on_text(piece)
    count = len(jobs[0].ids)
    return TimedReply(jobs[0], (count - 1) / (times[count - 1] - times[0]) if count > 1 else None)
