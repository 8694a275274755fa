"""Mixed precision: choosing each tensor's format, to meet a limit on size or on KL."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch

from fewbits.algorithms.allocation import Allocation, Limit, Option, ParetoFrontier, joint_options
from fewbits.algorithms.methods import quantize, stored_format
from fewbits.algorithms.trellis_feedback import element_variances, error_share
from fewbits.errors import InputError
from fewbits.evaluation.size_breakdown import element_count
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.budgets import Budget, format_size
from fewbits.numeric.choices import FEEDBACK_METHODS
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.parts import parts_of
from fewbits.numeric.recipes import Recipe, has_override, summarize
from fewbits.quantization.file_sizes import FileSizes
from fewbits.quantization.packing import packed_formats
from fewbits.quantization.recurrent_layers import with_sensitive_projections_wide
from fewbits.quantization.sensitivity import Sample, measure_sensitivity
from fewbits.quantization.statistics import Calibration

_T = TypeVar("_T")
# Without calibration, a weight's error in each format is estimated from this many of its rows.
_UNCALIBRATED_ROWS = 64
# In a matrix that suits them, the trellis formats beat all others of up to this many bits.
_TRELLIS_BITS = 5.5
_LEAST_VOCABULARY = 16384  # A shorter table has positions, or tokens that are all common.
# A trial for a KL limit quantizes and evaluates the whole model, so the search for one stops after
# about this many trials, or as soon as the KL is between this fraction of the limit and the limit.
_MAX_TRIALS = 4
_CLOSE_ENOUGH = 0.85


class FormatLimits(Protocol):
    """The formats that the output file can store, among which a budget chooses."""

    candidates: tuple[str, ...]

    def holds(self, format: Format, cols: int) -> bool:
        """Returns whether the file can store a matrix of `cols` columns in `format`."""

    def family(self, ref: ParameterRef) -> str:
        """Returns a name that is the same for all weights that must share a format."""


class TimeLimit(Protocol):
    """The time that a runtime may take over the weights, in one phase such as decode."""

    def time(self, ref: ParameterRef, format: Format) -> float:
        """Returns the time of a weight in this format."""

    def allowance(self, ref: ParameterRef) -> float:
        """Returns what a weight adds to the limit. Only the sum over the weights is kept to."""


def free_weights(
    parameter_refs: list[ParameterRef], recipe: Recipe, keeps_embeddings: bool
) -> list[ParameterRef]:
    """Returns the weights whose formats the recipe leaves for a budget to choose."""
    roles = ["weights"] if keeps_embeddings else ["weights", "embeddings"]
    return [
        ref
        for ref in parameter_refs
        if ref.role in roles and not (has_override(recipe, ref.names) or ref.exemption(recipe))
    ]


class BudgetPlanner:
    """Chooses the formats that meet budgets. Call `predict_losses` once, before any choice.

    The recipe's overrides stay as they are, and so do its embeddings if `keeps_embeddings`.
    """

    def __init__(
        self,
        original: FloatModel,
        recipe: Recipe,
        keeps_embeddings: bool,
        target: FormatLimits,
        sizes: FileSizes,
        allows_trellis: bool,
    ) -> None:
        self._allows_trellis = allows_trellis
        self._original, self._recipe, self._target, self._sizes = original, recipe, target, sizes
        self._free = free_weights(original.parameter_refs, recipe, keeps_embeddings)
        if not self._free:
            raise InputError(
                "the recipe sets every tensor's format, which leaves nothing to choose"
            )
        self._bytes: dict[str, dict[Format, int]] = {}  # each free weight's size in each format
        self._fixed = 0  # the size of the other parameters
        free = set(self._free)
        formats = packed_formats(original.parameter_refs, recipe, original.device)
        for ref in original.parameter_refs:
            values = original.weight(ref)
            if ref in free:
                usable = self._usable_formats(ref, ref.as_matrix(values))
                self._bytes[ref.name] = {f: sizes.of_weight(ref, values, f) for f in usable}
            else:
                self._fixed += sizes.of_weight(ref, values, formats.get(ref.name))

    def room(self, budget: Budget, rest: int) -> int:
        """Returns the bytes that a size leaves for the free weights, or raises if too few.

        rest: The bytes of all that is no parameter.
        """
        least = sum(min(each.values()) for each in self._bytes.values())
        count, fixed = element_count(self._original.model), self._fixed + rest
        limit = budget.bytes if budget.bits is None else int(budget.bits * count / 8)
        if limit is None:
            return max(least, self._usual_bytes())
        if limit < (least := least + fixed):
            name = budget.name + " bytes" * budget.name.isdigit()
            raise InputError(
                f"this model cannot be made that small{f', at {name}' * bool(name)}: "
                f"the smallest is {format_size(least, round_up=True)}, or "
                f"{math.ceil(800 * least / count) / 100} bits a weight, and at that size little of "
                "it is left"
            )
        return limit - fixed

    def _usual_bytes(self) -> int:
        """Returns the size that the free weights would have without a budget."""
        usual = with_sensitive_projections_wide(self._recipe, self._original.model)
        size, weight = self._sizes.of_weight, self._original.weight
        return sum(size(ref, weight(ref), ref.format_in(usual)) for ref in self._free)

    def _usable_formats(self, ref: ParameterRef, matrix: torch.Tensor) -> list[Format]:
        """Returns the candidates that the file can store `matrix` in, without overflow."""
        candidates, largest = map(as_format, self._target.candidates), matrix.abs().max()
        storable = [f for f in candidates if self._target.holds(f, matrix.shape[-1])]
        is_vocabulary = ref in self._original.tables and len(matrix) >= _LEAST_VOCABULARY
        if not is_vocabulary or self._recipe.accumulate:
            storable = [f for f in storable if not f.residual]
        # A convolution is decoded in each call, which is slow for a trellis.
        if ref.kind == "convolution" or not self._allows_trellis:
            storable = [f for f in storable if not f.has_trellis]
        elif any(f.has_trellis for f in storable) and _suits_trellis(matrix):
            storable = [f for f in storable if f.has_trellis or _bits_per_weight(f) > _TRELLIS_BITS]
        in_range = (f for f in storable if f.is_scaled or largest <= f.dtype.max)
        # Scales that had to be widened would make a K-quant far larger than it is meant to be.
        return [f for f in in_range if not f.has_super_blocks or stored_format(matrix, f) == f]

    def predict_losses(
        self, calibration: Calibration | None, method: str, run_context: RunContext
    ) -> None:
        """Predicts each free weight's loss in each format, and builds the frontier from those.

        Without calibration, the loss is the weights' own squared error.
        """
        original, ranks, samples = self._original, run_context.ranks, None
        if calibration:
            samples = measure_sensitivity(calibration, method in FEEDBACK_METHODS).samples
        options = {}
        for ref in run_context.track(ranks.shard(self._free), "Choosing"):
            matrix = ref.as_matrix(original.weight(ref)).flatten(0, -2)
            sample = _uniform_sample(matrix) if samples is None else samples.get(ref.name)
            sizes = self._bytes[ref.name]
            if sample is None:
                losses = {f: _unreached_loss(ref, f) for f in sizes}
            else:
                losses = _predicted_losses(matrix, sample, [*sizes], method)
            options[ref.name] = [Option(f, sizes[f], losses[f]) for f in sizes]
        options = {name: each for part in ranks.all_gather(options) for name, each in part.items()}
        families: dict[str, list[list[Option]]] = {}
        for ref in self._free:
            families.setdefault(self._target.family(ref), []).append(options[ref.name])
        self._joint = {name: joint_options(members) for name, members in families.items()}
        self._frontier = ParetoFrontier(self._joint)

    def _by_family(self, limit: TimeLimit) -> Limit:
        times = {name: {x.format: 0.0 for x in each} for name, each in self._joint.items()}
        for ref in self._free:
            for format in (family := times[self._target.family(ref)]):
                family[format] += limit.time(ref, format)
        return Limit(times, sum(map(limit.allowance, self._free)))

    def recipe_within(self, room: int, time_limits: Sequence[TimeLimit]) -> Recipe:
        """Returns the recipe that is predicted to lose least in the bytes of `room`."""
        limits = [limit for limit in map(self._by_family, time_limits) if limit.most]
        return self._as_recipe(self._frontier.best_within_all(room, limits))

    def search_for_kl(
        self, max_kl: float, attempt: Callable[[Recipe], _T], kl_of: Callable[[_T], float]
    ) -> _T:
        """Searches the frontier for a small model whose measured KL is within `max_kl`.

        `attempt` quantizes the model by a recipe, and `kl_of` gives the KL of its result.

        Each trial takes the point whose predicted loss is in the middle of the accepted range,
        after scaling the predictions by the last ratio of measured to predicted loss. It stays
        between the largest point that failed and the smallest that passed.
        """
        predicted, allocation_at = self._frontier.losses, self._frontier.allocation_at
        last = len(predicted) - 1
        failed, passed = -1, last + 1
        ratio, trials = 1.0, 0
        while True:
            aim = max_kl * (1 + _CLOSE_ENOUGH) / 2 / ratio
            point = next((i for i, loss in enumerate(predicted) if loss <= aim), last)
            # If every trial has failed, the largest model shows whether the limit can be met.
            point = last if trials > _MAX_TRIALS else min(max(point, failed + 1), passed - 1)
            result = attempt(self._as_recipe(allocation_at(point)))
            kl, trials = kl_of(result), trials + 1
            failed, passed = (failed, point) if kl <= max_kl else (point, passed)
            if failed == last:
                raise InputError(
                    f"no choice of formats reaches a KL of {max_kl:g}: the least is {kl:.2g}"
                )
            is_close = _CLOSE_ENOUGH <= kl / max_kl <= 1
            is_done = passed <= last and (is_close or passed - failed == 1 or trials >= _MAX_TRIALS)
            if is_done and point == passed:
                return result
            del result  # It holds a whole model, so free it before the next attempt.
            if is_done:
                return attempt(self._as_recipe(allocation_at(passed)))
            ratio = max(kl, 1e-12) / max(predicted[point], 1e-12)

    def _as_recipe(self, allocation: Allocation) -> Recipe:
        formats = [
            (ref.names[0], str(ref.role), allocation[self._target.family(ref)].format)
            for ref in self._free
        ]
        return summarize(self._recipe, [*formats])


def _suits_trellis(matrix: torch.Tensor) -> bool:
    """Tells whether enough rows share the column scales, and a trellis's start counts little."""
    return matrix.shape[-2] >= 128 and matrix.shape[-1] >= 512


