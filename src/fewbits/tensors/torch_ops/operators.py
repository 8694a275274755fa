"""Arithmetic and `cat` where an operand is an unscaled tensor.

Such a tensor is its storage dtype: results follow promotion, and are rounded once.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fewbits.compat.torch_tensors import is_called_by_masked
from fewbits.kernels.base.exact import as_float64, exact_product, exact_quotient, exact_sum
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.base.tracing import opaque_node
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType, FloatDType
from fewbits.numeric.names import as_dtype
from fewbits.numeric.promotion import can_express, default_float, holds, result_type
from fewbits.tensors.core.casting import cast, wrap_around
from fewbits.tensors.core.gradients import straight_through
from fewbits.tensors.core.inputs import as_plain, as_tensor
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor
from fewbits.tensors.core.transformed import Transformed, has_derivative

Operand = torch.Tensor | float
_PLAIN = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_EXACT = {
    "add": exact_sum,
    "sub": lambda a, b: exact_sum(a, -b),
    "mul": exact_product,
    "div": exact_quotient,
}


def _is_unscaled(x: object) -> bool:
    return isinstance(x, Tensor | Transformed) and not x.format.is_scaled


def _rounds_writes(x: Any) -> bool:
    """Tells whether a write rounds to the storage dtype. A model's weight takes it in full."""
    return isinstance(x, Tensor) and _is_unscaled(x) and not x._is_weight


def as_operands(given: Sequence[Any]) -> list[Any] | None:
    """Returns the operands as tensors and numbers, or None if torch should handle the call."""
    if not any(map(_is_unscaled, given)):
        return None
    operands = [x.item() if isinstance(x, np.generic) else x for x in given]
    for x in operands:
        is_real_tensor = isinstance(x, torch.Tensor) and not x.is_complex()
        if not is_real_tensor and not isinstance(x, int | float):
            return None
    return [as_tensor(x) if isinstance(x, torch.Tensor) else x for x in operands]


