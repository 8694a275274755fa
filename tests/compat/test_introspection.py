"""Each test names a private part of torch, and fails if a release of torch changes it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fewbits.compat.introspection import conv_padding, version_of


def test_tensor_version_counts_changes_in_place():
    x = torch.zeros(4)
    before = version_of(x)
    x.add(1)
    assert version_of(x) == before
    x[:2].add_(1)
    assert version_of(x) > before


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", (1, 2)])
def test_conv_reversed_padding_repeated_twice_is_the_argument_of_pad(padding):
    conv, x = nn.Conv2d(2, 3, (4, 3), padding=padding, dilation=(1, 2)), torch.randn(1, 2, 9, 9)
    padded = F.pad(x, conv_padding(conv))
    torch.testing.assert_close(F.conv2d(padded, conv.weight, conv.bias, dilation=(1, 2)), conv(x))
