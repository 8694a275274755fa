"""A change that is smaller than a step takes effect, or is refused. Loading never rounds again."""

import copy
import pickle

import pytest
import torch
from support import assert_same_storage, relative_error
from torch import nn

import fewbits as fb

pytestmark = pytest.mark.filterwarnings("ignore:a weight in")
FORMATS = ["nf4", "int4:g32", "int8:channel", "q4_k", "tcq3", "e4m3:none"]
UPDATES = {
    "add_": lambda w, d: w.add_(d),
    "data +=": lambda w, d: setattr(w, "data", w.data.__iadd__(d)),
    "a row": lambda w, d: w[1].sub_(d[1]),
    "addcdiv_": lambda w, d: w.addcdiv_(d, torch.ones(())),
    "lerp_": lambda w, d: w.lerp_(w + d, 0.5),
    "foreach": lambda w, d: torch._foreach_add_([w], [d]),
}
ASSIGNMENTS = {
    "copy_": lambda w, d: w.copy_(w + d),
    "data =": lambda w, d: setattr(w, "data", w + d),
    "out=": lambda w, d: torch.add(w, d, out=w),
    "a clone": lambda w, d: w.data.copy_(w.data.clone().add_(d)),
}


def quantized(format, seed=0):
    torch.manual_seed(seed)
    return fb.quantize_model(nn.Linear(64, 8), fb.Recipe(format, compute=None))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("write", [*UPDATES, *ASSIGNMENTS])
def test_a_weight_takes_a_small_change_in_full(format, write):
    layer, x, change = quantized(format), torch.randn(3, 64), 1e-4 * torch.randn(8, 64)
    write, expected = (UPDATES | ASSIGNMENTS)[write], layer.weight.dequantize()
    layer(x)
    write(expected, change)
    with pytest.warns(UserWarning, match="is now stored in float32"):
        write(layer.weight, change)
    assert torch.equal(layer.weight.dequantize(), expected)
    torch.testing.assert_close(layer(x), x @ expected.T + layer.bias)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_model_does_so_too(duplicate):
    layer = duplicate(quantized("e4m3:none"))
    expected = layer.weight.dequantize() + 1e-4
    assert torch.equal(layer.weight.add_(1e-4), expected)


@pytest.mark.filterwarnings("error")
def test_a_change_that_the_format_holds_keeps_it():
    layer = fb.quantize_model(nn.Linear(64, 8), "int4", "nearest")
    expected = layer.weight.dequantize() * 2
    expected[0] = 0
    layer.weight.mul_(2)[0].zero_()
    layer.load_state_dict({"weight": expected}, strict=False)
    assert (layer.weight.format, layer.weight.tolist()) == (fb.Format("int4"), expected.tolist())


@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_an_optimizer_trains_a_packed_parameter(optimizer, how):
    q, x = fb.quantize(torch.randn(4, 32), "int4"), torch.randn(3, 32)
    ours, theirs = nn.Parameter(q), nn.Parameter(q.dequantize())
    for parameter in ours, theirs:
        steps = optimizer([parameter], lr=1e-4, **how)
        for _ in range(3):
            steps.zero_grad()
            (x @ parameter.T).square().sum().backward()
            steps.step()
    torch.testing.assert_close(ours.dequantize(), theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_another_tensor_refuses_an_update_that_it_would_lose(update):
    q = fb.quantize(torch.randn(8, 64), "nf4")
    before = q.clone()
    with pytest.raises(ValueError, match=r"nf4.*would lose most.*dequantize"):
        update(q, 1e-3 * torch.randn(8, 64))
    assert_same_storage(q, before)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("saved", "own"),
    [("int4", "nf4"), ("int4:g32", "int4:g16"), ("int4", "int4:g32:asym"), ("q4_k", "e4m3:none"),
     ("e5m2:none", "e4m3:none"), ("bf16", "int8"), ("nf4:dq", "tcq3"),
     ("codebook[-1,0,0.5,1]", "codebook[-1,-0.5,0,1]")],
)  # fmt: skip
def test_a_state_dict_in_another_format_loads_as_it_was_saved(saved, own, assign):
    source, target, x = quantized(saved), quantized(own, seed=1), torch.randn(3, 64)
    target(x)
    target.load_state_dict(source.state_dict(), assign=assign)
    assert_same_storage(target.weight, source.weight)
    assert torch.equal(target(x), source(x))


def test_the_warning_names_both_formats():
    with pytest.warns(UserWarning, match="in nf4:g64 is now stored in int4:g32"):
        quantized("nf4").load_state_dict(quantized("int4").state_dict())


def test_floats_convolutions_and_buffers_load_as_they_were_saved():
    def model(format):
        module = nn.Sequential(nn.Conv2d(8, 4, 3), nn.Linear(32, 4))
        table = torch.randn(2, 32)
        module.register_buffer("table", fb.quantize(table, format or "int8"))
        return fb.quantize_model(module, format) if format else module

    for source in model(None), model("int4"):
        target = model("nf4")
        target.load_state_dict(source.state_dict())
        for name, values in source.state_dict().items():
            assert relative_error(target.state_dict()[name] + 0, values + 0) == 0
