"""Encodes plain values in a format, rounding to nearest."""

from dataclasses import replace

import torch

from fewbits.errors import InputError
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.interface import NEAREST, Rounding
from fewbits.kernels.base.packing import grouped
from fewbits.kernels.base.synchronization import all_true
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.dtypes import DType, TrellisDType
from fewbits.numeric.formats import (
    Format,
    is_unsigned,
    require_quantizable,
    require_width,
    unscaled,
    unsigned_error,
)
from fewbits.numeric.parts import by_group, groups_in_super_block
from fewbits.numeric.rounding import saturates_by_default
from fewbits.tensors.core.scales import Extents, Scales, nearest_scales
from fewbits.tensors.core.trellis import encode_rows, residual_parts, rotation_for, with_residual


def as_matrix(x: torch.Tensor, blocks: Blocks, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return x.detach().reshape(blocks.rows, blocks.cols).to(dtype).contiguous()


def measure(x: torch.Tensor, format: Format) -> tuple[torch.Tensor, Extents]:
    """Returns `x` as a float32 matrix, and its extents. Refuses what `format` cannot hold."""
    blocks = Blocks(require_quantizable(format), tuple(x.shape))
    require_width(format, blocks.cols)
    matrix = as_matrix(x, blocks)
    extents = Extents.of(matrix, blocks)
    if not all_true(extents.largest.isfinite()):
        count = int((~matrix.isfinite()).sum())
        raise InputError(
            f"cannot quantize non-finite values: {count} of {matrix.numel()} are NaN or "
            "infinite in float32"
        )
    if is_unsigned(format) and not all_true(extents.low >= 0):
        raise unsigned_error(format)
    return matrix, extents


def encode_unscaled(x: torch.Tensor, dtype: DType, rounding: Rounding = NEAREST) -> Encoded:
    """Encodes `x` without a scale. Each value is rounded once, even from float64."""
    blocks = Blocks(unscaled(dtype), tuple(x.shape))
    matrix = as_matrix(x, blocks, torch.float64 if x.dtype == torch.float64 else torch.float32)
    rounding = rounding._replace(saturate=saturates_by_default(dtype))
    codes, expressed = backend_for(matrix).encode(matrix, dtype, None, rounding)
    if not all_true(expressed):
        raise inexpressible(matrix, dtype)
    return Encoded(blocks.format, blocks.shape, {"codes": codes})


def inexpressible(x: torch.Tensor, dtype: DType) -> InputError:
    """Returns the error to raise when `dtype` has no code for some value of `x`."""
    if x.isnan().any():
        return InputError(f"{dtype} has no NaN, and the values include one")
    return InputError(
        f"a value is outside {dtype}'s range ({dtype.min:g} to {dtype.max:g}), and it has no "
        "infinity or NaN to overflow to; pass saturate=True"
    )


def encode_nearest(x: torch.Tensor, format: Format) -> Encoded:
    if not format.is_scaled:
        return encode_unscaled(x, format.dtype)
    matrix, extents = measure(x, format)
    if isinstance(format.dtype, TrellisDType):
        if matrix.is_meta:
            return Encoded.empty(format, tuple(x.shape), x.device)
        rotation = rotation_for(matrix)
        parts = encode_rows(matrix, format.dtype, rotation) | rotation.parts
        return with_residual(Encoded(Format(format.dtype), tuple(x.shape), parts), format, matrix)
    return nearest_scales(extents).encode(matrix)


def reencode(old: Encoded, before: torch.Tensor, after: torch.Tensor) -> Encoded:
    """Stores `after` in the format of `old`. Blocks that still equal `before` keep their values."""
    if not old.format.is_scaled:
        return encode_unscaled(after, old.format.dtype)
    if old.format.has_trellis:
        return _reencode_trellis(old.packed(), before, after)
    if (transform := old.transform) is not None:
        stored = reencode(old.without_transform, transform.store(before), transform.store(after))
        return stored.with_parts(transform.parts, None)
    blocks = old.blocks
    matrix, extents = measure(after, old.format)
    fresh = nearest_scales(extents)
    same = Extents.of(as_matrix(before != after, blocks), blocks).high == 0
    if old.format.has_super_blocks:
        return _reencode_super_blocks(old, matrix, same, fresh)
    if matrix.is_meta or not same.any():
        return fresh.encode(matrix)
    if old.outer_scale is not None:
        # The kept scales need the old outer scale, under which the new ones may not fit.
        under_old = replace(fresh, outer_scale=old.outer_scale)
        scale = under_old.rounded(fresh.scale)
        # A normal 8-bit scale rounds by less than a tenth, so a larger loss means it is clipped.
        fits = (same | (scale * 1.1 >= fresh.scale)).all()
        fresh = replace(under_old, scale=scale) if fits else fresh.widened()
    zero_point = old.zero_points()
    if zero_point is not None and fresh.zero_point is not None:
        zero_point = zero_point.where(same, fresh.zero_point)
    scale = old.scales().where(same, fresh.scale)
    offset = None if fresh.offset is None else old.offsets().where(same, fresh.offset)
    return replace(fresh, scale=scale, zero_point=zero_point, offset=offset).encode(matrix)


def _reencode_trellis(old: Encoded, before: torch.Tensor, after: torch.Tensor) -> Encoded:
    """Searches the changed rows again. The column scales stay, unless every row has changed."""
    matrix, _ = measure(after, old.format)
    is_changed = (before != after).reshape(matrix.shape).any(1)
    if matrix.is_meta or is_changed.all():
        return encode_nearest(after, old.format)
    assert isinstance(old.format.dtype, TrellisDType)
    assert old.transform is not None
    fresh = encode_rows(matrix[is_changed], old.format.dtype, old.transform)
    parts = {name: old.parts[name].index_put((is_changed,), new) for name, new in fresh.items()}
    new = old.with_parts(parts, None)
    if not new.residual:
        return new
    rows = new.residual.rows.long()
    fresh = residual_parts(new.without_residual, matrix, rows[is_stale := is_changed[rows]])
    return new.with_parts(
        {k: old.parts[k].index_put((is_stale,), x) for k, x in fresh.items()}, None
    )


def _reencode_super_blocks(
    old: Encoded, matrix: torch.Tensor, same: torch.Tensor, fresh: Scales
) -> Encoded:
    """Gives fresh scales to each super-block in which some group is not the `same` as before."""
    is_kept = ~grouped(~same, groups_in_super_block(old.format)).any(-1)
    same = by_group(old.format, is_kept, old.blocks.groups)
    parts = {"scale": old.scales().where(same, fresh.scale)}
    if fresh.offset is not None:
        parts["offset"] = old.offsets().where(same, fresh.offset)
    for name in "super_scale", "super_offset":
        if (values := getattr(fresh, name)) is not None:
            parts[name] = old.values_of(name).where(is_kept, values)
    return replace(fresh, **parts).encode(matrix)  # type: ignore[arg-type]
