"""Implements `Tensor.from_codes`, which makes a tensor from its codes and scales."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fewbits.errors import InputError, InputTypeError
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.packing import pack
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.dtypes import CodebookDType, DType, IntDType
from fewbits.numeric.formats import as_storage_format
from fewbits.tensors.core.axes import GroupAxes
from fewbits.tensors.core.gradients import straight_through
from fewbits.tensors.core.inputs import as_plain
from fewbits.tensors.core.scales import Scales, as_given, per_block
from fewbits.tensors.core.tensor import Cell, Tensor, add_methods, wrap
from fewbits.tensors.core.transformed import has_derivative


def _from_codes(
    codes: object, format: object, scale: object, zero_point: object, offset: object,
    axis: int | Sequence[int],
) -> Tensor:  # fmt: skip
    format, codes = as_storage_format(format), as_plain(codes)
    if format.has_trellis:
        raise InputError(f"{format} also has column scales; use save_tensors and load_tensors")
    given = {"scale": scale, "zero_point": zero_point, "offset": offset}
    wanted = format.is_scaled, format.asymmetric, format.offset
    for (name, value), is_wanted in zip(given.items(), wanted, strict=True):
        if (value is not None) != is_wanted:
            raise InputError(f"{format} {'needs' if is_wanted else 'takes no'} {name}=")
    axes = GroupAxes.of(codes.shape, axis)
    blocks = Blocks(format, tuple((codes := axes.fold(codes)).shape))
    packed = _packed(codes.reshape(blocks.rows, blocks.cols), format.dtype)
    if not format.is_scaled:
        return wrap(Cell(Encoded(format, blocks.shape, {"codes": packed})), view=axes.view)
    values = {}
    for name, value in given.items():
        if value is not None:
            folded = axes.fold_scales(as_plain(value))
            values[name] = per_block(name, folded, blocks, codes.device)
            if not values[name].isfinite().all():
                raise InputError(f"{name}= must be finite")
    held = {name: each.detach() for name, each in values.items()}
    scales = Scales(blocks, held["scale"], held.get("zero_point"), None, held.get("offset"))
    result = wrap(Cell(_held(scales).with_codes(packed)), view=axes.view)
    if not any(map(has_derivative, values.values())):
        return result
    each = {name: blocks.by_column(blocks.spread(x)) for name, x in values.items()}
    levels = backend_for(packed).decode(packed, blocks.cols, format.dtype, None)
    exact = (levels - each.get("zero_point", 0)) * each["scale"] + each.get("offset", 0)
    return straight_through(axes.unfold(exact.view(blocks.shape)), lambda _: result)


def _packed(codes: torch.Tensor, dtype: DType) -> torch.Tensor:
    if codes.is_floating_point():
        raise InputTypeError(
            f"codes are integers, not {codes.dtype}; to round values, use quantize"
        )
    if dtype.bits > (32 if dtype.is_floating_point else 8) or dtype.name == "bool":
        raise InputError(f"{dtype} is no narrow type; use torch's own `to`")
    codes, low, high = codes.long(), 0, (1 << dtype.bits) - 1
    if isinstance(dtype, IntDType):
        low, high = dtype.min, dtype.max
    elif isinstance(dtype, CodebookDType):
        high = len(dtype.values) - 1
    elif dtype.bits > 8:  # torch has wide bit patterns only as signed integers.
        low = -(1 << dtype.bits - 1)
    if ((codes < low) | (codes > high)).any():
        raise InputError(f"the codes of {dtype} are from {low} to {high}, and one of these is not")
    fields = codes & (1 << dtype.bits) - 1
    return pack(fields << dtype.storage_bits - dtype.bits, dtype.storage_bits)


def _held(scales: Scales) -> Scales:
    """Does what `as_given` does, but first looks for the outer scale that the scales were under."""
    format = scales.blocks.format
    if format.double_quant and format.scale_dtype and scales.scale.any():
        # The largest scale had the top code, and the product of the two was rounded.
        guess = scales.scale.abs().amax() / format.scale_dtype.max
        for outer in guess, *(guess.nextafter(guess.new_tensor(end)) for end in (0, math.inf)):
            if (found := as_given(replace(scales, outer_scale=outer))).outer_scale is not None:
                return found
    return as_given(scales)


add_methods({"_from_codes": staticmethod(_from_codes)})
