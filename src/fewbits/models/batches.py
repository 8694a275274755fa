"""The inputs that users give for calibration and evaluation, as a list of batches."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from fewbits.tensors.inputs import as_plain

_EXPECTED = "token ids, a mapping such as a tokenizer returns, or a list of either"


def windows(ids: torch.Tensor, context: int) -> list[object]:
    """Consecutive batches of one sequence each. The last may be short."""
    return [window[None] for window in ids.split(context)]


def _tensor(values: object) -> torch.Tensor:
    tensor = as_plain(values)
    is_ids = not tensor.is_floating_point() and tensor.dtype != torch.bool and tensor.ndim <= 2
    return tensor.long() if is_ids else tensor


def as_batches(inputs: object, context: int) -> list[object]:
    """A single sequence of ids is cut into windows, and a matrix of ids goes a row at a time."""
    if isinstance(inputs, str):
        raise TypeError(f"expected {_EXPECTED}, not text; tokenize it first")
    if isinstance(inputs, Mapping):
        batch = {
            k: _tensor(v) if isinstance(v, list | np.ndarray) else v for k, v in inputs.items()
        }
        if getattr(batch.get("input_ids"), "ndim", 0) != 1:
            return [batch]
        pieces = zip(*(windows(values, context) for values in batch.values()), strict=True)
        return [dict(zip(batch, piece, strict=True)) for piece in pieces]
    are_numbers = isinstance(inputs, list) and inputs and isinstance(inputs[0], int | float)
    if are_numbers or isinstance(inputs, torch.Tensor | np.ndarray):
        tensor = _tensor(inputs)
        if tensor.numel() == 0:
            return []
        if tensor.is_floating_point() or tensor.ndim > 2:
            return [torch.atleast_2d(tensor)]
        return windows(tensor, context) if tensor.ndim == 1 else [*tensor.split(1)]
    if isinstance(inputs, Iterable):
        return [batch for item in inputs for batch in as_batches(item, context)]
    raise TypeError(f"expected {_EXPECTED}, not {type(inputs).__name__}")
