"""Capturing the rows that a weight multiplies, in any kind of layer."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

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
    if ref.kind in ("experts", "attention", "recurrent"):
        return _recorded_inputs(ref, place, call)
    if ref.kind == "convolution":
        return _patches(ref, place.module, call)
    x = (call.args[0] if call.args else next(iter(call.kwargs.values()))).detach().float()
    return [x.reshape(-1, x.shape[-1])]


class _RecordedError(Exception):
    """Ends a module's call before a product whose result nobody needs."""


def _patches(ref: ParameterRef, conv: Any, call: Call) -> list[torch.Tensor]:
    """Returns a row for each output position (im2col), with a matrix for each group.

    A transposed convolution with groups gives no rows, since its columns are its outputs.
    """
    found = []

    def record(x: torch.Tensor, *_: object) -> torch.Tensor:
        found.append(x.flatten(0, -2).float())
        if len(found) == conv.groups:
            raise _RecordedError
        return x

    if ref.parts == conv.groups:
        with torch.no_grad(), suppress(_RecordedError), AsLinear(record):
            conv.forward(*call.args, **call.kwargs)
    return found or [_no_rows(ref, conv.weight)] * ref.parts


def _no_rows(ref: ParameterRef, weight: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, ref.as_matrix(weight).shape[-1], device=weight.device).float()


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
    return [torch.cat([_no_rows(ref, weight), *rows]) for rows in recorder.rows]
