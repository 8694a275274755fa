"""The task that a user's own file of prompts and answers makes."""

from collections.abc import Sequence

from fewbits.errors import InputError
from fewbits.evaluation.accuracy import Answer, Example, TaskFacts
from fewbits.evaluation.answering import Asking, Request
from fewbits.evaluation.grading import is_right, labels_among
from fewbits.inference.tool_calls import TemplateParser
from fewbits.runtime.chat import user_turn
from fewbits.runtime.chat_requests import ChatFormat, ChatRequest
from fewbits.runtime.job import Job
from fewbits.runtime.requests import Settings
from fewbits.runtime.text.prompts import encode
from fewbits.workflows.questions import Question, QuestionFile

_REPLY_TOKENS = 512
_STOPS = "\n\n", "\nQuestion:"  # A base model would go on to questions of its own.


class QuestionTask:
    """Each prompt is asked alone, with no examples, and its greedy reply is graded."""

    def __init__(self, file: QuestionFile, asking: Asking) -> None:
        self._asking, (name, every) = asking, file
        uses_chat = bool(asking.tokenizer.chat_template) and asking.uses_chat is not False
        self._chat = ChatFormat(asking.tokenizer, TemplateParser) if uses_chat else None
        self._questions = [every[index] for index in asking.drawn(len(every))]
        self._labels = labels_among([each.accepted for each in every])
        self.requests = [*map(self._request, self._questions)]
        examples = [Example(each.prompt, " or ".join(each.accepted)) for each in self._questions]
        self.facts = TaskFacts(name, "answer_match", examples, len(every), uses_chat)

    def _request(self, question: Question) -> Request:
        asking, text = self._asking, question.prompt
        count = asking.reply_tokens or _REPLY_TOKENS
        settings = Settings(count, stop=() if self._chat else _STOPS, clamps_to_context=True)
        if self._chat:
            request = ChatRequest([user_turn(text)], reasoning_effort="none")
            (ids, _), settings = self._chat.prepare(request, settings)
        else:
            framed = text if question.is_verbatim else f"Question: {text}\nAnswer:"
            ids = encode(asking.tokenizer, framed)
        if len(ids) >= asking.context:
            raise InputError(
                f"the prompt in {question.place} has {len(ids):,} tokens, and the model takes "
                f"{asking.context:,} in all; shorten it"
            )
        return ids, settings

    def answer(self, index: int, job: Job) -> Answer:
        verdict = is_right(job.text, self._questions[index].accepted, self._labels)
        return Answer(job.text.strip(), verdict, job.finish_reason == "length")

    def graded(self, jobs: Sequence[Job]) -> list[Answer]:
        return [self.answer(index, job) for index, job in enumerate(jobs)]
