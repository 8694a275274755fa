"""Times the saved models and the original, and puts the tasks of `fewbits quantize` to them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fewbits.errors import InputError
from fewbits.evaluation.throughput import TimedRun
from fewbits.execution.run_context import Track
from fewbits.kernels.base.memory import release_free_memory
from fewbits.workflows.exam import Answers, Exam
from fewbits.workflows.outcome import Outcome
from fewbits.workflows.source_model import SourceModel
from fewbits.workflows.whole_original import WholeOriginal


class Trials:
    """The original runs only once, however many models it is compared with.

    saves_memory: Whether the user asked for streaming, which rules out loading the original whole
        just to time it.
    """

    def __init__(self, source_model: SourceModel, exam: Exam | None, saves_memory: bool) -> None:
        self._source_model, self._exam, self.saves_memory = source_model, exam, saves_memory
        self._test = source_model.throughput_test()
        self.prompt = self._test.prompt
        self._before: dict[str, TimedRun] = {}
        self._answers: list[Answers] = []  # each model's
        self._failure: BaseException | None = None

    def time(self, model: Any, original: Any, track: Track) -> TimedRun:
        """Times a quantized model, and also the original unless that is None."""
        runs: list[tuple[Callable[[Any], TimedRun], Any]] = [(self._test.run, model)]
        if original is not None:
            runs += (self._test.run, original), (self._test.run_in_bfloat16, original)
        results: list[TimedRun] = [run(each) for run, each in track(runs, "Timing")]
        after, *before = results
        by_dtype = zip(("float32", "bfloat16"), before, strict=False)
        self._before |= {dtype: run for dtype, run in by_dtype if run != TimedRun()}
        return after

    def examine(self, model: Any, track: Track, is_last: bool) -> None:
        """Puts the tasks to a model. Ctrl-C ends only them if no model is left to be made."""
        if self._exam and not self._failure:
            with self._noting_failure():
                self._answers.append(self._exam.answers(model, track))
            if isinstance(self._failure, KeyboardInterrupt) and not is_last:
                raise self._failure

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as failure:  # A saved model still gets its report.
            self._failure = failure

    def completed(self, outcomes: list[Outcome], track: Track) -> list[Outcome]:
        """Adds the original's side. It may need all the memory, so free the models first."""
        gc.collect()
        release_free_memory()
        if (exam := self._exam) and not self._failure:
            with self._noting_failure():
                reference = exam.answers_of_original(self._source_model.open, track)
                pairs = zip(outcomes, self._answers, strict=True)
                outcomes = [replace(x, tasks=exam.accuracies(own, reference)) for x, own in pairs]
        untimed = self._time_streamed(track) if outcomes[0].is_streamed else None
        return [
            replace(each, before=self._before, untimed=untimed, task_failure=self._failure)
            for each in outcomes
        ]

    def _time_streamed(self, track: Track) -> str | None:
        """Times the decode of an original that was streamed, or says why that cannot be done."""
        if self._failure:
            return "the tasks were stopped first"
        if self.saves_memory or not self._source_model.is_causal:
            why = "--stream keeps it out of memory" if self.saves_memory else "it was streamed"
            return f"{why}; --no-stream times it"
        if (whole := WholeOriginal(self._source_model)).obstacle:
            return whole.obstacle
        try:
            for load in track([whole.in_torch], "Timing"):
                self._before[whole.dtype] = self._test.decode_only(load())
        except (RuntimeError, MemoryError, InputError) as error:  # 16 bits may not suit it.
            reason = str(error).partition("\n")[0] or "there is not enough memory"
            return f"it failed in {whole.dtype}: {reason}"
        return None
