"""Times casts of 16M values against torch, ml_dtypes, numkong and bitsandbytes.

Every library allocates its result.
"""

import argparse
from functools import partial

import bitsandbytes.functional as bnb
import ml_dtypes
import numkong
import numpy as np
import torch
from timing import (
    Work,
    against,
    describe_machine,
    print_header,
    print_row,
    require_close,
    time_interleaved,
)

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
# These casts must also beat the named peer by the given factor.
_EXTRA_TARGETS = {
    ("float8_e4m3fn", "float32"): ("torch", 2.5),
    ("float32", "float4_e2m1fn"): ("ml_dtypes", 8),
    ("float4_e2m1fn", "float32"): ("ml_dtypes", 8),
}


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


def compare(
    name: str,
    bytes_moved: int,
    rivals: dict[str, Work],
    seconds: float,
    extra_target: tuple[str, float] | None,
) -> None:
    """Prints fewbits' speed against the fastest peer, and against the peer of `extra_target`.

    The last column compares it with a copy into existing memory that reads and writes `bytes_moved`
    bytes in all.
    """
    source, destination = torch.ones(2, COUNT)
    times = time_interleaved(rivals | {"copy": partial(destination.copy_, source)}, seconds)
    ours = times.pop("fewbits")
    copy = times.pop("copy") * bytes_moved / (2 * source.nbytes)
    targets = {min(times, key=times.get): 0.95}
    if extra_target:
        targets.update([extra_target])
    for peer, target in targets.items():
        rates = f"{COUNT / ours / 1e9:.2f}", peer, f"{COUNT / times[peer] / 1e9:.2f}"
        ratio = times[peer] / ours
        print_row(name, *rates, f"{ratio:.2f}x", against(ratio, target), f"{copy / ours:.0%}")


def compare_cast(source: str, target: str, normal: torch.Tensor, seconds: float) -> None:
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
    bytes_moved = x.nbytes + fb.cast(x, target).nbytes
    compare(
        f"{source} → {target}", bytes_moved, rivals, seconds, _EXTRA_TARGETS.get((source, target))
    )


def compare_nf4(x: torch.Tensor, seconds: float) -> None:
    ours = partial(fb.quantize, x, "nf4:g64")
    theirs = partial(bnb.quantize_4bit, x, blocksize=64, quant_type="nf4")
    require_close(ours().dequantize(), bnb.dequantize_4bit(*theirs()), 0.01, "NF4")
    rivals = {"fewbits": ours, "bitsandbytes": theirs}
    compare("float32 → `nf4:g64`", x.nbytes + ours().nbytes, rivals, seconds, ("bitsandbytes", 15))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="the time to spend on each row")
    parser.add_argument("--only", default="", help="run only casts with this in a type's name")
    arguments = parser.parse_args()
    normal = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    describe_machine()
    print_header("Cast", "fewbits, G/s", "Peer", "Peer, G/s", "Speed", "Target", "Of copy speed")
    for source, target in _CASTS:
        if arguments.only in source + target:
            compare_cast(source, target, normal, arguments.seconds)
    if arguments.only in "nf4":
        compare_nf4(normal, arguments.seconds)


if __name__ == "__main__":
    main()
