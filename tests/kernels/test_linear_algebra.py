"""The blocked factoring and solves, against LAPACK's in float64."""

import pytest
import torch
from support import relative_error

from fewbits.kernels.base.linear_algebra import (
    FasterLinears,
    cholesky_in_place,
    matmul,
    solve_right,
)


def hessian(size):
    x = torch.randn(2 * size, size)
    return x.T @ x


@pytest.mark.parametrize("size", [1, 100, 512, 513, 1200])
def test_the_factor_and_the_solves(size):
    matrix, rows = hessian(size), torch.randn(130, size)
    expected = torch.linalg.cholesky(matrix.double())
    factor = cholesky_in_place(matrix)
    assert factor.data_ptr() == matrix.data_ptr()
    assert relative_error(factor, expected) < 1e-5
    for triangle, upper in (factor, False), (factor.T, True):
        solved = rows.double() @ triangle.double().inverse()
        assert relative_error(solve_right(rows, triangle, upper), solved) < 1e-5


@pytest.mark.parametrize("row", [3, 600])
def test_a_matrix_that_is_not_positive_definite_has_no_factor(row):
    matrix = hessian(640)
    matrix[row, row] = -1
    assert cholesky_in_place(matrix) is None


def test_a_product_takes_slices_and_transposes():
    whole = torch.randn(300, 300)
    views = whole[:200, 100:], whole.T[:200, 100:], whole[:200, :200].clone()
    for a in views:
        for b in views:
            assert relative_error(matmul(a, b), a.double() @ b.double()) < 1e-6


@pytest.mark.parametrize("shape", [(2, 70, 160), (3, 160), (0, 160)])
@pytest.mark.parametrize("bias", [False, True])
def test_faster_linears_give_torchs_values_and_leave_gradients_alone(shape, bias):
    layer, x = torch.nn.Linear(160, 130, bias), torch.randn(shape)
    with FasterLinears():
        assert layer(x).requires_grad
        with torch.no_grad():
            found = layer(x)
    torch.testing.assert_close(found, layer(x))
