"""The description of an attention sublayer."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch

from fewbits.inference.fusion.reader import AnyLinear, NotCoveredError, Reader
from fewbits.inference.fusion.sublayers import Child, Sink, Source, project, write
from fewbits.kernels.ops.cache import LONGEST_HEAD
from fewbits.runtime.steps import (
    HEAD_STEP,
    Attend,
    Buffer,
    Elementwise,
    Heads,
    Linear,
    Lookup,
    Norm,
    Operand,
    Project,
    Target,
)

_Operands = tuple[Operand, Operand | None, Operand | None]  # queries, keys and values


class CacheKey(NamedTuple):
    """Names a layer of the self-attention cache, or of the cross-attention cache."""

    layer: int
    is_cross: bool
    rotated: int = 0  # in latent attention, the dimensions that transformers caches as values


class ContextKey(NamedTuple):
    """Names the layers that get the same mask and rotary table."""

    layer_type: str
    is_cross: bool


def encoder_states(width: int) -> Buffer:
    return Buffer("encoder states", width)


@dataclass(frozen=True)
class Attention(Child):
    """Attention with its projections."""

    path: str = "self_attn"
    is_stateful = True
    # One path is a fused layer, with all queries first, or with each head's three together.
    qkv: tuple[str, ...] = "q_proj", "k_proj", "v_proj"
    fused_by: Literal["kind", "head"] = "kind"
    output: str = "o_proj"
    settings: str = ""  # the module that has the scaling and the size of a head
    dims: str = "head_dim"
    norms: tuple[str, ...] = ()  # of the queries, keys and values: of each head, or of all together
    is_rotary: Callable[[Reader, Any], bool] = lambda reader, module: True
    is_gated: bool = False  # whether a gate for the result follows each query
    is_cross: bool = False
    soft_cap: str | None = None  # the attribute that holds the scores' cap
    always_slides: bool = False  # whether the config's window applies even without layer types
    # From the config, it makes a table of scales, and the number of positions that share each.
    query_scale: Callable[[Any], tuple[torch.Tensor, int]] | None = None

    def emit_module(self, reader: Reader, module: Any, source: Source, sink: Sink) -> None:
        own, output = reader.get(module, self.settings), reader.linear(module, self.output)
        dims = reader.get(own, self.dims)
        if dims % HEAD_STEP or dims > LONGEST_HEAD:
            raise NotCoveredError(f"heads of {dims} dimensions have no kernel")
        reader.require_in_place(own)
        key = CacheKey(self._key_layer(reader, own), self.is_cross)
        heads, (queries, keys, values) = self._project(reader, module, source, output, dims)
        norms = self._head_norms(reader, module, heads, (queries, keys, values))
        if self.query_scale:
            scale, (table, period) = Buffer("query scale", 1), self.query_scale(reader.config)
            reader.add(Lookup(table, scale, period))
            reader.add(Elementwise(Operand(scale), queries, dims, heads.queries, factor=queries))

        attended = Buffer("attended", output.inputs)
        layer_type = reader.layer_type(reader.index)
        is_causal = reader.get(own, "is_causal") and not self.is_cross
        slides = is_causal and (self.always_slides or layer_type == "sliding_attention")
        step = Attend(
            heads,
            queries,
            keys,
            values,
            attended,
            key,
            ContextKey(layer_type, self.is_cross),
            reader.get(own, "scaling", dims**-0.5),
            norms,
            self.is_rotary(reader, own),
            is_causal,
            reader.get(reader.config, "sliding_window") if slides else None,
            reader.get(own, self.soft_cap) if self.soft_cap else None,
            reader.floats(reader.get(own, "sinks", None)),
        )
        if self.is_cross:
            reader.steps.on_encoder_states.append(step._replace(queries=None, output=None))
            step = step._replace(keys=None, values=None)
        reader.add(step)
        if self.is_gated:
            gates, result = queries._replace(column=dims), Operand(attended, 0, dims)
            reader.add(Elementwise(gates, result, dims, heads.queries, None, "sigmoid", result))
        write(reader, attended, output, sink)

    def _key_layer(self, reader: Reader, module: Any) -> int:
        """Returns the layer whose keys these queries see, which may be an earlier one."""
        if not reader.get(module, "is_kv_shared_layer", False):
            return reader.index
        if (lender := reader.lenders.get(reader.layer_type(reader.index))) is None:
            raise NotCoveredError("a layer takes its keys from another model")
        return lender

    def _project(
        self,
        reader: Reader,
        module: Any,
        source: Source,
        output: AnyLinear,
        dims: int,
    ) -> tuple[Heads, _Operands]:
        """Adds the projections of the queries, keys and values, and says where each head lands."""
        count, width = output.inputs // dims, output.inputs
        has_keys = not reader.get(module, "is_kv_shared_layer", False)
        # Where the values' layer is None, they share the keys' layer.
        paths = [path for path in self.qkv[: 3 if has_keys else 1] if reader.get(module, path)]
        linears = [reader.linear(module, path) for path in paths]
        if self.is_cross:
            first, *linears = linears
            queries = Operand(Buffer("queries", first.outputs), 0, dims)
            project(reader, source, queries.buffer, Target(first))
        columns = [0, *accumulate(linear.outputs for linear in linears)]
        buffer, targets = Buffer("heads", columns.pop()), tuple(map(Target, linears, columns))
        if self.is_cross:
            packed = tuple(Target(x, column) for x, column, *_ in targets if isinstance(x, Linear))
            if len(packed) < len(targets):
                raise NotCoveredError("cross-attention's keys or values are not simply packed")
            step = Project(encoder_states(linears[0].inputs), None, buffer, packed)
            reader.steps.on_encoder_states.append(step)
            keys, values = (Operand(buffer, column, dims) for column in columns)
            return Heads(count, linears[0].outputs // dims, dims), (queries, keys, values)

        project(reader, source, buffer, *targets)
        queries = Operand(buffer, 0, 2 * dims if self.is_gated else dims)
        if not has_keys:
            shared = count // reader.get(module, "num_key_value_groups")
            return Heads(count, shared, dims), (queries, None, None)
        if self.fused_by == "head":
            queries, keys, values = (Operand(buffer, i * dims, 3 * dims) for i in range(3))
            return Heads(count, count, dims), (queries, keys, values)
        key_width = linears[1].outputs if len(linears) > 1 else (buffer.width - width) // 2
        keys = Operand(buffer, count * queries.stride, dims)
        values = Operand(buffer, buffer.width - key_width, dims)
        return Heads(count, key_width // dims, dims), (queries, keys, values)

    def _head_norms(
        self, reader: Reader, module: Any, heads: Heads, operands: _Operands
    ) -> tuple[Norm | None, Norm | None, Norm | None]:
        """Returns the norms that apply to each head, and adds a step for each of the others."""
        norms: list[Norm | None] = [None, None, None]
        for index, (path, operand) in enumerate(zip(self.norms, operands, strict=False)):
            if operand is None:
                continue
            norm = reader.norm(module, path)
            if norm.weight is None or len(norm.weight) == heads.dims:
                norms[index] = norm
            else:
                reader.add(Elementwise(operand, operand, len(norm.weight), norm=norm))
        return norms[0], norms[1], norms[2]
