"""The descriptions of recurrent sublayers: a short convolution, a delta net and Mamba-2."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from fewbits.inference.fusion.reader import NotCoveredError, Reader
from fewbits.inference.fusion.sublayers import Child, Sink, Source, project, stable, write
from fewbits.runtime.steps import (
    HEAD_STEP,
    Activation,
    Buffer,
    Convolve,
    Elementwise,
    Norm,
    Operand,
    Scan,
    Target,
)
from fewbits.tensors.core.tensor import Tensor

IS_REAL = Buffer("is real", 1)  # 0 for a row of padding, and otherwise 1


class StateKey(NamedTuple):
    """Names one of a layer's two states."""

    layer: int
    is_convolution: bool
    is_transposed: bool  # whether transformers' cache has its last two axes the other way round


def _without_padding(reader: Reader, source: Source, sink: Sink) -> Source:
    """Zeroes the rows of padding, as transformers does."""
    if not reader.has_padding:
        return source
    x, out = stable(reader, source, sink, "mixer input"), Buffer("mixer input", source.buffer.width)
    reader.add(Elementwise(Operand(IS_REAL), Operand(out), x.width, factor=Operand(x)))
    return Source(out)


def _convolve(reader: Reader, convolution: Any, x: Operand, activation: Activation) -> Buffer:
    weight = reader.get(convolution, "weight")
    if len(weight) % HEAD_STEP:
        raise NotCoveredError(f"a convolution of {len(weight)} channels has no kernel")
    taps = reader.floats(weight.dequantize() if isinstance(weight, Tensor) else weight)
    assert taps is not None
    out, bias = Buffer("convolved", len(weight)), reader.floats(reader.get(convolution, "bias"))
    key = StateKey(reader.index, True, True)
    reader.add(Convolve(x, Operand(out), key, taps[:, 0], bias, activation))
    return out


def _require_kernel(reader: Reader, module: Any, value_dims: int) -> None:
    if value_dims % HEAD_STEP:
        raise NotCoveredError(f"recurrent heads of {value_dims} dimensions have no kernel")
    if (name := reader.get(module, "activation")) not in ("silu", "swish"):
        raise NotCoveredError(f"a recurrent layer with {name} has no kernel")


def _gated_norm(reader: Reader, module: Any) -> Norm:
    """Its weight is never stored less one, even where those of the other norms are."""
    weight = reader.floats(reader.get(module, "norm.weight"))
    return Norm(False, weight, None, reader.get(module, "norm.variance_epsilon"))


@dataclass(frozen=True)
class _Mixer(Child):
    is_stateful = True

    def emit_module(self, reader: Reader, module: Any, source: Source, sink: Sink) -> None:
        reader.require_in_place(module)
        mixed = self._mix(reader, module, _without_padding(reader, source, sink))
        write(reader, mixed, reader.linear(module, "out_proj"), sink)

    def _mix(self, reader: Reader, module: Any, source: Source) -> Buffer:
        raise NotImplementedError


class ShortConvolution(_Mixer):
    """LFM2's: a convolution between two gates."""

    def _mix(self, reader: Reader, module: Any, source: Source) -> Buffer:
        linear = reader.linear(module, "in_proj")
        project(reader, source, three := Buffer("mixer parts", linear.outputs), Target(linear))
        size = linear.outputs // 3
        before, after, x = (Operand(three, i * size) for i in range(3))
        reader.add(Elementwise(x, x, size, factor=before))
        out = _convolve(reader, reader.get(module, "conv"), x, "none")
        reader.add(Elementwise(Operand(out), Operand(out), size, factor=after))
        return out


