"""Runs Python in a child process, and reads a process's memory use. It needs Linux."""

import os
import subprocess
import sys
from pathlib import Path


def python(*arguments: object, **variables: str) -> str:
    """Runs Python with extra environment variables, and returns what it prints.

    The child can import the modules in this folder.
    """
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=environment)


def python_without_memory_reuse(*arguments: object) -> str:
    """Runs Python with an allocator that returns freed memory at once, so that peaks are true."""
    return python(*arguments, MALLOC_MMAP_THRESHOLD_="16384")


def _status_bytes(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(key)[2].split()[0])


def peak() -> int:
    """Returns this process's peak resident memory in bytes."""
    return _status_bytes("VmHWM:")


def reset_peak() -> int:
    """Resets the peak, and returns the bytes that are resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS:")
