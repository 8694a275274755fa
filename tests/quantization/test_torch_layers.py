"""`quantize_model` on torch's attention, recurrent, transposed and reparametrized layers."""

import pickle
from unittest import mock

import pytest
import torch
import transformers
from support import relative_error
from tiny import logits, tiny_model
from torch import nn
from torch.nn.utils import parametrize, prune
from torch_layers import LAYERS, layer_and_inputs, outputs

import fewbits as fb

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def decoded_twin(name, model):
    twin = fb.quantize_model(layer_and_inputs(name)[0], fb.Recipe("fp32", compute="fp64"))
    for key, weight in model.named_parameters():
        path, _, attribute = key.rpartition(".")
        values = weight.dequantize() if isinstance(weight, fb.Tensor) else weight
        setattr(twin.get_submodule(path), attribute, nn.Parameter(values.detach()))
    return twin


@pytest.mark.parametrize("compute", [None, "fp32", "int8:g32"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_torchs_results_for_its_decoded_weights(name, compute):
    layer, inputs = layer_and_inputs(name)
    original = outputs(layer, inputs).detach()
    fb.quantize_model(layer, fb.Recipe("int6:g32", compute=compute))
    assert all(isinstance(x, fb.Tensor) for key, x in layer.named_parameters() if "weight" in key)
    with torch.no_grad():
        ours, expected = outputs(layer, inputs), outputs(decoded_twin(name, layer), inputs)
    assert relative_error(ours, expected) < (0.02 if compute == "int8:g32" else 1e-5)
    assert 1e-4 < relative_error(ours, original) < 0.06
    if compute == "int8:g32" and not isinstance(layer, nn.modules.conv._ConvNd):
        assert relative_error(ours, expected) > 1e-5


@pytest.mark.parametrize("name", ["cross-attention", "lstm", "transposed 2d", "pruned"])
def test_it_is_saved_and_passes_gradients(name, tmp_path):
    layer, inputs = layer_and_inputs(name)
    fb.save_tensors(fb.quantize_model(layer, "int4").state_dict(), tmp_path / "layer")
    other = fb.quantize_model(layer_and_inputs(name)[0], "int4", "nearest")
    other.load_state_dict(fb.load_tensors(tmp_path / "layer"))
    inputs[0].requires_grad_()
    results = [outputs(each, inputs) for each in (other, layer, decoded_twin(name, layer))]
    assert torch.equal(*results[:2])
    gradients = (torch.autograd.grad(out.square().sum(), inputs[0])[0] for out in results[1:])
    assert relative_error(*gradients) < 0.03


class Fed(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layer = layer_and_inputs(name)[0]

    def forward(self, x):
        is_attention = isinstance(self.layer, nn.MultiheadAttention)
        return outputs(self.layer, (x, x.flip(-1), x.roll(9, -1)) if is_attention else (x,))


@pytest.mark.filterwarnings(
    "ignore:calibration never reached layer.out_proj", "error:calibration never reached layer.[wi]"
)
@pytest.mark.parametrize("name", ["self-attention", "lstm", "gru", "transposed 2d"])
def test_calibration_lowers_the_error(name):
    shape = layer_and_inputs(name)[1][0].shape
    # Inputs of a low rank leave error feedback much to gain.
    width = shape[1 if "transposed" in name else -1]
    axis = 1 if "transposed" in name else -1
    sizes = torch.Size([200, *shape[1:]])
    x = (torch.randn(sizes.numel() // width, 3) @ torch.randn(3, width)) / 2
    x = x.view(torch.empty(sizes).movedim(axis, -1).shape).movedim(-1, axis)
    recipe = fb.Recipe(
        "int3", compute=None, overrides={"*.out_proj": None} if "att" in name else {}
    )
    with torch.no_grad():
        expected = Fed(name)(x[100:])
        gptq, search = (
            relative_error(
                fb.quantize_model(Fed(name), recipe, calibration=data)(x[100:]), expected
            )
            for data in ([x[:100]], None)
        )
    assert gptq < 0.8 * search


def test_a_narrow_recurrent_layer_is_said_to_be_slow():
    with pytest.warns(UserWarning, match="weight_ih_l0.*several times as long"):
        fb.quantize_model(nn.GRU(8, 8))


@pytest.mark.parametrize("steps", [1, 60])
def test_a_wide_recurrent_layer_is_decoded_only_for_many_steps(steps):
    layer, x = fb.quantize_model(nn.RNN(64, 512), fb.Recipe(compute=None)), torch.randn(steps, 64)
    with (
        torch.no_grad(),
        mock.patch.object(
            fb.Tensor, "dequantize", autospec=True, side_effect=fb.Tensor.dequantize
        ) as decode,
    ):
        layer(x)
    assert decode.call_count == (2 if steps > 1 else 0)


def test_a_transposed_convolution_has_a_scale_for_each_output_channel():
    layer = nn.ConvTranspose2d(8, 6, 3)
    expected = layer.weight.detach().abs().amax((0, 2, 3), keepdim=True) / 127
    assert torch.equal(fb.quantize_model(layer, "int8:channel", "nearest").weight.scale, expected)


def test_the_groups_of_a_transposed_convolution_share_no_scale():
    layer, x = nn.ConvTranspose2d(8, 2, 3, groups=2, bias=False), torch.randn(1, 8, 3, 3)
    layer.weight.data[4:] *= 1e-3
    expected = layer(x)[:, 1].detach()
    with pytest.warns(UserWarning, match="calibration never reached"):
        fb.quantize_model(layer, "int6:channel", calibration=[x])
    assert 0 < relative_error(layer(x)[:, 1], expected) < 0.05


def test_a_layer_that_had_a_weight_norm_is_pickled():
    layer, inputs = layer_and_inputs("weight norm")
    twin = pickle.loads(pickle.dumps(fb.quantize_model(layer)))
    assert torch.equal(outputs(twin, inputs), outputs(layer, inputs))


def test_pruned_weights_stay_zero_and_their_source_is_not_changed(tmp_path):
    model = tiny_model()
    table = model.get_input_embeddings().weight.detach().clone()
    for layer in model.lm_head, model.model.layers[0].mlp.up_proj:
        prune.l1_unstructured(layer, "weight", 0.5)
    mask, expected = layer.weight_mask, logits(model)
    with pytest.raises(ValueError, match="method"):
        fb.quantize_model(model, method="best")
    assert prune.is_pruned(layer)
    assert torch.equal(logits(model), expected)
    fb.save_model(fb.quantize_model(model, "int8"), tmp_path / "model")
    loaded = fb.load_model(tmp_path / "model")
    assert not (loaded.model.layers[0].mlp.up_proj.weight * (1 - mask)).any()
    assert relative_error(loaded.get_input_embeddings().weight.dequantize(), table) < 0.01
    assert relative_error(logits(loaded), expected) < 0.05


def test_a_parametrization_of_transformers_own_is_kept(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    convolutions = {"conv_dim": [32], "conv_stride": [4], "conv_kernel": [4]}
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, **sizes, **convolutions)
    model, x = (
        fb.quantize_model(transformers.Wav2Vec2Model(config).eval(), "int8"),
        torch.randn(1, 64),
    )
    assert parametrize.is_parametrized(model.encoder.pos_conv_embed.conv)
    fb.save_model(model, tmp_path / "model")
    with torch.no_grad():
        torch.testing.assert_close(fb.load_model(tmp_path / "model")(x)[0], model(x)[0])
