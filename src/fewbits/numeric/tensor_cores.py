"""How NVIDIA's tensor cores sum products, as data.

The figures are from Khattak and Mikaitis (arXiv 2512.07004) and MMA-Sim (arXiv 2511.10909).
"""

from dataclasses import dataclass
from typing import NamedTuple

from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType, FloatDType
from fewbits.numeric.promotion import holds


@dataclass(frozen=True)
class Instruction:
    """A multiply-accumulate instruction, which adds `block` exact products to the running sum.

    The terms are aligned to the largest exponent among them, or to `least_exponent` if that is
    larger, and truncated to `alignment_bits` fraction bits. Their exact total is then truncated to
    `result_bits` fraction bits.
    """

    inputs: tuple[FloatDType, ...]
    block: int
    alignment_bits: int
    least_exponent: int
    result_bits: int = 23


class Issued(NamedTuple):
    """An instruction, and the types in which the two operands enter it."""

    instruction: Instruction
    x: FloatDType
    w: FloatDType


@dataclass(frozen=True, repr=False)
class TensorCore:
    """The instructions of one generation of GPU."""

    name: str
    instructions: tuple[Instruction, ...]  # the narrowest first

    def select_instruction(self, x: DType, w: DType) -> Issued:
        """Returns the narrowest instruction whose inputs represent both dtypes exactly."""
        if max(x.bits, w.bits) <= 8 and self.instructions[0].inputs[0].bits > 8:
            raise InputError(
                f"the {self.name} has no 8-bit float instruction; use h100, or set compute to fp16"
            )
        for instruction in self.instructions:
            a, b = ([each for each in instruction.inputs if holds(each, dtype)] for dtype in (x, w))
            if a and b:
                return Issued(instruction, a[0], b[0])
        raise InputError(
            f"no instruction of the {self.name} takes {x} and {w} exactly; "
            "set compute to tf32, bf16 or fp16"
        )

    def __repr__(self) -> str:
        return self.name


_A100 = (
    Instruction((dtypes.float16,), 8, 24, -132),
    Instruction((dtypes.bfloat16,), 8, 24, -132),
    Instruction((dtypes.tf32,), 4, 24, -132),
)
_H100 = (
    Instruction((dtypes.float8_e4m3fn, dtypes.float8_e5m2), 32, 13, -133, result_bits=13),
    Instruction((dtypes.float16,), 16, 25, -133),
    Instruction((dtypes.bfloat16,), 16, 25, -133),
    Instruction((dtypes.tf32,), 8, 25, -133),
)
TENSOR_CORES = {"a100": TensorCore("a100", _A100), "h100": TensorCore("h100", _H100)}
