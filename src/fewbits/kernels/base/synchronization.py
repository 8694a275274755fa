"""Checking a result on a device, which a CUDA graph cannot wait for."""

import torch


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def all_true(condition: torch.Tensor | bool) -> bool:
    """Whether all of it holds. A graph that is being recorded takes it to, and asserts it."""
    if isinstance(condition, bool) or condition.is_meta:
        return condition is not False
    if is_capturing(condition):
        torch._assert_async(condition.all())
        return True
    return bool(condition.all())
