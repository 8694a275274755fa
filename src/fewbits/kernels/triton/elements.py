"""A dtype as kernels take it: constants that they are compiled for, and for a codebook a table."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from fewbits.kernels.reference import codebook_order
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType

_HARDWARE = {dtypes.float16: "float16", dtypes.bfloat16: "bfloat16"}


# Not a tuple, which Triton 3.6 would take apart.
@dataclass(frozen=True)
class Element:
    kind: str  # "integer", "codebook", "float", or "exponent" for a float that is nothing else
    bits: int  # in storage
    low: int = 0  # an integer's least value
    size: int = 0  # of a codebook
    # Of floats. A code of -1 is one that the type lacks.
    hardware: str = ""
    padding: int = 0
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
        return Element("integer", dtype.storage_bits, low=int(dtype.min))
    if isinstance(dtype, CodebookDType):
        return Element("codebook", dtype.bits, size=len(dtype.values))
    assert isinstance(dtype, FloatDType)
    is_float32 = dtype in (dtypes.float32, dtypes.tf32)
    return Element(
        "float" if dtype.signed else "exponent",
        dtype.storage_bits,
        hardware="float32" if is_float32 else _HARDWARE.get(dtype, ""),
        padding=dtype.storage_bits - dtype.bits,
        mantissa_bits=dtype.mantissa_bits,
        bias=dtype.bias,
        sign_shift=dtype.bits - 1,
        max_code=dtype.max_code,
        infinity_code=-1 if dtype.infinity_code is None else dtype.infinity_code,
        nan_code=-1 if dtype.nan_code is None else dtype.nan_code,
        has_negative_zero=dtype.has_negative_zero,
    )


@lru_cache(maxsize=None)  # a CUDA graph may go on reading any table that was made  # noqa: UP033
def table_of(dtype: DType, device: torch.device) -> torch.Tensor | None:
    """Rows of 256: each code's value; the midpoints between values; the code of each rank."""
    if not isinstance(dtype, CodebookDType):
        return None
    _, codes, midpoints = codebook_order(dtype, torch.float32)
    with torch.inference_mode(False):
        table = torch.zeros(3, 256, dtype=torch.float32, device="cpu")
        for row, values in enumerate((table.new_tensor(dtype.values), midpoints, codes)):
            table[row, : len(values)] = values
        return table.to(device)
