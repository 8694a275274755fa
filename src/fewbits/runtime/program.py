"""Runs steps in the C++ core. Each stretch between two host steps takes one call."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fewbits.kernels import _core
from fewbits.runtime.batch import Batch
from fewbits.runtime.steps import (
    Array,
    Attend,
    Buffer,
    Convolve,
    Dense,
    Elementwise,
    Experts,
    Host,
    Linear,
    Operand,
    PlaceImages,
    Project,
    ProjectHeads,
    PythonStep,
    Scan,
    Step,
    Weight,
)

_CACHE_LINE = 64


class Core(NamedTuple):
    """The kernels of one instruction set, as the device on which a graph runs."""

    kernels: _core.Kernels
    threads: Callable[[], int]

    def compile(self, steps: Iterable[Step], given: Sequence[Buffer]) -> "Program":
        return Program(self, steps, given)

    def empty(self, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        """NumPy aligns to 16 bytes, so that every load of a wide vector would cross two lines."""
        kind = np.dtype(dtype or "float32")
        memory = np.empty(prod(shape) * kind.itemsize + _CACHE_LINE, np.uint8)
        start = -memory.__array_interface__["data"][0] % _CACHE_LINE
        return np.ndarray(shape, kind, memory, start)

    def page(self, format: Any, codes: Array, scales: Array) -> _core.Page:
        return _core.Page(format.native, codes, scales)

    def numpy(self, values: Array) -> Array:
        return values


class Program:
    """Steps that are ready to run. It reads plain parameters in place, and so sees them change.

    given: the buffers that the caller passes to `run`, as inputs or for results.
    """

    def __init__(self, core: Core, steps: Iterable[Step], given: Sequence[Buffer]) -> None:
        self._core, self._native, self._steps = core, _core.Program(core.kernels), [*steps]
        self._layers: dict[Hashable, int] = {}
        self._contexts: dict[Hashable, int] = {}
        self._recurrent: dict[Hashable, int] = {}
        self._buffers: dict[Buffer, int] = {}
        # The steps that Python runs, each after so many of the core's.
        self._breaks: list[tuple[int, PythonStep]] = []
        for buffer in given:
            self._buffer(buffer)
        for step in self._steps:
            getattr(self, f"_add_{type(step).__name__.lower()}")(step)
        # The core's own buffers last for one call, so those that span two are made here.
        is_one_call = all(count in (0, len(self._native)) for count, _ in self._breaks)
        used = [self._buffers[buffer] for _, step in self._breaks for buffer in _buffers_of(step)]
        shared = max(used, default=-1) + 1 if is_one_call else len(self._buffers)
        self._widths = [buffer.width for buffer in self._buffers][len(given) : shared]

    def run(self, arrays: Sequence[Array], batch: Batch) -> None:
        """Runs every step. The arrays are contiguous, in the order of `given`."""
        threads = self._core.threads()
        if self._widths:
            rows = sum(span.tokens for span in batch.spans)
            arrays = [*arrays, *(self._core.empty((rows, width)) for width in self._widths)]
        places = [batch.places[layer] for layer in self._layers]
        contexts: list[Any] = [batch.contexts[context] for context in self._contexts]
        tables = batch.tables if places else ()
        recurrences: list[Any] = [
            (*([x[layer] for layer in self._recurrent if x] for x in each[:2]), *each[2:])
            for each in (batch.recurrences if self._recurrent else ())
        ]
        layout = batch.spans, tables, places, contexts, recurrences
        common = arrays, *layout, batch.is_invariant, threads
        done = 0
        for count, step in self._breaks:
            if isinstance(step, PlaceImages) and not batch.images:
                continue
            if done < count:
                self._native.run(done, done := count, *common)
            self._run_in_python(step, arrays, batch, threads)
        if done < len(self._native):
            self._native.run(done, len(self._native), *common)

    def _run_in_python(
        self, step: PythonStep, arrays: Sequence[Array], batch: Batch, threads: int
    ) -> None:
        def rows(buffer: Buffer) -> Array:
            return arrays[self._buffers[buffer]].reshape(-1, buffer.width)

        if isinstance(step, Host):
            assert batch.run_host is not None
            out = rows(step.out.buffer)[:, step.out.column : step.out.column + step.size]
            batch.run_host(step, rows(step.source) if step.source else batch.tokens, out)
            return
        if isinstance(step, PlaceImages):
            out = rows(step.output)
            for where, levels in batch.images:
                out[where] = levels[step.level] + (out[where] if step.level else 0)
            return
        index = batch.positions // step.period if step.period else batch.tokens
        if isinstance(step.table, Weight):
            assert step.table.tiled is not None
            step.table.tiled.look_up(index, rows(step.output), threads)
        else:
            np.asarray(step.table).take(index, 0, rows(step.output))

    def _buffer(self, buffer: Buffer) -> int:
        if buffer not in self._buffers:
            self._buffers[buffer] = self._native.add_buffer(buffer.width)
        return self._buffers[buffer]

    def _operand(self, operand: Operand | None) -> Any:
        return operand and (self._buffer(operand.buffer), operand.column, operand.stride)

    def _add_host(self, step: PythonStep) -> None:
        self._breaks.append((len(self._native), step))
        for buffer in _buffers_of(step):
            self._buffer(buffer)

    _add_lookup = _add_placeimages = _add_host

    def _add_project(self, step: Project) -> None:
        def kind(linear: Linear) -> tuple[Any, Any]:
            return linear.int8_options, linear.weight.kind

        # Layers that are stored alike share one step, and so one quantization of their input.
        for (options, _), alike in groupby(step.targets, lambda target: kind(target.linear)):
            targets: list[Any] = [
                (x.weight.tiled, x.bias, column, _core.Epilogue[how], _core.Activation[f], scale)
                for x, column, how, f, scale in alike
            ]
            buffers = self._buffer(step.source), self._buffer(step.output)
            self._native.project(*buffers, step.norm, targets, options)

    def _add_projectheads(self, step: ProjectHeads) -> None:
        operands = self._operand(step.x), self._operand(step.out)
        self._native.project_heads(*operands, step.heads, _stack(step.stack))

    def _add_dense(self, step: Dense) -> None:
        self._native.dense(self._buffer(step.source), self._operand(step.out), *step[2:])

    def _add_elementwise(self, step: Elementwise) -> None:
        self._native.elementwise(
            self._operand(step.x),
            self._operand(step.factor),
            self._operand(step.out),
            step.pieces,
            step.size,
            step.x.buffer.width == 1,
            step.norm,
            _core.Activation[step.activation],
            step.scale,
            step.learned_scale,
            step.adds,
        )

    def _add_attend(self, step: Attend) -> None:
        self._native.attend(
            self._operand(step.queries),
            self._operand(step.keys),
            self._operand(step.values),
            -1 if step.output is None else self._buffer(step.output),
            self._layers.setdefault(step.layer, len(self._layers)),
            self._contexts.setdefault(step.context, len(self._contexts)),
            step.heads.queries if step.queries else 0,
            step.heads.keys,
            step.heads.dims,
            step.scale,
            *step.norms,
            step.is_rotary,
            step.is_causal,
            step.window or 2**62,
            step.soft_cap or 0,
            step.sinks,
            _core.Pairing[step.pairing],
            step.first_key,
        )

    def _add_convolve(self, step: Convolve) -> None:
        self._native.convolve(
            self._operand(step.x),
            self._operand(step.out),
            self._recurrent.setdefault(step.layer, len(self._recurrent)),
            step.weight,
            step.bias,
            _core.Activation[step.activation],
        )

    def _add_scan(self, step: Scan) -> None:
        operands: Any = map(self._operand, step[:5])
        layer = self._recurrent.setdefault(step.layer, len(self._recurrent))
        arguments: Any = *operands, self._buffer(step.output), layer, *step[7:]
        self._native.scan(*arguments)

    def _add_experts(self, step: Experts) -> None:
        routing: Any = step.routing.top_k, _core.Scores[step.routing.scores], *step.routing[2:]
        self._native.experts(
            self._buffer(step.source),
            self._buffer(step.logits),
            self._buffer(step.output),
            routing,
            _stack(step.gate_up),
            _stack(step.down),
            _core.Activation[step.activation],
            step.limit,
            step.alpha,
            step.adds,
            step.gate_up.outputs > step.down.inputs,
        )


def _stack(stack: Linear) -> Any:
    return stack.weight.tiled, stack.bias, stack.int8_options


def _buffers_of(step: PythonStep) -> list[Buffer]:
    if not isinstance(step, Host):
        return [step.output]
    return [step.out.buffer, *filter(None, [step.source])]
