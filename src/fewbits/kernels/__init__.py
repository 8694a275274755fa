"""The reference, CPU and Triton back ends, and the storage that they work on."""

import ctypes
import sys
from importlib.util import find_spec
from pathlib import Path


def _load_openmp() -> None:
    """Loads torch's OpenMP runtime ahead of the core, without importing torch.

    The two then share it, whichever is imported first. A system may have no other.
    """
    if sys.platform == "linux" and (torch := find_spec("torch")) and torch.origin:
        for library in Path(torch.origin).parent.glob("lib/libgomp*.so*"):
            ctypes.CDLL(str(library))


if "torch" not in sys.modules:
    _load_openmp()
