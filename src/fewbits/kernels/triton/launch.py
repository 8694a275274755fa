"""Starting a kernel on its operands' device."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


def launch(kernel: Any, programs: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """The first argument is a tensor. Triton itself would use the current device, whichever."""
    if 0 in programs:
        return
    constants.setdefault("enable_fp_fusion", True)
    device: torch.device = args[0].device
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        kernel[programs](*args, **constants)
        return
    with torch.cuda.device(device):
        kernel[programs](*args, **constants)


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """The interpreter stands for an H100."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


@cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(wanted: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << (wanted - 1).bit_length()))


def aligned(data: torch.Tensor, size: int) -> torch.Tensor:
    """Contiguous, and starting where words of `size` bytes can be read."""
    data = data.contiguous()
    return data if data.data_ptr() % size == 0 else data.clone()
