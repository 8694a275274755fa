"""The kernel that norms pieces of rows, such as heads, and gives them their rotary positions."""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import load_floats, narrow, widen
from fewbits.kernels.triton.launch import await_inputs


@triton.jit
def _normed(
    x: tl.tensor, at: tl.tensor, mask: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    N: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads all SIZE values of a piece in the order `at`, and applies the norm N if it is given."""
    values = widen(load_floats(x + at, mask))
    if N is not None:
        if N.is_centered:
            values = tl.where(mask, values - tl.sum(values) / SIZE, 0.0)
        values /= tl.sqrt_rn(tl.sum(values * values) / SIZE + N.epsilon)
        if weight is not None:
            values *= N.offset + widen(load_floats(weight + at, mask))
        if bias is not None:
            values += widen(load_floats(bias + at, mask))
    return values


@triton.jit(do_not_specialize=["height"])
def normalize(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rotary: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    row_stride: tl.tensor,
    piece_stride: tl.tensor,
    N: tl.constexpr,
    PAIRING: tl.constexpr,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Norms one piece into the contiguous `out`, and turns its first PAIRS pairs of dimensions.

    `rotary` is None, or cosines and sines as [2, height, PAIRS]. runtime/steps.py has the pairings.
    """
    await_inputs()
    row, piece, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    x, mask = x + row * row_stride + piece * piece_stride, at < SIZE
    if rotary is None:
        values = _normed(x, at, mask, weight, bias, N, SIZE)
    else:
        turns = at < 2 * PAIRS
        pair, side = (at // 2, at % 2) if PAIRING == "neighbours" else (at % PAIRS, at // PAIRS)
        APART: tl.constexpr = PAIRS if PAIRING == "halves" else 1
        first = pair if PAIRING == "halves" else 2 * pair
        own = _normed(x, tl.where(turns, first + side * APART, at), mask, weight, bias, N, SIZE)
        others = tl.where(turns, first + (1 - side) * APART, at)
        other = _normed(x, others, mask, weight, bias, N, SIZE)
        cos = tl.load(rotary + row * PAIRS + pair, turns, 1.0)
        sin = tl.load(rotary + (height + row) * PAIRS + pair, turns, 0.0)
        values = own * cos + tl.where(side == 0, -sin, sin) * other
    address = out + (row * tl.num_programs(1) + piece) * SIZE + at
    tl.store(address, narrow(values, out.dtype.element_ty), mask)
