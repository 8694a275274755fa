"""The test names the private function of torch that compat/torch_cpu.py calls."""

import pytest
import torch

from fewbits.compat.torch_cpu import onednn_linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_mkldnn_linear_pointwise_takes_a_plain_weight_in_either_order():
    x, weight = torch.randn(20, 48), torch.randn(30, 48)
    for each in weight, weight.T.contiguous().T:
        torch.testing.assert_close(onednn_linear(x, each), x @ weight.T)
