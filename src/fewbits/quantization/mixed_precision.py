"""Choosing each tensor's format, for a size or for a loss."""

import json
import math
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from fewbits.algorithms.allocation import Choice, Option, ParetoFrontier, together
from fewbits.algorithms.methods import quantize, stored_format
from fewbits.checkpoints.native import narrowest
from fewbits.errors import InputError
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.storage.blocks import Blocks
from fewbits.modules.meta_model import float32_names
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.plan import activations_of
from fewbits.numeric.budgets import Budget, format_size
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe, is_named, summarize
from fewbits.quantization.packing import packed_formats
from fewbits.quantization.sensitivity import Sample, measure_sensitivity
from fewbits.quantization.statistics import Calibration
from fewbits.tensors.core.serialization import part_layout

_T = TypeVar("_T")
_SENSITIVITY_TOKENS = 4096
_UNWEIGHED_ROWS = 64
_TRIALS = 4
_CLOSE_ENOUGH = 0.85  # of the allowed KL


class FormatLimits(Protocol):
    """What the kind of file that is to be written allows a budget to choose."""

    candidates: tuple[str, ...]

    def holds(self, format: Format, cols: int) -> bool: ...

    def family(self, ref: ParameterRef) -> str: ...


def free_weights(
    parameter_refs: list[ParameterRef], recipe: Recipe, keeps_embeddings: bool
) -> list[ParameterRef]:
    """Those whose formats a budget chooses."""
    roles = ["weights"] if keeps_embeddings else ["weights", "embeddings"]
    return [
        ref
        for ref in parameter_refs
        if ref.role in roles and not (is_named(recipe, ref.names) or ref.exemption(recipe))
    ]


class BudgetPlanner:
    """Making one checks that the budget can be met.

    The recipe's overrides stay as they are, and so do its embeddings if `keeps_embeddings`.
    """

    def __init__(
        self,
        original: FloatModel,
        recipe: Recipe,
        budget: Budget,
        keeps_embeddings: bool,
        target: FormatLimits,
        extra_bytes: int,
    ) -> None:
        self._original, self._recipe, self._budget = original, recipe, budget
        self._target = target
        self._free = free_weights(original.parameter_refs, recipe, keeps_embeddings)
        if not self._free:
            raise InputError(
                "the recipe sets every tensor's format, which leaves nothing to choose"
            )
        self._bytes: dict[str, dict[Format, int]] = {}
        self._fixed = self._measure_sizes() + extra_bytes
        least = self._fixed + sum(min(sizes.values()) for sizes in self._bytes.values())
        count = sum(ref.parameter.numel() for ref in original.parameter_refs)
        self._limit = budget.bytes if budget.bits is None else int(budget.bits * count / 8)
        if self._limit is not None and self._limit < least:
            raise InputError(
                f"this model cannot be made that small: the smallest is "
                f"{format_size(least, round_up=True)}, or {math.ceil(800 * least / count) / 100} "
                "bits a weight, and at that size little of it is left"
            )

    def _measure_sizes(self) -> int:
        """Fills in each free weight's bytes, and returns those of all else in the files."""
        original, recipe = self._original, self._recipe
        formats, free = (
            packed_formats(original.parameter_refs, recipe, original.device),
            {ref.name for ref in self._free},
        )
        usual = TORCH_DTYPES[activations_of(recipe, original.device)]
        kept = float32_names(original.model, usual)

        def plain(name: str, values: torch.Tensor) -> int:
            dtype = torch.float32 if name in kept else usual
            stored = narrowest(values.to(dtype)) if values.is_floating_point() else values
            return stored.nbytes + _entry_bytes(name, stored.shape)

        total = 200  # the header's own
        for ref in original.parameter_refs:
            values, name = original.weight(ref), max((p.name for p in ref.places), key=len)
            if ref.name in free:
                matrix = ref.as_matrix(values)
                held = (
                    f
                    for f in map(as_format, self._target.candidates)
                    if self._target.holds(f, matrix.shape[-1])
                )
                fits = (f for f in held if f.is_scaled or matrix.abs().max() <= f.dtype.max)
                self._bytes[ref.name] = {f: _packed_bytes(name, matrix, f) for f in fits}
            elif ref.name in formats:
                total += _packed_bytes(name, ref.as_matrix(values), formats[ref.name])
            else:
                total += plain(name, values)
        names = {place.name for ref in original.parameter_refs for place in ref.places}
        state = original.model.state_dict().items()
        return total + sum(plain(name, values) for name, values in state if name not in names)

    def weigh(self, calibration: Calibration | None, method: str, run_context: RunContext) -> None:
        """Without calibration, the loss is the weights' own squared error."""
        original, samples = self._original, None
        if calibration:
            samples = measure_sensitivity(
                original,
                calibration.batches,
                _SENSITIVITY_TOKENS,
                method == "gptq",
                calibration.run_context,
            )
        options = {}
        for ref in run_context.track(run_context.ranks.share(self._free), "Choosing"):
            matrix = ref.as_matrix(original.weight(ref)).flatten(0, -2)
            sample = _even_sample(matrix) if samples is None else samples.get(ref.name)
            sizes = self._bytes[ref.name]
            if sample is None:  # calibration did not reach it, but other inputs may
                usual = as_format("int8:g32" if ref.role == "embeddings" else "iq4:g32")
                is_short = {f: _bits(f) < _bits(usual) for f in sizes}
                losses = {f: 1e-3 * is_short[f] + 1e-9 / sizes[f] ** 2 for f in sizes}
            else:
                losses = {format: _loss(matrix, sample, format, method) for format in sizes}
            options[ref.name] = [Option(f, sizes[f], losses[f]) for f in sizes]
        every = {
            name: each for part in run_context.ranks.gather(options) for name, each in part.items()
        }
        families: dict[str, list[list[Option]]] = {}
        for ref in self._free:
            families.setdefault(self._target.family(ref), []).append(every[ref.name])
        self._frontier = ParetoFrontier(
            {name: together(members) for name, members in families.items()}
        )

    def settle(self, attempt: Callable[[Recipe], _T], kl_of: Callable[[_T], float]) -> _T:
        """The result of the attempt that meets the budget."""
        if self._limit is not None:
            return attempt(self._as_recipe(self._frontier.within(self._limit - self._fixed)))
        assert self._budget.max_kl is not None
        return self._within_loss(self._budget.max_kl, attempt, kl_of)

    def _within_loss(
        self, allowed: float, attempt: Callable[[Recipe], _T], kl_of: Callable[[_T], float]
    ) -> _T:
        """Predicted losses pick a rung, and each measurement corrects the next prediction."""
        losses = self._frontier.losses
        top = len(losses) - 1
        failed, passed, ratio, trials = -1, top + 1, 1.0, 0
        while True:
            aim = allowed * (1 + _CLOSE_ENOUGH) / 2 / ratio
            rung = next((i for i, loss in enumerate(losses) if loss <= aim), top)
            rung = top if trials > _TRIALS else min(max(rung, failed + 1), passed - 1)
            result = attempt(self._as_recipe(self._frontier.rung(rung)))
            kl, trials = kl_of(result), trials + 1
            failed, passed = (failed, rung) if kl <= allowed else (rung, passed)
            if failed == top:
                raise InputError(
                    f"no choice of formats reaches a KL of {allowed:g}: the least is {kl:.2g}"
                )
            is_done = (
                trials >= _TRIALS or passed - failed == 1 or _CLOSE_ENOUGH <= kl / allowed <= 1
            )
            if passed <= top and is_done:
                if rung == passed:
                    return result
                del result
                return attempt(self._as_recipe(self._frontier.rung(passed)))
            del result
            ratio = max(kl, 1e-12) / max(losses[rung], 1e-12)

    def _as_recipe(self, choice: Choice) -> Recipe:
        formats = [
            (ref.names[0], str(ref.role), choice[self._target.family(ref)].format)
            for ref in self._free
        ]
        return summarize(self._recipe, [*formats])


