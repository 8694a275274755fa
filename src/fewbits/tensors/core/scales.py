"""Computes scales and zero points that a format can store exactly."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
from torch.nn.functional import pad

from fewbits.errors import InputError
from fewbits.kernels.backends import backend_for, round_to
from fewbits.kernels.base.hardware import divided
from fewbits.kernels.base.interface import NEAREST, Rounding
from fewbits.kernels.base.packing import grouped
from fewbits.kernels.base.synchronization import all_true
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import by_group, groups_in_super_block, parts_of


@lru_cache(maxsize=256)
def end_steps(dtype: DType) -> tuple[float, float]:
    """Returns the gaps between the dtype's two least values and between its two greatest."""
    if isinstance(dtype, CodebookDType):
        values = sorted(dtype.values)
        return values[1] - values[0], values[-1] - values[-2]
    step = dtype.max - dtype.value_of(dtype.max_code - 1) if isinstance(dtype, FloatDType) else 1
    return step, step


@dataclass(frozen=True)
class Extents:
    """Holds each block's least and greatest value.

    They are widened to include zero, unless the format has float offsets, which can have any sign.
    """

    blocks: Blocks
    low: torch.Tensor
    high: torch.Tensor

    @classmethod
    def of(cls, x: torch.Tensor, blocks: Blocks) -> Self:
        if blocks.format.offset and not blocks.format.has_super_blocks and x.numel():
            whole = pad(x, (0, -blocks.cols % blocks.group), "replicate")
            return cls(blocks, *grouped(whole, blocks.group).aminmax(dim=-1))
        low, high = backend_for(x).extents(x, blocks.group)
        return cls(blocks, blocks.reduce(low, "amin"), blocks.reduce(high, "amax"))

    @property
    def largest(self) -> torch.Tensor:
        return torch.maximum(self.low.abs(), self.high.abs())

    def zero_points(self, scale: torch.Tensor) -> torch.Tensor | None:
        """Returns the zero points that put each block's least value on the least code."""
        format = self.blocks.format
        if not format.asymmetric:
            return None
        steps = self.low / scale.where(scale != 0, math.inf)
        return (format.dtype.min - steps.round()).clamp(format.dtype.min, format.dtype.max)


@dataclass(frozen=True)
class Scales:
    """Holds scales, zero points and offsets as float32 [block rows, groups], before encoding.

    `blocks.format` stores them exactly. `scale` and `offset` have their second level multiplied in.
    """

    blocks: Blocks
    scale: torch.Tensor
    zero_point: torch.Tensor | None
    outer_scale: torch.Tensor | None = None
    offset: torch.Tensor | None = None
    super_scale: torch.Tensor | None = None  # [rows, super-blocks], as `super_offset` is
    super_offset: torch.Tensor | None = None

    def per_group(self, per_super_block: torch.Tensor | None) -> torch.Tensor | None:
        """Repeats a value of each super-block for each of its groups."""
        if per_super_block is None:
            return None
        return by_group(self.blocks.format, per_super_block, self.blocks.groups)

    @property
    def unit(self) -> torch.Tensor | None:
        """The second level of the scales, in a shape that broadcasts to theirs."""
        return self.outer_scale if self.super_scale is None else self.per_group(self.super_scale)

    def rounded(self, wanted: torch.Tensor, mode: str = "nearest_even") -> torch.Tensor:
        """Rounds scales to those that the format can store."""
        return storable(wanted, self.blocks.format, self.unit, mode)

    def widened(self) -> Self:
        """Returns the same scales under a format that stores them in float32, in one level."""
        format = replace(self.blocks.format, scale_dtype=dtypes.float32, double_quant=False)
        blocks = Blocks(format, self.blocks.shape)
        return replace(self, blocks=blocks, outer_scale=None, super_scale=None, super_offset=None)

    def encode(self, x: torch.Tensor, rounding: Rounding = NEAREST) -> Encoded:
        """Stores the float32 matrix `x` under these scales."""
        blocks = self.blocks
        x = x if self.offset is None else x - blocks.by_column(self.offset)
        scaling = blocks.scaling(self.scale, self.zero_point)
        return self.with_codes(backend_for(x).encode(x, blocks.format.dtype, scaling, rounding)[0])

    def with_codes(self, codes: torch.Tensor) -> Encoded:
        """Stores these scales beside packed codes."""
        backend, blocks, parts = backend_for(codes), self.blocks, {"codes": codes}
        values = vars(self) | {"scale": _in_units(self.scale, self.unit)}
        if self.offset is not None:
            values["offset"] = _in_units(self.offset, self.per_group(self.super_offset))
        for name, spec in parts_of(blocks.format).items():
            if name == "codes":
                continue
            if spec.kind == "packed":
                parts[name] = backend.encode(values[name], spec.dtype, None, NEAREST)[0]
            else:  # Tensors may be given one outer scale, and files refuse parts that share memory.
                parts[name] = values[name].clone()
        return Encoded(blocks.format, blocks.shape, parts=parts)

    def residuals(self, x: torch.Tensor, importance: torch.Tensor) -> list[torch.Tensor]:
        """Returns each block's weighted sums of r * r, r * q and q * q, where x / scale = q + r."""
        blocks = self.blocks
        scaling = blocks.scaling(self.scale, self.zero_point)
        sums = backend_for(x).residuals(x, blocks.format.dtype, scaling, importance)
        return [blocks.reduce(term, "sum") for term in sums]


