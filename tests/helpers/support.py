"""Helpers that several test files use."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import fewbits as fb
from fewbits.kernels.base.packing import pack
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.parts import parts_of
from fewbits.tensors.core.weights import from_storage

# One of each way to store a weight.
FORMATS = [
    "int8:g32", "int8:channel", "int8:tensor", "int8:g64:asym", "uint8:channel:asym", "int4:g32",
    "int4:g128:asym", "int4:g20", "int4:channel", "uint4:g32:asym", "int2:g32", "int3:g32",
    "int5:g64", "int6:g32:asym", "int7:g32", "int4:g32:scale=bf16", "int4:g32:dq", "nf4:g64",
    "nf4:g64:dq", "iq4:g32", "e4m3:channel", "e4m3:tensor", "e4m3:g32", "e4m3:16x32", "e4m3:none",
    "e5m2:channel", "float8_e4m3fnuz:channel", "e3m2:g32", "fp4:g32", "mxfp4", "mxfp6", "mxfp8",
    "nvfp4", "int8:16x32:asym", "bf16", "fp16", "tf32", "codebook[-1,-0.25,0,0.5,1]:g32",
    "q2_k", "q3_k", "q4_k", "iq4_xs", "q5_1",
]  # fmt: skip


@contextmanager
def on_backend(name):
    with mock.patch.dict(os.environ, FEWBITS_ISA=name):
        yield


def takes_bytes(isa):
    """Tells whether these kernels fold weights, and multiply a plain int8 cache in integers."""
    return isa not in ("avx2", "avx512bw", "reference")


def random_codes(format, *shape):
    """Returns a tensor with super-blocks whose codes and integer scales take any value."""
    format, parts = fb.Format(format), {}
    for name, spec in parts_of(format).items():
        if spec.holds_floats:
            parts[name] = torch.randn(spec.grid(shape)).half().view(torch.uint8)
        else:
            codes = torch.randint(1 << spec.bits, spec.grid(shape), dtype=torch.uint8)
            parts[name] = pack(codes, spec.bits)
    return from_storage(Encoded(format, shape, parts=parts), torch.float32)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_identical(actual, expected):
    """Equal in shape, dtype and value, with NaN equal to NaN and the sign of zero compared."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if expected.is_floating_point():
        assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all()


def assert_same_storage(actual, expected):
    assert isinstance(actual, fb.Tensor)
    assert (actual.format, actual.shape, actual.dtype) == (
        expected.format,
        expected.shape,
        expected.dtype,
    )
    assert torch.equal(actual.codes(), expected.codes())
    for name in "scale", "zero_point":
        if getattr(expected, name) is not None:
            assert torch.equal(getattr(actual, name), getattr(expected, name))


def run_python(code, *arguments):
    """Runs code in a new process."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def run_script(name, *arguments):
    """What a script beside this file prints."""
    command = [sys.executable, Path(__file__).parent / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def under_two_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    command = [sys.executable, "-m", *launch, f"--master-port={port}", *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        command, env=os.environ | loopback, capture_output=True, text=True, timeout=240, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
