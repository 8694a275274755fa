"""`prepare` with settings by operand, product and layer, on every kind of layer, and with LSQ."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from oracles import rounded
from support import relative_error
from test_training import gradients, through
from tiny import logits, tiny_model
from torch import nn
from torch_layers import LAYERS, layer_and_inputs, outputs

import fewbits as fb
from fewbits.training import prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*emulated exactly", "ignore:LSTM with projections")


def gfloat(x, dtype, mode="nearest_even"):
    return torch.tensor(rounded(fb.as_dtype(dtype), x.detach(), mode)).float()


def test_each_operand_has_its_own_format_and_rounding():
    layer, x, g = nn.Linear(48, 20), torch.randn(9, 48), torch.randn(9, 20)
    w = layer.weight
    expected = (
        gfloat(x, "e3m2", "up") @ gfloat(w, "e4m3").T + layer.bias,
        gfloat(g, "e4m3", "toward_zero") @ gfloat(w, "e4m3"),
        gfloat(g, "bf16", "toward_zero").T @ gfloat(x, "bf16", "up"),
        g.sum(0),
    )
    roles = {"activations": "e3m2:none", "weights": "e4m3:none", "gradients": "e4m3:none"}
    rounding = {"activations": "up", "gradients": "toward_zero"}
    prepare(layer, compute=roles | {"weight_gradient": "bf16"}, rounding=rounding)
    torch.testing.assert_close(through(layer, x, g), expected)


@pytest.mark.parametrize("hadamard", [None, 32])
def test_stochastic_mxfp4_gradients_are_unbiased(hadamard):
    layer, x, g = nn.Linear(32, 24), torch.randn(40, 32), torch.randn(40, 24)
    exact = through(layer, x, g)
    nearest = through(prepare(layer, compute={"backward": "mxfp4"}), x, g)
    prepare(
        layer, compute={"backward": "mxfp4"}, rounding="stochastic", hadamard={"backward": hadamard}
    )
    draws = [through(layer, x, g) for _ in range(100)]
    torch.testing.assert_close(draws[0][0], exact[0])
    for i in 1, 2:
        mean = torch.stack([draw[i] for draw in draws]).mean(0)
        assert relative_error(mean, exact[i]) < 0.035 < 0.1 < relative_error(nearest[i], exact[i])


def test_a_hadamard_transform_keeps_the_product_and_tames_outliers():
    layer, x, g = nn.Linear(70, 20), torch.randn(50, 70), torch.randn(50, 20)
    x[:, 3] *= 30
    exact = through(layer, x, g)
    rotated = through(prepare(layer, hadamard=16), x, g)
    assert max(map(relative_error, rotated, exact)) < 1e-5
    plain, spread = (
        prepare(layer, compute={"activations": "int4:token"}, hadamard=size)(x)
        for size in (None, 128)
    )
    assert relative_error(spread, exact[0]) < relative_error(plain, exact[0]) / 1.5


@pytest.mark.parametrize(
    ("compute", "accumulate"), [(None, "bf16:up"), ("int8:g16", "int14"), ("int8:token", "fp16")]
)
def test_each_product_is_accumulated_as_matmul_does(compute, accumulate):
    layer, x, g = nn.Linear(48, 20), torch.randn(9, 48), torch.randn(9, 20)
    w, types = layer.weight.detach(), (compute, accumulate)
    expected = (
        fb.linear(x, w, layer.bias, *types),
        fb.matmul(g, w, *types),
        fb.matmul(g.T, x, *types),
    )
    ours = through(prepare(layer, compute=compute, accumulate=accumulate), x, g)
    assert all(map(torch.equal, ours, expected))


@pytest.mark.parametrize(
    "settings", [{"rounding": "stochastic"}, {"accumulate": "h100"}, {"hadamard": 16}]
)
def test_an_overflow_reaches_the_gradients(settings):
    layer = prepare(nn.Linear(32, 4), compute="fp8", **settings)
    assert not through(layer, torch.randn(2, 32), torch.full((2, 4), torch.inf))[2].isfinite().any()


@pytest.mark.parametrize("usual", ["fp8", "bf16"])
def test_overrides_set_the_types_of_single_layers(usual):
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))), torch.randn(3, 32)
    settings = {"compute": usual}, {}, {"compute": "int4"}, {"compute": usual, "accumulate": "e5m2"}
    expected = x
    for layer, own in zip(copy.deepcopy(model), settings, strict=True):
        expected = prepare(layer, **own)(expected)
    overrides = {"[12]": None, "2": "int4", "3": {"accumulate": "e5m2"}}
    assert torch.equal(prepare(model, compute=usual, overrides=overrides)(x), expected)


def test_bfloat16_takes_a_rounding_mode():
    layer, x = nn.Linear(48, 20), torch.randn(9, 48)
    expected = F.linear(gfloat(x, "bf16", "up"), gfloat(layer.weight, "bf16", "up"), layer.bias)
    torch.testing.assert_close(prepare(layer, compute="bf16", rounding="up")(x), expected)


def test_attentions_two_projections_have_their_own_settings():
    layer, (x, *_) = layer_and_inputs("self-attention")
    inner = copy.deepcopy(layer)
    inner.out_proj.weight.data = torch.eye(32)
    expected = F.linear(gfloat(inner(x, x, x)[0], "e4m3"), gfloat(layer.out_proj.weight, "e4m3"))
    prepare(layer, overrides={"out_proj": "e4m3:none"})
    torch.testing.assert_close(layer(x, x, x)[0], expected)
    with pytest.raises(ValueError, match="override both together"):
        prepare(layer, compute="bf16", overrides={"out_proj": None})


@pytest.mark.parametrize("settings", [{"compute": "fp8"}, {"weights": "int4"}])
def test_torchs_encoder_evaluates_a_padded_batch(settings):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, 0, batch_first=True), 1)
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[3], [5]])
    expected = prepare(model, **settings)(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=padding), expected)


def test_a_frozen_weights_scales_are_frozen():
    layer = prepare(nn.Linear(32, 4).requires_grad_(False), weights="int4", learn_scales=True)
    assert not layer.weight_scales.log_ratio.requires_grad


def with_gradients(layer, inputs):
    out = outputs(layer, inputs)
    found = torch.autograd.grad(out.square().sum(), [*layer.parameters()])
    return torch.cat([out, *map(torch.flatten, found)]).detach()


@pytest.mark.parametrize("name", LAYERS)
def test_compute_reaches_every_layer(name):
    layer, inputs = layer_and_inputs(name)
    expected = with_gradients(layer, inputs)
    assert relative_error(with_gradients(prepare(layer, hadamard=2), inputs), expected) < 1e-4
    rounded_off = with_gradients(prepare(layer, compute="e4m3:tensor"), inputs)
    assert 0.003 < relative_error(rounded_off, expected) < 0.3


def test_a_convolutions_operands_are_rounded():
    layer, x = nn.Conv2d(4, 6, 3, padding=1), torch.randn(2, 4, 5, 5)
    expected = F.conv2d(gfloat(x, "e4m3"), gfloat(layer.weight, "e4m3"), layer.bias, padding=1)
    torch.testing.assert_close(prepare(layer, compute="e4m3:none")(x), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_any_layer_converts_to_the_one_that_was_trained(name):
    layer, inputs = layer_and_inputs(name)
    original = outputs(layer, inputs)
    prepare(layer, weights="uint3:g16:asym", learn_scales=True)
    optimizer = torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(3):
        optimizer.zero_grad()
        outputs(layer, inputs).square().sum().backward()
        optimizer.step()
    assert all(each.grad.any() for key, each in layer.named_parameters() if "ratio" in key)
    with torch.no_grad():
        expected = outputs(layer, inputs)
        assert torch.equal(outputs(fb.quantize_model(layer), inputs), expected)
    assert not torch.equal(expected, original)
    assert not any("_scales" in key for key in layer.state_dict())


def test_learned_scales_get_the_gradient_of_torchs_fake_quantization():
    layer, x = (
        prepare(nn.Linear(64, 5), weights="int3:channel", learn_scales=True),
        torch.randn(7, 64),
    )
    scale = layer.weight_scales.initial_scale.abs_().flatten().clone().requires_grad_()
    fake = torch._fake_quantize_learnable_per_channel_affine(
        layer.weight, scale, torch.zeros(5), 0, -4, 3
    )
    to_weight, to_scale = torch.autograd.grad(
        F.linear(x, fake, layer.bias).square().sum(), (layer.weight, scale)
    )
    layer(x).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, to_weight)
    torch.testing.assert_close(layer.weight_scales.log_ratio.grad.flatten(), to_scale * scale)


@pytest.mark.parametrize(
    ("kind", "format"), [("llama", "int2:g32"), ("gpt2", "mxfp4"), ("mixtral", "nf4")]
)
def test_a_model_with_learned_scales_is_resumed_and_saved(kind, format, tmp_path):
    model = prepare(tiny_model(kind), weights=format, learn_scales=True)
    optimizer = fb.training.AdamW(model.parameters(), lr=0.03)
    for _ in range(2):
        gradients(model)
        optimizer.step()
    expected, resumed = logits(model), prepare(tiny_model(kind), weights=format, learn_scales=True)
    resumed.load_state_dict(model.state_dict())
    for twin in resumed, pickle.loads(pickle.dumps(model)):
        assert torch.equal(logits(twin), expected)
    assert prepare(resumed).state_dict().keys() == tiny_model(kind).state_dict().keys()
    fb.save_model(fb.quantize_model(model), tmp_path / "model")
    assert relative_error(logits(fb.load_model(tmp_path / "model")), expected) < 1e-5


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"compute": {"weight": "fp8"}}, "no key 'weight'"), ({"hadamard": 24}, "power of two"),
     ({"hadamard": {"weights": 16}}, "no key"), ({"rounding": "random"}, "rounding: "),
     ({"overrides": {"lm_hed": None}}, "did you mean 'lm_head'"),
     ({"overrides": {"lm_head": {"roundin": "up"}}}, "did you mean 'rounding'"),
     ({"learn_scales": True}, "needs a format"), ({"rounding": "up"}, "needs a format"),
     ({"weights": "int4", "compute": "int8", "rounding": "down"}, "to nearest"),
     ({"overrides": {"lm_head": {"weights": "int8"}}}, "Recipe"),
     ({"weights": "nvfp4", "learn_scales": True}, "one level"),
     ({"weights": "int4", "overrides": {"lm_head": "fp8"}}, "one compute")],
)  # fmt: skip
def test_a_mistake_is_named_and_changes_nothing(settings, message):
    model = prepare(tiny_model(num_hidden_layers=1), weights="int3", learn_scales=True)
    expected = logits(model)
    with pytest.raises(ValueError, match=message):
        prepare(model, **settings)
    assert torch.equal(logits(model), expected)
