"""Large float32 products, Cholesky factors and triangular solves, with no gradients.

torch leaves these to MKL, which does not use AVX-512 on AMD's processors. oneDNN does, and so
multiplies twice as fast there. The factoring and the solves are blocked, so that such products do
nearly all of their work.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fewbits.compat.torch_cpu import onednn_linear

_BLOCK = 512
_LEAST_SIZE = 128  # of each dimension. Below it, oneDNN takes longer to start than it saves.
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def contiguous(matrix: torch.Tensor) -> torch.Tensor:
    """Does what the method does, but transposes several times as fast on a CPU."""
    if matrix.stride(1) == 1 or not (matrix.is_cpu and matrix.numel()):
        return matrix.contiguous()
    # Shuffling the channels of one pixel is the only transposition that torch vectorizes.
    count = matrix.numel()
    pixel = matrix.T.contiguous().as_strided((1, count, 1, 1), (count, 1, count, count))
    return torch.channel_shuffle(pixel, matrix.shape[1]).view(matrix.shape)


def _suits_onednn(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_large = min(*a.shape, b.shape[1]) >= _LEAST_SIZE
    return _HAS_ONEDNN and is_large and a.is_cpu and a.dtype == b.dtype == torch.float32


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns a @ b for two matrices."""
    if not _suits_onednn(a, b):
        return a @ b
    return onednn_linear(contiguous(a), b.T.contiguous() if b.stride(0) == 1 else b.contiguous().T)


class FasterLinears(TorchFunctionMode):
    """Inside this context, linear layers with plain float32 weights multiply by `matmul`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_linear = func is torch.nn.functional.linear and not (kwargs or torch.is_grad_enabled())
        is_plain = is_linear and {type(each) for each in args[:2]} <= {
            torch.Tensor,
            torch.nn.Parameter,
        }
        if not (is_plain and args[1].ndim == 2):
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if args[2:] else None
        if not _suits_onednn(rows := x.reshape(-1, x.shape[-1]), weight.T):
            return func(*args)
        out = matmul(rows, weight.T).view(*x.shape[:-1], len(weight))
        return out if bias is None else out.add_(bias)


def cholesky_in_place(matrix: torch.Tensor) -> torch.Tensor | None:
    """Returns the lower factor as a view of `matrix`, or None unless that is positive definite."""
    size = _BLOCK if matrix.is_cpu else len(matrix)
    for first in range(0, len(matrix), size):
        own, rest = slice(first, first + size), matrix[first + size :, first + size :]
        lower, failure = torch.linalg.cholesky_ex(matrix[own, own].T)
        if failure:
            return None
        panel = solve_right(matrix[own, first + size :].T, lower.T, upper=True)
        matrix[own, own], matrix[own, first + size :] = lower.T, panel.T
        panel = contiguous(panel) if len(panel) else panel
        for row in range(0, len(rest), size):
            rest[row : row + size, row:] -= matmul(panel[row : row + size], panel[row:].T)
    return matrix.triu_().T


def solve_right(rows: torch.Tensor, triangle: torch.Tensor, upper: bool) -> torch.Tensor:
    """Returns rows @ inverse(triangle)."""
    if len(triangle) <= _LEAST_SIZE or len(rows) < _LEAST_SIZE or not rows.is_cpu:
        solved: torch.Tensor = torch.linalg.solve_triangular(
            triangle, rows, upper=upper, left=False
        )
        return solved
    size = _BLOCK if len(triangle) > _BLOCK else _LEAST_SIZE
    out, starts = rows.clone(memory_format=torch.contiguous_format), range(0, len(triangle), size)
    for first in starts if upper else reversed(starts):
        own = slice(first, first + size)
        rest = slice(own.stop, None) if upper else slice(first)
        out[:, own] = solve_right(out[:, own], triangle[own, own], upper)
        out[:, rest] -= matmul(out[:, own], triangle[own, rest])
    return out
