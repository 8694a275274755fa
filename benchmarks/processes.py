"""Running Python in a process of its own, and reading a process's memory. For Linux."""

import os
import subprocess
import sys
from pathlib import Path


def python(*arguments: object, **variables: str) -> str:
    """What it prints. It can import this module."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, env=environment
    ).stdout


def python_freeing_at_once(*arguments: object) -> str:
    """Or the allocator would keep what is freed, and use again what earlier work left over."""
    return python(*arguments, MALLOC_MMAP_THRESHOLD_="16384")


def _status(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(key)[2].split()[0])


def peak() -> int:
    return _status("VmHWM:")


def reset_peak() -> int:
    """Gives the bytes that are resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS:")
