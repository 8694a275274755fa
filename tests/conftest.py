import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from tiny import save_tiny_model

from fewbits.kernels import cpu

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*cpu.BACKENDS, "reference"])
def isa(request, monkeypatch):
    """Runs a test on each back end that this processor has."""
    monkeypatch.setenv("FEWBITS_ISA", request.param)
    return request.param


@pytest.fixture(params=[*cpu.BACKENDS])
def native_isa(request, monkeypatch):
    monkeypatch.setenv("FEWBITS_ISA", request.param)
    return request.param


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
