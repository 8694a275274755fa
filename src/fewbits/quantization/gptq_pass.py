"""GPTQ over a whole model, in the order that its layers run.

Each sample makes two passes: through the original, and through the layers quantized so far. A
layer's weights are first moved so that, from the second's inputs, they come nearer to the first's
outputs. Then they are rounded with error feedback.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fewbits.algorithms.feedback import HessianFactor, has_feedback, quantize_with_feedback
from fewbits.algorithms.methods import stored_format
from fewbits.execution.batches import run
from fewbits.execution.capture import input_rows
from fewbits.execution.layerwise import Call, Lockstep
from fewbits.kernels.base.hardware import widest_float
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.modules.stand_ins import standing_in
from fewbits.numeric.arithmetic import PLAIN
from fewbits.quantization.packing import Packer
from fewbits.quantization.statistics import Calibration, hessian, require_finite, warn_of_missed
from fewbits.tensors.core.weights import arithmetic_of, as_weight

_CORRECTION = 0.5


@dataclass(frozen=True)
class _Inputs:
    """What one use of a weight was called with. Even passes are the original's; odd ones drift."""

    ref: ParameterRef
    place: Place
    calls: Mapping[int, Call]

    def drifted(self) -> Iterator[list[torch.Tensor]]:
        return (self._rows(index) for index in self.calls if index % 2)

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Exact and drifted rows, unless routing sent the two passes different ways."""
        for index in self.calls:
            if index % 2 and index - 1 in self.calls:
                (exact,), (drifted,) = self._rows(index - 1), self._rows(index)
                if exact.shape == drifted.shape:
                    yield exact, drifted

    def _rows(self, index: int) -> list[torch.Tensor]:
        return input_rows(self.ref, self.place, self.calls[index])

    def identity(self) -> list[tuple[int, int]] | None:
        """Equal for layers that take the very same tensors, for as long as those are alive."""
        given = [call.args[0] for call in self.calls.values() if call.args]
        is_plain = self.ref.kind == "matrix" and self.ref.role == "weights"
        is_known = is_plain and len(given) == len(self.calls)
        return [(id(x), x._version) for x in given] if is_known else None


@dataclass
class _Moments:
    """Of one input, which several layers may take."""

    identity: object
    alive: list[Call]
    hessian_factor: HessianFactor | None
    cross: torch.Tensor | None = None  # (exact inputs - drifted inputs)^T drifted inputs


class _Walk:
    def __init__(self, packer: Packer, calibration: Calibration) -> None:
        self.missed: list[str] = []
        self._packer, self._original, self._ranks = (
            packer,
            packer.original,
            packer.run_context.ranks,
        )
        self._last: _Moments | None = None
        self._batches = self._ranks.share(calibration.batches)
        self._uses: dict[nn.Module, list[tuple[ParameterRef, Place]]] = {}
        for ref in packer.chosen:
            for place in ref.places:
                self._uses.setdefault(place.module, []).append((ref, place))

    def _pending(self, module: nn.Module) -> list[tuple[ParameterRef, Place]]:
        uses = () if isinstance(module, nn.Embedding) else self._uses.get(module, ())
        return [(ref, place) for ref, place in uses if ref.name not in self._packer.done]

    def steps(self) -> Generator[ParameterRef]:
        """Yields each slot as it is done."""
        model, stops = self._original.model, {m for m in self._uses if self._pending(m)}
        passes = [partial(run, model, batch) for batch in self._batches for _ in range(2)]
        lockstep = Lockstep(self._original, passes, stops, self._ranks)

        def quantized(ref: ParameterRef, *_: object) -> torch.Tensor | None:
            weight = self._packer.done.get(ref.name) if lockstep.current % 2 else None
            if weight is None or arithmetic_of(weight).accumulate is None:
                return weight
            return as_weight(weight, weight.dtype, PLAIN)  # emulated sums would take hours

        if not stops:
            return
        with ExitStack() as stack:
            stack.enter_context(one_expert_at_a_time(model))
            stack.enter_context(standing_in(self._packer.chosen, quantized))
            for module, calls in stack.enter_context(lockstep.started()):
                if not self._pending(module):
                    self._last = None
                for ref, place in self._pending(module):
                    with ref.naming():
                        self._quantize(_Inputs(ref, place, calls))
                    stops -= {p.module for p in ref.places if not self._pending(p.module)}
                    yield ref
                if not stops:
                    return

    def _quantize(self, inputs: _Inputs) -> None:
        ref, format = inputs.ref, self._packer.formats[inputs.ref.name]
        matrix = ref.as_matrix(self._original.weight(ref))
        weight = matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if ref.parts > 1 or ref.kind == "experts":
            importance, hessian_factors = self._by_part(inputs, weight)
        else:
            moments = self._moments(inputs, weight)
            hessian_factor = moments.hessian_factor
            importance, hessian_factors = (
                hessian_factor.pivots if hessian_factor else None,
                [hessian_factor],
            )
            # Lookups in a tied embedding have been made already, from the weights as they are.
            if hessian_factor and ref.role == "weights":
                moved = hessian_factor.solve(self._pull(moments, inputs, weight))
                moved = moved.mul_(_CORRECTION).add_(weight)
                if stored_format(moved, format) == stored_format(weight, format):
                    weight = moved  # unless a scale would then need more bytes than were planned
        outer = self._packer.outer_scale(ref)
        packed = quantize_with_feedback(
            weight, format, importance, hessian_factors, ref.parts, outer
        )
        self._packer.add(ref, self._ranks.first_of(packed))

    def _by_part(
        self, inputs: _Inputs, weight: torch.Tensor
    ) -> tuple[torch.Tensor | None, Iterable[HessianFactor | None]]:
        drifted, ref = [*inputs.drifted()], inputs.ref
        importance = weight.new_zeros(weight.shape[-1], dtype=widest_float(weight.device))
        for x in (x for parts in drifted for x in parts):
            importance += x.square().sum(0)
        require_finite(self._ranks.add(importance), "it")
        return importance, (
            self._hessian_factor((each[part] for each in drifted), weight, f"{ref.name}[{part}]")
            for part in range(ref.parts)
        )

    def _hessian_factor(
        self, rows: Iterator[torch.Tensor], weight: torch.Tensor, name: str
    ) -> HessianFactor | None:
        sums, count = hessian(rows, weight, self._ranks)
        require_finite(sums.diagonal(), "it")
        hessian_factor = HessianFactor.of(sums, count)
        if hessian_factor is None:
            self.missed.append(name)
        return hessian_factor

    def _moments(self, inputs: _Inputs, weight: torch.Tensor) -> _Moments:
        identity, ref = (inputs.identity(), weight.shape[-1]), inputs.ref
        is_same = self._last and self._last.hessian_factor and self._last.identity == identity
        if all(self._ranks.gather(bool(is_same) and identity[0] is not None)) and self._last:
            return self._last
        self._last = None  # first, since it may be large
        hessian_factor = self._hessian_factor((x for (x,) in inputs.drifted()), weight, ref.name)
        moments = _Moments(identity, [*inputs.calls.values()], hessian_factor)
        self._last = None if _is_wide(weight) else moments
        return moments

    def _pull(self, moments: _Moments, inputs: _Inputs, weight: torch.Tensor) -> torch.Tensor:
        """(What the original gives, less what these weights give)^T drifted inputs."""
        if moments.cross is None:
            is_wide, (outputs, cols) = _is_wide(weight), weight.shape
            total = weight.new_zeros(
                outputs if is_wide else cols, cols, dtype=widest_float(weight.device)
            )
            for exact, drifted in inputs.pairs():
                drift = exact - drifted
                total += (drift @ weight.T if is_wide else drift).T @ drifted
            summed = self._ranks.add(total).float()
            if is_wide:
                return summed
            moments.cross = summed
        return weight @ moments.cross


def _is_wide(weight: torch.Tensor) -> bool:
    """Then sums over its outputs are quicker, and its inputs are too large to keep."""
    return weight.shape[1] > 2 * weight.shape[0]


def pack_with_feedback(packer: Packer, calibration: Calibration) -> None:
    for ref in packer.pending():
        if not (ref.is_multiplied and has_feedback(packer.formats[ref.name])):
            packer.pack(ref, "search")
    walk = _Walk(packer, calibration)
    with closing(walk.steps()) as steps:
        for _ in packer.run_context.track(packer.pending(), "Quantizing"):
            next(steps, None)
    for ref in packer.pending():
        walk.missed.append(ref.name)
        packer.pack(ref, "search")
    warn_of_missed(walk.missed, "they are quantized by search, without error feedback")
