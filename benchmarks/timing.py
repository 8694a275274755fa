"""Timing rivals fairly on a noisy machine, and printing the result."""

import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from fewbits.kernels.backends import cpu_backend

Work = Callable[[], object]


def turn_by_turn(rivals: Mapping[str, Work], seconds: float) -> dict[str, float]:
    """Each rival's median seconds a call. They alternate, so that noise reaches all alike."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for work in rivals.values():
        work()
    order = random.Random(0)  # a rival can gain from the memory that the last one freed
    end, turns = time.perf_counter() + seconds, 0
    while turns < 5 or time.perf_counter() < end:
        for name, work in order.sample([*rivals.items()], len(rivals)):
            wait_until_idle()
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
        turns += 1
    return {name: statistics.median(each) for name, each in times.items()}


def median_results(
    rivals: Mapping[str, Callable[[], Sequence[float]]], turns: int
) -> dict[str, list[float]]:
    """As `turn_by_turn`, for rivals that time their own parts."""
    results: dict[str, list[Sequence[float]]] = {name: [] for name in rivals}
    for _ in range(turns):
        for name, work in rivals.items():
            wait_until_idle()
            results[name].append(work())
    return {
        name: [*map(statistics.median, zip(*each, strict=True))] for name, each in results.items()
    }


def wikitext_file(split: str) -> Path:
    if "FEWBITS_TEST_DATA" not in os.environ:
        raise SystemExit("set FEWBITS_TEST_DATA; see docs/development.md")
    return Path(os.environ["FEWBITS_TEST_DATA"], f"wikitext-2/{split}.txt")


def wikitext(split: str = "test") -> str:
    return wikitext_file(split).read_text(encoding="utf-8")


def wait_until_idle() -> None:
    """A rival's threads spin for a while after its turn, and would slow the next one."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return
    raise RuntimeError("a thread of this process stays busy, so the timing would be unfair")


def require_close(actual: torch.Tensor, expected: torch.Tensor, limit: float, what: str) -> None:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= limit:
        raise AssertionError(f"{what} is wrong: its relative error is {error:.2g}")


def describe_machine() -> None:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    print(
        f"{next(names, platform.processor())}, {cpu_backend().name} kernels, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}\n"
    )


def print_header(*columns: str) -> None:
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    """A line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def against(value: float, target: float | None, at_most: bool = False) -> str:
    """A target, marked if `value` misses it."""
    if target is None:
        return ""
    is_met = value <= target if at_most else value >= target
    return f"{'≤' if at_most else '≥'} {target:g}{'' if is_met else ' **missed**'}"


def each(calls: Sequence[Work]) -> Work:
    return lambda: [call() for call in calls]
