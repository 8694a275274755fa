"""The main job: quantize a model to one size or to several, measure what changed, and save it."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from fewbits.checkpoints.outputs import recipe_file
from fewbits.checkpoints.sources import weight_bytes
from fewbits.errors import InputError
from fewbits.evaluation.loss import LossEvaluator, weight_report
from fewbits.evaluation.report import Report
from fewbits.evaluation.size_breakdown import inventory
from fewbits.execution.batches import token_count
from fewbits.execution.coverage import outermost
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext, resumable
from fewbits.gguf.export.formats import GgufFormats
from fewbits.gguf.export.target import Gguf
from fewbits.gguf.file.file_types import file_bytes
from fewbits.gguf.file.provenance import room_for
from fewbits.inference.kv_cache import cache_format_of
from fewbits.inference.runners import describe_generation
from fewbits.kernels.base.memory import release_free_memory
from fewbits.models.export.fitting import Fitted, fit_recipe, use_runtime_arithmetic
from fewbits.models.export.target import Output, Target, input_width
from fewbits.models.hf_quantizer import recipe_of
from fewbits.modules.carried import carried_of, set_carried
from fewbits.modules.parameters import parameter_refs
from fewbits.numeric.budgets import Budget
from fewbits.numeric.recipes import Recipe, has_override
from fewbits.quantization.apply import round_together
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.distillation import Distilled
from fewbits.quantization.mixed_precision import BudgetPlanner, TimeLimit, free_weights
from fewbits.quantization.unmeasured import SAFE_FORMAT, at_risk, with_safe_format
from fewbits.workflows.outcome import Outcome
from fewbits.workflows.quantizing_cost import expected_seconds, sizes_at_once
from fewbits.workflows.source_model import SourceModel
from fewbits.workflows.trials import Trials

# Takes the seconds that a job expects to need on a CPU, once every check has passed.
Announce = Callable[[float], None]
Carried = Mapping[str, torch.Tensor]


class Wanted(NamedTuple):
    """A model to make. If there are several, each has a size for its budget."""

    budget: Budget | None
    output: Output


class _Attempt(NamedTuple):
    recipe: Recipe
    model: Any
    report: Report
    distilled: Distilled | None
    calibration_tokens: int


class QuantizeJob:
    """One run of `fewbits quantize`. The constructor makes every check that needs no weights."""

    def __init__(
        self,
        source_model: SourceModel,
        recipe: Recipe,
        wanted: Sequence[Wanted],
        keeps_embeddings: bool,
        target: Target,
        trials: Trials,
    ) -> None:
        self._source_model, self._recipe, self._wanted = source_model, recipe, wanted
        self._keeps_embeddings, self._target, self._trials = keeps_embeddings, target, trials
        check_recipe(source_model.skeleton, recipe, source_model.method)
        budget = wanted[0].budget
        if budget and budget.is_default and not self._free(recipe):
            self._wanted = [wanted[0]._replace(budget=None)]
        target.check(source_model.skeleton, source_model.tokenizer)
        self._fit(recipe)
        if not isinstance(target, GgufFormats):
            for each in filter(None, (each.budget for each in wanted)):
                self._in_bytes(each)  # This raises if the model has no GGUF to take a size from.
        if budget and budget.max_kl and not source_model.has_kl:
            raise InputError(
                "--max-kl needs a model with a head that gives probabilities, and inputs for it; "
                "use --size or --bits"
            )

    def _free(self, recipe: Recipe) -> set[str]:
        """Returns the names of the weights whose formats a budget will choose."""
        refs = parameter_refs(self._source_model.skeleton) if self._wanted[0].budget else []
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
        self,
        path: Path,
        run_context: RunContext,
        announce: Announce,
        after_saving: Callable[[], None],
    ) -> list[Outcome]:
        """Quantizes, evaluates, saves and times each model. Only the first rank gets outcomes.

        path: The output, or the folder of all the outputs, beside which the journal is kept.
        """
        source_model, target, trials = self._source_model, self._target, self._trials
        original, ranks, track = source_model.open(), run_context.ranks, run_context.track
        target.check_weights(original, run_context)
        carried = self._pack_carried(original)
        original.column_orders = target.column_orders(source_model.skeleton)
        with warnings.catch_warnings(action="ignore"):  # The constructor has given them.
            (recipe, reasons), at_8_bits = self._fit_to_weights(original)
        is_streamed, outcomes = original.is_streamed, []
        whole = None if is_streamed else original.model
        with resumable(run_context, path) as kept, TemporaryDirectory(prefix="fewbits-") as scratch:
            kept = kept.keyed_by(source_model.identity())
            attempts = self._attempts(original, recipe, carried, kept, Path(scratch), announce)
            del original
            for index, (budget, output) in enumerate(self._wanted):
                recipe, model, report, distilled, tokens = next(attempts)
                if is_last := index == len(self._wanted) - 1:
                    del attempts  # This frees the calibration, and an original that is streamed.
                release_free_memory()
                # It is a second file beside a GGUF.
                keeps_recipe = target.name != "gguf" or (budget and not budget.is_default)
                output = replace(output, recipe=recipe if keeps_recipe else None)
                ranks.run_on_first(partial(target.write, model, output))
                if ranks.is_first:
                    after_saving()
                    outcome = Outcome(
                        source_model,
                        output.path,
                        target.name,
                        budget.name if budget else "",
                        recipe_file(output.path, target.name) if keeps_recipe else None,
                        recipe_of(model.config.quantization_config),
                        model.config.quantization_config.method,
                        tokens,
                        distilled,
                        *inventory(model, reasons),
                        source_model.stored_bytes(),
                        weight_bytes(output.path),
                        report,
                        trials.prompt,
                        trials.time(model, whole if is_last else None, track),
                        describe_generation(model),
                        is_streamed,
                        torch.get_num_threads(),
                        at_8_bits,
                        [*carried_of(model)],
                        target.kept,
                        self._recipe.compute == "auto",
                        cache_format_of(model),
                    )
                    outcomes.append(outcome)
                    whole = None if is_last else whole
                    trials.examine(model, track, is_last)
                del model
        return trials.completed(outcomes, track) if outcomes else []

    def _pack_carried(self, original: FloatModel) -> list[Carried]:
        """Returns each model's carried tensors, whose formats may depend on its size."""
        floats, packed = carried_of(original.model), {}
        file_types = [budget.file_type if budget else None for budget, _ in self._wanted]
        for file_type in dict.fromkeys(file_types):
            set_carried(original.model, floats)
            tokenizer = self._source_model.tokenizer
            self._target.pack_carried(original.model, self._recipe, tokenizer, file_type)
            packed[file_type] = carried_of(original.model)
        self._carry(original, packed[file_types[0]])
        return [packed[file_type] for file_type in file_types]

    def _carry(self, original: FloatModel, tensors: Carried) -> None:
        for model in original.model, self._source_model.skeleton:
            set_carried(model, tensors)

    def _in_bytes(self, budget: Budget) -> Budget:
        """Replaces the name of a file type by the size of the file that llama.cpp would make."""
        if budget.file_type is None:
            return budget
        gguf = self._target if isinstance(self._target, GgufFormats) else Gguf()
        outline = gguf.outline(self._source_model.skeleton, self._source_model.tokenizer)
        return Budget(file_bytes(budget.file_type, outline), name=budget.name)

    def _limits(
        self, original: FloatModel, recipe: Recipe, planner: BudgetPlanner, wanted: Wanted
    ) -> tuple[int, Sequence[TimeLimit]]:
        """Returns the bytes and the times that a size allows, or raises if it cannot be met."""
        (budget, output), target, tokenizer = wanted, self._target, self._source_model.tokenizer
        assert budget is not None
        rest = target.sizes(original, recipe, tokenizer).of_the_rest()
        if budget.file_type:  # llama.cpp's own file has such keys too, beyond what is counted.
            times = target.time_limits(self._source_model.skeleton, tokenizer, budget.file_type)
            return planner.room(self._in_bytes(budget), rest), times
        if target.name == "gguf" and output.provenance:
            rest += room_for(output.provenance)
        return planner.room(budget, rest), ()

    def _attempts(
        self,
        original: FloatModel,
        recipe: Recipe,
        carried: list[Carried],
        run_context: RunContext,
        scratch: Path,
        announce: Announce,
    ) -> Iterator[_Attempt]:
        """Checks every size, calibrates once, and then yields each model with its loss."""
        source_model, target, method = self._source_model, self._target, self._source_model.method
        budget, count, planner, limits = self._wanted[0].budget, len(self._wanted), None, []
        max_kl = budget.max_kl if budget else None
        if budget:
            sizes = target.sizes(original, recipe, source_model.tokenizer)
            choices = target, sizes, method != "autoround"
            planner = BudgetPlanner(original, recipe, self._keeps_embeddings, *choices)
            for wanted, tensors in zip(self._wanted, carried, strict=True):
                self._carry(original, tensors)
                limits.append(self._limits(original, recipe, planner, wanted))
        calibrates = source_model.plan.is_needed(original, recipe, bool(planner))
        workload = source_model.workload(recipe, bool(planner), calibrates)
        if run_context.ranks.is_first and original.device.type == "cpu":
            rounding = method if calibrates else "nearest"
            announce(expected_seconds(source_model.skeleton, rounding, *workload, count))
        calibration, distillation = None, None
        if calibrates:
            calibration, distillation = source_model.calibration(
                original, run_context, bool(planner)
            )
        used = calibration.batches if calibration else []
        used = distillation.training if distillation and method == "autoround" else used
        tokens = sum(map(token_count, used))
        batches = source_model.evaluation(original, run_context)
        cache = scratch if max_kl or count > 1 else None
        evaluator = LossEvaluator(original, batches, run_context, cache, source_model.task)

        def attempt(recipe: Recipe) -> _Attempt:
            model, distilled = source_model.quantized(
                original, recipe, calibration, run_context, distillation
            )
            target.settle(parameter_refs(model))
            if recipe.compute == "auto":
                use_runtime_arithmetic(target, model)
            report = evaluator.score(model).report() if batches else weight_report(model, original)
            return _Attempt(recipe, model, report, distilled, tokens)

        recipes, at_once = [recipe], 1
        if planner:
            if calibration is None:
                warnings.warn(
                    "without --calibration, formats are chosen by the weights' own error",
                    stacklevel=2,
                )
            planner.predict_losses(calibration, method, run_context)
            if max_kl:
                yield planner.search_for_kl(max_kl, attempt, _kl)
                return
            recipes = [planner.recipe_within(*each) for each in limits]
        may_share = original.device.type == "cpu" and not self._trials.saves_memory
        if count > 1 and method == "gptq" and may_share:
            largest = max(room for room, _ in limits)
            at_once = sizes_at_once(source_model.skeleton, workload[0], largest, count)
            at_once = min(run_context.ranks.all_gather(at_once))
        for index, tensors in enumerate(carried):
            if calibration and at_once > 1 and index % at_once == 0:
                round_together(recipes[index : index + at_once], calibration, run_context)
            self._carry(original, tensors)
            yield attempt(recipes[index])


def _kl(attempt: _Attempt) -> float:
    if attempt.report.kl is None:
        raise InputError("this model gives no logits, and so has no KL; use --size or --bits")
    return max(attempt.report.kl, attempt.report.image_kl or 0)
