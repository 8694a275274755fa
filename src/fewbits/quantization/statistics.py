"""Statistics of each layer's inputs over the calibration data: importance and Hessians."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import pairwise

import torch

from fewbits.algorithms.hessians import SLICE_ELEMENTS
from fewbits.algorithms.int8_products import contiguous, int8_matmul, suits_int8
from fewbits.errors import InputError
from fewbits.execution.batches import chunks, run
from fewbits.execution.capture import before_each_call, input_rows
from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import Call, run_passes
from fewbits.execution.run_context import RunContext, Tensors, digest
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, Place

# A Hessian is symmetric, so only its lower triangle is summed, in up to so many panels of at
# least so many rows. That nearly halves the work and the memory for a wide layer.
_PANELS, _PANEL_ROWS = 8, 384
# Each product is followed by a pass over the whole sum, so short batches are joined first.
_JOINED_ROWS = 2048
_FIRST_TOKEN_SHARE = 1 / 8  # In a Hessian, a first token counts as this share of its sequence.


class Calibration:
    """Calibration batches for a model, which must be the same on every rank."""

    def __init__(
        self, original: FloatModel, batches: list[object], run_context: RunContext
    ) -> None:
        if not batches:
            raise InputError("calibration is empty")
        run_context.ranks.require_same(lambda: digest(*batches), "calibration inputs")
        self.original, self.batches = original, batches
        self.run_context = run_context.keyed_by(*batches)
        self.results: dict[str, Tensors] = {}  # of the steps that several stages use

    @cached_property
    def importance(self) -> Tensors:
        """The sum of squares of each input column, by weight name: the diagonal of its Hessian.

        A weight that no input reached is left out, as are embeddings, since a lookup uses all
        columns alike.
        """
        return self.run_context.run_step("importance", self._measure_importance)

    def _measure_importance(self) -> Tensors:
        original, ranks = self.original, self.run_context.ranks
        sums: Tensors = {}

        def accumulate(ref: ParameterRef, place: Place, call: Call) -> None:
            for rows in input_rows(ref, place, call):
                if len(rows):
                    sums[ref.name] = sums.get(ref.name, 0) + rows.square().sum(0).cpu().double()

        with ExitStack() as hooks, one_expert_at_a_time(original.model):
            for ref in (ref for ref in original.parameter_refs if ref.role == "weights"):
                for place in ref.places:
                    hooks.enter_context(before_each_call(ref, place, accumulate))
            for chunk in self.run_context.track(chunks(ranks.shard(self.batches)), "Calibrating"):
                run_passes(original, [partial(run, original.model, batch) for batch in chunk])
        total: Tensors = {}
        for rank_sums in ranks.all_gather(sums):
            for name, squares in rank_sums.items():
                require_finite(squares, name)
                total[name] = total.get(name, 0) + squares
        return total


def require_finite(sums: torch.Tensor, name: str) -> None:
    """Raises if a statistic of the inputs to the weight `name` has NaN or infinity."""
    if not sums.isfinite().all():
        raise InputError(f"calibration gave {name} inputs that are not finite")


def warn_of_unreached(names: list[str], fallback: str) -> None:
    """Warns of any weights that calibration did not reach. `fallback` says what is done instead."""
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(f"calibration never reached {names[0]}{more}; {fallback}", stacklevel=2)


def with_heavier_first_tokens(rows: torch.Tensor, call: Call) -> torch.Tensor:
    """Scales up each sequence's first row among the inputs of a causal model's linear layer.

    The first token is the attention sink. It carries massive activations that late layers must
    cancel precisely, and every other token attends to it. Its inputs point much the same way in
    every sequence, so feedback protects them at little cost. A row that is large already stays.
    """
    if not call.args or call.args[0].ndim != 3 or len(rows) < 2:
        return rows
    sequences = rows.reshape(call.args[0].shape)
    norms, most = sequences.norm(dim=2), max(1, _FIRST_TOKEN_SHARE * sequences.shape[1]) ** 0.5
    scaled = sequences.clone()
    scaled[:, 0] *= (most * norms.median() / norms[:, :1]).nan_to_num(1).clamp(1, most)
    return scaled.reshape(rows.shape)


def joined_rows(matrices: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Joins consecutive matrices until they have enough rows for an efficient product."""
    waiting: list[torch.Tensor] = []
    for matrix in matrices:
        waiting.append(matrix)
        rows = sum(map(len, waiting))
        if rows >= _JOINED_ROWS or rows * matrix.shape[1] >= SLICE_ELEMENTS:
            joined, waiting = matrix if len(waiting) == 1 else torch.cat(waiting), []
            yield joined
    if waiting:
        yield torch.cat(waiting)


def accumulate_hessian(
    inputs: Iterable[torch.Tensor], like: torch.Tensor, ranks: Ranks
) -> tuple[torch.Tensor, int]:
    """Returns the float32 sum of x^T x over the inputs of all ranks, and their number of rows.

    `like` gives the width and the device, since a rank may have no inputs.
    """
    cols, dtype = like.shape[-1], torch.float32
    count = max(1, min(_PANELS, cols // _PANEL_ROWS))
    spans = [*pairwise(cols * i // count for i in range(count + 1))]
    panels = [like.new_zeros(end, end - start, dtype=dtype) for start, end in spans]
    samples = 0
    for x in joined_rows(inputs):
        samples += len(x)
        columns = contiguous(x.T) if suits_int8(x) else x.T
        for panel, (start, end) in zip(panels, spans, strict=True):
            panel += int8_matmul(columns[:end], columns[start:end].T)
    hessian = like.new_empty(cols, cols, dtype=torch.float32)
    for start, end in spans:
        panel = ranks.all_reduce(panels.pop(0))
        hessian[:end, start:end], hessian[start:end, :end] = panel, contiguous(panel.T)
    return hessian, sum(ranks.all_gather(samples))
