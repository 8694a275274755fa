"""Whether `fewbits quantize` calibrates, and how many tokens each of its stages takes."""

from dataclasses import dataclass
from operator import mul
from typing import Any, NamedTuple

from fewbits.execution.float_model import FloatModel
from fewbits.numeric.choices import (
    FEEDBACK_METHODS,
    HEAD_TOKENS,
    LEAST_LEARNING_STEPS,
    SEARCH_TOKENS,
    STEP_TOKENS,
    Effort,
)
from fewbits.numeric.recipes import Recipe, has_trellis
from fewbits.quantization.autoround import is_learnable
from fewbits.quantization.packing import needs_calibration


class Workload(NamedTuple):
    """The tokens that each stage takes."""

    written: float
    by_gptq: float
    by_search: float
    weighed: float
    distilled: float
    evaluated: float


def usual_method(skeleton: Any, effort: Effort, recipe: Recipe, budget_for: str | None) -> str:
    """Returns a language model's method. `budget_for` is the kind of file, if it has a budget."""
    can_learn = budget_for != "fewbits" if budget_for else is_learnable(recipe.weights)
    # In a mixture of experts, learning takes far longer than GPTQ and loses no less.
    gains = can_learn and not has_trellis(recipe) and not FloatModel(skeleton).has_experts
    return "autoround" if effort.distills and gains else effort.method


@dataclass(frozen=True)
class CalibrationPlan:
    """Its methods take `has_budget`, which tells whether a budget chooses the formats."""

    effort: Effort
    method: str
    distills: bool
    is_written: bool  # whether the model writes its own calibration text
    most_tokens: int | None = None  # the user's limit

    def is_needed(self, original: FloatModel, recipe: Recipe, has_budget: bool) -> bool:
        return has_budget or self.distills or needs_calibration(original, recipe, self.method)

    def rounding_tokens(self, has_budget: bool = False) -> int:
        needs_many = self.method in FEEDBACK_METHODS or (has_budget and self.is_written)
        usual = (self.effort.tokens if needs_many else SEARCH_TOKENS)[self.is_written]
        given = self.most_tokens or usual
        return min(usual, given) if self.distills else given

    def wanted_tokens(self, has_budget: bool = False) -> int:
        if self.distills:
            return self.most_tokens or self.effort.distillation_tokens
        return self.rounding_tokens(has_budget)

    def of_text(self, has_budget: bool, written: int, given: int, evaluated: int) -> Workload:
        """Divides the tokens that the model writes and those that it is given among the stages."""
        rounding = min(written + given, self.rounding_tokens(has_budget))
        weighed = min(rounding, self.effort.weighed_tokens)
        return Workload(written, rounding, rounding, weighed, written + given, evaluated)

    def in_use(self, counts: Workload, recipe: Recipe, has_budget: bool) -> Workload:
        """Returns the counts, with 0 for each stage that does not run."""
        formats = recipe.weights, recipe.embeddings, *recipe.overrides.values()
        has_residual = self.method != "nearest" and any(x and x.residual for x in formats)
        weighs = has_budget or has_residual or (has_trellis(recipe) and self.method == "gptq")
        runs = True, self.method == "gptq", self.method == "search", weighs, self.distills, True
        used = Workload._make(map(mul, runs, counts))
        if self.method != "autoround" or not counts.by_gptq:
            return used
        # Learning costs what distilling does, and GPTQ's passes then find little to do.
        learned = max(counts.distilled, LEAST_LEARNING_STEPS * STEP_TOKENS)
        by_gptq = min(counts.by_gptq, HEAD_TOKENS) / 3
        return used._replace(by_gptq=by_gptq, distilled=used.distilled + learned)
