"""Comparisons where an operand is an unscaled tensor. They are of exact values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fewbits.numeric import dtypes
from fewbits.tensors.torch_ops.operators import Operand, as_operands, as_values, fits, register

_NAMES = {
    "eq": "", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
# The keywords by which a call can pass its two operands, in their order.
_KEYWORDS = "sorted_sequence", "input", "element", "elements", "other", "self", "boundaries",\
    "test_element", "test_elements"  # fmt: skip


def _rounded_to_odd(number: int) -> float:
    """Returns a float that compares with any narrower float as the integer itself does."""
    size = min(abs(number), 2**1000)
    dropped = max(size.bit_length() - 53, 0)
    kept = size >> dropped | (size % (1 << dropped) != 0)
    return math.ldexp(kept if number > 0 else -kept, dropped)


def _exact_values(operands: list[Operand], is_wide: bool) -> list[torch.Tensor]:
    """Returns plain tensors of one dtype, in which the operands compare as they really do."""
    operands = [_rounded_to_odd(x) if isinstance(x, int) else x for x in operands]
    is_wide = is_wide or not all(fits(x, dtypes.float32) for x in operands)
    device = next(x.device for x in operands if isinstance(x, torch.Tensor))
    values = (as_values(x, torch.float64 if is_wide else torch.float32).detach() for x in operands)
    return [x.to(device) if x.is_cpu and not x.ndim else x for x in values]


def _compare(function: Callable[..., Any], *args: Any, is_wide: bool = False, **named: Any) -> Any:
    """Calls `function` with the exact values of its first two arguments."""
    keywords = [name for name in _KEYWORDS if name in named]
    given = *args[:2], *(named.pop(name) for name in keywords)
    operands = as_operands(given) if len(given) == 2 else None
    if operands is None:
        return NotImplemented
    return function(*_exact_values(operands, is_wide), *args[2:], **named)


def _compare_in_place(function: Callable[..., Any], input: Any, other: Any) -> Any:
    result = _compare(function, input, other)
    return result if result is NotImplemented else input.copy_(result)


for _name, _alias in _NAMES.items():
    register(f"{_name} __{_name}__ {_alias}", partial(_compare, getattr(torch, _name)))
    register(f"{_name}_ {_alias}_", partial(_compare_in_place, getattr(torch, _name)))
for _name in "equal", "isin", "searchsorted", "bucketize":
    register(_name, partial(_compare, getattr(torch, _name)))
for _name in "isclose", "allclose":  # float32 would round the difference and the tolerances.
    register(_name, partial(_compare, getattr(torch, _name), is_wide=True))
register("__contains__", partial(_compare, lambda a, b: bool((a == b).any())))
