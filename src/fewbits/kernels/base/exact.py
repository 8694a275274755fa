"""Float64 arithmetic that keeps its rounding error, so that a result is rounded only once."""

from typing import NamedTuple

import torch


class Exact(NamedTuple):
    """A rounded float64 result, and the error that makes it exact when added."""

    value: torch.Tensor
    error: torch.Tensor  # NaN where the value is not finite

    def rounded_to_odd(self) -> torch.Tensor:
        """Returns a float64 that rounds to any narrower type, in any mode, like the exact value."""
        is_inexact = (self.error.abs() > 0) & self.value.isfinite()
        is_too_large = is_inexact & (self.error.signbit() != self.value.signbit())
        bits = self.value.view(torch.int64) - is_too_large.long()
        return (bits | is_inexact).view(torch.float64)


def exact_sum(a: torch.Tensor, b: torch.Tensor) -> Exact:
    """Adds with Knuth's TwoSum."""
    total = a + b
    b_part = total - a
    return Exact(total, (a - (total - b_part)) + (b - b_part))


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits each value into two of at most 26 bits, whose products are exact (Veltkamp)."""
    spread = x * (2**27 + 1)
    top = spread - (spread - x)
    return top, x - top


def exact_product(a: torch.Tensor, b: torch.Tensor) -> Exact:
    """Multiplies with Dekker's algorithm."""
    product, (a1, a2), (b1, b2) = a * b, _halves(a), _halves(b)
    return Exact(product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2)


def exact_quotient(a: torch.Tensor, b: torch.Tensor) -> Exact:
    """Divides. The error has the right sign, but only about the right size."""
    quotient = a / b
    back = exact_product(quotient, b)
    return Exact(quotient, ((a - back.value) - back.error) / b)


def exact_multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Exact:
    """Returns a * b + c, rounded once. Only the sign of the error is exact."""
    product = exact_product(a, b)
    head = exact_sum(c, product.value)
    tail = exact_sum(head.error, product.error).rounded_to_odd()
    return exact_sum(head.value, tail.nan_to_num(0, 0, 0))


def exact_integers(x: torch.Tensor) -> Exact:
    """Converts 64-bit integers to float64."""
    bits = x.view(torch.int64) if x.dtype == torch.uint64 else x.long()
    high = bits >> 32 & 0xFFFFFFFF if x.dtype == torch.uint64 else bits >> 32
    return exact_sum(high.double() * 2**32, (bits & 0xFFFFFFFF).double())


def as_float64(x: torch.Tensor) -> torch.Tensor:
    """Converts to float64 exactly, except that an integer over 2^53 is rounded to odd."""
    if x.is_floating_point() or x.itemsize < 8:
        return x.double()
    return exact_integers(x).rounded_to_odd()
