"""Writes torch's convolutions, recurrent layers and attention projections as linear products."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fewbits.tensors.torch_ops.recurrent import RECURRENT, Linear

_ATTENTION = inspect.signature(F.multi_head_attention_forward)


class AsLinear(TorchFunctionMode):
    """Passes each product by a weight to `linear`, which takes the arguments of `F.linear`."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if written := _WRITTEN.get(func):
            return written(self._linear, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def _convolution(
    function: Callable[..., Any], is_transposed: bool, linear: Linear, input: torch.Tensor,
    weight: torch.Tensor, bias: Any = None, *rest: Any, **named: Any,
) -> torch.Tensor:  # fmt: skip
    """Multiplies the patches of the input (im2col), with a product for each group of channels."""
    later = ("output_padding", "groups", "dilation") if is_transposed else ("dilation", "groups")
    names = "stride", "padding", *later
    options = dict(zip(names, rest, strict=False)) | named
    groups, kernel = options.pop("groups", 1), weight.shape[2:]
    axis, taps = -1 - len(kernel), math.prod(kernel)
    # With one kernel for each tap, the function itself does the padding, strides and dilation.
    one_hot = torch.eye(taps, dtype=input.dtype, device=input.device).view(taps, *kernel)
    kernels = one_hot.expand(input.shape[axis], *one_hot.shape)
    kernels = kernels.contiguous() if is_transposed else kernels.flatten(0, 1)[:, None]
    patches = function(input, kernels, groups=input.shape[axis], **options).movedim(axis, -1)
    matrices = (
        (x.transpose(0, 1) if is_transposed else x).flatten(1) for x in weight.chunk(groups)
    )
    biases = [None] * groups if bias is None else bias.chunk(groups)
    products = map(linear, patches.chunk(groups, -1), matrices, biases)
    return torch.cat([*products], -1).movedim(-1, axis)


def _attention(linear: Linear, *args: Any, **kwargs: Any) -> Any:
    """Projects outside torch's function, which then multiplies only by identity matrices."""
    given: Any = _ATTENTION.bind(*args, **kwargs).arguments
    stacked, bias = given["in_proj_weight"], given["in_proj_bias"]
    names = "q_proj_weight", "k_proj_weight", "v_proj_weight"
    weights = (
        [*map(given.get, names)] if given.get("use_separate_proj_weight") else stacked.chunk(3)
    )
    biases = [None] * 3 if bias is None else bias.chunk(3)
    inputs = zip(("query", "key", "value"), weights, biases, strict=True)
    projected = {name: linear(given[name], weight, bias) for name, weight, bias in inputs}
    query = projected["query"]
    identity = torch.eye(query.shape[-1], dtype=query.dtype, device=query.device)
    plain = dict.fromkeys((*names, "out_proj_weight"), identity)
    given["use_separate_proj_weight"] = True
    absent = dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias"))
    out, attention = F.multi_head_attention_forward(**given | projected | plain | absent)
    return linear(out, given["out_proj_weight"], given["out_proj_bias"]), attention


CONVOLUTIONS = {
    function: partial(_convolution, function, bool(kind))
    for kind in ("", "_transpose")
    for function in (getattr(F, f"conv{kind}{axes}d") for axes in (1, 2, 3))
}
_WRITTEN: dict[Any, Callable[..., Any]] = {
    **RECURRENT,
    **CONVOLUTIONS,
    F.multi_head_attention_forward: _attention,
}
