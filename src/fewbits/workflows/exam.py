"""Puts the same tasks to the original and to each quantized model."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from fewbits.errors import InputError
from fewbits.evaluation.accuracy import Accuracy, Answer
from fewbits.evaluation.answering import Asking, Request, Task, replies
from fewbits.execution.batches import longest_context
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import Track
from fewbits.kernels.base.memory import release_free_memory
from fewbits.runtime.chat import usable_context
from fewbits.runtime.job import Job
from fewbits.workflows.question_task import QuestionTask
from fewbits.workflows.questions import QuestionFile, WantedTasks
from fewbits.workflows.source_model import SourceModel
from fewbits.workflows.whole_original import WholeOriginal

Answers = list[list[Answer]]  # to each task


class Exam:
    """The constructor loads the tasks and writes their prompts, without reading any weights."""

    def __init__(self, source_model: SourceModel, wanted: WantedTasks) -> None:
        source, tokenizer = source_model.source, source_model.tokenizer
        if not source_model.is_causal or tokenizer is None:
            raise InputError(
                f"--tasks needs a causal language model with a tokenizer, which {source} is not; "
                "leave the option out"
            )
        if wanted.uses_chat and not tokenizer.chat_template:
            raise InputError(f"{source} has no chat template; leave --task-chat out")
        context = usable_context(longest_context(source_model.config), None)
        asking = Asking(tokenizer, context, wanted.limit, wanted.uses_chat, wanted.reply_tokens)
        self.tasks = [_task(each, asking) for each in wanted.tasks]
        self._tokenizer, self._settings = tokenizer, source_model.skeleton.generation_config
        self._whole = WholeOriginal(source_model)
        if obstacle := self._whole.obstacle:
            message = f"the original will not answer the tasks, since {obstacle}"
            warnings.warn(message, stacklevel=2)

    def replies(
        self, model: Any, requests: list[Request], track: Track, label: str = "Answering"
    ) -> Iterator[Job]:
        # A GGUF file lacks settings such as a repetition penalty, and only weights may differ.
        model.generation_config = copy.deepcopy(self._settings)
        return replies(model, self._tokenizer, requests, track, label)

    def answers(self, model: Any, track: Track, label: str = "Answering") -> Answers:
        return [x.graded([*self.replies(model, x.requests, track, label)]) for x in self.tasks]

    def answers_of_original(self, opened: Callable[[], FloatModel], track: Track) -> Answers | None:
        """Returns None if it does not fit in memory, since each token would read it all again."""
        if self._whole.obstacle:
            return None
        answers = self.answers(self._whole.on_kernels(opened()), track, "Original")
        release_free_memory()
        return answers

    def accuracies(self, answers: Answers, reference: Answers | None) -> list[Accuracy]:
        return [
            Accuracy(task.facts, answers[index], reference[index] if reference else ())
            for index, task in enumerate(self.tasks)
        ]


def _task(wanted: QuestionFile | str, asking: Asking) -> Task:
    if isinstance(wanted, QuestionFile):
        return QuestionTask(wanted, asking)
    from fewbits.evaluation.harness import HarnessTask  # It needs an extra.

    return HarnessTask(wanted, asking)