def _bits(format: Format) -> float:
    """For each weight, of a format that has a 16-bit scale for each group, or none."""
    return format.dtype.bits + 16 / (format.block[1] or math.inf)


def _even_sample(matrix: torch.Tensor) -> Sample:
    rows = torch.linspace(0, len(matrix) - 1, min(len(matrix), _UNWEIGHED_ROWS)).long()
    share = (len(matrix) / len(rows)) ** 0.5
    return Sample(rows, torch.full((len(rows), matrix.shape[1]), share))


def _loss(matrix: torch.Tensor, sample: Sample, format: Format, method: str) -> float:
    """Rounding errors are taken to be independent of one another."""
    values = matrix[sample.rows.to(matrix.device)].float()
    costs = sample.gradient.to(values).square()
    if method == "nearest":
        stored = quantize(values, format)
    else:
        stored = quantize(values, format, "search", importance=costs.sum(0))
    return float((costs * (stored.dequantize() - values).square()).sum())


def _entry_bytes(name: str, shape: tuple[int, ...]) -> int:
    """At most what a tensor takes in a safetensors header."""
    entry = {"dtype": "BF16", "shape": list(shape), "data_offsets": [10**11, 10**11]}
    return len(json.dumps({name: entry}, separators=(",", ":")))


def _packed_bytes(name: str, matrix: torch.Tensor, format: Format) -> int:
    format = stored_format(matrix, format)
    parts = part_layout(Blocks(format, tuple(matrix.shape)))
    described = len(name) + len(str(format)) + 230  # the entry in the metadata, at most
    return described + sum(
        math.prod(shape) * dtype.itemsize + _entry_bytes(f"{name}.{part}", shape)
        for part, (shape, dtype) in parts.items()
    )
