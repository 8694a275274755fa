"""Facts about tensors and layers that torch gives only under private names."""

import torch
from torch import nn


def version_of(tensor: torch.Tensor) -> int:
    """Returns a counter that rises whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def conv_padding(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> list[int]:
    """Returns a convolution's padding as `F.pad` takes it, with "same" and "valid" resolved."""
    return conv._reversed_padding_repeated_twice
