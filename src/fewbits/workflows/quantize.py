"""The main job: quantize a model, measure what changed, and save it."""

import gc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from fewbits.checkpoints.outputs import recipe_file
from fewbits.checkpoints.sources import weight_bytes
from fewbits.errors import InputError
from fewbits.evaluation.accuracy import Accuracy
from fewbits.evaluation.loss import LossEvaluator, weight_report
from fewbits.evaluation.report import Report
from fewbits.evaluation.size_breakdown import Packed, Wide, inventory
from fewbits.evaluation.throughput import TimedRun
from fewbits.execution.coverage import outermost
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext, Track, resumable
from fewbits.gguf.export.formats import GgufFormats
from fewbits.gguf.export.target import Gguf
from fewbits.gguf.file.file_types import file_bytes
from fewbits.inference.adapter import describe_path
from fewbits.inference.kv_cache import CacheFormats, cache_format_of
from fewbits.kernels.base.memory import release_free_memory
from fewbits.models.export.fitting import Fitted, fit_recipe, use_runtime_arithmetic
from fewbits.models.export.target import Kept, Output, Target, input_width
from fewbits.models.hf_quantizer import recipe_of
from fewbits.modules.carried import carried_of, set_carried
from fewbits.modules.parameters import parameter_refs
from fewbits.numeric.budgets import Budget
from fewbits.numeric.recipes import Recipe, has_override
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.distillation import Distilled
from fewbits.quantization.mixed_precision import BudgetPlanner, free_weights
from fewbits.quantization.packing import needs_calibration
from fewbits.quantization.unmeasured import SAFE_FORMAT, at_risk, with_safe_format
from fewbits.workflows.exam import Exam
from fewbits.workflows.quantizing_cost import expected_seconds
from fewbits.workflows.source_model import SourceModel
from fewbits.workflows.whole_original import WholeOriginal

# Takes the seconds that a job expects to need on a CPU, once every check has passed.
Announce = Callable[[float], None]


@dataclass(frozen=True)
class Outcome:
    """Everything that `fewbits quantize` reports."""

    source_model: SourceModel
    output: Path
    kind: str  # the kind of file
    recipe_file: Path | None
    recipe: Recipe  # with "auto" and the defaults settled
    distilled: Distilled | None
    packed: list[Packed]
    wide: list[Wide]
    original_bytes: int  # the original's parameters, as they were stored
    bytes: int  # the saved weight files
    report: Report
    prompt: str | None  # what a language model was asked
    before: dict[str, TimedRun]  # by the dtype that the original ran in
    after: TimedRun
    path: str  # fused or general
    is_streamed: bool
    threads: int
    at_8_bits: list[str]  # the modules that keep 8 bits because the inputs never ran them
    carried: list[str]  # the checkpoint's tensors that were saved, but that change no output
    kept: Sequence[Kept]  # the tensors that were copied from the file of --like
    has_runtime_arithmetic: bool  # whether the kind of file chose the compute types
    cache_formats: CacheFormats | None
    untimed: str | None = None  # why the original was not timed
    tasks: Sequence[Accuracy] = ()
    task_failure: BaseException | None = None  # what stopped the tasks, after the model was saved

    @property
    def bits_per_weight(self) -> float:
        entries: list[Packed | Wide] = [*self.packed, *self.wide]
        return 8 * self.bytes / sum(entry.elements for entry in entries)


class _Attempt(NamedTuple):
    recipe: Recipe
    model: Any
    report: Report
    distilled: Distilled | None


