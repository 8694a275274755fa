import gc
import json
import os
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is imported, which the imports below may cause.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tiny import save_tiny_model

from fewbits.cli.main import main
from fewbits.evaluation import throughput
from fewbits.inference import adapter, prepare, runners
from fewbits.kernels import cpu
from fewbits.runtime.program import Program

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# The files in these folders take seconds, so no worker waits long for another at the end of a run.
_LAST_FOLDERS = "algorithms", "evaluation", "modules", "numeric", "utils"


def pytest_configure():
    """Makes the garbage collector run less often, here and in the processes that tests start."""
    gc.set_threshold(50_000)
    paths = str(Path(__file__).parent / "helpers/startup"), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report its frozen objects as leaks.


def pytest_collection_modifyitems(items):
    """Starts with the files that have exhaustive tests, which are the longest."""
    long = {item.path for item in items if item.get_closest_marker("exhaustive")}
    items.sort(key=lambda item: (item.path.parent.name in _LAST_FOLDERS, item.path not in long))


@pytest.fixture(autouse=True, scope="module")
def _lasting_objects_frozen():
    """Keeps the collector off the modules and tests that are loaded, a million objects or so."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """No test reads or fills the user's own cache of models."""
    os.environ["FEWBITS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("FEWBITS_CACHE_SIZE", None)


@pytest.fixture(autouse=True)
def _seeded():
    # Seeding every kind of device records a stack trace for each, which outlasts many a test.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(params=[*cpu.BACKENDS, "reference"])
def isa(request, monkeypatch):
    """Runs a test on each back end that this processor has."""
    monkeypatch.setenv("FEWBITS_ISA", request.param)
    return request.param


@pytest.fixture(params=[*cpu.BACKENDS])
def native_isa(request, monkeypatch):
    monkeypatch.setenv("FEWBITS_ISA", request.param)
    return request.param


@pytest.fixture
def runs(monkeypatch):
    """Counts the calls that run fused layers in the core, but for those of checks and trials."""
    counter, run = mock.Mock(), Program.run

    def counted(program, arrays, batch):
        if 0 not in batch.places:  # Attention in an unfused layer names its cache layer 0.
            counter()
        run(program, arrays, batch)

    def uncounted(check, *args):
        with mock.patch.object(Program, "run", run):
            return check(*args)

    monkeypatch.setattr(Program, "run", counted)
    for module, name in (
        (adapter, "check_layers"),
        (runners, "check_graph"),
        (prepare, "formats_for"),
    ):
        monkeypatch.setattr(module, name, partial(uncounted, getattr(module, name)))
    return counter


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("FEWBITS_TEST_DATA")
    if not folder:
        pytest.skip("FEWBITS_TEST_DATA is not set; see docs/development.md")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A small random Llama with a tokenizer and a chat template, not quantized."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_tiny_model(folder)
    return folder


@pytest.fixture
def run(capsys, tmp_path, tmp_path_factory, monkeypatch):
    """The command, in an empty folder: its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEWBITS_CACHE", str(tmp_path_factory.mktemp("cache")))

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def short_timings(monkeypatch):
    """Times 4 tokens of each reply. A whole one can take longer than quantizing a tiny model."""
    monkeypatch.setattr(throughput, "_REPLY_TOKENS", 4)


@pytest.fixture
def quantize(run, tiny_folder, short_timings):
    def quantize(*arguments, output="out", source=tiny_folder):
        short = "--max-tokens", 200, "--calibration-tokens", 1024
        status, out, err = run("quantize", source, "-o", output, *short, *arguments)
        assert status == 0, err
        return json.loads(out) if "--json" in arguments else out

    return quantize