def as_values(x: Operand, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        return torch.scalar_tensor(x, dtype=dtype, device="cpu")
    return as_float64(as_plain(x)) if dtype == torch.float64 else as_plain(x).to(dtype)


def fits(x: Operand, dtype: DType) -> bool:
    """Tells whether `dtype` holds a number exactly, or every value of a tensor's dtype."""
    if not isinstance(x, torch.Tensor):
        return can_express(dtype, x)
    return holds(dtype, _dtype_of(x))


def _needs_gradient(*operands: object) -> bool:
    tensors = (x for x in operands if isinstance(x, torch.Tensor))
    return any(map(has_derivative, tensors))


def _require_gradient_kept(target: Tensor, value: object) -> None:
    if _needs_gradient(value) and not target.is_floating_point():
        raise RuntimeError(
            f"writing to a tensor of {target.storage_dtype} would drop the value's gradient; cast "
            "the value to a new tensor, or detach() it"
        )


def _arithmetic(name: str, a: Operand, b: Operand, alpha: Any, dtype: DType) -> torch.Tensor:
    """Computes `a` with `alpha * b` under the named operator, rounded once to `dtype`."""
    if not dtype.is_floating_point:
        whole = getattr(torch, name)(as_values(a, torch.int64), as_values(b, torch.int64) * alpha)
        plain = TORCH_DTYPES.get(dtype)
        whole = whole.to(plain) if plain else wrap_around(whole, dtype)
        if not _needs_gradient(a, b):
            return _as_result(whole, dtype)
        a, b = as_values(a, torch.float32), as_values(b, torch.float32) * alpha
        return cast(straight_through(_PLAIN[name](a, b), lambda _: whole.float()), dtype)
    if dtype in (dtypes.float32, dtypes.float64):
        a, b = (as_values(x, TORCH_DTYPES[dtype]) for x in (a, b))
        return _PLAIN[name](a, b if alpha == 1 else b * alpha)  # type: ignore[no-any-return]
    if alpha == 1 and isinstance(dtype, FloatDType) and fits(a, dtype) and fits(b, dtype):
        # Rounding first to over twice the precision changes no result of these four operators.
        # The limits on range keep every product and quotient within float32's.
        is_small = dtype.mantissa_bits <= 10 and dtype.max < 2**60 and dtype.bias < 50
        wide = torch.float32 if is_small else torch.float64
        return cast(_PLAIN[name](as_values(a, wide), as_values(b, wide)), dtype)
    a, b = as_values(a, torch.float64), as_values(b, torch.float64) * alpha
    odd = _rounded_to_odd(a.detach(), b.detach(), name)
    return cast(straight_through(_PLAIN[name](a, b), lambda _: odd), dtype)


@opaque_node(lambda a, b, name: (a + b).contiguous())
def _rounded_to_odd(a: torch.Tensor, b: torch.Tensor, name: str) -> torch.Tensor:
    """Returns the exact result rounded to odd in float64, so that a second rounding is harmless."""
    return _EXACT[name](a, b).rounded_to_odd()


def _binary(
    name: str, input: Any, other: Any, *, alpha: Any = 1, in_place: bool = False, **options: Any
) -> Any:
    """Runs `+`, `-`, `*` or `/` in the promoted dtype, or in place in the input's own."""
    operands = as_operands((input, other))
    if operands is None or options.get("rounding_mode") or (in_place and not _rounds_writes(input)):
        return NotImplemented
    dtype = result_type(*operands)
    if name == "div" and not dtype.is_floating_point:
        dtype = default_float()
    if not dtype.is_floating_point and not isinstance(alpha, int):
        raise RuntimeError("alpha must be an integer for integer tensors")
    if not in_place:
        return _arithmetic(name, *operands, alpha, dtype)  # type: ignore[call-arg]
    if dtype.is_floating_point and not input.storage_dtype.is_floating_point:
        raise RuntimeError(f"a result of type {dtype} cannot be written to {input.storage_dtype}")
    _require_gradient_kept(input, other)
    return input.copy_(_arithmetic(name, *operands, alpha, input.storage_dtype))  # type: ignore[call-arg]


def _reflected(name: str, input: Any, other: Any, **options: Any) -> Any:
    return _binary(name, other, input, **options)


def _common(operands: list[Any], dtype: DType) -> list[torch.Tensor]:
    """Rounds the operands to `dtype`, and returns them as plain tensors of one torch dtype."""
    carrier = TORCH_DTYPES.get(dtype, torch.float32 if dtype.is_floating_point else torch.int16)
    if not dtype.is_floating_point and _needs_gradient(*operands):
        carrier = torch.float32
    scalars_as_tensors = (
        x if isinstance(x, torch.Tensor) else as_tensor(x, torch.float64) for x in operands
    )
    held = (x if fits(x, dtype) else cast(x, dtype) for x in scalars_as_tensors)
    return [as_plain(x).to(carrier) for x in held]


def _as_result(values: torch.Tensor, dtype: DType) -> torch.Tensor:
    return values if values.dtype == TORCH_DTYPES.get(dtype) else cast(values, dtype)


def _join(function: Callable[..., Any], tensors: Any, *args: Any, **options: Any) -> Any:
    """Runs `cat` or one of its relatives in the promoted dtype."""
    operands = as_operands(tensors)
    if operands is None:
        return NotImplemented
    dtype = result_type(*(x if _is_unscaled(x) and x.ndim else _dtype_of(x) for x in operands))
    return _as_result(function(_common(operands, dtype), *args, **options), dtype)


def _dtype_of(x: torch.Tensor) -> DType:
    return as_dtype(x if _is_unscaled(x) else x.dtype)


def _choose(function: Callable[..., Any], *given: Any, **options: Any) -> Any:
    """Runs an operator that chooses between its last two arguments, in their promoted dtype."""
    operands = as_operands(given[-2:]) if len(given) >= 2 and not options else None
    if operands is None:
        return NotImplemented
    dtype = result_type(*operands)
    return _as_result(function(*given[:-2], *_common(operands, dtype)), dtype)


def _where(*given: Any, **options: Any) -> Any:
    # torch.masked hides elements behind the extremes of `.dtype`, which must not saturate.
    if not torch.compiler.is_compiling() and is_called_by_masked():
        return NotImplemented
    return _choose(torch.where, *given, **options)


def _unary(function: Callable[..., Any], input: Any, **options: Any) -> Any:
    """Runs a unary operator such as `neg`, and keeps the storage dtype. Integers wrap."""
    if not _is_unscaled(input) or options:
        return NotImplemented
    dtype, values = result_type(input), function(as_plain(input))
    if dtype.is_floating_point:
        return _as_result(values, dtype)
    return _arithmetic("add", values, 0, 1, dtype)


def _assign(function: Callable[..., Any], target: Any, *given: Any, **options: Any) -> Any:
    """Casts the written value straight to the target's storage dtype, to round it only once."""
    operands = as_operands((target, given[-1])) if given and _rounds_writes(target) else None
    ends_in_non_blocking = function is torch.Tensor.copy_ and len(given) > 1
    if operands is None or ends_in_non_blocking:
        return NotImplemented
    _require_gradient_kept(target, given[-1])
    if _is_unscaled(given[-1]) and given[-1].format == target.format:
        return NotImplemented
    value = as_plain(cast(operands[1], target.storage_dtype)).to(target.dtype)
    return function(target, *given[:-1], value, **options)


def register(names: str, shortcut: Callable[..., Any]) -> None:
    """Makes `shortcut` answer the torch functions and methods that have any of these names."""
    for name in names.split():
        for owner in torch, torch.Tensor:
            if function := getattr(owner, name, None):
                SHORTCUTS[function] = shortcut


for _name, _aliases in {
    "add": "add", "sub": "sub subtract", "mul": "mul multiply", "div": "div divide true_divide",
}.items():  # fmt: skip
    _dunder = _name.replace("div", "truediv")
    register(f"{_aliases} __{_dunder}__", partial(_binary, _name))
    register(f"r{_name} __r{_name}__ __r{_dunder}__", partial(_reflected, _name))
    _in_place = " ".join([*(f"{alias}_" for alias in _aliases.split()), f"__i{_dunder}__"])
    register(_in_place, partial(_binary, _name, in_place=True))
for _name in "cat", "concat", "concatenate", "stack", "hstack", "vstack":
    register(_name, partial(_join, getattr(torch, _name)))
for _name in "maximum", "minimum":
    register(_name, partial(_choose, getattr(torch, _name)))
SHORTCUTS[torch.where] = _where
register("neg negative __neg__", partial(_unary, torch.neg))
register("abs absolute __abs__", partial(_unary, torch.abs))
register("bitwise_not __invert__", partial(_unary, torch.bitwise_not))
for _name in "__setitem__", "copy_", "fill_":
    SHORTCUTS[getattr(torch.Tensor, _name)] = partial(_assign, getattr(torch.Tensor, _name))
