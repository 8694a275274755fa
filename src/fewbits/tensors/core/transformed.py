"""Support for torch.func and forward-mode differentiation, which wrap only plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.autograd.forward_ad import unpack_dual

from fewbits.compat.torch_compile import in_fake_mode
from fewbits.compat.torch_tensors import in_forward_mode, in_transform, levels_of, without_override
from fewbits.errors import InputError
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format

Results = Sequence[torch.Tensor]


class Transformed(torch.Tensor):
    """What `cast` and `quantize` return inside a transform: decoded values that know their format.

    torch_ops/transforms.py gives it the arithmetic of a packed tensor.
    """

    format: Format

    @classmethod
    def of(cls, values: torch.Tensor, format: Format) -> Self:
        result = values.as_subclass(cls)
        result.format = format
        return result

    @property
    def storage_dtype(self) -> DType:
        return self.format.dtype

    def dequantize(self) -> torch.Tensor:
        with without_override():
            return self.clone()


def is_transformed(*tensors: torch.Tensor) -> bool:
    """Tells whether a call on these tensors is inside a transform, or has to carry a tangent."""
    return in_transform() or (in_forward_mode() and any(map(_has_tangent, tensors)))


def refuse_transforms(setting: str) -> None:
    if in_transform():
        raise InputError(f"torch.func cannot follow prepare's {setting}=; use torch.autograd")


def _has_tangent(x: torch.Tensor) -> bool:
    return unpack_dual(x).tangent is not None


def has_derivative(x: torch.Tensor) -> bool:
    """Tells whether a gradient or a tangent may have to pass through `x`."""
    with without_override():
        if in_forward_mode() and x.is_floating_point() and is_transformed(x):
            return True
        levels = levels_of(x) if in_transform() else [x]
        return torch.is_grad_enabled() and any(each.requires_grad for each in levels)


def outside_transforms(
    function: Callable[..., Results], *inputs: torch.Tensor | None, is_elementwise: bool = False
) -> Results:
    """Calls a function that has no derivative on ordinary tensors.

    Under `vmap` it is called for each sample, or once if it is elementwise in its one tensor.
    """
    if in_fake_mode():
        raise InputError("torch.compile cannot trace fewbits inside a torch.func transform")
    detached = (None if x is None else x.detach() for x in inputs)
    results: Results = _Outside.apply(function, is_elementwise, *detached)  # type: ignore[no-untyped-call]
    return results


class _Outside(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[..., Results], _: bool, *inputs: Any) -> Results:
        return tuple(function(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, is_elementwise: bool, *inputs: Any) -> Any:
        if is_elementwise:
            return outside_transforms(function, *inputs, is_elementwise=True), axes[2]
        if not info.batch_size:
            raise InputError("vmap cannot round an empty batch with fewbits")
        pairs = [*zip(inputs, axes[2:], strict=True)]
        samples = (
            [x if axis is None else x.select(axis, index) for x, axis in pairs]
            for index in range(info.batch_size)
        )
        results = (outside_transforms(function, *sample) for sample in samples)
        return tuple(map(torch.stack, zip(*results, strict=True))), 0
