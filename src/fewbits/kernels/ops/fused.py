"""Hands fused steps to the C++ core, which then runs all of them in one call."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fewbits.kernels import _core
from fewbits.kernels.cpu import Array, CpuBackend, array_of
from fewbits.kernels.ops.steps import (
    Attend,
    Buffer,
    Context,
    Dense,
    Elementwise,
    Experts,
    Linear,
    Norm,
    Operand,
    Project,
    Rotary,
    Step,
)

CacheLayer = _core.CacheLayer


class Program:
    """Steps that are ready to run. It reads plain parameters in place, and so sees them change.

    given: the buffers that the caller passes to `run`, as inputs or for results.
    """

    def __init__(self, backend: CpuBackend, steps: Iterable[Step], given: Sequence[Buffer]) -> None:
        self.layers: dict[Hashable, Attend] = {}  # a step that uses each cache layer
        self.contexts: dict[Hashable, Attend] = {}  # the first step that uses each context
        self._core = _core.Program(backend.kernels)
        self._buffers = {buffer: self._core.add_buffer(buffer.width) for buffer in given}
        self._weights: list[Any] = []  # The core does not keep them alive.
        for step in steps:
            match step:
                case Project():
                    self._project(step)
                case Dense(source, output, weight, bias):
                    buffers = self._buffer(source), self._buffer(output)
                    self._core.dense(*buffers, _floats(weight), _floats(bias))
                case Elementwise():
                    self._elementwise(step)
                case Attend():
                    self._attend(step)
                case Experts():
                    self._experts(step)

    def run(
        self,
        sequences: int,
        tokens: int,
        arrays: Sequence[torch.Tensor],
        layers: Sequence[CacheLayer] = (),
        contexts: Sequence[Context] = (),
        first_sequence: int = 0,
        first_layers: Sequence[int] = (),
    ) -> None:
        """Runs every step. The lists are in the order of `given`, `layers` and `contexts`.

        An array that receives results must be contiguous.

        first_layers: makes it a pass of tokens that are kept apart, as `csrc/steps.h` describes.
        """
        lent: list[Any] = [*map(array_of, arrays)]
        described = [*map(_context, contexts)]
        threads = torch.get_num_threads()
        batch = sequences, tokens, first_sequence
        self._core.run(*batch, lent, layers, described, threads, first_layers)

    def run_rows(self, rows: int, x: torch.Tensor, result: torch.Tensor) -> None:
        """Does what `run` does, in less time, for steps with one input and no attention."""
        arrays = to_dlpack(x.contiguous()), to_dlpack(result)
        self._core.run(1, rows, 0, arrays, (), (), torch.get_num_threads())

    def _buffer(self, buffer: Buffer) -> int:
        if buffer not in self._buffers:
            self._buffers[buffer] = self._core.add_buffer(buffer.width)
        return self._buffers[buffer]

    def _operand(self, operand: Operand | None) -> Any:
        return operand and (self._buffer(operand.buffer), operand.column, operand.stride)

    def _weight(self, linear: Linear) -> tuple[Any, Array]:
        self._weights.append(linear.weight.native.handle)
        return self._weights[-1], _floats(linear.bias)

    def _project(self, step: Project) -> None:
        def kind(linear: Linear) -> tuple[Any, ...]:
            return (
                linear.int8_options,
                linear.weight.format,
                *map(id, linear.weight.transform or ()),
            )

        # Layers that are stored alike share one step, and so one quantization of their input.
        for (options, *_), alike in groupby(step.targets, lambda target: kind(target.linear)):
            targets = [
                (*self._weight(linear), column, _core.Epilogue[how], _core.Activation[f], scale)
                for linear, column, how, f, scale in alike
            ]
            buffers = self._buffer(step.source), self._buffer(step.output)
            self._core.project(*buffers, _norm(step.norm), targets, options)

    def _elementwise(self, step: Elementwise) -> None:
        self._core.elementwise(
            self._operand(step.x),
            self._operand(step.factor),
            self._operand(step.out),
            step.pieces,
            step.size,
            step.x.buffer.width == 1,
            _norm(step.norm),
            _core.Activation[step.activation],
            step.scale,
            _floats(step.learned_scale),
            step.adds,
        )

    def _attend(self, step: Attend) -> None:
        self.layers.setdefault(step.layer, step)
        self.contexts.setdefault(step.context, step)
        self._core.attention(
            self._operand(step.queries),
            self._operand(step.keys),
            self._operand(step.values),
            -1 if step.output is None else self._buffer(step.output),
            [*self.layers].index(step.layer),
            [*self.contexts].index(step.context),
            step.heads.queries if step.queries else 0,
            step.heads.keys,
            step.heads.dims,
            step.scale,
            _norm(step.norms[0]),
            _norm(step.norms[1]),
            _norm(step.norms[2]),
            step.is_rotary,
            step.is_causal,
            step.window or 2**62,
            step.soft_cap or 0,
            _floats(step.sinks),
        )

    def _experts(self, step: Experts) -> None:
        given = (_floats(v) if isinstance(v, torch.Tensor) else v for v in step.routing[2:])
        routing: Any = step.routing.top_k, _core.Scores[step.routing.scores], *given
        self._core.experts(
            self._buffer(step.source),
            self._buffer(step.logits),
            self._buffer(step.output),
            routing,
            (*self._weight(step.gate_up), step.gate_up.int8_options),
            (*self._weight(step.down), step.down.int8_options),
            _core.Activation[step.activation],
            step.limit,
            step.alpha,
            step.adds,
        )


def _floats(parameter: torch.Tensor | None) -> Array:
    return None if parameter is None else array_of(parameter.detach())


def _norm(norm: Norm | None) -> Any:
    return norm and (norm.is_centered, _floats(norm.weight), _floats(norm.bias), *norm[3:])


def _strided(x: torch.Tensor | None) -> Array:
    """Exports a tensor without copying the axes along which it is broadcast."""
    return None if x is None else to_dlpack(x if x.stride(-1) == 1 else x.contiguous())


def _context(context: Context) -> Any:
    lengths, mask, is_mask_complete, bias, rotary = context
    table = rotary and (_strided(rotary.cos), _strided(rotary.sin), rotary.pairs)
    return lengths, _strided(mask), is_mask_complete, _strided(bias), table


def rotary_table(positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> Rotary:
    """Returns the rotary embedding of int64 positions, which are [sequences or 1, tokens]."""
    shape = *positions.shape, len(frequencies)
    cos, sin = frequencies.new_empty(shape), frequencies.new_empty(shape)
    _core.rotary_table(
        array_of(positions), array_of(frequencies), scale, array_of(cos), array_of(sin)
    )
    return Rotary(cos, sin, shape[-1])
