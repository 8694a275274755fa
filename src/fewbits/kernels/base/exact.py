"""Float64 arithmetic that keeps what its rounding loses, so that a result is rounded only once."""

from typing import NamedTuple

import torch


class Exact(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor  # NaN where the value is not finite

    def rounded_to_odd(self) -> torch.Tensor:
        """A float64 that rounds to any narrower type, in any mode, as the exact value would."""
        is_inexact = (self.error.abs() > 0) & self.value.isfinite()
        is_too_large = is_inexact & (self.error.signbit() != self.value.signbit())
        bits = self.value.view(torch.int64) - is_too_large.long()
        return (bits | is_inexact).view(torch.float64)


def exact_sum(a: torch.Tensor, b: torch.Tensor) -> Exact:
    total = a + b
    b_part = total - a
    return Exact(total, (a - (total - b_part)) + (b - b_part))


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    spread = x * (2**27 + 1)
    top = spread - (spread - x)
    return top, x - top


def exact_product(a: torch.Tensor, b: torch.Tensor) -> Exact:
    product, (a1, a2), (b1, b2) = a * b, _halves(a), _halves(b)
    return Exact(product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2)


def exact_quotient(a: torch.Tensor, b: torch.Tensor) -> Exact:
    """The error has the right sign, and about the right size."""
    quotient = a / b
    back = exact_product(quotient, b)
    return Exact(quotient, ((a - back.value) - back.error) / b)


def exact_multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Exact:
    """The value is a * b + c, rounded once; the error has the right sign."""
    product = exact_product(a, b)
    head = exact_sum(c, product.value)
    tail = exact_sum(head.error, product.error).rounded_to_odd()
    return exact_sum(head.value, tail.nan_to_num(0, 0, 0))


def exact_integers(x: torch.Tensor) -> Exact:
    bits = x.view(torch.int64) if x.dtype == torch.uint64 else x.long()
    high = bits >> 32 & 0xFFFFFFFF if x.dtype == torch.uint64 else bits >> 32
    return exact_sum(high.double() * 2**32, (bits & 0xFFFFFFFF).double())


def as_float64(x: torch.Tensor) -> torch.Tensor:
    """Exact, or for a huge integer rounded to odd."""
    if x.is_floating_point() or x.itemsize < 8:
        return x.double()
    return exact_integers(x).rounded_to_odd()
