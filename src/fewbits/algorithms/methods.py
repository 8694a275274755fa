"""`quantize`, which stores one tensor in a format, and the choice of its scales."""

from collections.abc import Iterable, Sequence

import torch

from fewbits.algorithms.grids import search_stored_scales
from fewbits.algorithms.search import search_scales
from fewbits.errors import InputError, InputTypeError
from fewbits.numeric import dtypes
from fewbits.numeric.choices import FEEDBACK_METHODS, as_method
from fewbits.numeric.dtypes import FloatDType
from fewbits.numeric.formats import Format, as_storage_format, require_width
from fewbits.numeric.rounding import as_rounding_mode
from fewbits.tensors import Encoded, Rounding, is_traced, opaque_node, traceable
from fewbits.tensors.core.axes import GroupAxes
from fewbits.tensors.core.casting import seed_for
from fewbits.tensors.core.encoding import encode_nearest, encode_unscaled, measure
from fewbits.tensors.core.gradients import straight_through
from fewbits.tensors.core.inputs import as_plain
from fewbits.tensors.core.scale_gradients import Rounded, with_scale_gradients
from fewbits.tensors.core.scales import Scales, given_scales, nearest_scales
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.transformed import (
    Transformed,
    has_derivative,
    is_transformed,
    outside_transforms,
)
from fewbits.tensors.core.weights import from_storage

# Every column counts for at least this fraction of the mean importance, so that one whose
# calibration inputs were all zero is not ignored altogether.
_IMPORTANCE_FLOOR = 1e-4


@traceable
def quantize(
    x: object,
    format: object,
    method: str = "nearest",
    *,
    scale: object = None,
    zero_point: object = None,
    importance: object = None,
    axis: int | Sequence[int] = -1,
    rounding: str = "nearest_even",
    generator: torch.Generator | None = None,
    mask_clipped: bool | None = None,
) -> Tensor:
    """Stores the floats `x` in `format`.

    Args:
        method: "nearest" takes each scale from its group's largest magnitude. "search" looks for
            the scale with the least squared error. It may clip, and may choose a negative scale.
        scale: Sets the scale, as one value or one for each group. It can be learned, as in LSQ.
        zero_point: Sets the zero point in the same way.
        importance: How much the error in each column counts in "search". By default all count
            alike.
        axis: What the groups run along. Several axes count as one, so `(1, 2, 3)` gives a
            convolution's weight a `channel` scale for each output channel.
        rounding: How values are rounded to codes, as in `cast`. It does not change the scales.
        generator: The random generator for stochastic rounding.
        mask_clipped: Whether a clipped value gets no gradient. By default it gets none only if the
            scale or the zero point is learned.
    """
    format, method, x = as_storage_format(format), as_method(method), as_plain(x)
    by_hand = scale is not None or zero_point is not None
    if method in FEEDBACK_METHODS:
        raise InputError(f"{method} needs a layer's inputs; use quantize_model, with calibration=")
    if not x.is_floating_point():
        raise InputTypeError(
            f"cannot quantize {x.dtype}: integers and booleans (token ids, indices, masks) are "
            "labels, not approximations. If these are measurements, convert them to float first"
        )
    if by_hand and (method != "nearest" or not format.is_scaled):
        raise InputError("scale= and zero_point= need a scaled format and method='nearest'")
    mode, axes = as_rounding_mode(rounding), GroupAxes.of(x.shape, axis)
    x = axes.fold(x)
    if format.has_trellis:
        require_width(format, x.shape[-1] if x.ndim else 1)
        if by_hand or importance is not None:
            raise InputError(f"{format} rotates the columns, and takes no scales or importance")
        if mode != "nearest_even" or mask_clipped:
            raise InputError(f"{format} rounds whole rows, and takes no rounding or mask_clipped")
    if zero_point is not None:
        format = Format(format, asymmetric=True)
    if importance is not None and method != "search":
        raise InputError("importance= needs method='search'")

    if by_hand and is_traced(x):  # A traced graph cannot branch on whether the given scales fit.
        format = Format(format, scale_dtype="float32", double_quant=False)
    scale, zero_point = (
        v if v is None else axes.fold_scales(as_plain(v)) for v in (scale, zero_point)
    )
    weights = None if importance is None else as_plain(importance)
    inputs = x, seed_for(mode, generator), scale, zero_point, weights
    is_learned = any(v is not None and has_derivative(v) for v in (scale, zero_point))
    masks = is_learned if mask_clipped is None else mask_clipped

    def encode(x: torch.Tensor, *others: torch.Tensor | None) -> Encoded:
        return _encode(x, format, method, mode, *others)

    # Autograd follows only floats, so integers that need a gradient stand for those.
    dtype = x.dtype if format.is_scaled else torch.float32 if has_derivative(x) else None
    if is_transformed(*(v for v in inputs if v is not None)):
        found = Rounded(*outside_transforms(lambda *a: Rounded.of(encode(*a), dtype), *inputs))
        x = with_scale_gradients(x, format, mode, found, scale, zero_point, masks)
        out = found.values if dtype is None else straight_through(x, lambda _: found.values)
        return Transformed.of(axes.unfold(out), format)  # type: ignore[return-value]
    encoded = encode(x.detach(), *(v if v is None else v.detach() for v in inputs[1:]))
    if is_learned or (masks and has_derivative(x)):
        found = Rounded.of(encoded, torch.float32)
        x = with_scale_gradients(x, format, mode, found, scale, zero_point, masks)
    return straight_through(axes.unfold(x), lambda _: from_storage(encoded, dtype, axes.view))


