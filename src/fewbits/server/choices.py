"""Writes one reply as a choice of a chat completion or of a plain completion."""

import uuid
from typing import Any, Protocol

from fewbits.inference.tool_calls import ToolParser
from fewbits.runtime.requests import Job, Score, Update
from fewbits.runtime.text.detokenizer import decoded, token_bytes, token_text
from fewbits.server.app import Document


class Choice(Protocol):
    def whole(self) -> Document:
        """Returns the choice of a finished job."""

    def chunks(self, update: Update) -> list[Document]:
        """Returns the choices that stream this update."""


class ChatChoice:
    """With tools, nothing is streamed until the reply has ended and its calls are known."""

    def __init__(
        self,
        job: Job,
        tokenizer: Any,
        has_scores: bool,
        tools: ToolParser | None,
        most_calls: int | None,
    ) -> None:
        self._job, self._tokenizer, self._has_scores = job, tokenizer, has_scores
        self._tools, self._most_calls, self._has_begun = tools, most_calls, False

    def whole(self) -> Document:
        job = self._job
        message: Document = {"role": "assistant", "content": job.text}
        reason: str | None = job.finish_reason
        content, calls = self._tools.parse(job.prompt, job.ids) if self._tools else (None, [])
        if calls:
            message["content"], reason = content, "length" if reason == "length" else "tool_calls"
            message["tool_calls"] = [
                {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": c._asdict()}
                for c in calls[: self._most_calls]
            ]
        return {"message": message, "logprobs": self._logprobs(job.scores), "finish_reason": reason}

    def chunks(self, update: Update) -> list[Document]:
        reason: str | None = update.finish_reason
        delta: Document = {"content": update.text}
        logprobs = self._logprobs([update.score] if update.score else [])
        if self._tools:
            if not update.is_last:
                return []
            delta, logprobs, reason = self.whole().values()
            for index, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = index
        if not self._has_begun:
            delta["role"], self._has_begun = "assistant", True
        elif not (update.text or update.score):
            delta = {}
        found = [{"delta": delta, "logprobs": logprobs, "finish_reason": None}] if delta else []
        return found + [{"delta": {}, "logprobs": None, "finish_reason": reason}] * bool(reason)

    def _logprobs(self, scores: list[Score]) -> Document | None:
        def entry(token: int, logprob: float) -> Document:
            text, data = token_text(self._tokenizer, token), token_bytes(self._tokenizer, token)
            return {"token": text, "logprob": logprob, "bytes": [*data]}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
            for token, logprob, top in scores
        ]
        return {"content": content} if self._has_scores else None


class TextChoice:
    """echo: the prompt as it was given, if the text starts with it."""

    def __init__(self, job: Job, tokenizer: Any, has_scores: bool, echo: object) -> None:
        self._job, self._tokenizer, self._has_scores, self._echo = job, tokenizer, has_scores, echo
        self._offset = 0

    def whole(self) -> Document:
        return self._part(self._job.text, self._job.scores, self._job.finish_reason)

    def chunks(self, update: Update) -> list[Document]:
        part = self._part(update.text, [update.score] if update.score else [], update.finish_reason)
        return [part] if any(part.values()) else []

    def _part(self, text: str, scores: list[Score], reason: str | None) -> Document:
        entries: list[tuple[int, float | None, list[tuple[int, float]]]] = [*scores]
        if (echo := self._echo) is not None:
            job, self._echo = self._job, None
            text = (echo if isinstance(echo, str) else decoded(self._tokenizer, job.prompt)) + text
            # Nothing comes before the first token, so it has no probability.
            entries = [(job.prompt[0], None, []), *job.prompt_scores, *entries]
        logprobs = self._logprobs(entries) if self._has_scores else None
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(
        self, entries: list[tuple[int, float | None, list[tuple[int, float]]]]
    ) -> Document:
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        columns: dict[str, list[Any]] = {name: [] for name in names}
        for token, logprob, top in entries:
            text = token_text(self._tokenizer, token)
            likeliest: dict[str, float | None] = {}
            # Parts of characters all have the same text, under which the likeliest is kept.
            for each, value in [*top, (token, logprob)]:
                likeliest.setdefault(token_text(self._tokenizer, each), value)
            row = text, logprob, None if logprob is None else likeliest, self._offset
            for column, item in zip(columns.values(), row, strict=True):
                column.append(item)
            self._offset += len(text)
        return columns
