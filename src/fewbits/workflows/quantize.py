"""The main job: quantize a model, measure what changed, and save it."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from fewbits.checkpoints.outputs import recipe_file
from fewbits.checkpoints.sources import weight_bytes
from fewbits.errors import InputError
from fewbits.kernels.base.memory import release_spare
from fewbits.quantization.mixed_precision import Planner, free_weights
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.apply import convert
from fewbits.evaluation.loss import Judge, weight_report
from fewbits.io.export.fitting import Fitted, fit_recipe
from fewbits.io.export.target import Output, Target
from fewbits.inference.fused_forward import describe_path
from fewbits.evaluation.size_breakdown import Packed, Wide, inventory
from fewbits.execution.float_model import Original
from fewbits.quantization.packing import needs_calibration
from fewbits.evaluation.report import Report
from fewbits.evaluation.throughput import Run, Trial
from fewbits.workflows.source_model import Subject
from fewbits.execution.run_context import Worker, resumable
from fewbits.numeric.budgets import Budget
from fewbits.numeric.recipes import Recipe
from fewbits.modules.parameters import slots


@dataclass(frozen=True)
class Outcome:
    source: str
    output: Path
    kind: str  # of file
    recipe_file: Path | None
    recipe: Recipe  # with "auto" and the defaults settled
    method: str
    packed: list[Packed]
    wide: list[Wide]
    original_bytes: int  # of the parameters, in the dtype that they came in
    bytes: int  # of the saved weight files
    report: Report
    prompt: str | None  # of a language model
    before: Run  # empty if the original was streamed
    after: Run
    path: str  # fused or general
    is_streamed: bool
    threads: int

    @property
    def bits_per_weight(self) -> float:
        entries: list[Packed | Wide] = [*self.packed, *self.wide]
        return 8 * self.bytes / sum(entry.elements for entry in entries)


class _Attempt(NamedTuple):
    recipe: Recipe
    model: Any
    report: Report


class Job:
    """Making one checks all that can be checked without the weights."""

    def __init__(
        self,
        subject: Subject,
        recipe: Recipe,
        budget: Budget | None,
        keeps_embeddings: bool,
        target: Target,
    ) -> None:
        self._subject, self._recipe, self._budget = subject, recipe, budget
        self._keeps_embeddings, self._target = keeps_embeddings, target
        check_recipe(subject.skeleton, recipe)
        target.check(subject.skeleton, subject.tokenizer)
        self._fit()
        self._trial = Trial(subject)
        has_logits = subject.batches and subject.skeleton.base_model is not subject.skeleton
        if budget and budget.max_kl and not has_logits:
            raise InputError(
                "--max-kl needs a model with a head, and inputs for it; use --size or --bits"
            )

    def _fit(self) -> Fitted:
        skeleton, recipe = self._subject.skeleton, self._recipe
        free = free_weights(slots(skeleton), recipe, self._keeps_embeddings) if self._budget else []
        fitted = fit_recipe(self._target, skeleton, recipe, {slot.name for slot in free})
        exempt = {slot.name: why for slot in slots(skeleton) if (why := slot.exemption(recipe))}
        return Fitted(fitted.recipe, exempt | fitted.reasons)

    def run(self, path: Path, overwrite: bool, worker: Worker) -> Outcome | None:
        """Ranks other than the first get None."""
        subject, original = self._subject, self._subject.open()
        with warnings.catch_warnings(
            action="ignore"
        ):  # they were given before the weights were read
            recipe, reasons = self._fit()  # again, since the weights may break a tie
        kind = self._target.name
        keeps_recipe = kind != "gguf" or self._budget  # which is then a second file
        with resumable(worker, path) as kept:
            recipe, model, report = self._quantize(original, recipe, kept.about(subject.identity()))
            originals = [] if original.is_streamed else [original.model]
            del original
            release_spare()
            output = Output(path, overwrite, subject.tokenizer, recipe if keeps_recipe else None)
            worker.ranks.from_first(lambda: self._target.write(model, output))
        if not worker.ranks.is_first:
            return None
        *before, after = map(self._trial.run, worker.track([*originals, model], "Timing"))
        return Outcome(
            subject.source,
            path,
            kind,
            recipe_file(path, kind) if keeps_recipe else None,
            model.config.quantization_config._as_recipe(),
            subject.method,
            *inventory(model, reasons),
            subject.stored_bytes(),
            weight_bytes(path),
            report,
            self._trial.prompt,
            before[0] if before else Run(),
            after,
            describe_path(model),
            not before,
            torch.get_num_threads(),
        )

    def _quantize(self, original: Original, recipe: Recipe, worker: Worker) -> _Attempt:
        subject, budget, method = self._subject, self._budget, self._subject.method
        target, planner = self._target, None
        if budget:
            extra = target.extra_bytes(subject.skeleton, subject.tokenizer)
            planner = Planner(original, recipe, budget, self._keeps_embeddings, target, extra)
        calibration = None
        if planner or needs_calibration(original, recipe, method):
            calibration = subject.calibration(original, worker, for_budget=bool(planner))

        with TemporaryDirectory(prefix="fewbits-") as scratch:
            kept = Path(scratch) if budget and budget.max_kl else None
            judge = Judge(original, subject.batches, worker, kept)

            def attempt(recipe: Recipe) -> _Attempt:
                model = convert(original.copy(), original, recipe, method, calibration, worker)
                target.settle(slots(model))
                if subject.batches:
                    return _Attempt(recipe, model, judge.score(model).report())
                return _Attempt(recipe, model, weight_report(model, original))

            if not planner:
                return attempt(recipe)
            if calibration is None:
                warnings.warn(
                    "without --calibration, formats are chosen by the weights' own error",
                    stacklevel=2,
                )
            planner.weigh(calibration, method, worker)
            return planner.settle(attempt, _kl)


def _kl(attempt: _Attempt) -> float:
    if attempt.report.kl is None:
        raise InputError("this model gives no logits, and so has no KL; use --size or --bits")
    return attempt.report.kl