def _in_units(values: torch.Tensor, unit: torch.Tensor | None) -> torch.Tensor:
    return values if unit is None else values / unit.where(unit != 0, math.inf)


def storable(
    wanted: torch.Tensor, format: Format, unit: torch.Tensor | None, mode: str = "nearest_even"
) -> torch.Tensor:
    """Rounds scales or offsets to those that `format` can store under the second level `unit`."""
    dtype = format.scale_dtype
    if dtype is None or dtype == dtypes.float32:
        return wanted
    steps = _in_units(wanted, unit)
    if isinstance(dtype, IntDType) and mode == "nearest_even":  # This is faster than encoding.
        rounded = steps.round().clamp_(dtype.min, dtype.max)
    else:
        rounded = round_to(steps.flatten(0, -2), dtype, Rounding(mode)).view(steps.shape)
    return rounded if unit is None else rounded * unit


def super_scales(wanted: torch.Tensor, format: Format) -> torch.Tensor:
    """Returns the least float16 scales under which integers reach the magnitudes of `wanted`."""
    assert format.scale_dtype is not None
    largest = grouped(wanted.abs(), groups_in_super_block(format)).amax(-1)
    return round_to(divided(largest, format.scale_dtype.max), dtypes.float16, Rounding("up"))


def nearest_scales(
    extents: Extents, *, widen_blocks_alone: bool = False, outer_scale: torch.Tensor | None = None
) -> Scales:
    """Returns the smallest scales that clip nothing. MX formats follow their own rule instead.

    If one scale does not fit the format's scale dtype, all stay float32. With `widen_blocks_alone`
    only that one does, so that no row of activations depends on another; such scales cannot be
    stored. `outer_scale` replaces the tensor's own, in a format that has one.
    """
    format, scale_dtype = extents.blocks.format, extents.blocks.format.scale_dtype
    assert scale_dtype is not None
    if format.offset or not isinstance(scale_dtype, FloatDType):
        return _scales_rounded_outward(extents)
    if not scale_dtype.signed and isinstance(format.dtype, FloatDType):
        return Scales(extents.blocks, _mx_scales(extents.largest, format.dtype), None)
    exact, clipping = _exact_scales(extents)
    if outer_scale is None and format.double_quant:
        outer_scale = _outer_scale(exact, scale_dtype)
    scales = Scales(extents.blocks, exact, None, outer_scale)

    if scale_dtype != dtypes.float32:
        nearest = scales.rounded(exact)
        span, limit = clipping
        scale = nearest.where(~(span / nearest > limit), scales.rounded(exact, "up"))
        if outer_scale is not None:
            # A codebook may have no zero, and would then enlarge a block far below its scale.
            scale = scale.masked_fill(extents.largest * 4 < scale, 0)
        elif scale_dtype.signed:
            # The last few subnormals are too far apart to serve as scales.
            fits = (exact >= 4 * scale_dtype.smallest_subnormal) & (exact <= scale_dtype.max)
            if widen_blocks_alone:
                scale = scale.where(fits, exact)
            elif not all_true(fits | (exact == 0)):
                scales, scale = scales.widened(), exact
        scales = replace(scales, scale=scale)
    return replace(scales, zero_point=extents.zero_points(scales.scale))


def _scales_rounded_outward(extents: Extents) -> Scales:
    """Does the work of `nearest_scales` for a format with offsets or super-blocks.

    The scales stay float32 only if the tensor's largest is out of range. A row of values too small
    for float16 scales, such as a dead neuron's, does not widen the others.
    """
    blocks, format = extents.blocks, extents.blocks.format
    dtype, scales = format.dtype, Scales(blocks, extents.low, None)
    if format.offset:
        levels = dtype.max - dtype.min
        exact = divided(extents.high / 2 - extents.low / 2, levels / 2)
        wanted = extents.low - dtype.min * exact
    else:
        exact, wanted = _exact_scales(extents)[0], None
    if format.scale_dtype == dtypes.float32:
        return replace(scales, scale=exact, offset=wanted)
    if exact.numel() and not all_true(_fits_float16(format, exact, wanted)):
        return replace(scales, scale=exact, offset=wanted).widened()
    if wanted is not None:
        if format.has_super_blocks:  # Its sign makes the stored minimums positive, as in GGUF.
            scales = replace(scales, super_offset=-super_scales(wanted, format))
        unit = scales.per_group(scales.super_offset)
        offset = storable(wanted, format, unit, "down" if unit is None else "up")
        exact = torch.maximum(exact, divided(extents.high - offset, dtype.max))
        scales = replace(scales, offset=offset)
    if format.has_super_blocks:
        scales = replace(scales, super_scale=super_scales(exact, format))
    return replace(scales, scale=scales.rounded(exact, "up"))


