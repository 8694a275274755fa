"""Each test names a private function of torch that compat/torch_gpu.py calls. None needs a GPU."""

import pytest
import torch

from fewbits.compat import torch_gpu


def test_torch_int_mm_sums_in_int32():
    a, b = torch.randint(-128, 128, (2, 32, 64), dtype=torch.int8)
    sums = torch_gpu.int8_matmul(a, b.T)
    assert sums.dtype == torch.int32
    assert torch.equal(sums, a.int() @ b.int().T)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="on a CPU it takes only one scale")
@pytest.mark.parametrize("has_bias", [False, True])
def test_torch_scaled_mm_takes_row_and_column_scales_a_bias_and_an_output(has_bias):
    a = torch.randn(32, 64).to(torch.float8_e4m3fn)
    b = torch.randn(16, 64).to(torch.float8_e4m3fn)
    row_scales, column_scales = torch.rand(32, 1), torch.rand(1, 16)
    bias = torch.randn(16).bfloat16() if has_bias else None
    out = torch.zeros(32, 16, dtype=torch.bfloat16)
    torch_gpu.fp8_matmul(a, b.T, row_scales, column_scales, bias, out)
    expected = a.float() @ b.float().T * row_scales * column_scales
    if has_bias:
        expected += bias
    torch.testing.assert_close(out.float(), expected, rtol=0.02, atol=0.02)
