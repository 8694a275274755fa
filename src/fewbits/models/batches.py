"""The inputs that users give for calibration and evaluation, as a list of batches."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from fewbits.tensors.inputs import as_plain

_EXPECTED = "token ids, a mapping such as a tokenizer returns, or a list of either"


def windows(ids: torch.Tensor, context: int) -> list[object]:
    """Consecutive batches of one sequence each. The last may be short."""
    return [window[None] for window in ids.split(context)]


def as_batches(inputs: object, context: int) -> list[object]:
    """A single sequence of ids is cut into windows, and a matrix of ids goes a row at a time."""
    if isinstance(inputs, str):
        raise TypeError(f"expected {_EXPECTED}, not text; tokenize it first")
    if isinstance(inputs, Mapping):
        return [
            {k: as_plain(v) if isinstance(v, list | np.ndarray) else v for k, v in inputs.items()}
        ]
    is_ids = isinstance(inputs, list) and inputs and isinstance(inputs[0], int)
    if is_ids or isinstance(inputs, torch.Tensor | np.ndarray):
        tensor = as_plain(inputs)
        if tensor.numel() == 0:
            return []
        if tensor.is_floating_point() or tensor.ndim > 2:
            return [tensor]
        return windows(tensor, context) if tensor.ndim == 1 else [*tensor.split(1)]
    if isinstance(inputs, Iterable):
        return [batch for item in inputs for batch in as_batches(item, context)]
    raise TypeError(f"expected {_EXPECTED}, not {type(inputs).__name__}")
