"""The private functions of torch that the GPU back end calls."""

import torch


def free_matmul_workspaces() -> None:
    """Makes cuBLAS allocate a new workspace when it is next called."""
    torch._C._cuda_clearCublasWorkspaces()


def int8_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns `a @ b` in int32, for int8 matrices."""
    return torch._int_mm(a, b)


def fp8_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    row_scales: torch.Tensor,
    column_scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Writes `(a @ b) * row_scales * column_scales + bias` to `out`, for FP8 matrices.

    `b` is column-major. The scales are float32, of shapes [rows, 1] and [1, columns], and the bias
    has the dtype of `out`.
    """
    torch._scaled_mm(a, b, row_scales, column_scales, bias, out_dtype=out.dtype, out=out)
