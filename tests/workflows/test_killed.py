"""A `quantize` that is killed at any stage resumes, and gives the files of an unbroken run."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import tiny_model, trained_tokenizer

import fewbits as fb

pytestmark = pytest.mark.slow

# Runs the command, and kills it halfway through the stage that the first argument names.
_KILLED = """
import os, signal, sys
from fewbits.checkpoints import outputs
from fewbits.cli.main import main
from fewbits.cli.render import terminal
from fewbits.utils import files

def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def track(items, label):
    for index, item in enumerate(items):
        if label == sys.argv[1] and index == len(items) // 2:
            kill()
        yield item

def before_renaming(folder, replaces, real=files.finish_files):
    (kill if sys.argv[1] == "Saving" and "-partial" not in str(folder) else real)(folder, replaces)

terminal.track = track
files.finish_files = outputs.finish_files = before_renaming
main(sys.argv[2:])
"""
_SHORT = "--max-tokens", 200, "--calibration-tokens", 1024, "--context", 64
_EVERYTHING = "--bits", 6, "--distill", "--stream"
_STAGES = [
    *((stage, _EVERYTHING) for stage in ("Copying", "Sampling", "Weighing", "Choosing")),
    *((stage, _EVERYTHING) for stage in ("Quantizing", "Distilling", "Evaluating", "Saving")),
    ("Calibrating", ("--method", "search")),
    ("Saving", ("--method", "search", "--to", "gguf")),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_model(vocab_size=600).save_pretrained(folder)
    trained_tokenizer("gpt-2").save_pretrained(folder)
    return folder


def kill_at(stage, *arguments):
    done = subprocess.run([sys.executable, "-c", _KILLED, stage, *map(str, arguments)], check=False)
    assert done.returncode == -signal.SIGKILL


def values(path):
    return {name: p.float().tolist() for name, p in fb.load_model(path).named_parameters()}


@pytest.mark.parametrize(("stage", "options"), _STAGES, ids=[stage for stage, _ in _STAGES])
def test_a_killed_run_resumes(run, source, stage, options):
    command = "quantize", source, *_SHORT, *options, "-o"
    kill_at(stage, *command, "out")
    assert not Path("out").exists()
    for name in "out", "unbroken":
        status, _, err = run(*command, name)
        assert status == 0, err
    assert values("out") == values("unbroken")
    assert not [*Path().glob(".*")]


def test_a_run_that_is_killed_while_timing_has_saved_its_model(run, source):
    command = "quantize", source, *_SHORT, "--method", "search", "-o"
    kill_at("Timing", *command, "out")
    assert run(*command, "unbroken")[0] == 0
    assert values("out") == values("unbroken")
    assert not [*Path().glob(".*")]
