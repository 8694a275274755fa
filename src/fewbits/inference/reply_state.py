"""Chooses one request's tokens from its logits, and decides when its reply ends."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from fewbits.inference.detokenizer import Detokenizer
from fewbits.inference.generate import stop_strings_of
from fewbits.inference.requests import Job, Score, Settings, Update
from fewbits.inference.sampling import Sampler, penalize_repetition

_LEAST_TEMPERATURE = 1e-5  # Dividing logits by less could overflow, and changes nothing anyway.


def scores_of(logits: torch.Tensor, tokens: list[int], count: int) -> list[Score]:
    """Scores a token after each row of logits, beside the `count` likeliest."""
    logprobs = logits.log_softmax(-1).clamp_(min=-9999)  # JSON has no infinity.
    chosen = logprobs.gather(1, torch.tensor(tokens, dtype=torch.long)[:, None])[:, 0].tolist()
    values, ids = (each.tolist() for each in logprobs.topk(min(count, logits.shape[1])))
    tops = ([*zip(*each, strict=True)] for each in zip(ids, values, strict=True))
    return [Score(*each) for each in zip(tokens, chosen, tops, strict=True)]


def _sampler(own: Any, settings: Settings) -> Sampler:
    generator = torch.Generator()
    if settings.seed is None:
        generator.seed()
    else:
        generator.manual_seed(settings.seed % 2**64)
    temperature, top_k = settings.temperature, settings.top_k
    if top_k is None and own.top_k is None:
        top_k = 0  # transformers' default of 50 is no setting of the model's.
    do_sample = temperature is None or temperature >= _LEAST_TEMPERATURE
    sampler = Sampler.of(own, do_sample, temperature, top_k, settings.top_p, generator)
    own_min_p = own.min_p if 0 < (own.min_p or 0) < 1 else 0
    return replace(sampler, min_p=own_min_p if settings.min_p is None else settings.min_p)


class ReplyState:
    """Everything about a request that does not depend on how its logits are computed."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        ends: list[int],
        job: Job,
        settings: Settings,
        max_new_tokens: int,
    ) -> None:
        self.job, self.settings, self.max_new_tokens = job, settings, max_new_tokens
        own = model.generation_config
        self._sampler, self._ends = _sampler(own, settings), ends
        self._penalty = settings.repetition_penalty or own.repetition_penalty or 1
        stops = [*settings.stop, *stop_strings_of(model)]
        is_new_text = settings.is_reply or model.config.is_encoder_decoder
        self._text = Detokenizer(tokenizer, stops, () if is_new_text else job.prompt)

    def choose(self, logits: torch.Tensor) -> int | None:
        """Sends the job its next token. Returns that token, or None if the reply has ended."""
        job, count = self.job, self.settings.logprobs
        if not self.max_new_tokens:
            job.send(Update(finish_reason="length"))
            return None
        token = int(self._sampler(self._adjusted(logits)))
        score = None if count is None else scores_of(logits, [token], count)[0]
        job.ids.append(token)
        text = "" if token in self._ends else self._text.add(token)
        if token in self._ends or self._text.has_stopped or len(job.ids) == self.max_new_tokens:
            text += self._text.end()
            is_stop = token in self._ends or self._text.has_stopped
            job.send(Update(text, score, "stop" if is_stop else "length"))
            return None
        job.send(Update(text, score))
        return token

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        settings, job, added = self.settings, self.job, {**self.settings.logit_bias}
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in Counter(job.ids).items():
                penalty = settings.presence_penalty + count * settings.frequency_penalty
                added[token] = added.get(token, 0) - penalty
        if self._penalty == 1 and not added:
            return logits
        logits = logits.clone()
        if self._penalty != 1:
            penalize_repetition(logits, torch.tensor([job.prompt + job.ids]), self._penalty)
        if added:
            logits[0, [*added]] += torch.tensor([*added.values()], dtype=logits.dtype)
        return logits
