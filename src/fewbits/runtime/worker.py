"""The one thread on which models run, however many there are."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

_T = TypeVar("_T")


class Worker:
    """Runs tasks in the order in which they came.

    Each pass of a model uses every core, so passes on two threads would only slow each other down.
    The standard executor does not serve, since it takes no tasks once the main thread has ended.
    """

    def __init__(self, name: str = "fewbits engine") -> None:
        self._tasks = SimpleQueue[tuple[Future[Any], Callable[[], object]] | None]()
        self._thread = Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, task: Callable[..., _T], *arguments: object) -> Future[_T]:
        self._tasks.put((future := Future[_T](), partial(task, *arguments)))
        return future

    def close(self, timeout: float | None = None) -> None:
        """Waits for the tasks that have been submitted, and runs no later one."""
        self._tasks.put(None)
        self._thread.join(timeout)

    def _work(self) -> None:
        while _run(self._tasks.get()):
            pass


def _run(entry: tuple[Future[Any], Callable[[], object]] | None) -> bool:
    """It is a function of its own, so that an idle thread holds nothing of its last task."""
    if entry and entry[0].set_running_or_notify_cancel():
        try:
            entry[0].set_result(entry[1]())
        except Exception as error:
            entry[0].set_exception(error)
    return entry is not None
