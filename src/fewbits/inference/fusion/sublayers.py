"""The vocabulary in which a layer is described: norms, sums, choices and MLPs.

A sublayer names a layer's modules by their dotted paths, and turns them into fused steps.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from fewbits.inference.fusion.reader import Input, NotCoveredError, Reader
from fewbits.kernels.ops.steps import (
    Activation,
    Buffer,
    Elementwise,
    Linear,
    Norm,
    Operand,
    Project,
    Target,
)


class Source(NamedTuple):
    """A sublayer's input. The step that reads the buffer applies the norm, which saves a pass."""

    buffer: Buffer
    norm: Norm | None = None


class Sink(NamedTuple):
    """Where a sublayer's result goes. It is multiplied by `scale` only if it is added."""

    buffer: Buffer
    adds: bool = False
    scale: float = 1


class Sublayer:
    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        """Adds this sublayer's steps to the reader's, or raises `NotCoveredError`."""
        raise NotImplementedError

    def feed_forwards(self, reader: Reader, layer: Any) -> Iterator["FeedForward"]:
        """Yields the parts that can be fused by themselves, where the whole layer cannot be."""
        return iter(())


def project(reader: Reader, source: Source, output: Buffer, *targets: Target) -> None:
    for target in targets:
        if target.linear.inputs != source.buffer.width:
            raise NotCoveredError("a linear layer has an unusual shape")
    reader.add(Project(*source, output, targets))


def write(reader: Reader, source: Buffer, linear: Linear, sink: Sink) -> None:
    """Adds a sublayer's last linear layer."""
    if linear.outputs != sink.buffer.width:
        raise NotCoveredError("a linear layer has an unusual shape")
    target = Target(linear, epilogue="add" if sink.adds else "store", scale=sink.scale)
    project(reader, Source(source), sink.buffer, target)


def copy(reader: Reader, source: Source, sink: Sink, **options: Any) -> None:
    """Adds a step that only applies the source's norm and the sink's scale."""
    operands = Operand(source.buffer), Operand(sink.buffer)
    options = {"norm": source.norm, "scale": sink.scale, "adds": sink.adds} | options
    reader.add(Elementwise(*operands, sink.buffer.width, **options))


def stable(reader: Reader, source: Source, sink: Sink, name: str) -> Buffer:
    """Returns a buffer with the source's normed values, which writing to the sink leaves alone."""
    if source.norm is None and source.buffer != sink.buffer:
        return source.buffer
    buffer = Buffer(name, source.buffer.width)
    copy(reader, source, Sink(buffer))
    return buffer


@dataclass(frozen=True)
class Normed(Sublayer):
    """Applies a norm before a sublayer, after it, or both."""

    inner: Sublayer
    before: str | None = None
    after: str | None = None

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        if self.before:
            assert source.norm is None
            source = Source(source.buffer, reader.norm(layer, self.before))
        if not self.after:
            return self.inner.emit(reader, layer, source, sink)
        result = Buffer(self.after, sink.buffer.width)
        self.inner.emit(reader, layer, source, Sink(result))
        return copy(reader, Source(result, reader.norm(layer, self.after)), sink)

    def feed_forwards(self, reader: Reader, layer: Any) -> Iterator["FeedForward"]:
        return self.inner.feed_forwards(reader, layer)


@dataclass(frozen=True)
class PostNorm(Sublayer):
    """Norms the residual stream itself."""

    path: str

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        copy(reader, Source(sink.buffer, reader.norm(layer, self.path)), Sink(sink.buffer))


@dataclass(frozen=True)
class Scale(Sublayer):
    """Multiplies the residual stream by a tensor of one value."""

    path: str

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        scale = reader.floats(reader.get(layer, self.path))
        copy(reader, Source(sink.buffer), Sink(sink.buffer), learned_scale=scale)


class Series(Sublayer):
    """Runs sublayers in turn, each of which adds its result to the residual stream."""

    def __init__(self, *members: Sublayer) -> None:
        self.members = members

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        for member in self.members:
            member.emit(reader, layer, source, sink)

    def feed_forwards(self, reader: Reader, layer: Any) -> Iterator["FeedForward"]:
        return (each for member in self.members for each in member.feed_forwards(reader, layer))


class Parallel(Series):
    """Gives several sublayers the same input, and sums their results."""

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        source = Source(stable(reader, source, sink, "shared input"))
        for member in self.members:
            member.emit(reader, layer, source, sink)
            sink = sink._replace(adds=True)


@dataclass(frozen=True)
class If(Sublayer):
    """Picks a sublayer by whether the layer has an attribute that is neither None nor false."""

    path: str
    then: Sublayer
    otherwise: Sublayer = Series()  # noqa: RUF009

    def _chosen(self, reader: Reader, layer: Any) -> Sublayer:
        return self.then if reader.get(layer, self.path, None) else self.otherwise

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        self._chosen(reader, layer).emit(reader, layer, source, sink)

    def feed_forwards(self, reader: Reader, layer: Any) -> Iterator["FeedForward"]:
        return self._chosen(reader, layer).feed_forwards(reader, layer)


@dataclass(frozen=True)
class Unfused(Sublayer):
    """Stands for a sublayer that only transformers' code can run."""

    name: str

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        raise NotCoveredError(f"{self.name} has no fused step")


@dataclass(frozen=True)
class FeedForward(Sublayer):
    """A sublayer that treats each token by itself. Its other paths start at its module's."""

    path: str = "mlp"
    _: KW_ONLY
    returns: Callable[[Any], Any] | None = None  # makes the module's return value from its result

    def feed_forwards(self, reader: Reader, layer: Any) -> Iterator["FeedForward"]:
        if self.path.isidentifier():
            yield self


@dataclass(frozen=True)
class Mlp(FeedForward):
    """down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x)).

    A gate with the same path as `up` is the first half of that layer's outputs.
    """

    gate: str | None = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    activation: str | None = "act_fn"  # None for a SiLU that is no module

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        module = reader.get(layer, self.path)
        up, down = reader.linear(module, self.up), reader.linear(module, self.down)
        f: Activation = reader.activation(module, self.activation) if self.activation else "silu"
        inner = Buffer("inner", down.inputs)
        if up.outputs != inner.width * (2 if self.gate == self.up else 1):
            raise NotCoveredError("a linear layer has an unusual shape")
        if self.gate is None:
            project(reader, source, inner, Target(up, activation=f))
        elif self.gate == self.up:
            both = Buffer("gate and up", up.outputs)
            project(reader, source, both, Target(up))
            gate, factor, size = Operand(both), Operand(both, inner.width), inner.width
            reader.add(Elementwise(gate, Operand(inner), size, activation=f, factor=factor))
        else:
            gated = Target(reader.linear(module, self.gate)), Target(up, 0, "gate", f)
            project(reader, source, inner, *gated)
        write(reader, inner, down, sink)


@dataclass(frozen=True)
class GatedInput(Sublayer):
    """down(activation(gate(x)) * an argument of the layer), as for per-layer embeddings."""

    argument: str
    gate: str
    down: str
    activation: str

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        gate = reader.linear(layer, self.gate)
        size, f = gate.outputs, reader.activation(layer, self.activation)
        inner, given = Buffer("inner", size), Buffer((self.argument, reader.index), size)
        reader.steps.inputs[given] = Input(reader.index, itemgetter(self.argument))
        project(reader, source, inner, Target(gate, activation=f))
        reader.add(Elementwise(Operand(inner), Operand(inner), size, factor=Operand(given)))
        write(reader, inner, reader.linear(layer, self.down), sink)
