"""Streams one reply on the caller's thread, and times it."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from fewbits.runtime.engine import EngineLoop
from fewbits.runtime.images import Prompt
from fewbits.runtime.job import Job
from fewbits.runtime.requests import Settings, Update


class TimedReply(NamedTuple):
    job: Job
    steps: list[float]  # the seconds between its tokens


def reply(
    engine: EngineLoop,
    prompt: list[int] | Prompt,
    settings: Settings,
    on_update: Callable[[Update], None] | None = None,
    is_interrupted: Callable[[], bool] = lambda: False,
) -> TimedReply:
    """Generates until the model stops or its context is full. `on_update` gets each new part."""
    updates, times = list[Update](), list[float]()
    request = prompt, replace(settings, clamps_to_context=True)
    (job,) = engine.submit([request], lambda _, update: updates.append(update))
    while not job.has_ended:
        if is_interrupted():
            job.cancel()
        engine.step()
        times += [time.perf_counter()] * (len(job.ids) - len(times))
        while updates and on_update:
            on_update(updates.pop(0))
    return TimedReply(job.result(), [later - earlier for earlier, later in pairwise(times)])
