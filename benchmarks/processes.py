"""Runs Python in a child process, and reads a process's memory use. It needs Linux."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

# This script runs the command line, and then prints its peak memory.
_COMMAND = """
from processes import peak
import atexit, runpy

atexit.register(lambda: print(peak()))
runpy.run_module("fewbits", run_name="__main__")
"""


def python(*arguments: object, **variables: str) -> str:
    """Runs Python with extra environment variables, and returns what it prints.

    The child can import the modules in this folder.
    """
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=environment)


def timed_command(*arguments: object) -> dict[str, Any]:
    """Runs `fewbits`, and returns its JSON document with its `seconds` and `peak` memory added."""
    start = time.perf_counter()
    document, peak = python("-c", _COMMAND, *arguments, "--json").rstrip().rsplit("\n", 1)
    return json.loads(document) | {"seconds": time.perf_counter() - start, "peak": int(peak)}


def python_without_memory_reuse(*arguments: object) -> str:
    """Runs Python with an allocator that returns freed memory at once, so that peaks are true."""
    return python(*arguments, MALLOC_MMAP_THRESHOLD_="16384")


def _status_bytes(key: str, process: int | str = "self") -> int:
    return 1024 * int(Path(f"/proc/{process}/status").read_text().partition(key)[2].split()[0])


def peak(process: int | str = "self") -> int:
    """Returns a process's peak resident memory in bytes."""
    return _status_bytes("VmHWM:", process)


def reset_peak() -> int:
    """Resets the peak, and returns the bytes that are resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS:")
