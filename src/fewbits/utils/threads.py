"""The number of threads that torch would compute on, without importing it."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def thread_count() -> int:
    """Returns the number that the environment sets, or else that of the physical cores."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    for name in "MKL_NUM_THREADS", "OMP_NUM_THREADS":
        with suppress(ValueError):  # OpenMP takes a list, with a number for each level of nesting.
            if (count := int(os.environ.get(name, "").partition(",")[0])) > 0:
                return min(count, os.cpu_count() or count)
    with suppress(OSError, ValueError):
        return _physical_cores()
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _physical_cores() -> int:
    """Counts those that this process may run on, and on a Mac only the performance cores."""
    if sys.platform == "linux":
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(siblings.format(x)).read_text() for x in os.sched_getaffinity(0)})
    elif sys.platform == "darwin":  # noqa: RET505  # mypy checks only this platform's branch.
        command = "/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"
        return int(subprocess.run(command, capture_output=True).stdout)
    else:
        import psutil

        return psutil.cpu_count(logical=False) or 1
