"""Times competing implementations fairly on a noisy machine."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Work = Callable[[], object]


def time_interleaved(rivals: Mapping[str, Work], seconds: float) -> dict[str, float]:
    """Returns each rival's median seconds per call, timing them for about `seconds` in all.

    The rivals take turns, so that noise affects them all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for work in rivals.values():
        work()
    order = random.Random(0)  # The order varies, since one may gain from memory that another freed.
    end = time.perf_counter() + seconds
    turns = 0
    while turns < 5 or time.perf_counter() < end:
        for name, work in order.sample([*rivals.items()], len(rivals)):
            wait_until_idle()
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
        turns += 1
    return {name: statistics.median(each) for name, each in times.items()}


def wait_until_idle() -> None:
    """Waits until the last rival's threads stop spinning, as they would slow the next one."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return
    raise RuntimeError("a thread of this process stays busy, so the timing would be unfair")


def require_close(actual: torch.Tensor, expected: torch.Tensor, limit: float, what: str) -> None:
    """Raises if the relative error exceeds `limit`, so that no wrong result is timed."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= limit:
        raise AssertionError(f"{what} is wrong: its relative error is {error:.2g}")


def in_sequence(calls: Sequence[Work]) -> Work:
    """Returns a function that makes all the calls, one after another."""
    return lambda: [call() for call in calls]
