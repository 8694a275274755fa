"""The private names of torch that fewbits needs under torch.compile and in CUDA graphs."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake

__all__ = ["assert_async", "in_fake_mode", "is_fake", "nonstrict_trace"]

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Asserts a boolean scalar on its own device, without waiting for that device.
assert_async = torch._assert_async


def in_fake_mode() -> bool:
    """Tells whether new tensors are fake, as they are while torch.compile traces."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def nonstrict_trace(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes Dynamo trace a function by running it on fake tensors, not by reading its bytecode."""
    return torch._dynamo.nonstrict_trace(function)
