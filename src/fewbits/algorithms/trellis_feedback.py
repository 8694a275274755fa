"""Error feedback (see `feedback`) for the trellis formats."""

from collections.abc import Iterable
from functools import lru_cache

import torch

from fewbits.algorithms.hessians import HessianFactor
from fewbits.algorithms.row_feedback import RowFeedback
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
    by_rows: RowFeedback | None = None,
) -> Tensor:
    """Quantizes a weight that is given as ranges of rows, each with the factor of its own inputs.

    The factors must have been made for `rotation`. A range whose factor is None gets no feedback.
    `by_rows` is for a weight of one range.
    """
    each = [_search(rows, format, rotation, factor, by_rows) for rows, factor in ranges]
    parts = {name: torch.cat([found[name] for found in each]) for name in each[0]}
    return from_storage(Encoded(format, shape, parts=parts | rotation.parts), torch.float32)


def _search(
    rows: torch.Tensor,
    format: Format,
    rotation: InputTransform,
    hessian: HessianFactor | None,
    by_rows: RowFeedback | None,
) -> Parts:
    assert isinstance(format.dtype, TrellisDType)
    if hessian is None:
        return encode_rows(rows, format.dtype, rotation)
    assert hessian.rotation is rotation
    # A factor's columns are rounded from the last to the first, and a trellis runs forward.
    feedback = hessian.factor.T.flip(0, 1).contiguous()
    roots = feedback.diagonal().clone()
    feedback /= roots[:, None]
    costs = (roots / roots.max()).square()
    if by_rows is None:
        return encode_rows(rows, format.dtype, rotation, feedback, costs)
    weights, done = rows[by_rows.rows], []
    errors = torch.zeros_like(weights)
    for turn in by_rows.turns:
        targets = (weights[:, turn] + by_rows.shares[:, turn] @ errors).flatten(0, 1)
        done.append(encode_rows(targets, format.dtype, rotation, feedback, costs))
        rounded = Encoded(format, tuple(targets.shape), parts=done[-1] | rotation.parts).decode()
        errors[:, turn] = weights[:, turn] - rounded.view_as(errors[:, turn])
    places = torch.cat([by_rows.rows[:, turn].flatten() for turn in by_rows.turns]).argsort()
    return {name: torch.cat([parts[name] for parts in done])[places] for name in done[0]}


def rotation_gains(
    weight: torch.Tensor, unrotated: HessianFactor, gradient: torch.Tensor
) -> torch.Tensor:
    """Returns the factor by which rotating a weight's columns changes each row's cost of rounding.

    gradient: Some rows of the gradient with respect to the unrotated rounding errors.

    A column's cost is its pivot times the row's sensitivity. A rotation keeps the product of the
    pivots and makes them about equal, so each becomes their geometric mean.
    """
    pivots, variances, costs = unrotated.pivots, _column_variances(weight), gradient.square()
    rotated = (costs / pivots).sum(1) * (pivots.log() + variances.log()).mean().exp()
    return (rotated / (costs @ variances)).nan_to_num(1, 1)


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
