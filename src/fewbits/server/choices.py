"""Writes one reply as a choice of a chat completion or of a plain completion.

`whole` gives the choice of a finished job, and `chunks` the choices that stream an update.
"""

import uuid
from dataclasses import dataclass
from typing import Any

from fewbits.inference.tool_calls import ToolParser
from fewbits.runtime.requests import Job, Score, Update
from fewbits.runtime.text.detokenizer import decoded, token_bytes, token_text
from fewbits.server.app import Document

_Entry = tuple[int, float | None, list[tuple[int, float]]]  # a `Score`, or a token without one


@dataclass
class ChatChoice:
    """With tools, nothing is streamed until the reply has ended and its calls are known."""

    job: Job
    tokenizer: Any
    has_scores: bool
    tools: ToolParser | None
    most_calls: int | None
    has_begun: bool = False

    def whole(self) -> Document:
        job = self.job
        message: Document = {"role": "assistant", "content": job.text}
        reason: str | None = job.finish_reason
        content, calls = self.tools.parse(job.prompt, job.ids) if self.tools else (None, [])
        if calls:
            message["content"], reason = content, "length" if reason == "length" else "tool_calls"
            message["tool_calls"] = [
                {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": c._asdict()}
                for c in calls[: self.most_calls]
            ]
        return {"message": message, "logprobs": self._logprobs(job.scores), "finish_reason": reason}

    def chunks(self, update: Update) -> list[Document]:
        reason: str | None = update.finish_reason
        delta: Document = {"content": update.text}
        logprobs = self._logprobs([update.score] if update.score else [])
        if self.tools:
            if not update.is_last:
                return []
            delta, logprobs, reason = self.whole().values()
            for index, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = index
        if not self.has_begun:
            delta["role"], self.has_begun = "assistant", True
        elif not (update.text or update.score):
            delta = {}
        found = [{"delta": delta, "logprobs": logprobs, "finish_reason": None}] if delta else []
        return found + [{"delta": {}, "logprobs": None, "finish_reason": reason}] * bool(reason)

    def _logprobs(self, scores: list[Score]) -> Document | None:
        def entry(token: int, logprob: float) -> Document:
            text, data = token_text(self.tokenizer, token), token_bytes(self.tokenizer, token)
            return {"token": text, "logprob": logprob, "bytes": [*data]}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
            for token, logprob, top in scores
        ]
        return {"content": content} if self.has_scores else None


@dataclass
class TextChoice:
    job: Job
    tokenizer: Any
    has_scores: bool
    echo: object  # the prompt as it was given, if the text starts with it
    offset: int = 0

    def whole(self) -> Document:
        return self._part(self.job.text, self.job.scores, self.job.finish_reason)

    def chunks(self, update: Update) -> list[Document]:
        part = self._part(update.text, [update.score] if update.score else [], update.finish_reason)
        return [part] if any(part.values()) else []

    def _part(self, text: str, scores: list[Score], reason: str | None) -> Document:
        entries: list[_Entry] = [*scores]
        if (echo := self.echo) is not None:
            job, self.echo = self.job, None
            text = (echo if isinstance(echo, str) else decoded(self.tokenizer, job.prompt)) + text
            # Nothing comes before the first token, so it has no probability.
            entries = [(job.prompt[0], None, []), *job.prompt_scores, *entries]
        logprobs = self._logprobs(entries) if self.has_scores else None
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, entries: list[_Entry]) -> Document:
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        columns: dict[str, list[Any]] = {name: [] for name in names}
        for token, logprob, top in entries:
            text = token_text(self.tokenizer, token)
            likeliest: dict[str, float | None] = {}
            # Parts of characters all have the same text, under which the likeliest is kept.
            for each, value in [*top, (token, logprob)]:
                likeliest.setdefault(token_text(self.tokenizer, each), value)
            row = text, logprob, None if logprob is None else likeliest, self.offset
            for column, item in zip(columns.values(), row, strict=True):
                column.append(item)
            self.offset += len(text)
        return columns
