"""Continuous batching: requests join and leave one running batch, on a thread of its own."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from threading import Condition, Thread
from typing import Any, NamedTuple

import torch

from fewbits.errors import InputError, InputTypeError
from fewbits.execution.batches import text_config
from fewbits.inference.chat import generates_text, usable_context
from fewbits.inference.drafts import LOOKUP, as_draft
from fewbits.inference.forwards import (
    Forward,
    cached_tokens,
    forward_for,
    shares_passes,
    through_model,
)
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.generating_forward import GeneratingForward
from fewbits.inference.kv_cache import bytes_a_token, croppable_cache
from fewbits.inference.packed_layer import FLOAT32, capacity
from fewbits.inference.prefixes import KeptPrefixes, Prefix, copy_shared_prefix, next_chunk
from fewbits.inference.prompts import encode, too_long
from fewbits.inference.reply_state import ReplyState, scores_of
from fewbits.inference.requests import BusyError, Job, Settings, TooLongError, Update
from fewbits.inference.speculation import UNSHARED, Continuation, Speculator, warn_of_unused_draft
from fewbits.inference.turns import turn_ends
from fewbits.kernels.base.memory import release_free_memory
from fewbits.numeric.budgets import format_size
from fewbits.utils.limits import memory_limit

_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Limits(NamedTuple):
    """These are as `Engine` takes them."""

    context: int | None
    max_batch: int
    max_queue: int
    cache_memory: int | None


@dataclass(eq=False)
class _Running:
    reply: ReplyState
    reserved: int  # the bytes that its caches may grow to
    forward: Any = None  # None until its prefill starts
    sequence: Continuation | None = None  # None until its prefill ends

    @property
    def prefix(self) -> Prefix:
        if self.forward is None:
            return Prefix([], None)
        tokens = self.reply.job.prompt[: cached_tokens(self.forward)]
        return Prefix(tokens, self.forward.cache, self.reply.settings.cache_scope)


def _new_forward(model: Any, most_tokens: int) -> Forward | GeneratingForward:
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    # Beyond its first limit, LongRoPE rotates every position anew, which voids a cache.
    is_past_limit = rope.get("rope_type") == "longrope" and most_tokens > rope[_ORIGINAL_LENGTH]
    empty = croppable_cache(model)
    # Each recurrent model outside the table has rules of its own for masks and for chunks.
    is_known = empty is not None or any(map(architecture_of, model.modules()))
    if is_past_limit or model.config.is_encoder_decoder or not is_known:
        return GeneratingForward(model, most_tokens)
    forward = forward_for(model, empty) or through_model(model, empty)
    return forward or GeneratingForward(model, most_tokens)


def _default_cache_memory(models: Sequence[Any]) -> int:
    """Returns half of the memory that the weights leave."""
    device = models[0].device
    limit = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else memory_limit()
    return max(0, limit - sum(int(x.nbytes) for model in models for x in model.parameters())) // 2


class Scheduler:
    """Alternates between one chunk of prefill and one pass of decode for all the replies."""

    def __init__(self, model: Any, tokenizer: Any, draft: Any, limits: Limits) -> None:
        if not generates_text(model):
            raise InputTypeError(f"{type(model).__name__} is not a model that continues text")
        context, self._max_batch, self._max_queue, memory = limits
        if self._max_batch < 1 or self._max_queue < 0:
            raise InputError("max_batch is at least 1, and max_queue at least 0")
        self.context, draft = usable_context(model.config, context), as_draft(draft, model)
        models = (draft.eval(), model) if draft not in (None, LOOKUP) else (model,)
        self.cache_memory = _default_cache_memory(models) if memory is None else memory
        self._ends = turn_ends(tokenizer, model.generation_config)
        self._model, self._tokenizer = model.eval(), tokenizer
        self._token_bytes = 0
        with torch.no_grad():
            for each in models:
                forward: Any = _new_forward(each, 2)
                self._vocabulary = forward.read([0, 0]).shape[1]
                self._token_bytes += 0 if forward.cache is None else bytes_a_token(forward.cache)
            if not shares_passes(forward):
                warn_of_unused_draft(draft, UNSHARED)
            del forward  # A paused `generate` restores the gradient mode when it is dropped.
        self._most_tokens = self._tokens_that_fit()
        self._speculator, self._kept = Speculator(draft), KeptPrefixes()
        self._waiting: deque[ReplyState] = deque()
        self._running: list[_Running] = []
        self._changed, self._is_closed = Condition(), False
        self._thread = Thread(target=self._work, name="fewbits engine", daemon=True)
        self._thread.start()

    def _bytes_for(self, tokens: int) -> int:
        return self._token_bytes * capacity(FLOAT32, tokens)  # No format has more spare room.

    def _tokens_that_fit(self) -> int:
        lengths = range(self.context, 1, -1)
        if most := next((n for n in lengths if self._bytes_for(n) <= self.cache_memory), None):
            return most
        least = format_size(self._bytes_for(2), round_up=True)
        raise InputError(
            f"the cache memory, which is by default half of what the weights leave, holds no "
            f"request; --cache-memory must be at least {least}"
        )

    def close(self, cancel: bool = False) -> None:
        """Takes no more requests, and waits for those that it has, unless they are cancelled."""
        with self._changed:
            self._is_closed = True
            for reply in self._replies() if cancel else ():
                reply.job.cancel()
            self._changed.notify()
        self._thread.join()

    @property
    def load(self) -> tuple[int, int]:
        """The numbers of requests that are running, and that are waiting."""
        with self._changed:
            return len(self._running), len(self._waiting)

    def require_room(self, count: int) -> None:
        """Raises unless so many more replies can be queued now."""
        if count > (room := self._max_batch + self._max_queue):
            raise InputError(f"that is {count} replies, and the queue holds {room} in all")
        with self._changed:
            jobs = [reply.job for reply in self._replies()]
            taken = sum(not (job.is_cancelled or job.finish_reason) for job in jobs)
        if taken + count > room:
            raise BusyError(f"the queue is full, with {taken} requests; try again soon")

    def _replies(self) -> list[ReplyState]:
        return [*self._waiting, *(each.reply for each in self._running)]

    def submit(
        self,
        requests: Sequence[tuple[str | Sequence[int], Settings]],
        listener: Callable[[int, Update], object] | None = None,
    ) -> list[Job]:
        """Queues all of the requests, or else none.

        listener: is called on the engine's thread with a request's index and each of its updates.
        """
        ids_of = cache(partial(encode, self._tokenizer, limit=self.context))
        replies = [
            self._checked(
                ids_of(prompt) if isinstance(prompt, str) else prompt,
                settings,
                listener and partial(listener, index),
            )
            for index, (prompt, settings) in enumerate(requests)
        ]
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the engine is closed")
            self.require_room(len(replies))
            self._waiting += replies
            self._changed.notify()
        return [reply.job for reply in replies]

    def _checked(self, prompt: Any, settings: Settings, listener: Any) -> ReplyState:
        if settings.scores_prompt and self._model.config.is_encoder_decoder:
            raise InputError("an encoder-decoder gives its prompt's tokens no probabilities")
        wanted = settings.max_new_tokens
        least = 1 if wanted is None else min(1, wanted) if settings.clamps_to_context else wanted
        if len(prompt) + least > self.context:
            raise too_long(len(prompt), self.context, least if least > 1 else None)
        if len(prompt) + least > self._most_tokens:
            raise TooLongError(
                f"the prompt and its reply need {len(prompt) + least} tokens, but the cache memory "
                f"holds {self._most_tokens} in all; raise --cache-memory"
            )
        if not (ids := [*map(int, prompt)]):
            raise InputError("the prompt is empty")
        if not all(0 <= token < self._vocabulary for token in (*ids, *settings.logit_bias)):
            raise InputError(f"token ids must be from 0 to {self._vocabulary - 1}")
        room = self._most_tokens - len(ids)
        count, job = room if wanted is None else min(room, wanted), Job(ids, listener)
        return ReplyState(self._model, self._tokenizer, self._ends, job, settings, count)

    def _work(self) -> None:
        with torch.no_grad():
            while self._admit():
                self._prefill()
                self._decode()

    def _admit(self) -> bool:
        """Waits for work, and updates the batch. Returns False once the engine has closed."""
        if not self._running:
            release_free_memory()
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self._is_closed)
            for reply in [reply for reply in self._waiting if reply.job.is_cancelled]:
                self._waiting.remove(reply)
                reply.job.send(Update(finish_reason="cancelled"))
            for each in [each for each in self._running if each.reply.job.is_cancelled]:
                self._leave(each)
                each.reply.job.send(Update(finish_reason="cancelled"))
            free = self.cache_memory - sum(each.reserved for each in self._running)
            while self._waiting and len(self._running) < self._max_batch:
                reply = self._waiting[0]
                if (needed := self._bytes_for(len(reply.job.prompt) + reply.max_new_tokens)) > free:
                    break
                self._running.append(_Running(self._waiting.popleft(), needed))
                free -= needed
                self._kept.shrink_to(free)
            return bool(self._running) or not self._is_closed

    def _leave(self, running: _Running) -> None:
        with self._changed:
            self._running.remove(running)
        self._kept.add(running.prefix)

    @contextmanager
    def _failing(self, *these: _Running) -> Iterator[None]:
        """Ends these requests with an error that arises inside, so that it harms no others."""
        try:
            yield
        except Exception as error:
            for each in these:
                each.forward = None  # Its cache may be half written.
                if each in self._running:
                    self._leave(each)
                    each.reply.job.send(Update(error=error))

    def _prefill(self) -> None:
        """Reads one chunk of the oldest prompt that is not done, so a later one can share it."""
        running = next((each for each in self._running if each.sequence is None), None)
        if running is None:
            return
        reply, job = running.reply, running.reply.job
        count = reply.settings.logprobs if reply.settings.scores_prompt else None
        with self._failing(running):
            if running.forward is None:
                known = [*self._kept.prefixes, *(each.prefix for each in self._running)]
                known = [each for each in known if each.scope == reply.settings.cache_scope]
                running.forward = _new_forward(self._model, len(job.prompt) + reply.max_new_tokens)
                if count is None:
                    job.cached_tokens = copy_shared_prefix(running.forward, job.prompt, known)
            first, chunk = cached_tokens(running.forward), next_chunk(running.forward, job.prompt)
            logits = running.forward.read(chunk, count is not None)
            if count is not None:
                following = job.prompt[first + 1 : first + 1 + len(chunk)]
                job.prompt_scores += scores_of(logits[: len(following)], following, count)
            if first + len(chunk) == len(job.prompt):
                most = len(job.prompt) + reply.max_new_tokens
                running.sequence = Continuation(self._speculator, running.forward, job.prompt, most)
                running.sequence.logits = logits[-1:]
                self._choose(running, running.sequence)

    def _decode(self) -> None:
        """Runs one pass for all the replies that have begun."""
        begun = {each: each.sequence for each in self._running if each.sequence}
        if not begun:
            return
        with self._failing(*begun):
            self._speculator.run([*begun.values()])
            for running, sequence in begun.items():
                with self._failing(running):
                    self._choose(running, sequence)

    def _choose(self, running: _Running, sequence: Continuation) -> None:
        while sequence.logits is not None:
            if (token := running.reply.choose(sequence.logits)) is None:
                self._leave(running)
                return
            sequence.append(token)
