"""Sums of narrow integers do not overflow, whichever torch function makes them."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb

INDEX = torch.zeros(8, dtype=torch.long)
DTYPES = torch.int8, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64
SUMS = {
    "@": lambda u: u @ u.T,
    "reflected @": lambda u: u.T.__rmatmul__(u),
    "batched @": lambda u: u.view(2, 4, 8) @ u.T,
    "mm": lambda u: u.mm(u.T),
    "bmm": lambda u: torch.bmm(u[None], u.T[None]),
    "mv": lambda u: u.mv(u[0]),
    "dot": lambda u: u[0].dot(u[1]),
    "vdot": lambda u: torch.vdot(u[0], u[1]),
    "inner": lambda u: torch.inner(u, u),
    "outer": lambda u: torch.outer(u[0], u[1]),
    "kron": lambda u: torch.kron(u, u),
    "cross": lambda u: torch.linalg.cross(u[0, :3], u[1, :3]),
    "addmm": lambda u: torch.addmm(u[0], u, u, alpha=3),
    "addmv": lambda u: torch.addmv(u[0], u, u[1]),
    "addr": lambda u: torch.addr(u, u[0], u[1]),
    "addbmm": lambda u: torch.addbmm(u, u[None], u[None]),
    "baddbmm": lambda u: torch.baddbmm(u[None], u[None], u[None]),
    "addcmul": lambda u: torch.addcmul(u, u, u, value=5),
    "tensordot": lambda u: torch.tensordot(u, u, 2),
    "einsum": lambda u: torch.einsum("ij,kj->ik", u, u),
    "einsum of a list": lambda u: torch.einsum("ij,jk,kl->il", [u, u, u]),
    "einsum of one": lambda u: torch.einsum("ij->", u),
    "multi_dot": lambda u: torch.linalg.multi_dot([u, u, u]),
    "matrix_power": lambda u: u.matrix_power(3),
    "linear": lambda u: F.linear(u, u, u[0]),
    "linear by keyword": lambda u: F.linear(input=u, weight=u),
    "bilinear": lambda u: F.bilinear(u, u, u[None]),
    "conv1d": lambda u: F.conv1d(u[None], u[None]),
    "conv2d": lambda u: F.conv2d(u[None, None], u[None, None], padding=1),
    "conv_transpose2d": lambda u: F.conv_transpose2d(u[None, None], u[None, None]),
    "index_add": lambda u: u.index_add(0, INDEX, u),
    "index_put": lambda u: u.index_put((INDEX,), u, accumulate=True),
    "put": lambda u: u.put(INDEX, u[0], True),
    "scatter_add": lambda u: u.scatter_add(0, INDEX.expand(8, 8), u),
    "scatter_reduce": lambda u: u.scatter_reduce(0, INDEX.expand(8, 8), u, "sum"),
    "sum": lambda u: u.sum(),
    "cumsum": lambda u: u.flatten().cumsum(0),
    "prod": lambda u: u.prod(1),
    "cumprod": lambda u: u.cumprod(1),
    "trace": lambda u: u.trace(),
    "operator": lambda u: torch.ops.aten.mm.default(u, u),
}


@pytest.mark.parametrize("name", ["int4", "uint4", "int7"])
@pytest.mark.parametrize("function", SUMS.values(), ids=SUMS)
def test_the_sum_is_exact(function, name):
    top = fb.as_dtype(name).max
    values = torch.randint(top - 2, top + 1, (8, 8), generator=torch.Generator().manual_seed(0))
    actual = function(fb.cast(values, name))
    assert actual.dtype in (torch.int32, torch.int64)
    assert actual.tolist() == function(values).tolist()


@pytest.mark.parametrize("name", ["int4", "e4m3"])
def test_at_is_matmul_for_any_other_operand(name):
    u = fb.cast([[7] * 8], name)
    assert (u @ u.T).tolist() == [[392]]
    for other in fb.cast([[15]] * 8, "uint4"), *(torch.full((8, 1), 100).to(d) for d in DTYPES):
        for actual, expected in (
            (u @ other, fb.matmul(u, other)),
            (other.T @ u.T, fb.matmul(other.T, u.T)),
        ):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_out_and_factors():
    u = fb.cast([[7] * 8], "int4")
    assert torch.mm(u, u.T, out=torch.empty(0, dtype=torch.int32)).tolist() == [[392]]
    with pytest.raises(RuntimeError, match="must be an integer"):
        torch.addmm(u[:, :1], u, u.T, alpha=0.5)


def test_putting_without_a_sum_keeps_the_narrow_dtype():
    values, index = fb.cast([1, 2, 3], "int4"), torch.tensor([2])
    for result in values.put(index, values[:1]), values.index_put((index,), values[:1]):
        assert (result.dtype, result.tolist()) == (torch.int8, [1, 2, 1])
