"""The requests to an embedder or a reranker, whose inputs take turns in shared passes."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from threading import Lock
from typing import Any

from fewbits.errors import InputError
from fewbits.inference.batched import BatchedModel, Tokens
from fewbits.runtime.requests import BusyError
from fewbits.runtime.store import MOST_ROWS
from fewbits.runtime.worker import Worker

_MOST_TOKENS = 2048 * 512  # of a request's inputs together, after each has been cut

Reader = Callable[[Tokens, Any], Any]  # makes an input's result from the model's output for it


class EncoderJob:
    """A request. Its future gets a result for each input in order, or any input's error.

    The times are those of `time.monotonic`. `started` is that of the first pass with an input.
    """

    def __init__(self, read: Reader) -> None:
        self.future = Future[list[Any]]()
        self.tokens = 0
        self.submitted = time.monotonic()
        self.started: float | None = None
        self.ended: float | None = None
        # The rest is the queue's.
        self.read = read
        self.left = list[tuple[int, Tokens]]()  # the inputs that no pass has taken, with indices
        self.results = dict[int, Any]()

    def cancel(self) -> None:
        """Drops the inputs that no pass has taken. It does nothing to a finished job."""
        self.future.cancel()


_Taken = list[tuple[EncoderJob, int, Tokens]]


class EncoderQueue:
    """A pass takes an input from each request in turn, until it has `MOST_ROWS` tokens.

    A longer input has a pass to itself. One pass at a time waits for the worker, and it chooses its
    inputs when it starts, so other models get their turns and no request waits for a timer.
    """

    def __init__(self, model: BatchedModel, worker: Worker, most_requests: int) -> None:
        self._model, self._worker, self._most_requests = model, worker, most_requests
        self._lock = Lock()
        self._jobs = set[EncoderJob]()  # all that have not ended, even if still being tokenized
        self._turns = deque[EncoderJob]()  # those with inputs left
        self._has_pass = False

    @property
    def load(self) -> tuple[int, int]:
        with self._lock:
            running = sum(job.started is not None for job in self._jobs)
            return running, len(self._jobs) - running

    def submit(self, inputs: Iterable[Tokens], read: Reader) -> EncoderJob:
        """Takes a request. It iterates over the inputs only if the queue has room."""
        job = EncoderJob(read)
        with self._lock:
            if (count := len(self._jobs)) >= self._most_requests:
                raise BusyError(f"the queue is full, with {count} requests; try again soon")
            self._jobs.add(job)
        try:
            for index, each in enumerate(inputs):
                job.left.append((index, each))
                job.tokens += len(each["input_ids"])
                if job.tokens > _MOST_TOKENS:
                    raise InputError(
                        f"input has over {_MOST_TOKENS:,} tokens; send it in several requests"
                    )
            if not job.left:
                raise InputError("there are no inputs")
        except BaseException:
            self._end(job)
            raise
        # Inputs of like lengths need little padding. They are taken from the end.
        job.left.sort(key=lambda entry: -len(entry[1]["input_ids"]))
        job.future.add_done_callback(lambda _: self._end_cancelled(job))
        with self._lock:
            self._turns.append(job)
            self._schedule()
        return job

    def _schedule(self) -> None:
        if self._turns and not self._has_pass:
            self._has_pass = True
            self._worker.submit(self._pass)

    def _end(self, job: EncoderJob) -> None:
        with self._lock:
            job.ended = job.ended or time.monotonic()
            job.left.clear()
            self._jobs.discard(job)
            if job in self._turns:
                self._turns.remove(job)

    def _end_cancelled(self, job: EncoderJob) -> None:
        if job.future.cancelled():
            self._end(job)
            job.future.set_running_or_notify_cancel()  # This wakes `concurrent.futures.wait`.

    def _settle(self, job: EncoderJob, error: Exception | None = None) -> None:
        self._end(job)  # A client that has its result must find its place in the queue free.
        with suppress(InvalidStateError):  # It was cancelled.
            if error is None:
                job.future.set_result([result for _, result in sorted(job.results.items())])
            else:
                job.future.set_exception(error)

    def _take(self) -> _Taken:
        taken, room = _Taken(), MOST_ROWS
        with self._lock:
            while self._turns:
                job = self._turns[0]
                room -= len(job.left[-1][1]["input_ids"])
                if taken and room < 0:
                    break
                taken.append((self._turns.popleft(), *job.left.pop()))
                job.started = job.started or time.monotonic()
                if job.left:
                    self._turns.append(job)
        return taken

    def _pass(self) -> None:
        try:
            if taken := self._take():
                self._run(taken)
            for job in dict.fromkeys(job for job, *_ in taken):
                if not job.left and job.ended is None:
                    self._settle(job)
        finally:
            with self._lock:
                self._has_pass = False
                self._schedule()

    def _run(self, taken: _Taken) -> None:
        try:
            outputs = self._model.outputs([tokens for *_, tokens in taken])
            for (job, index, tokens), output in zip(taken, outputs, strict=True):
                job.results[index] = job.read(tokens, output)
            return
        except Exception as error:
            if len(taken) == 1:
                self._settle(taken[0][0], error)
        # Running each input alone shows whose request is at fault.
        for entry in taken:
            if entry[0].ended is None:
                self._run([entry])
