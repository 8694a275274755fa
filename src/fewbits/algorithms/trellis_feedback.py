"""Error feedback (see `feedback`) for the trellis formats."""

from collections.abc import Iterable
from functools import lru_cache

import torch

from fewbits.algorithms.hessians import HessianFactor
from fewbits.numeric.dtypes import TrellisDType
from fewbits.numeric.formats import Format
from fewbits.tensors import Encoded, InputTransform
from fewbits.tensors.core.encoding import encode_nearest
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.trellis import Parts, encode_rows, rotation_for
from fewbits.tensors.core.weights import from_storage


def search_with_feedback(
    ranges: Iterable[tuple[torch.Tensor, HessianFactor | None]],
    shape: tuple[int, ...],
    format: Format,
    rotation: InputTransform,
) -> Tensor:
    """Quantizes a weight that is given as ranges of rows, each with the factor of its own inputs.

    The factors must have been made for `rotation`. A range whose factor is None gets no feedback.
    """
    each = [_search(rows, format, rotation, factor) for rows, factor in ranges]
    parts = {name: torch.cat([found[name] for found in each]) for name in each[0]}
    return from_storage(Encoded(format, shape, parts=parts | rotation.parts), torch.float32)


def _search(
    rows: torch.Tensor, format: Format, rotation: InputTransform, hessian: HessianFactor | None
) -> Parts:
    assert isinstance(format.dtype, TrellisDType)
    if hessian is None:
        return encode_rows(rows, format.dtype, rotation)
    assert hessian.rotation is rotation
    # A factor's columns are rounded from the last to the first, and a trellis runs forward.
    feedback = hessian.factor.T.flip(0, 1).contiguous()
    roots = feedback.diagonal().clone()
    feedback /= roots[:, None]
    return encode_rows(rows, format.dtype, rotation, feedback, (roots / roots.max()).square())


def rotation_gain(weight: torch.Tensor, unrotated: HessianFactor) -> float:
    """Returns the factor by which rotating a weight's columns lowers the cost of rounding them.

    A rotation keeps the product of the pivots, and makes them about equal. Their arithmetic mean so
    becomes their geometric one.
    """
    costs = unrotated.pivots.double() * _column_variances(weight)
    return float(costs.log().mean().exp() / costs.mean())


def error_variances(weight: torch.Tensor, rows: torch.Tensor, format: Format) -> torch.Tensor:
    """Predicts the squared rounding error of each element in these rows, without a search."""
    columns = _column_variances(weight)
    by_row = (weight[rows].float().square() / columns).mean(1, keepdim=True)
    return _distortion(format, weight.shape[1]) * by_row * columns


def _column_variances(weight: torch.Tensor) -> torch.Tensor:
    scale = rotation_for(weight).column_scale
    assert scale is not None
    return scale.float().square()


@lru_cache(maxsize=256)
def _distortion(format: Format, cols: int) -> float:
    """Returns the mean squared error on a unit Gaussian, which is a little larger in short rows."""
    seeded = torch.Generator().manual_seed(0)
    noise = torch.randn(max(16, 65536 // cols), cols, generator=seeded, device="cpu")
    return float((encode_nearest(noise, format).decode() - noise).square().mean())
