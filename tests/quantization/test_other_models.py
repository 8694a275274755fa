"""Convolutions, experts, and models that are not causal language models."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import save_file
from support import relative_error
from tiny import OTHER_MODELS, byte_tokenizer, logits, other_model, tiny_model
from torch import nn

import fewbits as fb
from fewbits.execution.capture import input_rows
from fewbits.execution.layerwise import Call
from fewbits.modules.parameters import parameter_refs


class Causal(nn.Conv1d):
    """Takes its channels last and pads them itself, as the layers of some speech models do."""

    def forward(self, x):
        return super().forward(nn.functional.pad(x.mT, (2, 0)))


CONVOLUTIONS = [
    (Causal(6, 8, 3), (5, 30, 6)),
    (nn.Conv1d(6, 8, 3, stride=2, padding=2, dilation=2), (5, 6, 30)),
    (nn.Conv2d(6, 8, (3, 2), padding="same", padding_mode="reflect"), (5, 6, 9, 9)),
    (nn.Conv2d(6, 8, 3, groups=2), (6, 19, 19)),
    (nn.Conv2d(8, 8, 3, groups=8, padding=1), (5, 8, 9, 9)),
    (nn.Conv2d(40, 8, 1), (5, 40, 6, 6)),
    (nn.Conv3d(3, 8, 2), (5, 3, 5, 5, 5)),
]


@pytest.mark.parametrize(("conv", "shape"), CONVOLUTIONS)
def test_a_convolution_is_a_product_with_its_patches(conv, shape):
    x, ref = torch.randn(shape), parameter_refs(conv)[0]
    patches = input_rows(ref, ref.places[0], Call((x,), {}))
    kernels = conv.weight.flatten(1).chunk(conv.groups)
    product = torch.cat([p @ w.T for p, w in zip(patches, kernels, strict=True)], 1) + conv.bias
    channels = -len(conv.kernel_size) - 1
    torch.testing.assert_close(product, conv(x).movedim(channels, -1).flatten(0, -2))


@pytest.mark.parametrize("setting", [{"compute": "int8:g32"}, {"accumulate": "fp16"}])
def test_arithmetic_that_a_convolution_does_not_follow_is_announced(setting, recwarn):
    fb.quantize_model(nn.Conv1d(32, 8, 3))
    fb.quantize_model(nn.Linear(32, 8), fb.Recipe(**setting))
    assert not recwarn.list
    with pytest.warns(UserWarning, match="weight .* do not apply to a convolution"):
        fb.quantize_model(nn.Conv1d(32, 8, 3), fb.Recipe(**setting))
    with pytest.warns(UserWarning, match="quantized convolution layers"):
        fb.training.prepare(nn.Conv1d(32, 8, 3), weights=fb.Recipe(**setting))


def test_training_reaches_a_convolution_that_is_called_with_keywords():
    class Named(nn.Conv1d):
        def forward(self, x):
            return nn.functional.conv1d(input=x, weight=self.weight, bias=self.bias)

    named, usual, x = Named(4, 4, 3), nn.Conv1d(4, 4, 3), torch.randn(2, 4, 8)
    usual.load_state_dict(named.state_dict())
    with pytest.warns(UserWarning, match="emulated"):
        a, b = (fb.training.prepare(conv, compute="fp8")(x) for conv in (named, usual))
    assert a.equal(b)


class Experts(nn.Module):
    """Two stacks of three experts that lie in one storage, as those of a mapped file may."""

    def __init__(self):
        super().__init__()
        self.up, self.down = map(nn.Parameter, torch.randn(2, 3, 4, 4))

    def forward(self, x):
        return (x[:2] @ self.up[0]) @ self.down[1] + x[2:] @ self.up[2].T @ torch.eye(4)


def test_each_expert_gets_the_rows_that_it_multiplies():
    experts, x = Experts(), torch.randn(4, 4)
    up, down = (input_rows(ref, ref.places[0], Call((x,), {})) for ref in parameter_refs(experts))
    torch.testing.assert_close(up, [x[:2], x[:0], x[2:]])
    torch.testing.assert_close(down, [x[:0], x[:2] @ experts.up[0], x[:0]])


@pytest.mark.parametrize(("conv", "shape"), CONVOLUTIONS)
def test_a_convolution_is_packed_saved_and_gains_from_feedback(conv, shape, tmp_path):
    x = torch.randn(shape).cumsum(-1).cumsum(-2)
    recipe = fb.Recipe(overrides={"*": "int4"})  # A depthwise one is packed only if it is named.
    nearest = fb.quantize_model(copy.deepcopy(conv), recipe, "nearest")
    expected = fb.quantize(conv.weight.detach().flatten(1), "int4").dequantize()
    assert torch.equal(nearest.weight.dequantize(), expected.view_as(conv.weight))
    fb.save_tensors(nearest.state_dict(), tmp_path / "saved.safetensors")
    for weight in (
        fb.load_tensors(tmp_path / "saved.safetensors")["weight"],
        pickle.loads(pickle.dumps(nearest.weight.detach())),
    ):
        assert (weight.shape, weight.nbytes) == (conv.weight.shape, nearest.weight.nbytes)
        assert torch.equal(weight.dequantize(), nearest.weight.dequantize())
    by_gptq = fb.quantize_model(copy.deepcopy(conv), recipe, "gptq", x)
    assert fb.evaluate(by_gptq, conv, x).output_error < fb.evaluate(nearest, conv, x).output_error


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
    ],
)
def test_fused_experts_are_packed_and_saved(kind, settings, tmp_path):
    model, decoded = tiny_model(kind, **settings), tiny_model(kind, **settings)
    fb.quantize_model(model, fb.Recipe(compute=None), "nearest")
    stacks = [p for p in model.parameters() if p.ndim == 3]
    assert len(stacks) == 4
    assert all(stack.nbytes == stack.numel() * 4.5 / 8 for stack in stacks)
    decoded.load_state_dict(model.state_dict())
    assert relative_error(logits(model), logits(decoded)) < 1e-5
    fb.save_model(model, tmp_path / "saved")
    assert torch.equal(logits(fb.load_model(tmp_path / "saved")), logits(model))


def test_an_override_can_name_one_stack_of_experts():
    recipe = fb.Recipe(overrides={"*.experts.down_proj": "int8"})
    experts = fb.quantize_model(tiny_model("mixtral"), recipe).model.layers[0].mlp.experts
    assert (experts.down_proj.storage_dtype, experts.gate_up_proj.storage_dtype) == (
        fb.int8,
        fb.int4,
    )


def test_outputs_that_are_not_logits_have_a_relative_error():
    original, inputs = other_model("BertModel")
    model = fb.quantize_model(copy.deepcopy(original))
    report = fb.evaluate(model, original, inputs)
    with torch.no_grad():
        expected = relative_error(model(**inputs)[0], original(**inputs)[0])
    assert (report.kl, report.output_error) == (None, pytest.approx(expected, rel=1e-4))


def test_without_inputs_the_weights_are_compared():
    layer = nn.Linear(64, 8)
    model = fb.quantize_model(copy.deepcopy(layer))
    expected = relative_error(model.weight.dequantize(), layer.weight.detach())
    assert fb.evaluate(model, layer).weight_error == pytest.approx(expected, rel=1e-5)


@pytest.fixture(params=OTHER_MODELS)
def saved(request, tmp_path):
    model, inputs = other_model(request.param)
    model.save_pretrained(tmp_path / "model")
    if "input_ids" in inputs:
        byte_tokenizer().save_pretrained(tmp_path / "model")
    save_file(inputs, tmp_path / "inputs.safetensors")
    save_file({k: v.flip(-1) for k, v in inputs.items()}, tmp_path / "calibration.safetensors")
    return model, inputs


def test_the_command_needs_no_inputs(quantize, saved):
    screen = quantize(source="model")
    assert ("Output error" if "input_ids" in saved[1] else "Weight error") in screen
    assert type(fb.load_model("out")) is type(saved[0])


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:calibration never reached")
@pytest.mark.parametrize("options", [(), ("--bits", 9, "--stream")])
def test_the_command_reports_the_saved_models_error(quantize, saved, options):
    files = "--inputs", "inputs.safetensors", "--calibration", "calibration.safetensors"
    document = quantize("--json", *files, *options, source="model")
    report = fb.evaluate(fb.load_model("out"), *saved)
    assert document["method"] == "gptq"
    assert 0 < document["output_error"] == pytest.approx(report.output_error, rel=0.01)
    assert report.output_error < 0.2