@opaque_node(lambda x, format, *_: Encoded.empty(format, tuple(x.shape), x.device))
def _encode(
    x: torch.Tensor,
    format: Format,
    method: str,
    mode: str,
    seed: torch.Tensor | None,
    scale: torch.Tensor | None,
    zero_point: torch.Tensor | None,
    importance: torch.Tensor | None,
) -> Encoded:
    rounding = Rounding(mode, True, 0 if seed is None else int(seed))
    if not format.is_scaled:
        return _encode_without_overflow(x, format, rounding)
    if format.has_trellis:
        return encode_nearest(x, format)
    if scale is None and zero_point is None:
        matrix, scales = choose_scales(x, format, method, importance)
        return scales.encode(matrix, rounding)
    matrix, extents = measure(x, format)
    return given_scales(extents, scale, zero_point).encode(matrix, rounding)


def shared_outer_scale(matrices: Iterable[torch.Tensor], format: Format) -> torch.Tensor | None:
    """Returns an outer scale that clips none of the matrices, or None if `format` has none."""
    if not format.double_quant:
        return None
    scales = (nearest_scales(measure(x, format)[1]).outer_scale for x in matrices)
    return max(scale for scale in scales if scale is not None)


def quantize_with_outer_scale(
    outer_scale: torch.Tensor | None,
    x: torch.Tensor,
    format: Format,
    method: str,
    importance: torch.Tensor | None = None,
) -> Tensor:
    """Quantizes `x` as `quantize` does, but under `outer_scale` unless that is None."""
    if outer_scale is None:
        return quantize(x, format, method, importance=None if format.has_trellis else importance)
    matrix, scales = choose_scales(x, format, method, importance, outer_scale)
    return from_storage(scales.encode(matrix), x.dtype)


def choose_scales(
    x: torch.Tensor,
    format: Format,
    method: str,
    importance: torch.Tensor | None,
    outer_scale: torch.Tensor | None = None,
) -> tuple[torch.Tensor, Scales]:
    """Returns `x` as a float32 matrix, and the scales that "nearest" or "search" gives it."""
    matrix, extents = measure(x, format)
    scales = nearest_scales(extents, outer_scale=outer_scale)
    if method == "search" and matrix.numel():
        weights = _column_weights(importance, matrix)
        if format.offset or format.has_super_blocks:
            return matrix, search_stored_scales(matrix, scales, weights)
        scales = search_scales(matrix, extents, scales, weights)
    return matrix, scales


def stored_format(x: torch.Tensor, format: Format) -> Format:
    """Returns the format that `x` gets: `format`, with wider scales if its own do not fit."""
    if not format.is_scaled or format.has_trellis:
        return format
    return nearest_scales(measure(x, format)[1]).blocks.format


def _encode_without_overflow(x: torch.Tensor, format: Format, rounding: Rounding) -> Encoded:
    """Encodes `x` in an unscaled format, and raises if a value would round to infinity."""
    dtype = format.dtype
    if dtype.bits > (32 if dtype.is_floating_point else 8) or dtype.name == "bool":
        raise InputError(f"{dtype} is no narrow type; use torch's own `to`")
    _, extents = measure(x, format)
    if isinstance(dtype, FloatDType) and dtype.infinity_code is not None and not x.is_meta:
        largest = float(extents.largest.sum())  # There is one block, or none if `x` is empty.
        slack = dtype.spacing(dtype.max) / 2 if rounding.mode.startswith("nearest") else 0
        if largest > dtype.max and largest >= dtype.max + slack:
            advice = "use bf16" if largest <= dtypes.bfloat16.max else "use fp32"
            if dtype.exponent_bits < 8:
                advice += f", or scale it: {dtype}:channel"
            raise InputError(
                f"a magnitude of {largest:g} would overflow {dtype}, which ends at {dtype.max:g}; "
                f"{advice}"
            )
    return encode_unscaled(x, dtype, rounding)


def _column_weights(importance: object, matrix: torch.Tensor) -> torch.Tensor:
    """Checks `importance`, and returns it normalized and with a floor under it."""
    if importance is None:
        return matrix.new_ones(matrix.shape[1])
    weights = as_plain(importance).detach().to(matrix)
    if weights.shape != matrix.shape[1:] or not (weights.isfinite() & (weights >= 0)).all():
        raise InputError(
            f"importance= needs a finite value, 0 or more, for each of {matrix.shape[1]} columns"
        )
    if not weights.any():
        return torch.ones_like(weights)
    weights = weights / weights.max()
    return weights + _IMPORTANCE_FLOOR * weights.mean()
