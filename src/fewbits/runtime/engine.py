"""Checks requests from any thread, and hands them to the scheduler."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from threading import Condition, Lock
from typing import Any, NamedTuple, Self

from fewbits.errors import InputError
from fewbits.kernels import _core
from fewbits.numeric.budgets import format_size
from fewbits.runtime.forms.grammar import answer_grammar
from fewbits.runtime.images import IMAGES_NEED_A_GRAPH, Prompt
from fewbits.runtime.job import Job
from fewbits.runtime.matcher import Matcher, Vocabulary
from fewbits.runtime.pool import Pool
from fewbits.runtime.replies import Reply
from fewbits.runtime.requests import BusyError, ModelSettings, Settings, TooLongError, Update
from fewbits.runtime.scheduler import Scheduler
from fewbits.runtime.text.prompts import encode, too_long
from fewbits.runtime.worker import Worker


class Limits(NamedTuple):
    """These are as `Engine` takes them."""

    context: int | None = None
    max_batch: int = 1
    max_queue: int = 0
    cache_memory: int | None = None
    pool: Pool | None = None  # that of other models, with which the cache memory is shared


class EngineLoop:
    """Holds at most `room` replies, running or waiting. Call `step`, or else `start` once.

    scheduler: Returns the scheduler. It is asked again whenever work begins, since the model
        may have changed.
    """

    def __init__(
        self,
        scheduler: Callable[[], Scheduler],
        tokenizer: Any,
        own: Callable[[], ModelSettings],
        context: int,
        room: int,
    ) -> None:
        self._current, self._tokenizer, self._own = scheduler, tokenizer, own
        self.scheduler, self.context, self._room = scheduler(), context, room
        store = self.scheduler.store
        self.cache_memory = int(store.limit)
        self.most_tokens = bisect_right(range(1, context + 1), store.limit, key=store.bytes_for)
        if self.most_tokens < 2:
            least = format_size(store.bytes_for(2), round_up=True)
            raise InputError(
                "the cache memory, which is by default half of what the weights leave, holds no "
                f"request; --cache-memory must leave the model at least {least}"
            )
        self._arrived: list[list[Reply]] = []
        self._jobs: list[list[Job]] = []
        self._changed, self._is_closed = Condition(), False
        self._worker: Worker | None = None
        self._owns_worker = self._is_scheduled = False
        # Listing a large vocabulary takes a second, so it waits for the first grammar.
        self._vocabulary, self._listing = lru_cache(1)(partial(Vocabulary, tokenizer)), Lock()

    def start(self, worker: Worker | None = None) -> Self:
        """Runs the passes on a worker that other models may share, or else on one of its own."""
        self._worker, self._owns_worker = worker or Worker(), worker is None
        return self

    def close(self, cancel: bool = False) -> None:
        """Takes no more requests, and waits for those that it has, unless they are cancelled."""
        with self._changed:
            self._is_closed = True
            for job in (job for jobs in self._jobs for job in jobs if cancel):
                job.cancel()
            self._changed.wait_for(lambda: not self._is_scheduled)
            worker, self._worker = self._worker, None
        if worker:
            worker.submit(self.scheduler.store.clear).result()
            if self._owns_worker:
                worker.close()

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of replies that are running, and that are waiting."""
        with self._changed:
            waiting = len(self.scheduler.waiting) + sum(map(len, self._arrived))
            return len(self.scheduler.running), waiting

    def require_room(self, count: int) -> None:
        """Raises unless a request for so many replies can be queued now."""
        if count > self._room:
            raise InputError(f"that is {count} replies, and the queue holds {self._room} in all")
        with self._changed:
            left = ([x for x in jobs if not (x.is_cancelled or x.has_ended)] for jobs in self._jobs)
            self._jobs = [*filter(None, left)]
            counts = [*map(len, self._jobs)]
        # One request counts for half of the queue at most, so that it cannot shut the others out.
        if sum(min(each, max(1, self._room // 2)) for each in (*counts, count)) > self._room:
            raise BusyError(f"the queue is full, with {sum(counts)} requests; try again soon")

    def submit(
        self,
        requests: Sequence[tuple[str | Sequence[int] | Prompt, Settings]],
        listener: Callable[[int, Update], object] | None = None,
    ) -> list[Job]:
        """Queues all of the replies of one request, or else none.

        listener: is called on the engine's thread with a reply's index and each of its updates.
        """
        ids_of = cache(partial(encode, self._tokenizer, limit=self.context))
        own, replies = self._own(), []
        matchers: dict[object, Matcher | None] = {}
        for index, (prompt, settings) in enumerate(requests):
            given = ids_of(prompt) if isinstance(prompt, str) else prompt
            ids, images = given if isinstance(given, Prompt) else Prompt(given)
            if images and not self.scheduler.runner.takes_images:
                raise InputError(IMAGES_NEED_A_GRAPH)
            count = self._checked(ids, settings, own)
            job = Job([*map(int, ids)], listener and partial(listener, index))
            # A request's choices differ only in their seeds, so they check and compile it once.
            key = id(settings.structure), id(settings.json_schema), settings.regex, settings.grammar
            if key not in matchers:
                matchers[key] = self._matcher(own, settings)
            matcher = (compiled := matchers[key]) and compiled.copy()
            replies.append(Reply(job, settings, own, count, self._tokenizer, images, matcher))
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the engine is closed")
            self.require_room(len(replies))
            self._arrived.append(replies)
            self._jobs.append([reply.job for reply in replies])
            if self._worker and not self._is_scheduled:
                self._schedule(self._worker)
        return [reply.job for reply in replies]

    def _matcher(self, own: ModelSettings, settings: Settings) -> Matcher | None:
        structure = settings.structure
        if (grammar := structure.grammar if structure else answer_grammar(settings)) is None:
            return None
        with self._listing:
            vocabulary = self._vocabulary(self.scheduler.runner.vocabulary, (*own.ends,))
        return vocabulary.matcher(grammar)

    def _checked(self, prompt: Sequence[int], settings: Settings, own: ModelSettings) -> int:
        """Returns the most tokens of the reply."""
        if settings.scores_prompt and not own.continues_prompt:
            raise InputError("an encoder-decoder gives its prompt's tokens no probabilities")
        wanted, size = settings.max_new_tokens, self.scheduler.runner.vocabulary
        least = 1 if wanted is None else min(1, wanted) if settings.clamps_to_context else wanted
        if len(prompt) + least > self.context:
            raise too_long(len(prompt), self.context, least if least > 1 else None)
        if len(prompt) + least > self.most_tokens:
            raise TooLongError(
                f"the prompt and its reply need {len(prompt) + least} tokens, but the cache memory "
                f"holds {self.most_tokens} in all; raise --cache-memory"
            )
        if not len(prompt):
            raise InputError("the prompt is empty")
        if not 1 <= settings.first_scored <= len(prompt):
            raise InputError(f"first_scored must be from 1 to the prompt's length, {len(prompt)}")
        if not all(0 <= token < size for token in (*prompt, *settings.logit_bias)):
            raise InputError(f"token ids must be from 0 to {size - 1}")
        room = self.most_tokens - len(prompt)
        return room if wanted is None else min(room, wanted)

    @property
    def _is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> None:
        """Takes the requests that have arrived, and runs one pass."""
        failure = None
        try:
            self.scheduler = self.scheduler if self._is_busy else self._current()
        except Exception as error:
            failure = error
        with self._changed:
            arrived = [*self._arrived]
        # Forced tokens make this slow, and the server's event loop waits for the lock.
        for replies in arrived:
            self.scheduler.add([] if failure else replies)
            for reply in replies if failure else ():
                reply.job.send(Update(error=failure))
            with self._changed:
                self._arrived.remove(replies)
        self.scheduler.step()

    def _schedule(self, worker: Worker) -> None:
        """Queues one pass, so that other models get their turns between this one's."""
        self._is_scheduled = True
        # Asking for the result logs the traceback of any fault, which no one else would see.
        worker.submit(self._work, worker).add_done_callback(lambda task: task.result())

    def _work(self, worker: Worker) -> None:
        has_failed = True
        try:
            self.step()
            if not self._is_busy:
                _core.release_freed_memory()
            has_failed = False
        finally:
            with self._changed:
                self._is_scheduled = False
                if not has_failed and (self._is_busy or self._arrived):
                    self._schedule(worker)
                else:
                    self._changed.notify_all()