def _unreached_loss(ref: ParameterRef, format: Format) -> float:
    """Returns a nominal loss for a weight that the compared outputs did not depend on.

    Other inputs or outputs may, so a penalty keeps it at 8 bits unless the budget is tight. A far
    smaller term, which falls with size, lets it take any bytes that no other weight can use.
    """
    penalty = 1e-3 * max(0, 8 - format.dtype.bits) ** 2
    return penalty + 1e-9 / (_bits_per_weight(format) * ref.parameter.numel() / 8) ** 2


def _bits_per_weight(format: Format) -> float:
    parts = (part for part in parts_of(format).values() if part.kind != "transform")
    return sum(part.bits / math.prod(size or math.inf for size in part.block) for part in parts)


def _uniform_sample(matrix: torch.Tensor) -> Sample:
    """Returns evenly spaced rows, with gradients that make the loss the matrix's squared error."""
    rows = torch.linspace(0, len(matrix) - 1, min(len(matrix), _UNCALIBRATED_ROWS)).long()
    weight = (len(matrix) / len(rows)) ** 0.5
    return Sample(rows, torch.full((len(rows), matrix.shape[1]), weight), torch.ones(len(rows)))


def _predicted_losses(
    matrix: torch.Tensor, sample: Sample, formats: list[Format], method: str
) -> dict[Format, float]:
    """Quantizes the sampled rows and returns their loss, taking rounding errors as independent."""
    rows = sample.rows.to(matrix.device)
    values = matrix[rows].float()
    costs = sample.gradient.to(values).square()
    if any(format.has_trellis for format in formats):
        whole = float(
            (costs * element_variances(matrix, rows)).sum(1) @ sample.if_rotated.to(costs)
        )

    def loss(format: Format) -> float:
        if format.has_trellis:
            return whole * error_share(format, matrix.shape[1])
        if method == "nearest" or format.dtype.bits > 6:  # Fine grids gain little from the search.
            stored = quantize(values, format)
        else:
            stored = quantize(values, format, "search", importance=costs.sum(0))
        return float((costs * (stored.dequantize() - values).square()).sum())

    return {format: loss(format) for format in formats}
