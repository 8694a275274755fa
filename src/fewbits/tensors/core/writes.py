"""Decides what a write to a packed tensor stores, so that no change is rounded away unnoticed.

Rounding loses a change that is small beside the distance between two codes, as an optimizer's step
or a merged adapter is. A model's weight is then widened to floats, and takes the change in full.
Any other tensor keeps its format, and refuses an update that it would mostly lose.
"""

import warnings
from collections.abc import Callable
from operator import attrgetter

import torch

from fewbits.errors import InputError
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core.encoding import encode_unscaled
from fewbits.tensors.core.views import narrow_decoded

_NEGLIGIBLE = 1e-3  # the share of a change that a weight may lose, and stay in its format
_MOST_LOST = 0.5  # the share of an update that any other tensor may lose
_KIND = attrgetter("dtype", "block", "is_scaled", "asymmetric", "offset", "has_super_blocks")


def _distance(encoded: Encoded, values: torch.Tensor) -> float:
    """Returns how far the stored values are from `values`, once rounded to the latter's dtype."""
    held = narrow_decoded(encoded.decode(), values.dtype, encoded.format)
    is_same = (held == values) | held.isnan() & values.isnan()
    errors = (held.float() - values.float()).masked_fill_(is_same, 0)
    return float(torch.linalg.vector_norm(errors, dtype=torch.float64))


def in_full(
    format: Format, values: torch.Tensor, encode: Callable[[], Encoded], old: Encoded | None = None
) -> Encoded:
    """Returns `encode()` if that holds a weight's new `values`, and else stores them as floats.

    `old` is what the weight held before, if it had the same shape.
    """
    wide = as_dtype(values.dtype) if values.itemsize == 2 else dtypes.float32
    if values.is_meta or (format.dtype == wide and not format.is_scaled):
        return encode()
    change = None if old is None else _distance(old, values)
    if old is not None and change == 0:
        return old
    if not format.has_trellis:  # whose search is slow, and is never exact
        rounded = encode()
        if _distance(rounded, values) <= _NEGLIGIBLE * (change or 0):
            return rounded
    return encode_unscaled(values, wide)


def require_kept(old: Encoded, new: Encoded, values: torch.Tensor) -> None:
    """Raises if `new`, which stores the updated `values`, has lost most of the update."""
    if not values.is_meta and _distance(new, values) > _MOST_LOST * _distance(old, values):
        raise InputError(
            f"this change is so small that rounding to {old.format} would lose most of it; make "
            "it to the tensor's dequantize(), and quantize that at the end"
        )


def are_alike(a: Format, b: Format) -> bool:
    """Tells whether two formats differ at most in the dtype of their scales.

    One tensor's scales may have been too large or too small for the usual one.
    """
    return bool(_KIND(a) == _KIND(b)) and bool(a.residual) == bool(b.residual)


def warn_of_change(old: Format, new: Format) -> None:
    message = f"a weight in {old} is now stored in {new}, so that its new values are not rounded"
    if not new.is_scaled and new.dtype.bits >= 16:
        message += "; quantize_model(model.dequantize()) makes a transformers model small again"
    warnings.warn(message, stacklevel=1)
