"""Statistics of each layer's inputs over the calibration data: importance and Hessians."""

import random
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import accumulate, pairwise

import torch

from fewbits.algorithms.hessians import SLICE_ELEMENTS
from fewbits.algorithms.int8_products import int8_matmul, suits_int8
from fewbits.errors import InputError
from fewbits.execution.batches import bare_ids, chunks, run, subsample, token_count
from fewbits.execution.capture import before_each_call, input_rows
from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import Call, run_passes
from fewbits.execution.multimodal import by_kind
from fewbits.execution.run_context import RunContext, Tensors, digest
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.numeric.choices import EFFORTS, Effort
from fewbits.tensors import contiguous

# A Hessian is symmetric, so only its lower triangle is summed, in up to so many panels of at
# least so many rows. That nearly halves the work and the memory for a wide layer.
_PANELS, _PANEL_ROWS = 8, 384
# Each product is followed by a pass over the whole sum, so short batches are joined first.
_JOINED_ROWS = 768
_FIRST_TOKEN_SHARE = 1 / 8  # In a Hessian, a first token counts as this share of its sequence.


class Calibration:
    """Calibration batches for a model, which must be the same on every rank."""

    def __init__(
        self,
        original: FloatModel,
        batches: list[object],
        run_context: RunContext,
        effort: Effort = EFFORTS["normal"],
    ) -> None:
        if not batches:
            raise InputError("calibration is empty")
        self.digest = digest(*batches, repr(effort))
        run_context.ranks.require_same(lambda: self.digest, "calibration inputs")
        self.original, self.batches, self.effort = original, batches, effort
        self.run_context = run_context.keyed_by(self.digest)
        self.results: dict[str, Tensors] = {}  # of the steps that several stages use

    def thinned(self, tokens: int) -> "Calibration":
        """Returns all the images, with about so many tokens of the text."""
        text, images = by_kind(self.batches)
        return Calibration(self.original, subsample(text, tokens, 0) + images, self.run_context)

    def divided(self) -> tuple[list[object], list[object]]:
        """Returns the batches that GPTQ pairs, and the text that is beyond the effort's share."""
        text = [index for index, batch in enumerate(self.batches) if bare_ids([batch])]
        random.Random(0).shuffle(text)  # A file's first pages are not like all the rest.
        counts = accumulate(token_count(self.batches[index]) for index in text)
        beyond = set(text[max(1, bisect_right([*counts], self.effort.paired_tokens)) :])
        paired = [batch for index, batch in enumerate(self.batches) if index not in beyond]
        return paired, [self.batches[index] for index in sorted(beyond)]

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

        def add(ref: ParameterRef, place: Place, call: Call) -> None:
            for rows in input_rows(ref, place, call):
                if len(rows):
                    sums[ref.name] = sums.get(ref.name, 0) + rows.square().sum(0).cpu().double()

        with ExitStack() as hooks, one_expert_at_a_time(original.model):
            for ref in (ref for ref in original.parameter_refs if ref.role == "weights"):
                for place in ref.places:
                    hooks.enter_context(before_each_call(ref, place, add))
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
    usual = norms.median(1, keepdim=True).values
    scaled[:, 0] *= (most * usual / norms[:, :1]).nan_to_num(1).clamp(1, most)
    return scaled.reshape(rows.shape)


def _are_enough(matrices: list[torch.Tensor]) -> bool:
    """Tells whether these matrices together have enough rows for an efficient product."""
    rows = sum(map(len, matrices))
    return rows >= _JOINED_ROWS or rows * matrices[0].shape[1] >= SLICE_ELEMENTS


def _joined(waiting: list[torch.Tensor]) -> torch.Tensor:
    """Concatenates the matrices, and empties their list."""
    joined = waiting[0] if len(waiting) == 1 else torch.cat(waiting)
    waiting.clear()
    return joined


def joined_pairs(
    pairs: Iterable[tuple[torch.Tensor, torch.Tensor]],
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Joins consecutive pairs of matrices until they have enough rows for an efficient product."""
    firsts, seconds = list[torch.Tensor](), list[torch.Tensor]()
    for first, second in pairs:
        firsts.append(first)
        seconds.append(second)
        if _are_enough(seconds):
            yield _joined(firsts), _joined(seconds)
    if seconds:
        yield _joined(firsts), _joined(seconds)


class HessianSum:
    """The float32 sum of x^T x over some inputs.

    `like` gives the width and the device, since a rank may have no inputs.
    """

    def __init__(self, like: torch.Tensor) -> None:
        cols, self.rows = like.shape[-1], 0
        count = max(1, min(_PANELS, cols // _PANEL_ROWS))
        self._spans = [*pairwise(cols * i // count for i in range(count + 1))]
        self._panels = [like.new_zeros(b, b - a, dtype=torch.float32) for a, b in self._spans]
        self._waiting: list[torch.Tensor] = []

    def add(self, x: torch.Tensor) -> None:
        self.rows += len(x)
        self._waiting.append(x)
        if _are_enough(self._waiting):
            self._multiply()

    def _multiply(self) -> None:
        x = _joined(self._waiting)
        columns = contiguous(x.T) if suits_int8(x) else x.T
        for panel, (start, end) in zip(self._panels, self._spans, strict=True):
            panel += int8_matmul(columns[:end], columns[start:end].T)

    def finish(self, inputs: Iterable[torch.Tensor], ranks: Ranks) -> tuple[torch.Tensor, int]:
        """Adds the last inputs, and returns the sum over all ranks and its number of rows."""
        for x in inputs:
            self.add(x)
        if self._waiting:
            self._multiply()
        hessian = self._panels[0].new_empty([self._spans[-1][1]] * 2)
        for start, end in self._spans:
            panel = ranks.all_reduce(self._panels.pop(0))
            hessian[:end, start:end], hessian[start:end, :end] = panel, contiguous(panel.T)
        return hessian, sum(ranks.all_gather(self.rows))


def accumulate_hessian(
    inputs: Iterable[torch.Tensor], like: torch.Tensor, ranks: Ranks
) -> tuple[torch.Tensor, int]:
    """Returns the Hessian of inputs that are all at hand, and their number of rows."""
    return HessianSum(like).finish(inputs, ranks)
