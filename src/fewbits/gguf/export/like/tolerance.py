"""How far a stored tensor may be from the values that it was made of."""

from dataclasses import dataclass
from typing import Self

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from fewbits.gguf.file import blocks
from fewbits.numeric.dtypes import FloatDType
from fewbits.tensors.core.tensor import Tensor

# Each of ggml's types has a relative error of 1.5 to 2.5 times 2 ** -(bits a weight). The rest of
# this factor is for importance matrices and GPTQ, which move the weights that matter least.
_ERROR = 5.0
_ROW_FACTOR = 2.5  # how much worse than the whole one row may be
_MOST, _MOST_IN_A_ROW = 0.8, 0.95  # A row of zeros has an error of 1, and an unrelated row 1.4.
_LEAST_IN_A_ROW = 0.25  # Even a fine type may clip an outlier in a column that does not matter.
_UNDERFLOW = 2.0**-25  # Half precision rounds anything smaller to zero.
_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Tolerance:
    """The error that storing can cause. Without `relative`, only rounding to a float is allowed."""

    relative: float = 0.0  # of a tensor, as a share of its norm
    floor: float = _UNDERFLOW  # of an element, however small the values are

    @classmethod
    def of_type(cls, kind: GGMLQuantizationType) -> Self:
        if kind in blocks.PLAIN:
            return cls()
        block, size = GGML_QUANT_SIZES[kind]
        # A block's scale underflows long before its values do, and sooner with two levels.
        steps = 2**12 if block > 32 else 2**8
        return cls(_ERROR * 2 ** -(8 * size / block), _UNDERFLOW * steps)

    @classmethod
    def of_weight(cls, weight: torch.Tensor) -> Self:
        """Returns what a parameter has lost already, if it is quantized."""
        if not isinstance(weight, Tensor):
            return cls()
        format, dtype = weight.format, weight.format.dtype
        if not format.is_scaled and dtype.bits >= 16:
            return cls()
        bits = dtype.mantissa_bits + 3 if isinstance(dtype, FloatDType) else dtype.bits
        rows, cols = format.block
        # One outlier coarsens all that shares its scale.
        spread = 1.5 if rows == 1 and cols and cols <= 128 else 6
        return cls(spread * _ERROR * 2.0**-bits, _UNDERFLOW * 2**12)

    def __add__(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(self.relative + other.relative, max(self.floor, other.floor))

    def noise(self, cols: int) -> float:
        """Returns the squared distance under which rows are equal, however small they are."""
        return cols * self.floor**2

    def row_limit(self, squares: torch.Tensor, cols: int) -> torch.Tensor:
        """Returns the squared distance allowed to rows with these squared norms."""
        share = min(max(_ROW_FACTOR * self.relative, _LEAST_IN_A_ROW), _MOST_IN_A_ROW)
        share = share if self.relative else 2**-7  # bfloat16's spacing
        return share**2 * squares + _ROW_FACTOR**2 * self.noise(cols)

    def holds(self, theirs: torch.Tensor, ours: torch.Tensor, offset: float = 0) -> torch.Tensor:
        """Tells, for each row, whether theirs can be ours plus `offset`."""
        error = theirs - (ours + offset if offset else ours)
        if self.relative:
            return squares(error) <= self.row_limit(squares(ours + offset), ours.shape[1])
        limit = torch.maximum(_rounding(theirs), _rounding(ours)).add_(self.floor)
        return (error.abs_() <= limit).all(1)

    def failures(
        self, theirs: torch.Tensor, pool: torch.Tensor, order: torch.Tensor
    ) -> tuple[torch.Tensor, bool]:
        """Returns the rows that are not `pool[order]`, and whether the whole is close enough."""
        cols, passed, sums = theirs.shape[1], [], []
        step = max(_ELEMENTS_AT_ONCE // cols, 1)
        for rows, index in zip(theirs.split(step), order.split(step), strict=True):
            ours = gather(pool, index)
            passed.append(self.holds(rows, ours))
            if self.relative:
                sums.append(torch.stack([squares(rows - ours), squares(ours), squares(rows)]))
        failed = (~torch.cat(passed)).nonzero()[:, 0]
        if not self.relative:
            return failed, True
        errors, our_squares, their_squares = torch.cat(sums, 1).double()
        limit = min(self.relative, _MOST) ** 2 * our_squares + self.noise(cols)
        # A coarse type's tolerance would hide a factor, but rounding shrinks a row only as much as
        # it turns it.
        products = (our_squares + their_squares - errors) / 2
        turn = 1 - products**2 / (our_squares * their_squares)
        is_scaled = (products / our_squares - 1).abs() > 0.05 + 1.5 * turn
        is_scaled &= our_squares > 100 * self.noise(cols)
        return failed, bool((errors / limit).mean() <= 1 and is_scaled.double().mean() < 0.1)

    def fits(self, theirs: torch.Tensor, ours: torch.Tensor) -> bool:
        failed, is_close = self.failures(theirs, ours, torch.arange(len(ours)))
        return is_close and not len(failed)


def squares(rows: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.square()


def gather(pool: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Returns `pool[order]`, where -1 stands for a row of zeros."""
    rows = pool.index_select(0, order.clamp(min=0))
    rows[order < 0] = 0
    return rows


def _rounding(values: torch.Tensor) -> torch.Tensor:
    """Returns the most that rounding to the narrowest float which holds them has moved values.

    A file's type does not tell, since converters widen a 16-bit checkpoint to F32.
    """
    bits = values.contiguous().view(torch.int32)
    dropped = next((count for count in (16, 13) if not (bits & (1 << count) - 1).any()), 1)
    return values.abs().mul_(2.0 ** (dropped - 24))
