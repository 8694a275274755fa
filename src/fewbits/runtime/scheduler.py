"""The one loop that generates. Requests join and leave a running batch between its passes."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fewbits.runtime.drafts import Drafter, Guesses
from fewbits.runtime.images import Prompt
from fewbits.runtime.pages import PAGE, CachedSequence
from fewbits.runtime.prefixes import common_length
from fewbits.runtime.replies import Reply
from fewbits.runtime.requests import TooLongError, Update
from fewbits.runtime.runner import Chunk, GraphRunner, Runner
from fewbits.runtime.steps import Array
from fewbits.runtime.store import MOST_ROWS, WORTH_SHARING, Store

_ROWS_BESIDE_DECODE = 256  # Running replies wait for these rows of prompts between their tokens.
_SCORED_ROWS = 128  # Each of them takes a whole row of logits.
_ADMISSIONS = itertools.count()


@dataclass(eq=False)
class _Request:
    reply: Reply
    sequence: CachedSequence
    guesses: Guesses
    group: object  # The replies that were submitted together share their places.
    is_open: bool = False  # whether it holds memory
    admitted: int = 0  # Of two running requests, the newer has the larger number.

    @property
    def pending(self) -> int:
        """The tokens that are left to compute, of the prompt or else of the reply."""
        sequence = self.sequence
        is_prompt = sequence.computed < sequence.prompt_length
        return (sequence.prompt_length if is_prompt else len(sequence.tokens)) - sequence.computed

    @property
    def is_decode(self) -> bool:
        return self.sequence.computed >= self.sequence.prompt_length


class Scheduler:
    """Each `step` runs one pass. It has no thread, and no lock.

    interleaves: whether replies go on while a prompt is prefilled.
    """

    def __init__(
        self,
        runner: Runner,
        store: Store,
        drafter: Drafter | None,
        max_batch: int,
        interleaves: bool = True,
    ) -> None:
        self.runner, self.store, self._drafter = runner, store, drafter
        self._max_batch, self._interleaves = max_batch, interleaves
        self.waiting: list[_Request] = []
        self.running: list[_Request] = []  # the oldest first
        self._pool = store.pool
        self._pool.schedulers.add(self)

    def add(self, replies: Sequence[Reply]) -> None:
        group = object()
        for row, reply in enumerate(replies):
            keys, scope = Prompt(reply.job.prompt, reply.images).keys(), reply.settings.cache_scope
            try:
                keys += reply.begin()
            except Exception as error:
                reply.job.send(Update(error=error))
            if not reply.job.has_ended:
                sequence = CachedSequence(keys, len(keys), scope, row, reply.images)
                self.waiting.append(_Request(reply, sequence, Guesses(sequence), group))

    def step(self) -> None:
        for request in *self.waiting, *self.running:
            if request.reply.job.is_cancelled:
                self._leave(request)
                request.reply.end("cancelled")
        self._admit()
        planned = [*self.running]
        try:
            if batch := self._with_memory(self._plan()):
                planned = [*batch]
                self._run(batch)
        except Exception as error:
            for request in planned:
                self._fail(request, error)

    def _admit(self) -> None:
        """Fills the places, and shares them evenly among the groups."""
        while self.waiting and not (self._pool.is_full and self._all_running()):
            counts = Counter(request.group for request in self.running)
            request = min(self.waiting, key=lambda each: counts[each.group])
            if len(self.running) >= self._max_batch:
                group, most = counts.most_common(1)[0]
                if most - counts[request.group] < 2:
                    return
                self._preempt(next(x for x in reversed(self.running) if x.group is group))
            self.waiting.remove(request)
            self.running.append(request)
            request.admitted = next(_ADMISSIONS)

    def _all_running(self) -> list[tuple["Scheduler", _Request]]:
        """Returns the running requests of every model that shares the memory, the oldest first."""
        found = ((each, request) for each in self._pool.schedulers for request in each.running)
        return sorted(found, key=lambda pair: pair[1].admitted)

    def _plan(self) -> dict[_Request, Chunk]:
        """Chooses the tokens of the next pass. It looks up every new prompt before any eviction."""
        for index, request in enumerate(self.running):
            if not request.is_open and not self._follows(request, self.running[:index]):
                self._open(request)
        ready = [request for request in self.running if request.is_open]
        decoding = [request for request in ready if request.is_decode and request.pending == 1]
        filling = [request for request in ready if request not in decoding]
        if filling and not self._interleaves:
            decoding = []
        rows = _ROWS_BESIDE_DECODE if decoding else MOST_ROWS
        plan = {
            x: self._chunk(x, count) for x, count in self._share(filling, rows).items() if count
        }
        guesses: list[list[int]] = [[] for _ in decoding]
        if self._drafter and decoding:
            for request in decoding:
                request.guesses.most = self._most_tokens(request)
            guesses = self._drafter.propose([request.guesses for request in decoding])
        for request, own in zip(decoding, guesses, strict=True):
            tokens = [request.sequence.tokens[-1], *request.reply.possible(own)]
            plan[request] = Chunk(request.sequence, tokens, len(tokens), True, len(tokens) - 1)
        return plan

    def _follows(self, request: _Request, earlier: list[_Request]) -> bool:
        """Tells whether an earlier prompt is about to compute tokens that this one can share."""
        ours, alignment = request.sequence, self.runner.alignment or 1
        most = (ours.prompt_length - 1 - request.reply.unscored) // alignment * alignment
        for other in earlier if self.store.shares else ():
            theirs = other.sequence
            if ours.scope != theirs.scope or other.is_decode:
                continue
            common = min(common_length(ours.tokens, theirs.tokens), theirs.prompt_length, most)
            if (common := common - common % alignment) < WORTH_SHARING:
                continue
            if not theirs.state:
                if theirs.computed < common >= min(theirs.computed + WORTH_SHARING, most):
                    return True
            # A state is of no use until it is copied, however few tokens are left before that.
            elif theirs.last_snapshot < common and theirs.computed < self.store.mark(
                theirs, common
            ):
                return True
        return False

    def _open(self, request: _Request) -> None:
        sequence, job = request.sequence, request.reply.job
        # The last token is computed even if it is cached, because its logits are wanted.
        most = len(sequence.tokens) - 1 - request.reply.unscored
        self.store.open(sequence, most, request.reply.ends)
        if job.started is None:
            job.started = time.monotonic()
            job.cached_tokens = min(sequence.computed, len(job.prompt))
        request.is_open = True

    def _share(self, filling: list[_Request], rows: int) -> dict[_Request, int]:
        """Deals rows to the shortest prompts first, though the oldest always gets a page."""
        alignment = self.runner.alignment
        if alignment is None:
            return {request: request.pending for request in filling}
        counts = {request: min(request.pending, max(PAGE, alignment)) for request in filling[:1]}
        rows -= sum(counts.values())
        for request in sorted(filling, key=lambda each: each.pending):
            given, most = counts.get(request, 0), request.pending
            if alignment > 1:  # One whole piece at a time, even if it overdraws the rows.
                piece = alignment - request.sequence.computed % alignment
                counts[request] = min(most, piece) if given or rows > 0 else 0
            else:
                counts[request] = min(
                    most, given + rows, _SCORED_ROWS if request.reply.unscored else most
                )
            rows -= counts[request] - given
        return counts

    def _chunk(self, request: _Request, count: int) -> Chunk:
        sequence = request.sequence
        marks = (x for x in sequence.marks if x > sequence.computed and sequence.state)
        end = min([sequence.computed + count, *marks])
        for image in sequence.images:
            end = image.end if image.is_bidirectional and image.start < end < image.end else end
        wanted = end - (len(sequence.tokens) - 1 - request.reply.unscored)
        tokens = sequence.tokens[sequence.computed : end]
        revocable = self.store.revocable(sequence, end)
        # `model(ids)` cannot tell a prompt of one token from decode, and the two must agree.
        is_lone = sequence.prompt_length == 1 and isinstance(self.runner, GraphRunner)
        is_decode = request.is_decode or is_lone
        return Chunk(sequence, tokens, max(0, wanted), is_decode, revocable)

    def _most_tokens(self, request: _Request) -> float:
        """Returns the length that guesses may reach. The last token needs no logits."""
        most = len(request.reply.job.prompt) + request.reply.max_new_tokens - 1
        restart = self.runner.restart_length
        return min(most, restart) if request.sequence.prompt_length <= restart else most

    def _with_memory(self, plan: dict[_Request, Chunk]) -> dict[_Request, Chunk]:
        """Returns the chunks that there is memory for. The newest requests give theirs up."""
        for request in [each for each in self.running if each in plan]:
            sequence, tokens = request.sequence, len(plan[request].tokens)
            while request.is_open and not self.store.reserve(sequence, tokens):
                if len(running := self._all_running()) > 1:
                    Scheduler._preempt(*running[-1])
                    self._pool.is_full = True
                elif request.reply.job.ids:
                    self._leave(request)
                    request.reply.end("length")
                else:
                    message = "the prompt does not fit the cache memory; raise --cache-memory"
                    self._fail(request, TooLongError(message))
        kept = sorted((each for each in plan if each.is_open), key=lambda x: not plan[x].is_decode)
        return {request: plan[request] for request in kept}

    def _run(self, batch: dict[_Request, Chunk]) -> None:
        chunks, start = [*batch.values()], time.perf_counter()
        logits = self.runner.run(chunks, self.store.places)
        is_decode = all(x.is_decode and x.logits == len(x.tokens) for x in chunks)
        if self.runner.pass_time and is_decode:
            self.runner.pass_time.record(len(logits), time.perf_counter() - start)
        first = 0
        for request, chunk in batch.items():
            try:
                self._advance(request, chunk, logits[first : (first := first + chunk.logits)])
            except Exception as error:  # It must harm no other request.
                self._fail(request, error)

    def _advance(self, request: _Request, chunk: Chunk, logits: Array) -> None:
        """Chooses a token from each row, for as long as the guess before the row was right."""
        sequence, reply = request.sequence, request.reply
        tokens, known = sequence.tokens, len(sequence.tokens)
        right = end = sequence.computed + len(chunk.tokens)
        for right, row in enumerate(logits, end - len(logits) + 1):  # The row predicts this place.
            if reply.unscored:
                reply.score_next(row)
            elif right == len(tokens):
                tokens += reply.choose(row)
            if reply.job.has_ended or right == end:
                break
            if tokens[right] != chunk.tokens[right - sequence.computed]:
                break
        if self._drafter:
            self._drafter.learn(request.guesses, tokens[known:])
        self.store.commit(sequence, right)
        if reply.job.finish_reason:
            self._leave(request)
        elif sequence.prompt_length <= self.runner.restart_length < len(sequence.tokens):
            self._close(request)
            sequence.prompt_length = len(sequence.tokens)

    def _close(self, request: _Request) -> None:
        if request.is_open:
            request.is_open = False
            self.store.close(request.sequence)
        if self._drafter:
            self._drafter.close(request.guesses)

    def _preempt(self, request: _Request) -> None:
        self._close(request)
        self.running.remove(request)
        self.waiting.insert(0, request)

    def _leave(self, request: _Request) -> None:
        self._close(request)
        self.running = [each for each in self.running if each is not request]
        # The rest of its group goes to the back of the queue, so that every group gets its turn.
        others = (each for each in self.waiting if each is not request)
        self.waiting = sorted(others, key=lambda each: each.group is request.group)
        self._pool.is_full = False

    def _fail(self, request: _Request, error: Exception) -> None:
        request.sequence.state = None  # It may be half written.
        self._leave(request)
        if not request.reply.job.has_ended:
            request.reply.job.send(Update(error=error))
