"""Sample inputs, and what they say of each weight's columns."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch

from fewbits.errors import InputError
from fewbits.execution.batches import chunks, run
from fewbits.execution.capture import input_rows
from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import Call, run_all
from fewbits.execution.run_context import RunContext, Tensors, digest
from fewbits.kernels.base.hardware import widest_float
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, Place

_PANEL = 512


class Calibration:
    def __init__(
        self, original: FloatModel, batches: list[object], run_context: RunContext
    ) -> None:
        if not batches:
            raise InputError("calibration is empty")
        run_context.ranks.require_same(lambda: digest(*batches), "calibration inputs")
        self.original, self.batches, self.run_context = (
            original,
            batches,
            run_context.about(*batches),
        )

    @cached_property
    def importance(self) -> Tensors:
        """By weight name, the sum of squares of each input column.

        A weight that no input reached is left out, as are embeddings: a lookup uses all columns
        alike.
        """
        return self.run_context.once("importance", self._measure_importance)

    def _measure_importance(self) -> Tensors:
        original, ranks = self.original, self.run_context.ranks
        sums: Tensors = {}

        def record(ref: ParameterRef, place: Place, _: object, *call: Any) -> None:
            for rows in input_rows(ref, place, Call(*call)):
                if len(rows):
                    sums[ref.name] = sums.get(ref.name, 0) + rows.square().sum(0).cpu().double()

        with ExitStack() as hooks, one_expert_at_a_time(original.model):
            for ref in original.parameter_refs:
                for place in ref.places if ref.role == "weights" else ():
                    hook = partial(record, ref, place)
                    hooks.enter_context(
                        place.module.register_forward_pre_hook(hook, with_kwargs=True)
                    )
            for chunk in self.run_context.track(chunks(ranks.share(self.batches)), "Calibrating"):
                run_all(original, [partial(run, original.model, batch) for batch in chunk])
        total: Tensors = {}
        for name, squares in (item for each in ranks.gather(sums) for item in each.items()):
            require_finite(squares, name)
            total[name] = total.get(name, 0) + squares
        return total


def require_finite(sums: torch.Tensor, name: str) -> None:
    if not sums.isfinite().all():
        raise InputError(f"calibration gave {name} inputs that are not finite")


def warn_of_missed(names: list[str], fallback: str) -> None:
    if names:
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        warnings.warn(f"calibration never reached {names[0]}{more}; {fallback}", stacklevel=2)


def hessian(
    inputs: Iterable[torch.Tensor], like: torch.Tensor, ranks: Ranks
) -> tuple[torch.Tensor, int]:
    """The sum of x^T x, for rows as wide as `like`'s; and how many rows there were.

    Sums are kept in float64, so that how the inputs are shared among ranks does not show.
    """
    cols = like.shape[-1]
    ends = [min(cols, start + _PANEL) for start in range(0, cols, _PANEL)]
    spans = [*zip(range(0, cols, _PANEL), ends, strict=True)]
    lower = [
        like.new_zeros(end - start, end, dtype=widest_float(like.device)) for start, end in spans
    ]
    count = 0
    for x in inputs:
        count += len(x)
        for panel, (start, end) in zip(lower, spans, strict=True):
            panel += x[:, start:end].T @ x[:, :end]
    whole = like.new_empty(cols, cols, dtype=torch.float32)
    for start, end in spans:
        panel = ranks.add(lower.pop(0))
        whole[:end, start:end], whole[start:end, :end] = panel.T, panel
    return whole, sum(ranks.gather(count))
