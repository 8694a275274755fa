"""Chooses one request's tokens from its logits, and decides when its reply ends."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from fewbits.runtime.images import Image
from fewbits.runtime.job import Job
from fewbits.runtime.matcher import Matcher
from fewbits.runtime.requests import FinishReason, ModelSettings, Processor, Score, Settings, Update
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
        matcher: Matcher | None = None,
    ) -> None:
        def chosen(name: str) -> Any:
            return getattr(own, name) if (given := getattr(settings, name)) is None else given

        self.job, self.settings, self.max_new_tokens, self._own = job, settings, max_new_tokens, own
        self.images, self.ends = images, own.ends
        random = np.random.default_rng(None if settings.seed is None else settings.seed % 2**64)
        self._sampler = Sampler._make([*map(chosen, Sampler._fields[:-1]), random])
        self._penalty = in_float32(chosen("repetition_penalty"))
        self._seen: Array = None  # whether each token is in the prompt or the reply
        self._counted = 0  # the reply's tokens that it holds
        least = settings.min_new_tokens or own.min_new_tokens or own.min_length - len(job.prompt)
        self._least, self._end_time = least, time.monotonic() + own.max_time
        self._processor: Processor | None = None
        self._matcher, self._forced = matcher, deque[int]()  # These are not sent yet.
        structure = settings.structure
        self._parser = structure.parser() if structure else None
        self._text = None
        if tokenizer is not None:
            continues = own.continues_prompt and (not structure or structure.continues)
            context = job.prompt if continues else ()
            stops = [*settings.stop, *own.stop]
            markers = self._parser.markers if self._parser else None
            self._text = Detokenizer(tokenizer, stops, context, markers, matcher is not None)

    @property
    def unscored(self) -> int:
        """The number of known tokens, of the prompt or forced, whose scores are still wanted."""
        return self._unscored_prompt + len(self._forced)

    @property
    def _unscored_prompt(self) -> int:
        is_wanted = self.settings.scores_prompt and self.settings.logprobs is not None
        first, job = self.settings.first_scored, self.job
        return is_wanted * (len(job.prompt) - first - len(job.prompt_scores))

    def score_next(self, logits: Array) -> None:
        """Scores the first of those tokens."""
        if not self._unscored_prompt:
            return self._send(self._forced.popleft(), logits)
        token = self.job.prompt[-self._unscored_prompt]
        return self.job.prompt_scores.append(score(logits, token, self.settings.logprobs or 0))

    def begin(self) -> list[int]:
        """Returns the tokens that are forced at the start, which are prefilled with the prompt."""
        return self._force() if self._own.continues_prompt and self.max_new_tokens else []

    def choose(self, logits: Array) -> list[int]:
        """Sends the job its next token. Returns that, and any tokens that are forced after it."""
        self.job.prefilled = self.job.prefilled or time.monotonic()
        if not self.max_new_tokens:
            self.end("length")
            return []
        token = self._sampler(adjusted := self._adjusted(logits))
        if matcher := self._matcher:
            # Most tokens fit, and checking one takes far less time than making a mask.
            if not matcher.allowed([token]):
                # A model that would write text after its calls must not be pushed into another.
                if self.job.tool_calls and matcher.can_end:
                    self.end("stop")
                    return []
                token = self._sampler(matcher.masked(adjusted, token))
            matcher.consume([token])
        self._send(token, logits)
        return [] if self.job.has_ended else [token, *self._force()]

    def possible(self, guesses: list[int]) -> list[int]:
        """Returns the guesses up to the first that the grammar rules out."""
        return guesses[: self._matcher.allowed(guesses)] if self._matcher else guesses

    def _force(self) -> list[int]:
        """Returns the tokens that must come next. They are sent now, unless they need scores."""
        job, structure, matcher, tokens = self.job, self.settings.structure, self._matcher, []
        is_spent = structure and job.reasoning_tokens >= structure.reasoning_budget
        if structure and is_spent and self._parser and self._parser.is_reasoning:
            end = [*structure.reasoning_end]
            tokens = end if self.possible(end) == end else []  # A character may be half written.
        if matcher:
            matcher.consume(tokens)
            tokens += matcher.forced(self.max_new_tokens - len(job.ids))
        self._forced += tokens
        tokens = tokens[: self.max_new_tokens - len(job.ids)]
        while self._forced and self.settings.logprobs is None and not job.has_ended:
            self._send(self._forced.popleft(), None)
        if len(self._forced) > len(tokens) > 0:  # The reply will end before the rest.
            self._forced, self._matcher = deque(tokens), None
        return tokens

    def _send(self, token: int, logits: Array) -> None:
        job, count, parser = self.job, self.settings.logprobs, self._parser
        job.ids.append(token)
        is_end = token in self._own.ends
        text = self._text.add(token) if self._text and not is_end else ""
        scored = None if count is None else score(logits, token, count)
        is_whole = is_end or (self._matcher and self._matcher.is_whole and not self._forced)
        is_last = len(job.ids) == self.max_new_tokens or time.monotonic() >= self._end_time
        was_reasoning = bool(parser and parser.is_reasoning)
        if is_whole or is_last or (self._text and self._text.stop):
            job.reasoning_tokens += was_reasoning
            return self.end("stop" if is_whole else "length", text, scored)
        update = (parser.feed(text, False) if parser else Update(text))._replace(score=scored)
        job.reasoning_tokens += was_reasoning or bool(parser and parser.is_reasoning)
        if parser and parser.stop:
            job.stop, update = parser.stop, update._replace(finish_reason="stop")
        return job.send(update)

    def end(self, reason: FinishReason, text: str = "", scored: Score | None = None) -> None:
        job, parser = self.job, self._parser
        text += self._text.end() if self._text else ""
        update = parser.feed(text, True) if parser else Update(text)
        job.stop = (parser and parser.stop) or (self._text and self._text.stop) or None
        reason = "stop" if job.stop else reason
        if reason == "stop" and (job.tool_calls or update.calls):
            reason = "tool_calls"
        job.send(update._replace(score=scored, finish_reason=reason))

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
            self._seen[job.ids[self._counted :]], self._counted = True, len(job.ids)
            used = logits[self._seen]
            logits[self._seen] = np.where(used < 0, used * self._penalty, used / self._penalty)
        if added:
            logits[[*added]] += np.array([*added.values()], np.float32)
        if own.processor and not self._processor:
            samples = bool(self._sampler.temperature)
            self._processor = own.processor(job.prompt, self.max_new_tokens, samples)
        return self._processor(job.ids, logits) if self._processor else logits
