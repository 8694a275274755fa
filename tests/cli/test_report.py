import re

import pytest
import torch

import fewbits as fb
from fewbits.evaluation.throughput import ThroughputTest, TimedRun
from fewbits.workflows import quantizing_cost, whole_original

NEAREST = "--method", "nearest"


def opening(screen):
    return " ".join(screen.partition("\nRole ")[0].split())


@pytest.fixture
def large(monkeypatch):
    """Makes every model one that is streamed unasked."""
    monkeypatch.setattr(quantizing_cost, "_STREAMING_THRESHOLD", 0)


def test_it_opens_with_size_speed_and_loss(quantize, monkeypatch):
    def timed(_, model):
        is_quantized = isinstance(model.lm_head.weight, fb.Tensor)
        return TimedRun("", *((30, 200) if is_quantized else (10, 400)))

    monkeypatch.setattr(ThroughputTest, "run", timed)
    assert re.search(
        r"out Size \d\.\d\dx smaller: from .* Speed 3.00x faster at writing a reply, and 2.00x "
        r"slower at reading a prompt\. Loss .* likeliest token",
        opening(quantize(*NEAREST)),
    )


def test_a_role_of_many_formats_has_one_row(quantize):
    overrides = {"*.q_proj": "int8", "*.o_proj": "int8:g64", "*.down_proj": "nf4"}
    fb.Recipe("int4", overrides=overrides).save("mix.toml")
    screen = quantize(*NEAREST, "--recipe", "mix.toml")
    (row,) = (line.split() for line in screen.splitlines() if line.startswith("weights"))
    assert row[1:3] == ["mixed", "mixed"]
    assert "The weights are 53% int4, 27% int8, 20% nf4." in screen


def test_a_large_original_is_timed_in_its_stored_dtype(quantize, large, monkeypatch):
    real, dtypes = ThroughputTest.decode_only, []
    monkeypatch.setattr(
        ThroughputTest, "decode_only", lambda *a: dtypes.append(a[1].dtype) or real(*a)
    )
    screen = quantize(*NEAREST)
    assert dtypes == [torch.bfloat16]
    assert "at writing a reply. Loss" in opening(screen)
    assert "the original in bfloat16" in screen


def test_an_original_that_is_not_timed_says_why(quantize, large, monkeypatch):
    def fail(*_):
        raise RuntimeError('"fft" not implemented')

    monkeypatch.setattr(ThroughputTest, "decode_only", fail)
    assert "fft" in quantize(*NEAREST, "--json")["untimed"]
    assert "not timed, since --stream" in opening(quantize(*NEAREST, "--stream", output="b"))
    monkeypatch.setattr(whole_original, "memory_limit", lambda: 1000)
    assert "too much for 1.0 kB of memory" in opening(quantize(*NEAREST, output="c"))
