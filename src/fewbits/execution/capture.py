"""Capturing the rows that a weight multiplies, in any kind of layer."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from fewbits.compat.introspection import conv_padding
from fewbits.execution.layerwise import Call
from fewbits.modules.as_linear import AsLinear
from fewbits.modules.parameters import ParameterRef, Place

_PRODUCTS = F.linear, torch.matmul, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__


def before_each_call(
    ref: ParameterRef, place: Place, observe: Callable[[ParameterRef, Place, Call], None]
) -> RemovableHandle:
    """Registers a hook that passes each call of the module at `place` to `observe`."""
    return place.module.register_forward_pre_hook(
        lambda _, args, kwargs: observe(ref, place, Call(args, kwargs)), with_kwargs=True
    )


def input_rows(ref: ParameterRef, place: Place, call: Call) -> list[torch.Tensor]:
    """Returns the inputs that `call` multiplies by the weight, as float32 [samples, columns].

    There is one matrix for each of the weight's parts.
    """
    module: Any = place.module
    if ref.kind in ("experts", "attention", "recurrent"):
        return _recorded_inputs(ref, place, call)
    if ref.kind == "convolution" and module.transposed:
        return [_transposed_patches(ref, module, call)]
    x = (call.args[0] if call.args else next(iter(call.kwargs.values()))).detach().float()
    return _patches(module, x) if ref.kind == "convolution" else [x.reshape(-1, x.shape[-1])]


def _patches(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: torch.Tensor) -> list[torch.Tensor]:
    """Unfolds `x` into a row for each output position (im2col), with a matrix for each group."""
    axes = len(conv.kernel_size)
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x.reshape(-1, *x.shape[-axes - 1 :]), conv_padding(conv), mode)
    geometry = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    width = conv.in_channels * math.prod(conv.kernel_size)
    return [*x.movedim(1, axes + 1).reshape(-1, width).chunk(conv.groups, 1)]


def _transposed_patches(ref: ParameterRef, conv: Any, call: Call) -> torch.Tensor:
    """Returns no rows for a transposed convolution with groups, whose columns are its outputs."""
    found: list[torch.Tensor] = [
        conv.weight.new_empty(0, ref.as_matrix(conv.weight).shape[1], dtype=torch.float32)
    ]

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        found.append(x.flatten(0, -2).float())
        return x

    if ref.is_transposed:
        with torch.no_grad(), AsLinear(linear):
            conv.forward(*call.args, **call.kwargs)
    return found[-1]


class _RecordedError(Exception):
    """Ends a call of the experts before a product whose result nobody needs."""


class _ExpertInputRecorder(TorchFunctionMode):
    """Records the rows that are multiplied by each matrix of a stack of experts' weights.

    Architectures route tokens in their own ways, but all multiply by a view of the stack. Its
    storage offset tells which expert it is, or which comes first in a batched product.
    """

    def __init__(self, stack: torch.Tensor, stops_at_first: bool = False) -> None:
        super().__init__()
        self._stack, self._stops_at_first = stack, stops_at_first
        self.rows: list[list[torch.Tensor]] = [[] for _ in range(len(stack))]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) > 1 and type(args[1]) in (torch.Tensor, nn.Parameter):
            (x, weight), stack = args[:2], self._stack
            offset = weight.storage_offset() - stack.storage_offset()
            is_view = weight.untyped_storage().data_ptr() == stack.untyped_storage().data_ptr()
            if is_view and 0 <= offset < stack.numel():
                inputs = x if weight.ndim == x.ndim == 3 else [x]
                for expert, rows in enumerate(inputs, offset // stack.stride(0)):
                    self.rows[expert].append(rows.reshape(-1, rows.shape[-1]).float())
                if self._stops_at_first:
                    raise _RecordedError
        return func(*args, **kwargs or {})


def first_expert_input(place: Place, call: Call) -> torch.Tensor | None:
    """Runs the experts' module until it multiplies by the stack, and returns those rows, if any."""
    recorder = _ExpertInputRecorder(getattr(place.module, place.attribute), stops_at_first=True)
    with torch.no_grad(), suppress(_RecordedError), recorder:
        place.module.forward(*call.args, **call.kwargs)
    return next((rows[0] for rows in recorder.rows if rows), None)


def _recorded_inputs(ref: ParameterRef, place: Place, call: Call) -> list[torch.Tensor]:
    """Runs the module on `call`, and returns the rows that each part of the weight multiplied."""
    weight = getattr(place.module, place.attribute)
    stack = weight if ref.kind == "experts" else weight.unflatten(0, (ref.parts, -1))
    with torch.no_grad(), _ExpertInputRecorder(stack) as recorder, AsLinear(F.linear):
        place.module.forward(*call.args, **call.kwargs)
    no_rows = torch.empty(0, ref.as_matrix(weight).shape[-1], device=weight.device)
    return [torch.cat([no_rows, *rows]) for rows in recorder.rows]
