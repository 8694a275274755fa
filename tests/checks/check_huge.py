"""A tensor of more than 2^31 elements, for `make stress`. It takes 14 GB of memory."""

import pytest
import torch
from support import relative_error

import fewbits as fb

ROWS, COLS = 2**15 + 40, 2**16


@pytest.fixture(scope="module")
def huge():
    x = torch.empty(ROWS, COLS).copy_(torch.randn(COLS))
    x[-3:] = torch.randn(3, COLS)
    assert x.numel() > 2**31
    return x


def test_cast(huge):
    narrow, expected = fb.cast(huge, "fp4"), fb.cast(huge[-1], "fp4")
    assert narrow.nbytes == huge.numel() // 2
    assert torch.equal(narrow[-1].codes(), expected.codes())
    one_row = fb.cast(huge.view(-1), "fp4")._cell.encoded.codes
    assert torch.equal(one_row[:, -COLS // 2 :], expected._cell.encoded.codes)


def test_quantize_multiply_save_and_load(huge, tmp_path):
    fb.save_tensors({"w": fb.quantize(huge, "int8")}, tmp_path / "w")
    q, tail = fb.load_tensors(tmp_path / "w")["w"], fb.quantize(huge[-3:], "int8")
    x = torch.randn(2, COLS)
    for rows, compute in (1, None), (2, None), (1, "int8"), (2, "int8"):
        out = fb.linear(x[:rows], q, compute=compute)
        assert relative_error(out[:, -3:], fb.linear(x[:rows], tail, compute=compute)) < 1e-5
    assert torch.equal(q[-3:].dequantize(), tail.dequantize())
    assert torch.equal((torch.arange(ROWS) == ROWS - 1).float()[None] @ q, tail[-1:].dequantize())


def test_an_optimizer_step(huge):
    parameter = torch.nn.Parameter(huge)
    parameter.grad, before = huge, huge[-1].clone()  # one memory for both, as each is read once
    fb.training.AdamW([parameter], lr=0.5, weight_decay=0).step()
    torch.testing.assert_close(huge[-1], before - 0.5 * before.sign(), rtol=0, atol=0.01)
