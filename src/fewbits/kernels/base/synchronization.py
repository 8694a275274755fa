"""Checks conditions on a device, also while a CUDA graph is captured and cannot wait for them."""

import torch

from fewbits.compat.torch_compile import assert_async


def is_capturing(tensor: torch.Tensor) -> bool:
    """Tells whether operations on this tensor are being captured into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def all_true(condition: torch.Tensor | bool) -> bool:
    """Tells whether every element of `condition` is true.

    During the capture of a CUDA graph it returns True, and adds an assertion to the graph.
    """
    if isinstance(condition, bool) or condition.is_meta:
        return condition is not False
    if is_capturing(condition):
        assert_async(condition.all())
        return True
    return bool(condition.all())
