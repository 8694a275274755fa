"""Error feedback (see `feedback`) for the trellis formats."""

from collections.abc import Iterable
from functools import lru_cache, partial

import torch

from fewbits.algorithms.hessians import HessianFactor
from fewbits.algorithms.row_feedback import RowFeedback
from fewbits.numeric.dtypes import TrellisDType
from fewbits.numeric.formats import RESIDUAL_DTYPE, Format
from fewbits.tensors import Encoded, InputTransform
from fewbits.tensors.core.encoding import encode_nearest
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.trellis import Search, encode_rows, rotation_for, with_residual
from fewbits.tensors.core.weights import from_storage

# The share of a vocabulary's loss that falls outside the quarter of its rows with a residual. The
# calibration text chose those rows, so it cannot tell. SmolLM2-1.7B has 0.08 to 0.18 on other text.
_RARE_SHARE = 0.2


def search_with_feedback(
    ranges: Iterable[tuple[torch.Tensor, HessianFactor | None]],
    shape: tuple[int, ...],
    format: Format,
    rotation: InputTransform,
    by_rows: RowFeedback | None = None,
    importance: torch.Tensor | None = None,
) -> Tensor:
    """Quantizes a weight that is given as ranges of rows, each with the factor of its own inputs.

    The factors must have been made for `rotation`. A range whose factor is None gets no feedback.
    `by_rows` and a residual are for a weight of one range. `importance` chooses its rows.
    """
    each = []
    for rows, factor in ranges:
        search = encode_rows if factor is None else _with_feedback(factor)
        encoded = _encode(rows, Format(format.dtype), rotation, search, by_rows if factor else None)
        each.append(with_residual(encoded, format, rows, importance, search).parts)
        del search  # It holds a copy of the factor.
    own = each[0].keys() - rotation.parts.keys()
    parts = {name: torch.cat([found[name] for found in each]) for name in own}
    return from_storage(Encoded(format, shape, parts=parts | rotation.parts), torch.float32)


def _with_feedback(hessian: HessianFactor) -> Search:
    # A factor's columns are rounded from the last to the first, and a trellis runs forward.
    feedback = hessian.factor.T.flip(0, 1).contiguous()
    roots = feedback.diagonal().clone()
    feedback /= roots[:, None]
    return partial(encode_rows, feedback=feedback, costs=(roots / roots.max()).square())


def _encode(
    rows: torch.Tensor,
    format: Format,
    rotation: InputTransform,
    search: Search,
    by_rows: RowFeedback | None,
) -> Encoded:
    def encode(targets: torch.Tensor) -> Encoded:
        assert isinstance(format.dtype, TrellisDType)
        parts = search(targets, format.dtype, rotation) | rotation.parts
        return Encoded(format, tuple(targets.shape), parts)

    if by_rows is None:
        return encode(rows)
    weights, done = rows[by_rows.rows], []
    errors = torch.zeros_like(weights)
    for turn in by_rows.turns:
        done.append(encode((weights[:, turn] + by_rows.shares[:, turn] @ errors).flatten(0, 1)))
        errors[:, turn] = weights[:, turn] - done[-1].decode().view_as(errors[:, turn])
    places = torch.cat([by_rows.rows[:, turn].flatten() for turn in by_rows.turns]).argsort()
    parts = {name: torch.cat([x.parts[name] for x in done])[places] for name in done[0].row_parts}
    return Encoded(format, tuple(rows.shape), parts | rotation.parts)


def rotation_gains(
    weight: torch.Tensor, pivots: torch.Tensor, gradient: torch.Tensor
) -> torch.Tensor:
    """Returns the factor by which rotating a weight's columns changes each row's cost of rounding.

    pivots: Those of the unrotated Hessian.
    gradient: Some rows of the gradient with respect to the unrotated rounding errors.

    A column's cost is its pivot times the row's sensitivity. A rotation keeps the product of the
    pivots and makes them about equal, so each becomes their geometric mean.
    """
    variances, costs = _column_variances(weight), gradient.square()
    rotated = (costs / pivots).sum(1) * (pivots.log() + variances.log()).mean().exp()
    return (rotated / (costs @ variances)).nan_to_num(1, 1)


def element_variances(weight: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Returns the variance that the scales allow for each element in these rows."""
    columns = _column_variances(weight)
    return (weight[rows].float().square() / columns).mean(1, keepdim=True) * columns


def error_share(format: Format, cols: int) -> float:
    """Predicts an element's squared rounding error as a share of its variance, without a search."""
    refined = _distortion(Format(RESIDUAL_DTYPE), cols) if format.residual else 1
    return _distortion(Format(format.dtype), cols) * (_RARE_SHARE + (1 - _RARE_SHARE) * refined)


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
