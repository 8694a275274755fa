"""The rows that a weight multiplies, whatever kind of layer holds it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from fewbits.execution.layerwise import Call
from fewbits.modules.parameters import ParameterRef, Place

_PRODUCTS = F.linear, torch.matmul, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__


def input_rows(ref: ParameterRef, place: Place, call: Call) -> list[torch.Tensor]:
    """A float32 matrix for each of the weight's `parts`: an expert, or a convolution's group."""
    module: Any = place.module
    if ref.kind == "experts":
        return _expert_inputs(ref, place, call)
    x = (call.args[0] if call.args else next(iter(call.kwargs.values()))).detach().float()
    return _patches(module, x) if ref.kind == "convolution" else [x.reshape(-1, x.shape[-1])]


def _patches(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: torch.Tensor) -> list[torch.Tensor]:
    axes = len(conv.kernel_size)
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x.reshape(-1, *x.shape[-axes - 1 :]), conv._reversed_padding_repeated_twice, mode)
    geometry = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    width = conv.in_channels * math.prod(conv.kernel_size)
    return [*x.movedim(1, axes + 1).reshape(-1, width).chunk(conv.groups, 1)]


class _Spy(TorchFunctionMode):
    """Notes what is multiplied by each matrix of a stack."""

    def __init__(self, stack: torch.Tensor) -> None:
        super().__init__()
        self._stack = stack
        self.seen: list[list[torch.Tensor]] = [[] for _ in range(len(stack))]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) > 1 and type(args[1]) in (torch.Tensor, nn.Parameter):
            (x, weight), stack = args[:2], self._stack
            offset = (weight.data_ptr() - stack.data_ptr()) // stack.itemsize
            if 0 <= offset < stack.numel():
                first = offset // stack.stride(0)
                for expert, rows in enumerate(x if weight.ndim == x.ndim == 3 else [x], first):
                    self.seen[expert].append(rows.reshape(-1, rows.shape[-1]).float())
        return func(*args, **kwargs or {})


def _expert_inputs(ref: ParameterRef, place: Place, call: Call) -> list[torch.Tensor]:
    stack = getattr(place.module, place.attribute)
    with torch.no_grad(), _Spy(stack) as spy:
        place.module.forward(*call.args, **call.kwargs)
    nothing = torch.empty(0, ref.as_matrix(stack).shape[-1], device=stack.device)
    return [torch.cat([nothing, *rows]) for rows in spy.seen]
