"""Packed tensors on the meta device and on missing ones, and compiling the GPU kernels."""

import json
import re
from pathlib import Path

import pytest
import torch
from support import run_script

import fewbits as fb

FORMATS = ["int4:g32:asym", "nvfp4", "e4m3:none", "fp8:2x16"]


@pytest.mark.parametrize("format", FORMATS)
def test_meta_keeps_shapes_and_sizes(format):
    q = fb.quantize(torch.randn(6, 64), format)
    for meta in (
        q.to(fb.tiled).to("meta"),
        fb.quantize(torch.empty(6, 64, device="meta"), format, "search"),
    ):
        assert (meta.device.type, meta.format, meta.nbytes) == ("meta", q.format, q.nbytes)
        assert "meta" in repr(meta)
        x = torch.empty(3, 64, device="meta")
        assert fb.linear(x, meta, compute="int8").shape == (x @ meta.T).shape == (3, 6)
        assert (meta + 1)[2:].float().is_meta
        assert fb.cast(meta, "int32", "stochastic").shape == (6, 64)


@pytest.mark.parametrize(
    "move",
    [lambda t: t.to("cuda:99"), lambda t: t.cuda(99),
     lambda t: t.to(device="cuda:99", dtype=torch.half),
     lambda t: t.to("cuda:99", fb.int4)],
)  # fmt: skip
def test_a_missing_device_is_a_clear_error(move):
    with pytest.raises(RuntimeError, match="cuda:99 is not available"):
        move(fb.cast([1.0], "e4m3"))


def test_staying_on_the_cpu_changes_nothing():
    q = fb.cast([1.0], "e4m3")
    assert q.to("cpu") is q.cpu() is q


def test_operands_on_two_devices_are_a_clear_error():
    q, x = fb.quantize(torch.ones(4, 32), "int4").to("meta"), torch.ones(2, 32)
    for product in fb.linear, torch.nn.functional.linear, lambda x, w: x @ w.T:
        with pytest.raises(RuntimeError, match="the operands are on cpu and meta"):
            product(x, q)


@pytest.mark.slow
def test_every_job_keeps_to_a_device_that_has_no_kernels(tmp_path):
    done = run_script("other_device.py", tmp_path)
    assert "torch's matmul (slow; the GPU kernels are for NVIDIA's, not other)" in done
    assert 0 < json.JSONDecoder().raw_decode(done)[0]["kl"] < 0.1
    losses = json.loads((tmp_path / "losses.json").read_text())
    assert losses[1] < losses[0]
    assert losses[3] < losses[2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_the_gpu_kernels_compile(architecture, tmp_path, monkeypatch):
    pytest.importorskip("triton", reason="Triton is for Linux")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    built = [*map(json.loads, run_script("compile_kernels.py", architecture).splitlines())]
    sources = (Path(fb.__file__).parent / "kernels").rglob("*.py")
    launched = re.compile(r"(?:launch|_in_tiles)\(\s*(?:\w+\.)?(\w+),")
    every = {name for path in sources for name in launched.findall(path.read_text())} - {"kernel"}
    assert {each["kernel"] for each in built} == every
    assert all(each["cubin"] for each in built)
    assert all(each["waits"] == (architecture == 90) for each in built)
    # CUDA's logarithm and error function flush subnormals. Attention takes the first only of a
    # softmax's sum, and a GELU gate adds the second to 1.
    assert {x["kernel"] for x in built if x["flushes"] and x["case"] != "gate"} <= {"attend"}
    # Every GPU since Ampere gives a block at least this much shared memory.
    assert max(each["shared"] for each in built) <= 99 * 1024
    units = {each["case"]: each["tensor cores"] for each in built if each["tensor cores"]}
    assert (units["int4, 16 rows"], units["int8 compute"]) == (["bf16"], ["s8"])
    assert units["fp8 compute"] == ["e4m3" if architecture == 90 else "f16"]


@pytest.mark.slow
def test_the_gpu_benchmark_runs_in_miniature(monkeypatch):
    pytest.importorskip("triton", reason="Triton is for Linux")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("FEWBITS_ISA", "triton")
    assert "the whole model" in run_script("../../benchmarks/gpu.py", "--rehearse")
