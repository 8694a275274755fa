"""Times casts of 16M values against torch, ml_dtypes, numkong and bitsandbytes.

Every library allocates its result.
"""

from functools import partial
from pathlib import Path

import bitsandbytes.functional as bnb
import ml_dtypes
import numkong
import numpy as np
import torch
from tables import print_header, print_row, ratio
from timing import Work, require_close, time_interleaved

import fewbits as fb

SHAPE = 4096, 4096
COUNT = SHAPE[0] * SHAPE[1]
_NUMKONG = {
    "float32": "f32", "float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2", "float6_e2m3fn": "e2m3", "float6_e3m2fn": "e3m2",
}  # fmt: skip
_NARROW = [
    "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz",
    "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int8", "int4",
]  # fmt: skip
_CASTS = [
    *(pair for name in _NARROW for pair in (("float32", name), (name, "float32"))),
    ("bfloat16", "float8_e4m3fn"),
    ("float8_e4m3fn", "bfloat16"),
    ("float64", "float32"),
    ("float32", "float64"),
    ("float64", "bfloat16"),
    ("int32", "float32"),
    ("float32", "int32"),
    ("int32", "int8"),
    ("int64", "bfloat16"),
]


def numpy_type(name: str) -> type:
    return getattr(ml_dtypes, name, None) or getattr(np, name)


def as_floats(result: object) -> np.ndarray:
    if isinstance(result, numkong.Tensor):
        return np.asarray(result.astype("f32"))
    if isinstance(result, torch.Tensor):
        return result.float().numpy()
    return result.astype(np.float32)


def peers(values: np.ndarray, source: str, target: str) -> dict[str, Work]:
    """Returns the same cast in each other library that has both types."""
    found = {"ml_dtypes": partial(values.astype(numpy_type(source)).astype, numpy_type(target))}
    if all(hasattr(torch, name) and name != "int4" for name in (source, target)):
        tensor = torch.from_numpy(values).to(getattr(torch, source))
        found["torch"] = partial(tensor.to, getattr(torch, target))
    if {source, target} <= _NUMKONG.keys():
        array = numkong.astype(values, _NUMKONG[source])
        found["numkong"] = partial(array.astype, _NUMKONG[target])
    return found


def compare(name: str, rivals: dict[str, Work]) -> None:
    """Prints fewbits' speed beside that of the fastest peer."""
    times = time_interleaved(rivals, 1)
    ours = times.pop("fewbits")
    peer = min(times, key=times.get)
    rates = COUNT / ours / 1e9, COUNT / times[peer] / 1e9
    print_row(name, f"{rates[0]:.2f}", peer, f"{rates[1]:.2f}", ratio(*rates))


def compare_cast(source: str, target: str, normal: torch.Tensor) -> None:
    """Checks that all the libraries give the same values for one cast, and times them."""
    values = normal.abs() + 0.01 if "e8m0" in source + target else normal
    if "int" in source + target:
        values = values.round()  # The peers truncate, where fewbits rounds.
    if target == "float8_e8m0fnu":
        values = values.bfloat16().float() + 2**-18  # This avoids ties, which the peers round up.
    x = fb.cast(values, source)
    rivals = {"fewbits": partial(fb.cast, x, target), **peers(as_floats(x), source, target)}
    expected = as_floats(rivals["ml_dtypes"]())
    for name, work in rivals.items():
        np.testing.assert_array_equal(as_floats(work()), expected, f"{name} differs")
    compare(f"{source} → {target}", rivals)


def compare_nf4(x: torch.Tensor) -> None:
    ours = partial(fb.quantize, x, "nf4:g64")
    theirs = partial(bnb.quantize_4bit, x, blocksize=64, quant_type="nf4")
    require_close(ours().dequantize(), bnb.dequantize_4bit(*theirs()), 0.01, "NF4")
    rivals = {"fewbits": ours, "bitsandbytes": theirs}
    compare("float32 → `nf4:g64`", rivals)


def main(keep: Path) -> None:
    normal = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    print_header("Cast", "fewbits, G/s", "Fastest peer", "Its G/s", "Ratio")
    for source, target in _CASTS:
        compare_cast(source, target, normal)
    compare_nf4(normal)
