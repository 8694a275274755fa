"""The vocabulary in which a layer is described: norms, sums, choices and MLPs.

A sublayer names a layer's modules by their dotted paths, and turns them into fused steps.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from fewbits.inference.fusion.reader import AnyLinear, Composite, Input, NotCoveredError, Reader
from fewbits.modules.parameters import is_plain_embedding
from fewbits.runtime.steps import (
    Activation,
    Buffer,
    Elementwise,
    Host,
    Linear,
    Lookup,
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


def project(reader: Reader, source: Source, output: Buffer, *targets: Target[AnyLinear]) -> None:
    if any(target.linear.inputs != source.buffer.width for target in targets):
        raise NotCoveredError("a linear layer has an unusual shape")
    packed = [Target(x, *rest) for x, *rest in targets if isinstance(x, Linear)]  # type: ignore[arg-type]
    if len(packed) == len(targets):
        reader.add(Project(*source, output, tuple(packed)))
        return
    if len(targets) == 1 and targets[0][2:4] == ("store", "none"):
        (linear, column, *_), x = targets[0], stable(reader, source, Sink(output), "product input")
        assert isinstance(linear, Composite)
        if linear.base:
            reader.add(Project(x, None, output, (Target(linear.base, column),)))
        reader.steps.main += linear.steps(x, Operand(output, column))
        return
    # The products are completed in a buffer of their own, and then written as the targets say.
    products = Buffer("products", sum(target.linear.outputs for target in targets))
    x, column, bases, rest = stable(reader, source, Sink(products), "product input"), 0, [], []
    for linear, to, epilogue, f, scale in targets:
        y, out, size = Operand(products, column), Operand(output, to), linear.outputs
        if base := linear.base if isinstance(linear, Composite) else linear:
            bases.append(Target(base, column))
        rest += linear.steps(x, y) if isinstance(linear, Composite) else []
        if epilogue == "gate":
            rest.append(Elementwise(out, out, size, activation=f, factor=y))
        elif epilogue == "add":
            rest.append(Elementwise(y, out, size, activation=f, scale=scale, adds=True))
        else:
            rest.append(Elementwise(y, out, size, activation=f))
        column += size
    reader.steps.main += [Project(x, None, products, tuple(bases))] * bool(bases) + rest


def write(reader: Reader, source: Buffer, linear: AnyLinear, sink: Sink) -> None:
    """Adds a sublayer's last linear layer."""
    if linear.outputs != sink.buffer.width:
        raise NotCoveredError("a linear layer has an unusual shape")
    target = Target(linear, epilogue="add" if sink.adds else "store", scale=sink.scale)
    project(reader, Source(source), sink.buffer, target)


def in_torch(
    reader: Reader, module: Any, reason: str, source: Source, sink: Sink, is_stateful: bool = False
) -> None:
    """Adds a host step, which calls a module that has no kernel."""
    result = Buffer("host result", sink.buffer.width)
    x = stable(reader, source, Sink(result), "host input")
    host = reader.host(module, reason, is_stateful)
    reader.add(Host(host, x, Operand(result), result.width, is_stateful))
    copy(reader, Source(result), sink)


def look_up(reader: Reader, module: Any, output: Buffer, period: int | None = None) -> None:
    """Adds an embedding layer, of the tokens or else of their positions."""
    try:
        reader.require_stock(module)
        if not is_plain_embedding(module) or module.max_norm is not None:
            raise NotCoveredError(f"a {type(module).__name__} replaces the embeddings")
        weight, scale = module.weight, reader.floats(reader.get(module, "embed_scale", None))
        is_packed = reader.storage.plan(weight, False)
        table = reader.packed(weight, None, False).weight if is_packed else reader.floats(weight)
        reader.add(Lookup(table, output, period))
        if scale is not None:
            copy(reader, Source(output), Sink(output), learned_scale=scale)
    except NotCoveredError as error:
        if period:
            raise
        reader.add(Host(reader.host(module, str(error)), None, Operand(output), output.width))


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
        if self.before and type(reader.get(layer, self.before)) is not nn.Identity:
            assert source.norm is None
            source = Source(source.buffer, reader.norm(layer, self.before))
        if not self.after:
            return self.inner.emit(reader, layer, source, sink)
        result = Buffer(self.after, sink.buffer.width)
        self.inner.emit(reader, layer, source, Sink(result))
        return copy(reader, Source(result, reader.norm(layer, self.after)), sink)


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

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        chosen = self.then if reader.get(layer, self.path, None) else self.otherwise
        chosen.emit(reader, layer, source, sink)


