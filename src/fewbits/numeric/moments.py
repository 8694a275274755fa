"""The dtypes that an optimizer's moments can have."""

from fewbits.errors import InputError, UserError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType
from fewbits.numeric.names import as_dtype

_STATES = dtypes.float32, dtypes.bfloat16, dtypes.float8_e4m3fn, dtypes.int8


def as_state(state: object) -> DType:
    try:
        dtype = as_dtype(state)
    except UserError:
        dtype = None
    if dtype is None or dtype not in _STATES:
        raise InputError(f"the optimizer's state is float32, bf16, fp8 or int8, not {state!r}")
    return dtype
