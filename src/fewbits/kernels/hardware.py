"""The types that a device multiplies in itself. All others are emulated."""

from functools import cache

import torch

from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType

_FP8 = dtypes.float8_e4m3fn, dtypes.float8_e5m2
_CPU_FEATURES = {
    dtypes.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    dtypes.float16: ("avx512_fp16", "amx_fp16"),
}


@cache
def multiplies_in(device: torch.device, dtype: DType) -> bool:
    if dtype in (dtypes.float32, dtypes.float64):
        return True
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        has_it = any(features.get(name) for name in _CPU_FEATURES.get(dtype, ()))
        return has_it and bool(torch.backends.mkldnn.is_available())
    if device.type != "cuda":
        return dtype in (dtypes.float16, dtypes.bfloat16)
    since = {dtypes.float16: (7, 0)} | dict.fromkeys(_FP8, (8, 9))
    since |= dict.fromkeys((dtypes.bfloat16, dtypes.tf32), (8, 0))
    return dtype in since and torch.cuda.get_device_capability(device) >= since[dtype]
