"""`Engine`: the server's batching, for use from Python."""

from collections.abc import Sequence
from typing import Any, Self

from fewbits.inference.drafts import LOOKUP
from fewbits.inference.requests import Job, Settings
from fewbits.inference.scheduler import Limits, Scheduler
from fewbits.utils.limits import MAX_BATCH, MAX_QUEUE


class Engine:
    """Generates replies to many requests at once. Each is the reply that it would get alone.

    Use it as a context manager, or call `close`. Any thread may submit.

    Args:
        draft: What guesses tokens for speculative decoding, as in `generate`.
        context: The most tokens in a prompt and its reply. The default is the model's own limit, up
            to 4,096.
        max_batch: The most requests that run at once.
        max_queue: The most requests that wait.
        cache_memory: The most bytes in all KV caches. The default is half of the memory that the
            weights leave.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        draft: Any = LOOKUP,
        *,
        context: int | None = None,
        max_batch: int = MAX_BATCH,
        max_queue: int = MAX_QUEUE,
        cache_memory: int | None = None,
    ) -> None:
        limits = Limits(context, max_batch, max_queue, cache_memory)
        self._scheduler = Scheduler(model, tokenizer, draft, limits)

    def submit(
        self, prompt: str | Sequence[int], max_new_tokens: int | None = None, **settings: Any
    ) -> Job:
        """Queues a prompt of text or token ids, and returns at once. It is greedy by default.

        Args:
            **settings: Any of temperature, top_k, top_p, min_p, seed, stop, repetition_penalty,
                presence_penalty, frequency_penalty, logit_bias, logprobs and scores_prompt.
        """
        return self._scheduler.submit([(prompt, Settings(max_new_tokens, **settings))])[0]

    def close(self, cancel: bool = False) -> None:
        """Takes no more requests, and waits for those that it has, unless it cancels them."""
        self._scheduler.close(cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close(cancel=error is not None)
