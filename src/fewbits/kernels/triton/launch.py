"""Launches kernels on their operands' device, and works out sizes for them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_ONLY_COMPILES = ContextVar("only_compiles", default=False)


@triton.jit
def await_inputs() -> None:
    """Waits for the kernel before this one, and lets the next one start. Every kernel begins so.

    From Hopper on, a launch thereby overlaps the work before it (programmatic dependent launch).
    """
    if not IS_INTERPRETED and tl.target_info.cuda_capability_geq(9, 0):
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Runs a kernel on the device of its first argument, which must be a tensor.

    Triton alone would use the current device, wherever the operands are. An empty grid does
    nothing.
    """
    if 0 in grid:
        return
    constants.setdefault("enable_fp_fusion", True)  # Triton 3.10 changes the default to False.
    device: torch.device = args[0].device
    constants["launch_pdl"] = capability(device) >= (9, 0)
    constants |= {"grid": grid, "warmup": _ONLY_COMPILES.get()}
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        kernel.run(*args, **constants)
        return
    with torch.cuda.device(device):
        kernel.run(*args, **constants)


def compile_together(work: Callable[[], object]) -> None:
    """Compiles the kernels that `work` launches, in parallel. None runs, and errors wait."""

    def compiling() -> None:
        _ONLY_COMPILES.set(True)
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            work()

    copy_context().run(compiling)  # After Ctrl-C, Triton would leave its mode set in this one.


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """Returns the device's compute capability. The interpreter counts as an H100."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


@cache
def sm_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # The interpreter needs a count that lets small tests take the split-K path.
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def power_of_two(value: int, low: int, high: int) -> int:
    """Rounds `value` up to a power of two, and clamps it between `low` and `high`."""
    return max(low, min(high, 1 << (value - 1).bit_length()))


def aligned(data: torch.Tensor, size: int) -> torch.Tensor:
    """Returns `data` contiguous and aligned to `size` bytes, copying it only if necessary."""
    data = data.contiguous()
    return data if data.data_ptr() % size == 0 else data.clone()
