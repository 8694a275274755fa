"""Runs a default build, which is installed in FEWBITS_BUILD, on processors that qemu emulates."""

import os
import subprocess
import sys
import sysconfig

import pytest

# Prints the kernels that the build offers, after a product on each. Under qemu, torch would take a
# minute to import.
PROGRAM = """
import numpy as np
from fewbits.kernels.native import KERNELS, TiledMatrix, Tiles, _core, element_of
from fewbits.numeric.dtypes import int8

random = np.random.default_rng(0)
codes = random.integers(-128, 128, (40, 256), np.int8)
x = random.standard_normal((30, 256), np.float32)
for name, kernels in KERNELS.items():
    layout = element_of(int8), _core.Part.codes
    tiled = np.zeros(kernels.tiled_bytes(40, 256, *layout), np.uint8)
    kernels.tile(codes.view(np.uint8), 256, *layout, tiled, 1)
    planes = (tiled, int8), None, None, None, None
    matrix = TiledMatrix(kernels, Tiles(codes.shape, planes, 256, 1.0, None, None))
    for rows in x[:1], x:
        expected = rows @ codes.T
        floats, integers = np.zeros_like(expected), np.zeros_like(expected)
        matrix.linear_float(rows, None, floats, None, 1)
        matrix.linear_int8(rows, None, integers, 32, False, False, 1)
        for out, tolerance in (floats, 1e-5), (integers, 2e-2):
            assert np.linalg.norm(out - expected) < tolerance * np.linalg.norm(expected)
    print(name)
"""


def run(*emulator, isa=""):
    """Returns the kernels that ran, and the error output."""
    # -S keeps out an editable install, which would come before the build.
    path = os.pathsep.join([os.environ["FEWBITS_BUILD"], sysconfig.get_path("platlib")])
    environment = os.environ | {"PYTHONPATH": path, "FEWBITS_ISA": isa, "OMP_NUM_THREADS": "1"}
    environment["OPENBLAS_CORETYPE"] = "Nehalem"  # Every emulated processor runs that.
    command = [*emulator, sys.executable, "-S", "-c", PROGRAM]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split(), result.stderr


def test_the_build_has_only_the_best_kernels_and_the_portable_ones():
    names, errors = run()
    assert len({*names} - {"amx", "portable"}) <= 1
    assert names[-1] == "portable"
    assert not errors


def test_a_processor_without_avx_runs_the_portable_kernels():
    names, errors = run("qemu-x86_64", "-cpu", "Nehalem")
    assert names == ["portable"]
    assert "fewbits" not in errors


@pytest.mark.parametrize(("isa", "warnings"), [("", 1), ("portable", 0)])
def test_a_build_says_once_that_it_lacks_the_best_kernels(isa, warnings):
    if "avx2" in run()[0]:
        pytest.skip("this processor is no newer than the emulated one")
    names, errors = run("qemu-x86_64", "-cpu", "Haswell", isa=isa)
    assert names == ["portable"]
    assert errors.count("lacks the avx2 kernels") == errors.count("pip install") == warnings
