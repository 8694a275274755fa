"""The parts of a quantized model's parameters, as variables that gradients can tune.

Every variable starts at zero and measures a relative change, so one learning rate suits them all.
The forward pass uses the values as they would be saved, and gradients pass straight through that
rounding. Nothing changes its size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fewbits.checkpoints.native import narrowest
from fewbits.execution.float_model import FloatModel
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.interface import NEAREST
from fewbits.kernels.base.packing import grouped
from fewbits.kernels.storage.encoded import Encoded
from fewbits.modules.experts import with_one_gradient
from fewbits.modules.parameters import ParameterRef, is_plain_embedding
from fewbits.numeric.arithmetic import PLAIN
from fewbits.numeric.choices import STEP_TOKENS
from fewbits.numeric.dtypes import CodebookDType
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import group_size
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight, from_storage, storage_of

_SLAB_ELEMENTS = 1 << 18  # A product of this size stays in the cache while it is summed.
_OFFSETS = "offset", "super_offset"
Levels = dict[CodebookDType, torch.Tensor]


def step_tokens(model: FloatModel) -> int:
    """Returns the tokens of a gradient step. Each step decodes all experts, which see few each."""
    return STEP_TOKENS * (2 if model.has_experts else 1)


def tunable(ref: ParameterRef, levels: Levels | None = None) -> "_Scales | _Vector | None":
    """Returns the variables of a packed weight's scales and levels, a norm or a bias; else None.

    Its `differentiable` gives the parameter as a plain tensor that passes its gradient on to the
    `variables`, and its `stored` gives it with their changes, as a model holds it.

    levels: gets the variable of each codebook, which all the weights that use it share.
    """
    parameter = ref.parameter.detach()
    if isinstance(parameter, Tensor):
        kind = SeparableScales if _is_separable(ref, parameter) else _Scales
        scales = kind(ref, parameter, {} if levels is None else levels)
        return scales if scales.variables else None
    is_vector = parameter.is_floating_point() and parameter.ndim == 1 and parameter.numel() > 0
    return _Vector(parameter) if is_vector else None


class _Vector:
    def __init__(self, values: torch.Tensor) -> None:
        self._values, self._saved_dtype = values, narrowest(values).dtype
        sizes = values.float().abs()
        self._unit = sizes.clamp(min=sizes.mean())
        self.variables = [torch.zeros_like(sizes, requires_grad=True)]

    def differentiable(self) -> torch.Tensor:
        change = self.variables[0] * self._unit
        return self.stored() + (change - change.detach()).to(self._values.dtype)

    def stored(self) -> torch.Tensor:
        changed = self._values + self.variables[0].detach() * self._unit
        return changed.to(self._saved_dtype).to(self._values.dtype)


class _Scales:
    """Has the logarithm of a factor for each scale and offset of 16 bits or more.

    Narrower scales move in steps that are too large. An outer scale stays too, since layers that
    vLLM joins must share it. A codebook's levels have factors too, unless its name fixes them.
    """

    def __init__(self, ref: ParameterRef, weight: Tensor, levels: Levels | None) -> None:
        self._ref, self._weight, self._start = ref, weight, storage_of(weight)
        self._names = [
            name
            for name, spec in self._start.specs.items()
            if spec.holds_floats
            and spec.bits >= 16
            and spec.kind != "scalar"
            and not spec.is_residual
        ]
        self.variables = [
            torch.zeros_like(self._start.values_of(name), dtype=torch.float32, requires_grad=True)
            for name in self._names
        ]
        dtype, self._levels = weight.format.dtype, None
        may_change = weight.format.is_scaled and dtype.name.startswith("codebook[")
        if may_change and levels is not None and isinstance(dtype, CodebookDType):
            self._start = self._start.packed()
            self._levels = torch.tensor(dtype.values, dtype=torch.float32, device=weight.device)
            fresh = torch.zeros_like(self._levels, requires_grad=True)
            self.variables.append(levels.setdefault(dtype, fresh))

    def encoded(self) -> Encoded:
        pairs, start = zip(self._names, self.variables, strict=False), self._start
        factors = {name: variable.detach().exp() for name, variable in pairs}
        if start.residual:  # A row's factor applies to all of it.
            factors["residual_scale"] = factors["scale"][start.residual.rows]
        tuned = start.with_values({n: start.values_of(n) * each for n, each in factors.items()})
        if self._levels is None:
            return tuned
        values, old = self._levels * self.variables[-1].detach().exp(), start.format
        dtype = CodebookDType(tuple(values.tolist()))
        format = Format(
            dtype, old.granularity, scale_dtype=old.scale_dtype, double_quant=old.double_quant
        )
        return Encoded(format, tuned.shape, parts=tuned.parts)

    def differentiable(self) -> torch.Tensor:
        matrix = _Decode.apply(self, *self.variables)  # type: ignore[no-untyped-call]
        values = self._ref.from_matrix(matrix.to(self._weight.dtype))
        return with_one_gradient(values) if self._ref.kind == "experts" else values

    def stored(self) -> torch.Tensor:
        weight = self._ref.from_matrix(from_storage(self.encoded(), self._weight.dtype))
        assert isinstance(weight, Tensor)
        return as_weight(weight, weight.dtype, arithmetic_of(self._weight))

    def gradients(
        self, encoded: Encoded, matrix: torch.Tensor, gradient: torch.Tensor
    ) -> list[torch.Tensor]:
        """Returns the variables' gradients: sums of the gradient times what each one multiplies."""
        blocks, step = encoded.blocks, max(1, _SLAB_ELEMENTS // encoded.blocks.cols)
        offsets = None if encoded.offset is None else encoded.offsets()
        matrix, gradient = matrix.view(-1, blocks.cols), gradient.reshape(-1, blocks.cols)
        sums: dict[str, list[torch.Tensor]] = {name: [] for name in self._names}
        for rows in (slice(first, first + step) for first in range(0, blocks.rows, step)):
            values, slope = matrix[rows], gradient[rows]
            if encoded.order is not None:
                values, slope = values[:, encoded.order], slope[:, encoded.order]
            scaled, added = slope * values, None
            if offsets is not None:
                scaled -= (added := slope * blocks.by_column(offsets[rows]))
            for name, parts in sums.items():
                spec, terms = encoded.specs[name], added if name in _OFFSETS else scaled
                assert terms is not None
                if spec.kind == "transform":
                    parts.append(terms.sum(0, keepdim=True))
                else:
                    parts.append(grouped(terms, group_size(spec.block, blocks.cols)).sum(-1))
        found = [
            torch.cat(parts).sum(0)
            if encoded.specs[name].kind == "transform"
            else blocks.reduce(torch.cat(parts), "sum")
            for name, parts in sums.items()
        ]
        if self._levels is not None:
            codes = encoded.undo_order(encoded.unpacked("codes")).flatten().int()
            terms = (matrix * gradient).flatten()
            found.append(torch.zeros_like(self._levels).index_add_(0, codes, terms))
        return found


def _is_separable(ref: ParameterRef, weight: Tensor) -> bool:
    are_plain = (type(x.module) is nn.Linear or is_plain_embedding(x.module) for x in ref.places)
    return weight.format.has_trellis and all(are_plain)


class SeparableScales(_Scales):
    """Has factors only for rows and columns, which can scale a layer's outputs and inputs instead.

    The weight then stays packed, and needs no gradient of its own. Its layers must run `forward`.
    """

    def differentiable(self) -> torch.Tensor:
        return self._weight

    def forward(
        self, module: Any, own: Callable[..., torch.Tensor], x: torch.Tensor
    ) -> torch.Tensor:
        rows, columns = (each.exp().to(self._weight.dtype) for each in self.variables)
        if isinstance(module, nn.Embedding):
            return own(x) * rows[x] * columns
        out: torch.Tensor = _PackedLinear.apply(x * columns, self._weight) * rows[:, 0]  # type: ignore[no-untyped-call]
        return out if module.bias is None else out + module.bias


class _PackedLinear(torch.autograd.Function):
    """Its gradient is in bfloat16, which many processors multiply twice as fast."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Tensor) -> torch.Tensor:
        ctx.weight = as_weight(weight, torch.bfloat16, PLAIN)
        return nn.functional.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        rows = gradient.reshape(-1, gradient.shape[-1]).bfloat16() @ ctx.weight
        return rows.to(gradient.dtype).view(*gradient.shape[:-1], -1), None


class TunableCodes(_Scales):
    """Also has each code unrounded, and moves it whenever a gradient passes through.

    It moves against the gradient's sign, by `rate` times the mean distance between two levels.

    matrix: The values that `weight` was rounded from, with their columns in the stored order.
    """

    rate = 0.0

    def __init__(self, ref: ParameterRef, weight: torch.Tensor, matrix: torch.Tensor) -> None:
        assert isinstance(weight, Tensor)
        super().__init__(ref, weight, None)
        start = self._start = self._start.packed()
        blocks, dtype = start.blocks, start.format.dtype

        def by_element(per_block: torch.Tensor | None) -> torch.Tensor | int:
            return 0 if per_block is None else blocks.by_column(blocks.spread(per_block))

        scales = blocks.by_column(blocks.spread(start.scales()))
        offsets = by_element(None if start.offset is None else start.offsets())
        steps = (matrix.reshape(scales.shape).float() - offsets) / scales.where(
            scales != 0, torch.inf
        )
        self.unrounded = (steps + by_element(start.zero_points())).clamp_(dtype.min, dtype.max)
        self.bits = dtype.bits
        self._spacing = scales.sign() * ((dtype.max - dtype.min) / (2**dtype.bits - 1))
        # Without this, a format with no tunable scales would get no gradient, nor show a NaN.
        self.variables.append(torch.zeros((), device=weight.device, requires_grad=True))

    def encoded(self) -> Encoded:
        dtype = self._start.format.dtype
        codes, _ = backend_for(self.unrounded).encode(self.unrounded, dtype, None, NEAREST)
        return super().encoded().with_parts({"codes": codes}, None)

    def matrix(self) -> Tensor:
        """Returns the stored columns with what has been learned."""
        return from_storage(self.encoded().without_transform, self._weight.dtype)

    def gradients(
        self, encoded: Encoded, matrix: torch.Tensor, gradient: torch.Tensor
    ) -> list[torch.Tensor]:
        signs, dtype = gradient.reshape(self.unrounded.shape).sign(), encoded.format.dtype
        signs = signs if encoded.order is None else signs[:, encoded.order]
        self.unrounded.addcmul_(signs, self._spacing, value=-self.rate).clamp_(dtype.min, dtype.max)
        return [*super().gradients(encoded, matrix, gradient), gradient.sum()]


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scales: _Scales, *_: torch.Tensor) -> torch.Tensor:
        ctx.scales, ctx.encoded = scales, scales.encoded()
        matrix: torch.Tensor = ctx.encoded.decode()
        ctx.save_for_backward(matrix)
        return matrix

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.scales.gradients(ctx.encoded, *ctx.saved_tensors, gradient)
