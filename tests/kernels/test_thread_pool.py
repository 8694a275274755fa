"""Tests the threads of a build without OpenMP, through a driver that needs only the runtime."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CORE = Path(__file__).parents[2] / "csrc"
SOURCES = [Path(__file__).with_name("thread_pool.cpp"), CORE / "runtime.cpp"]
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
# ThreadSanitizer supports neither new threads after a fork nor a limit on memory.
SANITIZED_CASES = ["sizes", "reuse", "sleeping", "concurrent", "nested", "exiting"]
CASES = [*SANITIZED_CASES, "forking", *(["refused"] if sys.platform == "linux" else [])]

pytestmark = pytest.mark.skipif(not shutil.which(COMPILER[0]), reason="needs a C++ compiler")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def compile_to(program, *arguments):
    return run(*COMPILER, "-std=c++17", "-pthread", f"-I{CORE}", *arguments, "-o", program)


def require_success(result):
    assert result.returncode == 0, f"{result.args}\n{result.stderr}"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    program = tmp_path_factory.mktemp("thread_pool") / "driver"
    require_success(compile_to(program, *SOURCES))
    return program


@pytest.mark.parametrize("case", CASES)
def test_the_pool(driver, case):
    require_success(run(driver, case))


@pytest.mark.exhaustive
def test_the_pool_has_no_data_races(tmp_path):
    program, empty = tmp_path / "driver", tmp_path / "empty.cpp"
    empty.write_text("int main() {}")
    if compile_to(program, "-fsanitize=thread", empty).returncode or run(program).returncode:
        pytest.skip("ThreadSanitizer does not work here")
    require_success(compile_to(program, "-fsanitize=thread", "-g", *SOURCES))
    for case in SANITIZED_CASES:
        require_success(run(program, case))
