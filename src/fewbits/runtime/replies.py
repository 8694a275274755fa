"""Chooses one request's tokens from its logits, and decides when its reply ends."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fewbits.runtime.images import Image
from fewbits.runtime.requests import FinishReason, Job, ModelSettings, Processor, Settings, Update
from fewbits.runtime.sampling import Sampler, in_float32, score
from fewbits.runtime.steps import Array
from fewbits.runtime.text.detokenizer import Detokenizer


class Reply:
    """Everything about a request that does not depend on how its logits are computed.

    Without a tokenizer, it has no text and no stop strings.
    """

    def __init__(
        self,
        job: Job,
        settings: Settings,
        own: ModelSettings,
        max_new_tokens: int,
        tokenizer: Any,
        images: Sequence[Image] = (),
    ) -> None:
        def chosen(name: str) -> Any:
            return getattr(own, name) if (given := getattr(settings, name)) is None else given

        self.job, self.settings, self.max_new_tokens, self._own = job, settings, max_new_tokens, own
        self.images, self.ends = images, own.ends
        random = np.random.default_rng(None if settings.seed is None else settings.seed % 2**64)
        self._sampler = Sampler._make([*map(chosen, Sampler._fields[:-1]), random])
        self._penalty = in_float32(chosen("repetition_penalty"))
        self._seen: Array = None  # whether each token is in the prompt or the reply
        least = settings.min_new_tokens or own.min_new_tokens or own.min_length - len(job.prompt)
        self._least, self._end_time = least, time.monotonic() + own.max_time
        self._processor: Processor | None = None
        context = job.prompt if own.continues_prompt and not settings.is_reply else ()
        stops = [*settings.stop, *own.stop]
        self._text = None if tokenizer is None else Detokenizer(tokenizer, stops, context)

    @property
    def unscored(self) -> int:
        """The number of the prompt's tokens whose log probabilities are still wanted."""
        is_wanted = self.settings.scores_prompt and self.settings.logprobs is not None
        return is_wanted * (len(self.job.prompt) - 1 - len(self.job.prompt_scores))

    def score_prompt(self, logits: Array) -> None:
        """Scores the prompt's next token."""
        token = self.job.prompt[len(self.job.prompt_scores) + 1]
        self.job.prompt_scores.append(score(logits, token, self.settings.logprobs or 0))

    def choose(self, logits: Array) -> int | None:
        """Sends the job its next token. Returns that token, or None if the reply has ended."""
        job, count, text = self.job, self.settings.logprobs, self._text
        if not self.max_new_tokens:
            self.end("length")
            return None
        job.ids.append(token := self._sampler(self._adjusted(logits)))
        is_end = token in self._own.ends
        update = Update(
            text.add(token) if text and not is_end else "",
            None if count is None else score(logits, token, count),
        )
        is_last = len(job.ids) == self.max_new_tokens or time.monotonic() >= self._end_time
        if is_end or is_last or (text and text.has_stopped):
            self.end("stop" if is_end else "length", update)
            return None
        job.send(update)
        return token

    def end(self, reason: FinishReason, last: Update = Update()) -> None:  # noqa: B008
        rest = self._text.end() if self._text else ""
        has_stopped = self._text and self._text.has_stopped
        self.job.send(Update(last.text + rest, last.score, "stop" if has_stopped else reason))

    def _adjusted(self, logits: Array) -> Array:
        settings, job, own, added = self.settings, self.job, self._own, {**self.settings.logit_bias}
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in Counter(job.ids).items():
                penalty = settings.presence_penalty + count * settings.frequency_penalty
                added[token] = added.get(token, 0) - penalty
        if len(job.ids) < self._least:
            added |= {end: -np.inf for end in own.ends if 0 <= end < len(logits)}
        if self._penalty != 1 or added:
            logits = logits.copy()
        if self._penalty != 1:
            if self._seen is None:
                self._seen = np.zeros(len(logits), bool)
                self._seen[job.prompt if own.continues_prompt else []] = True
            self._seen[job.ids[-1:]] = True
            used = logits[self._seen]
            logits[self._seen] = np.where(used < 0, used * self._penalty, used / self._penalty)
        if added:
            logits[[*added]] += np.array([*added.values()], np.float32)
        if own.processor and not self._processor:
            samples = bool(self._sampler.temperature)
            self._processor = own.processor(job.prompt, self.max_new_tokens, samples)
        return self._processor(job.ids, logits) if self._processor else logits