class ByType(Sublayer):
    """Picks a sublayer by the config's type of the layer."""

    def __init__(self, **choices: Sublayer) -> None:
        self.choices = choices

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        kind = reader.layer_type(reader.index)
        self.choices.get(kind, Unfused(f"a {kind} layer")).emit(reader, layer, source, sink)


@dataclass(frozen=True)
class Unfused(Sublayer):
    """A sublayer that only transformers' code can run, which then runs its whole layer."""

    name: str

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        raise NotCoveredError(f"{self.name} has no fused step")


@dataclass(frozen=True)
class Child(Sublayer):
    """A sublayer that is one module, which torch runs if it has no kernel.

    Its other paths start at that module. With an empty path, it is a part of the layer itself.
    """

    path: str = "mlp"
    is_stateful = False

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        module, count = reader.get(layer, self.path), len(reader.steps.main)
        try:
            self.emit_module(reader, module, source, sink)
            if self.path:
                reader.require_stock(module)
        except NotCoveredError as error:
            if not self.path or (self.is_stateful and not reader.is_decoder):
                raise
            del reader.steps.main[count:]
            in_torch(reader, module, str(error), source, sink, self.is_stateful)

    def emit_module(self, reader: Reader, module: Any, source: Source, sink: Sink) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Mlp(Child):
    """down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x)).

    A gate with the same path as `up` is the first half of that layer's outputs.
    """

    gate: str | None = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    activation: str | None = "act_fn"  # None for a SiLU that is no module

    def emit_module(self, reader: Reader, module: Any, source: Source, sink: Sink) -> None:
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
        inner = Buffer("inner", size)
        given = Operand(_layer_inputs(reader, size), reader.index * size)
        reader.steps.inputs.append(Input(reader.index, self.argument, given))
        project(reader, source, inner, Target(gate, activation=f))
        reader.add(Elementwise(Operand(inner), Operand(inner), size, factor=given))
        write(reader, inner, reader.linear(layer, self.down), sink)


def _layer_inputs(reader: Reader, size: int) -> Buffer:
    return Buffer("layer inputs", reader.config.num_hidden_layers * size)


class LayerEmbeddings(Sublayer):
    """Makes each layer's `GatedInput` from the tokens and their embeddings, as Gemma 4 does."""

    def emit(self, reader: Reader, layer: Any, source: Source, sink: Sink) -> None:
        size = reader.get(layer, "hidden_size_per_layer_input")
        inputs, count = _layer_inputs(reader, size), reader.config.num_hidden_layers
        own = Buffer("own inputs", inputs.width)
        norm = reader.norm(layer, "per_layer_projection_norm")
        projection = reader.linear(layer, "per_layer_model_projection")
        write(reader, source.buffer, projection, Sink(inputs))
        scale = reader.get(layer, "per_layer_model_projection_scale")
        copy(reader, Source(inputs), Sink(inputs), scale=scale)
        pieces, scale = Operand(inputs, 0, size), reader.get(layer, "per_layer_input_scale")
        reader.add(Elementwise(pieces, pieces, size, count, norm, scale=scale))
        look_up(reader, reader.get(layer, "embed_tokens_per_layer"), own)
        copy(reader, Source(own), Sink(inputs, True, scale))
