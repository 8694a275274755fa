"""Encodes a matrix in a trellis format: rotates its columns, and scales and searches its rows."""

from collections.abc import Callable
from dataclasses import replace

import torch

from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.interface import NEAREST
from fewbits.kernels.base.linear_algebra import contiguous, matmul
from fewbits.kernels.base.noise import mix
from fewbits.kernels.base.trellis import STRIDE
from fewbits.kernels.ops.trellis import search_trellis
from fewbits.kernels.storage.encoded import Encoded
from fewbits.kernels.storage.transform import InputTransform, rotation_size
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import TrellisDType
from fewbits.numeric.formats import RESIDUAL_DTYPE, Format
from fewbits.numeric.parts import parts_of

Parts = dict[str, torch.Tensor]
Search = Callable[[torch.Tensor, TrellisDType, InputTransform], Parts]
_SLICE_ELEMENTS = 1 << 23  # Rows are independent, and slices keep each work array to 32 MB.
# A column of nearly nothing is not blown up further than this, so that inputs stay in range.
_LEAST_COLUMN_SCALE = 1 / 32
# The largest level is at least this multiple of each rotated block's root mean square.
_HEADROOM = 1.5


def rotation_for(weight: torch.Tensor) -> InputTransform:
    """Returns the transform under which the entries of each row are about Gaussian and alike.

    Each column is divided by its root mean square. On real layers, that loses less under error
    feedback than scaling by the Hessian's diagonal does. The signs are pseudo-random, so that no
    pattern in the weights lines up with Hadamard's.
    """
    matrix, cols = weight.reshape(-1, weight.shape[-1]), weight.shape[-1]
    sizes = _root_mean_squares(matrix.T)
    whole = _root_mean_squares(sizes[None])
    relative = (sizes / whole).where(whole > 0, 1).clamp(min=_LEAST_COLUMN_SCALE)
    signs = 1 - 2 * (mix(torch.arange(1, cols + 1, device=weight.device)) & 1)
    return InputTransform(column_scale=(relative * signs / rotation_size(cols) ** 0.5).bfloat16())


def _root_mean_squares(matrix: torch.Tensor) -> torch.Tensor:
    """Returns one for each row, without squares that overflow or underflow."""
    if not matrix.numel():
        return matrix.new_zeros(len(matrix))
    results = []
    for rows in matrix.split(max(1, _SLICE_ELEMENTS // matrix.shape[1])):
        largest = rows.abs().amax(1, keepdim=True).float().clamp(min=dtypes.float32.smallest_normal)
        results.append((rows / largest).square_().mean(1).sqrt() * largest[:, 0])
    return torch.cat(results)


def _row_scales(stored: torch.Tensor, dtype: TrellisDType) -> torch.Tensor:
    """Fits the levels to each row's variance, unless they would then clip one of its blocks.

    The rotation spreads a huge weight over its own block only, and such weights matter most.
    """
    blocks = _root_mean_squares(stored.reshape(-1, rotation_size(stored.shape[1])))
    blocks = blocks.view(len(stored), stored.shape[1] // rotation_size(stored.shape[1]))
    return torch.maximum(
        _root_mean_squares(blocks) / dtype.deviation, blocks.amax(1) * (_HEADROOM / dtype.max)
    )


def encode_rows(
    matrix: torch.Tensor,
    dtype: TrellisDType,
    rotation: InputTransform,
    feedback: torch.Tensor | None = None,
    costs: torch.Tensor | None = None,
) -> Parts:
    """Returns the packed codes and scales of a float32 matrix.

    feedback, costs: As `search_trellis` takes them, for all the columns in `column_sequence`.
    """
    slices = matrix.split(max(1, _SLICE_ELEMENTS // matrix.shape[1]))
    each = [_encode_slice(rotation.store(rows), dtype, feedback, costs) for rows in slices]
    return {name: torch.cat([parts[name] for parts in each]) for name in each[0]}


def with_residual(
    encoded: Encoded,
    format: Format,
    matrix: torch.Tensor,
    importance: torch.Tensor | None = None,
    search: Search = encode_rows,
) -> Encoded:
    """Adds the residual that `format` has, if any, to the rows whose errors cost most.

    encoded: `matrix` in that format without a residual.
    importance: How much each row's squared error counts. By default all count alike.
    """
    if not format.residual:
        return encoded
    costs = encoded.scales()[:, 0]  # A row's errors are in proportion to its scale.
    costs = costs if importance is None else costs * importance.to(costs).sqrt()
    specs = parts_of(format)
    count, _ = specs["residual_codes"].grid(encoded.shape)
    rows = costs.argsort(descending=True, stable=True)[:count].sort().values
    parts = residual_parts(encoded, matrix, rows, search)
    parts |= {"residual_rows": rows.int()} if "residual_rows" in specs else {}
    return replace(encoded, format=format, parts=encoded.parts | parts)


def residual_parts(
    encoded: Encoded,
    matrix: torch.Tensor,
    rows: torch.Tensor,
    search: Search = encode_rows,
) -> Parts:
    """Returns the codes and scales of what `encoded` lacks of these rows of `matrix`."""
    assert encoded.transform is not None
    assert isinstance(RESIDUAL_DTYPE, TrellisDType)
    slices = rows.split(max(1, _SLICE_ELEMENTS // matrix.shape[1]))
    errors = (matrix[each].float() - encoded.take_rows(each).decode() for each in slices)
    each = [search(error, RESIDUAL_DTYPE, encoded.transform) for error in errors]
    return {f"residual_{name}": torch.cat([parts[name] for parts in each]) for name in each[0]}


def _encode_slice(
    stored: torch.Tensor,
    dtype: TrellisDType,
    feedback: torch.Tensor | None,
    costs: torch.Tensor | None,
) -> Parts:
    (rows, cols), backend = stored.shape, backend_for(stored)
    steps = cols // STRIDE
    scale = _row_scales(stored, dtype)[:, None].bfloat16().float()
    stored /= scale.where(scale > 0, torch.inf)
    values = contiguous(stored.T).view(steps, STRIDE, rows).transpose(0, 1).reshape(cols, rows)
    codes, errors = torch.empty_like(values, dtype=torch.uint8), torch.empty_like(values)
    costs = values.new_ones(cols) if costs is None else costs
    for first in range(0, cols, steps):
        own, targets = slice(first, first + steps), values[first : first + steps]
        if feedback is not None:
            targets = targets + matmul(feedback[own, :first], errors[:first])
        within = None if feedback is None else feedback[own, own]
        codes[own], errors[own] = search_trellis(targets, values[own], dtype, costs[own], within)
    by_column = codes.view(STRIDE, steps, rows).transpose(0, 1).reshape(cols, rows)
    in_order = contiguous(by_column.float().T)
    unsigned = dtypes.IntDType(dtype.bits, signed=False)
    return {
        "codes": backend.encode(in_order, unsigned, None, NEAREST)[0],
        "scale": backend.encode(scale, dtypes.bfloat16, None, NEAREST)[0],
    }
