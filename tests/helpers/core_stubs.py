"""Generates the type stubs of the compiled core. Run as a script, it rewrites the stub file."""

import subprocess
import sys
from pathlib import Path

from nanobind.stubgen import StubGen

from fewbits.kernels import _core

STUB_FILE = Path(__file__).parents[2] / "src/fewbits/kernels/_core.pyi"
HEADER = "# Generated from csrc/bindings by `make stubs`. Do not edit.\n"


def generate():
    """Returns the stubs of the core that is built, formatted as `make check` wants them."""
    generator = StubGen(_core, quiet=True)
    generator.put(_core)
    # nanobind leaves an array of any dtype without the type argument that strict mypy wants.
    text = HEADER + generator.get().replace("NDArray,", "NDArray[numpy.generic],")
    for command in ["check", "--fix-only", "--unsafe-fixes"], ["format"]:
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename", STUB_FILE]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True).stdout
    return text


if __name__ == "__main__":
    STUB_FILE.write_text(generate())