class QuantizeJob:
    """One run of `fewbits quantize`. The constructor makes every check that needs no weights.

    saves_memory: whether the user asked for streaming, which rules out loading the original whole
        just to time it.
    """

    def __init__(
        self,
        source_model: SourceModel,
        recipe: Recipe,
        budget: Budget | None,
        keeps_embeddings: bool,
        target: Target,
        exam: Exam | None = None,
        saves_memory: bool = False,
    ) -> None:
        self._exam, self._saves_memory = exam, saves_memory
        self._source_model, self._recipe, self._budget = source_model, recipe, budget
        self._keeps_embeddings, self._target = keeps_embeddings, target
        check_recipe(source_model.skeleton, recipe)
        if budget and budget.is_default and not self._free(recipe):
            self._budget = None
        target.check(source_model.skeleton, source_model.tokenizer)
        self._fit(recipe)
        if budget and not isinstance(target, GgufFormats):
            self._in_bytes(budget)  # This raises if the model has no GGUF to take a size from.
        self._trial = source_model.throughput_test()
        if budget and budget.max_kl and not source_model.has_kl:
            raise InputError(
                "--max-kl needs a model with a head that gives probabilities, and inputs for it; "
                "use --size or --bits"
            )

    def _free(self, recipe: Recipe) -> set[str]:
        """Returns the names of the weights whose formats a budget will choose."""
        refs = parameter_refs(self._source_model.skeleton) if self._budget else []
        return {ref.name for ref in free_weights(refs, recipe, self._keeps_embeddings)}

    def _fit(self, recipe: Recipe) -> Fitted:
        """Fits the recipe to the kind of file, and gathers the reasons why weights stay floats."""
        skeleton = self._source_model.skeleton
        fitted = fit_recipe(self._target, skeleton, recipe, self._free(recipe))
        exempt = {
            ref.name: why for ref in parameter_refs(skeleton) if (why := ref.exemption(recipe))
        }
        return Fitted(fitted.recipe, exempt | fitted.reasons)

    def _fit_to_weights(self, original: FloatModel) -> tuple[Fitted, list[str]]:
        """Fits the recipe again, and returns the modules that keep 8 bits since nothing runs them.

        The stored weights may break a tie, and only running them shows what the inputs reach.
        """
        recipe, every = self._recipe, original.parameter_refs
        unrun, floats = self._source_model.never_run(original), self._fit(recipe).reasons
        risky = [
            ref for ref in at_risk(unrun, recipe, self._free(recipe)) if ref.name not in floats
        ]
        safe = [ref for ref in risky if self._target.holds(SAFE_FORMAT, input_width(ref))]
        unheld = [ref for ref in risky if ref not in safe]
        recipe = with_safe_format(with_safe_format(recipe, safe, every), unheld, every, None)
        recipe, reasons = self._fit(recipe)
        why = f"the inputs never ran them, and {self._target.name} cannot hold them in 8 bits"
        never = set(unrun) - {ref for ref in unrun if has_override(self._recipe, ref.names)}
        modules = outermost(safe, [ref for ref in every if ref not in never])
        return Fitted(recipe, reasons | {ref.name: why for ref in unheld}), modules

    def run(
        self, path: Path, overwrite: bool, run_context: RunContext, announce: Announce
    ) -> Outcome | None:
        """Quantizes, evaluates, saves and times the model. Only the first rank gets a result."""
        if not (saved := self._save(path, overwrite, run_context, announce)):
            return None
        (outcome, model), exam, track = saved, self._exam, run_context.track
        try:
            answers = exam.answers(model, track) if exam else []
            del saved, model  # The original may need all the memory.
            gc.collect()
            release_free_memory()
            if exam:
                reference = exam.answers_of_original(self._source_model.open(), track)
                outcome = replace(outcome, tasks=exam.accuracies(answers, reference))
        except (Exception, KeyboardInterrupt) as failure:  # The saved model still gets its report.
            untimed = "the tasks were stopped first" if outcome.is_streamed else None
            return replace(outcome, task_failure=failure, untimed=untimed)
        return self._with_original_timed(outcome, track) if outcome.is_streamed else outcome

    def _with_original_timed(self, outcome: Outcome, track: Track) -> Outcome:
        """Times the decode of an original that was streamed, or says why that cannot be done."""
        whole = WholeOriginal(self._source_model)
        if self._saves_memory or not self._source_model.is_causal:
            why = "--stream keeps it out of memory" if self._saves_memory else "it was streamed"
            return replace(outcome, untimed=f"{why}; --no-stream times it")
        if whole.obstacle:
            return replace(outcome, untimed=whole.obstacle)
        try:
            (run,) = (self._trial.decode_only(load()) for load in track([whole.in_torch], "Timing"))
        except (RuntimeError, MemoryError, InputError) as error:  # 16 bits may not suit it.
            reason = str(error).partition("\n")[0] or "there is not enough memory"
            return replace(outcome, untimed=f"it failed in {whole.dtype}: {reason}")
        return replace(outcome, before={whole.dtype: run})

    def _save(
        self, path: Path, overwrite: bool, run_context: RunContext, announce: Announce
    ) -> tuple[Outcome, Any] | None:
        """Returns the quantized model too. An original that is streamed is not timed here."""
        source_model, original = self._source_model, self._source_model.open()
        self._target.check_weights(original, run_context)
        file_type = self._budget.file_type if self._budget else None
        self._target.pack_carried(original.model, self._recipe, source_model.tokenizer, file_type)
        set_carried(source_model.skeleton, carried_of(original.model))
        original.column_orders = self._target.column_orders(source_model.skeleton)
        with warnings.catch_warnings(action="ignore"):  # The constructor has given them.
            (recipe, reasons), at_8_bits = self._fit_to_weights(original)
        kind = self._target.name
        # It is a second file beside a GGUF.
        keeps_recipe = kind != "gguf" or (self._budget and not self._budget.is_default)
        with resumable(run_context, path) as kept:
            recipe, model, report, distilled = self._quantize(
                original, recipe, kept.keyed_by(source_model.identity()), announce
            )
            originals = [] if original.is_streamed else [original.model]
            del original
            release_free_memory()
            output = Output(
                path, overwrite, source_model.tokenizer, recipe if keeps_recipe else None
            )
            run_context.ranks.run_on_first(lambda: self._target.write(model, output))
        if not run_context.ranks.is_first:
            return None
        timings = [partial(self._trial.run, model)]
        for each in originals:
            timings += partial(self._trial.run, each), partial(self._trial.run_in_bfloat16, each)
        after, *before = (timing() for timing in run_context.track(timings, "Timing"))
        outcome = Outcome(
            source_model,
            path,
            kind,
            recipe_file(path, kind) if keeps_recipe else None,
            recipe_of(model.config.quantization_config),
            distilled,
            *inventory(model, reasons),
            source_model.stored_bytes(),
            weight_bytes(path),
            report,
            self._trial.prompt,
            dict(zip(("float32", "bfloat16"), before, strict=False)),
            after,
            describe_path(model),
            not before,
            torch.get_num_threads(),
            at_8_bits,
            [*carried_of(model)],
            self._target.kept,
            self._recipe.compute == "auto",
            cache_format_of(model),
        )
        return outcome, model

    def _in_bytes(self, budget: Budget) -> Budget:
        """Replaces the name of a file type by the size of the file that llama.cpp would make."""
        if budget.file_type is None:
            return budget
        gguf = self._target if isinstance(self._target, GgufFormats) else Gguf()
        outline = gguf.outline(self._source_model.skeleton, self._source_model.tokenizer)
        return Budget(bytes=file_bytes(budget.file_type, outline))

    def _quantize(
        self, original: FloatModel, recipe: Recipe, run_context: RunContext, announce: Announce
    ) -> _Attempt:
        """Quantizes by the recipe or within the budget, and measures the loss."""
        source_model, budget, method = self._source_model, self._budget, self._source_model.method
        target, planner = self._target, None
        skeleton = source_model.skeleton
        if budget:
            tokenizer, file_type = source_model.tokenizer, budget.file_type
            times = target.time_limits(skeleton, tokenizer, file_type) if file_type else ()
            limits = target, target.sizes(original, recipe, tokenizer), times
            budget = self._in_bytes(budget)
            planner = BudgetPlanner(original, recipe, budget, self._keeps_embeddings, *limits)
        calibrates = bool(planner or source_model.distills) or needs_calibration(
            original, recipe, method
        )
        if run_context.ranks.is_first and original.device.type == "cpu":
            workload = source_model.workload(recipe, bool(planner), calibrates)
            announce(expected_seconds(skeleton, method if calibrates else "nearest", *workload))
        calibration, distillation = None, None
        if calibrates:
            calibration, distillation = source_model.calibration(
                original, run_context, bool(planner)
            )
        batches = source_model.evaluation(original, run_context)

        with TemporaryDirectory(prefix="fewbits-") as scratch:
            kept = Path(scratch) if budget and budget.max_kl else None
            evaluator = LossEvaluator(original, batches, run_context, kept, source_model.task)

            def attempt(recipe: Recipe) -> _Attempt:
                model, distilled = source_model.quantized(
                    original, recipe, calibration, run_context, distillation
                )
                target.settle(parameter_refs(model))
                if recipe.compute == "auto":
                    use_runtime_arithmetic(target, model)
                if batches:
                    return _Attempt(recipe, model, evaluator.score(model).report(), distilled)
                return _Attempt(recipe, model, weight_report(model, original), distilled)

            if not planner:
                return attempt(recipe)
            if calibration is None:
                warnings.warn(
                    "without --calibration, formats are chosen by the weights' own error",
                    stacklevel=2,
                )
            planner.predict_losses(calibration, method, run_context)
            return planner.meet_budget(attempt, _kl)


def _kl(attempt: _Attempt) -> float:
    if attempt.report.kl is None:
        raise InputError("this model gives no logits, and so has no KL; use --size or --bits")
    return max(attempt.report.kl, attempt.report.image_kl or 0)
