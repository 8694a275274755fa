import pytest
import torch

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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("format", FORMATS)
def test_cuda_agrees_with_the_cpu(format):
    q, x = fb.quantize(torch.randn(6, 64), format), torch.randn(3, 64)
    moved = q.to(fb.tiled).to("cuda")
    assert (moved.device.type, moved.storage_layout) == ("cuda", fb.packed)
    assert torch.equal(moved.dequantize().cpu(), q.dequantize())
    assert torch.equal(
        fb.cast(x.cuda(), "fp4", "up").codes().cpu(), fb.cast(x, "fp4", "up").codes()
    )
    torch.testing.assert_close(fb.linear(x.cuda(), moved).cpu(), fb.linear(x, q))