def _fits_float16(format: Format, scale: torch.Tensor, offset: torch.Tensor | None) -> torch.Tensor:
    """Tells whether the largest scale and offset are within reach of the format's float16 level."""
    assert format.scale_dtype is not None
    top, half = format.scale_dtype.max if format.has_super_blocks else 1, dtypes.float16
    largest = scale.amax()
    is_resolved = (largest >= 16 * half.smallest_subnormal) | (largest == 0)
    if offset is not None:
        largest = torch.maximum(largest, offset.abs().amax())
    # The margin is there because rounding an offset can enlarge its group's scale.
    return is_resolved & (largest <= top * half.max / 2)


def _exact_scales(extents: Extents) -> tuple[torch.Tensor, tuple[torch.Tensor, float]]:
    """Returns unrounded scales, and a span and a limit: a scale clips if span / scale > limit."""
    format: Format = extents.blocks.format
    dtype = format.dtype
    if format.asymmetric:
        levels = dtype.max - dtype.min
        # The difference of two halves cannot overflow.
        exact = divided(extents.high / 2 - extents.low / 2, levels / 2)
        return exact, (exact, 1)
    largest, (low_step, high_step) = extents.largest, end_steps(dtype)
    top, step = dtype.max, high_step
    if dtype.min < 0:
        top, step = min((top, step), (-dtype.min, low_step))
    # The margin of a few ulps keeps the top code times its scale finite in float32.
    exact = divided(largest, top).clamp(max=dtypes.float32.max * (1 - 2**-22) / max(1, top))
    return exact.where(largest.isfinite(), math.nan), (largest, top + step / 2)


def _outer_scale(exact: torch.Tensor, scale_dtype: FloatDType) -> torch.Tensor:
    """Returns the outer scale that maps the largest scale to the top of its dtype's range."""
    largest = exact.amax() if exact.numel() else exact.new_zeros(())
    return divided(largest, scale_dtype.max).clamp(min=dtypes.float32.smallest_normal)


def _mx_scales(largest: torch.Tensor, dtype: FloatDType) -> torch.Tensor:
    """Follows OCP's rule: a block's maximum gets the dtype's top exponent, and so may clip."""
    top_binade = 2.0 ** math.floor(math.log2(dtype.max))
    scale = round_to(largest / top_binade, dtypes.float8_e8m0fnu, Rounding("toward_zero"))
    return scale.where(largest.isfinite(), math.nan)


def given_scales(
    extents: Extents, scale: torch.Tensor | None, zero_point: torch.Tensor | None
) -> Scales:
    """Checks the user's own scales. They are never rounded, and stay float32 if they have to."""
    blocks, device = extents.blocks, extents.low.device
    if scale is None:
        raise InputError("zero_point= needs scale= too")
    if blocks.format.offset or blocks.format.has_super_blocks:
        raise InputError(f"the scales of {blocks.format} cannot be set by hand; try int4:g32:asym")
    values = per_block("scale", scale, blocks, device)
    if not values.isfinite().all() or ((values == 0) & (extents.largest != 0)).any():
        raise InputError("scale= must be finite, and zero only for values that are all zero")
    if zero_point is None:
        return as_given(Scales(blocks, values, extents.zero_points(values)))
    return as_given(Scales(blocks, values, per_block("zero_point", zero_point, blocks, device)))


def as_given(scales: Scales) -> Scales:
    """Returns the scales unrounded: in their own format if that holds them, or else in float32."""
    format, zero_point = scales.blocks.format, scales.zero_point
    low, high = format.dtype.min, format.dtype.max
    if zero_point is not None and not zero_point.equal(zero_point.round().clamp(low, high)):
        raise InputError(f"zero_point= must be whole numbers from {low} to {high}")
    if format.has_super_blocks or (format.double_quant and scales.outer_scale is None):
        return scales.widened()
    given = (x for x in (scales.scale, scales.offset) if x is not None)
    return scales if all(scales.rounded(x).equal(x) for x in given) else scales.widened()


def per_block(name: str, given: torch.Tensor, blocks: Blocks, device: torch.device) -> torch.Tensor:
    """Broadcasts the argument called `name` to one value for each block."""
    values, shape = given.to(device, torch.float32), (blocks.block_rows, blocks.groups)
    if values.numel() == math.prod(shape) and (values.ndim <= 1 or 0 in shape):
        return values.reshape(shape)
    try:
        return values.broadcast_to(blocks.scale_shape).reshape(shape)
    except RuntimeError:
        raise InputError(
            f"{name}= has shape {tuple(values.shape)}, but {blocks.format} on shape "
            f"{blocks.shape} needs one value or shape {blocks.scale_shape}"
        ) from None