class DeltaNet(_Mixer):
    """The gated delta net of Qwen3-Next and Qwen3.5."""

    def _mix(self, reader: Reader, module: Any, source: Source) -> Buffer:
        names = "num_v_heads", "num_k_heads", "head_k_dim", "head_v_dim"
        heads, key_heads, key_dims, dims = sizes = [reader.get(module, name) for name in names]
        _require_kernel(reader, module, dims)
        keys, values = key_heads * key_dims, heads * dims
        wide, narrow = Buffer("mixer parts", 2 * (keys + values)), Buffer("gates", 2 * heads)
        project_parts = partial(self._project, reader, module, source, key_heads)
        project_parts(wide, {"qkv": (keys, keys, values), "z": (values,)})
        project_parts(narrow, {"b": (heads,), "a": (heads,)})
        x = _convolve(reader, reader.get(module, "conv1d"), Operand(wide), "silu")
        out, gates = Buffer("mixed", values), Operand(wide, x.width, dims)
        operands = (
            *(Operand(x, column, key_dims) for column in (0, keys)),
            Operand(x, 2 * keys, dims),
            *(Operand(narrow, column, 1) for column in (heads, 0)),
        )
        rates = [reader.floats(reader.get(module, name)) for name in ("A_log", "dt_bias")]
        fields: Any = *operands, out, StateKey(reader.index, False, False), *sizes, *rates
        reader.add(Scan(*fields))
        by_head = Operand(out, 0, dims)
        reader.add(Elementwise(by_head, by_head, dims, heads, _gated_norm(reader, module)))
        reader.add(Elementwise(gates, by_head, values, activation="silu", factor=by_head))
        return out

    def _project(
        self,
        reader: Reader,
        module: Any,
        source: Source,
        key_heads: int,
        out: Buffer,
        parts: dict[str, tuple[int, ...]],
    ) -> None:
        """Puts the outputs of some layers side by side. `parts` has the widths within each."""
        if not reader.get(module, joined := "in_proj_" + "".join(parts), None):
            linears = [reader.linear(module, f"in_proj_{name}") for name in parts]
            project(reader, source, out, *map(Target, linears, (0, linears[0].outputs)))
            return
        # Qwen3-Next has one layer, in which all the parts of a key head lie together.
        grouped = Buffer("by key head", out.width)
        project(reader, source, grouped, Target(reader.linear(module, joined)))
        sizes = [width // key_heads for widths in parts.values() for width in widths]
        for column, size in zip(accumulate([0, *sizes]), sizes, strict=False):
            operands = Operand(grouped, column, sum(sizes)), Operand(out, column * key_heads, size)
            reader.add(Elementwise(*operands, size, key_heads))


class Mamba(_Mixer):
    """Mamba-2, as Granite 4 and Nemotron-H have it. B is its keys, and C its queries."""

    def _mix(self, reader: Reader, module: Any, source: Source) -> Buffer:
        names = "num_heads", "n_groups", "ssm_state_size", "head_dim"
        heads, groups, key_dims, dims = sizes = [reader.get(module, name) for name in names]
        _require_kernel(reader, module, dims)
        linear, values = reader.linear(module, "in_proj"), heads * dims
        project(reader, source, parts := Buffer("mixer parts", linear.outputs), Target(linear))
        x = _convolve(reader, reader.get(module, "conv1d"), Operand(parts, values), "silu")
        if reader.has_padding:
            reader.add(Elementwise(Operand(IS_REAL), Operand(x), x.width, factor=Operand(x)))
        operands = (
            *(Operand(x, column, key_dims) for column in (values + groups * key_dims, values)),
            Operand(x, 0, dims),
            Operand(parts, values + x.width, 1),
        )
        out, key = Buffer("mixed", values), StateKey(reader.index, False, True)
        rates = [reader.floats(reader.get(module, name)) for name in ("A_log", "dt_bias", "D")]
        limits = reader.get(module, "time_step_limit")
        fields: Any = *operands, None, out, key, *sizes, *rates, *limits
        reader.add(Scan(*fields))
        whole, norm = Operand(out), _gated_norm(reader, module)
        reader.add(Elementwise(Operand(parts), whole, values, activation="silu", factor=whole))
        size = reader.get(module, "norm.group_size", values)
        for column in range(0, values, size):
            group, weight = Operand(out, column), norm.weight[column : column + size]  # type: ignore[index]
            reader.add(Elementwise(group, group, size, norm=norm._replace(weight=weight)))
        return out
