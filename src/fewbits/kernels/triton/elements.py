"""Describes dtypes to the kernels, as compile-time constants and codebook tables."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch

from fewbits.kernels.reference import codebook_order
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import level_table
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType, TrellisDType

_NATIVE = {
    dtypes.float16: "float16", dtypes.bfloat16: "bfloat16",
    dtypes.float32: "float32", dtypes.tf32: "float32",
    dtypes.float8_e4m3fn: "float8", dtypes.float8_e5m2: "float8",
}  # fmt: skip
_MOST_BITS_IN_TABLE = 5  # The 32 lanes of a warp hold such a table between them.


@dataclass(frozen=True)
class Element:
    """The facts about a dtype that a kernel is compiled for.

    This is not a named tuple, because Triton 3.6 would unpack one into separate arguments.
    """

    kind: str  # "integer", "codebook", "trellis", "float", or "exponent" for the likes of E8M0
    bits: int  # the width in storage
    min_value: int = 0  # the smallest value of an integer type
    codebook_size: int = 0
    # The remaining fields describe floats. A code of -1 means that the type has no such value.
    native: str = ""  # the GPU's own type that has the same bit layout, if there is one
    padding: int = 0  # the unused low bits in storage
    mantissa_bits: int = 0
    bias: int = 0
    sign_shift: int = 0
    max_code: int = 0
    infinity_code: int = -1
    nan_code: int = -1
    has_negative_zero: bool = False


@lru_cache(maxsize=256)
def element_of(dtype: DType) -> Element:
    if isinstance(dtype, IntDType):
        return Element("integer", dtype.storage_bits, min_value=int(dtype.min))
    if isinstance(dtype, CodebookDType):
        return Element("codebook", dtype.bits, codebook_size=len(dtype.values))
    if isinstance(dtype, TrellisDType):
        return Element("trellis", dtype.bits)
    assert isinstance(dtype, FloatDType)
    return Element(
        "float" if dtype.signed else "exponent",
        dtype.storage_bits,
        native=_NATIVE.get(dtype, ""),
        padding=dtype.storage_bits - dtype.bits,
        mantissa_bits=dtype.mantissa_bits,
        bias=dtype.bias,
        sign_shift=dtype.bits - 1,
        max_code=dtype.max_code,
        infinity_code=-1 if dtype.infinity_code is None else dtype.infinity_code,
        nan_code=-1 if dtype.nan_code is None else dtype.nan_code,
        has_negative_zero=dtype.has_negative_zero,
    )


@cache  # No table is ever evicted, because a captured CUDA graph may still read it.
def table_of(dtype: DType, device: torch.device) -> torch.Tensor | None:
    """Returns the lookup table of a codebook, a trellis or a narrow float on `device`, or None.

    Its rows of 256 floats hold the value of each code, and for a codebook the midpoints between the
    sorted values and the code of each sorted value. The last row starts with the table's address.
    """
    rows: list[Any]
    if isinstance(dtype, CodebookDType):
        _, codes, midpoints = codebook_order(dtype, torch.float32)
        rows = [dtype.values, midpoints, codes]
    elif isinstance(dtype, TrellisDType):
        rows = [level_table(dtype)]
    elif isinstance(dtype, FloatDType) and dtype.storage_bits <= _MOST_BITS_IN_TABLE:
        rows = [dtype.values]
    else:
        return None
    with torch.inference_mode(False):
        table = torch.zeros(4, 256, dtype=torch.float32, device=device)
        for row, values in enumerate(rows):
            table[row, : len(values)] = torch.as_tensor(values, device="cpu")
        table.view(torch.int64)[3, 0] = table.data_ptr()
        return table
