"""Reading what other programs quantized. Their own code says what the values are."""

import copy
import json

import pytest
import strangers
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from safetensors.torch import load_file, save_file
from strangers import Type
from support import on_backend, relative_error
from tiny import logits, tiny_model

import fewbits as fb
from fewbits.models.fusion import describe_path

GGUF_TYPES = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "IQ4_NL",
    "MXFP4",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "F16",
    "BF16",
]


def assert_holds(source, values, original=None, rtol=0.0):
    """The weights are these, still packed, and the fused kernels multiply by them."""
    model = fb.load_model(source, compute="none")
    for name, expected in values.items():
        weight = model.get_parameter(name)
        assert isinstance(weight, fb.Tensor) == (expected.ndim == 2)
        held = weight.dequantize() if expected.ndim == 2 else weight
        torch.testing.assert_close(held, expected.float(), rtol=rtol, atol=0)
    original = original or tiny_model()
    for name, parameter in original.named_parameters():
        parameter.data = model.get_parameter(name).detach().float() + 0
    assert describe_path(model) == "fused blocks"
    assert relative_error(logits(model), logits(original)) < 1e-4
    assert relative_error(logits(fb.load_model(source, compute="auto")), logits(original)) < 0.1
    return model


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({}, "nf4:g64:scale=float32"),
        ({"nested": True}, "nf4:g64:scale=float32"),
        ({"storage": torch.bfloat16}, "nf4:g64:scale=float32"),
        ({"kind": "fp4"}, "codebook["),
        ({"kind": "int8"}, "int8:channel"),
    ],
)
def test_bitsandbytes(tmp_path, options, format):
    """The down projections have rows of 96, which blocks of 64 run across."""
    values = strangers.write_bitsandbytes(tmp_path, **options)
    model = assert_holds(tmp_path, values, rtol=2e-7 * (format == "int8:channel"))
    assert str(model.model.layers[0].mlp.up_proj.weight.format).startswith(format)


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sym": True}, {"shuffled": True}, {"group": -1}, {"group": 64, "shuffled": True}]
    + [{"bits": bits} for bits in (2, 3, 8)],
)
def test_gptq(tmp_path, layout, options):
    assert_holds(tmp_path, strangers.write_gptq(tmp_path, layout=layout, **options))


def test_gptq_zero_points_of_zero(tmp_path):
    values = strangers.write_gptq(tmp_path, layout="gptq_v2")
    path, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    tensors = {
        k: v - 0x11111111 if "qzeros" in k else v.clone() for k, v in load_file(path).items()
    }
    save_file(tensors, path)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    strangers.edit_json(config, quantization_config=settings)
    with pytest.warns(UserWarning, match="ambiguously"):
        fb.load_model(tmp_path)
    meta = {"meta": {"quantizer": ["gptqmodel:2.0"]}}
    strangers.edit_json(config, quantization_config=settings | meta)
    assert_holds(tmp_path, values)


def test_awq(tmp_path):
    assert_holds(tmp_path, strangers.write_awq(tmp_path))


def test_block_fp8_with_partial_blocks(tmp_path):
    assert_holds(tmp_path, strangers.write_block_fp8(tmp_path))
    with pytest.warns(UserWarning, match="set compute to float8_e4m3fn:g64"):
        fb.load_model(tmp_path)


def test_block_fp8_as_transformers_writes_it(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    class Quantizer:
        quantization_config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))

    def layer(weight):
        stored = Fp8Quantize(Quantizer)._quantize_one("x.weight", weight)
        values = Fp8Dequantize(Quantizer)._dequantize_one(*stored.values(), torch.float32)
        return {key.removeprefix("x."): part for key, part in stored.items()}, values

    assert_holds(
        tmp_path, strangers.rewrite(tmp_path, Quantizer.quantization_config.to_dict(), layer)
    )


@pytest.mark.parametrize(
    "scheme",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
    ]
    + [QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=[64, 32])]
    + [QuantizationArgs(num_bits=4, strategy="channel", symmetric=False)]
    + [QuantizationArgs(num_bits=bits, group_size=32, symmetric=False) for bits in (2, 3, 5, 6)],
)
def test_compressed_tensors(tmp_path, scheme):
    values = strangers.write_compressed_tensors(tmp_path, scheme)
    model, original = (
        fb.load_model(tmp_path, compute="none"),
        tiny_model(hidden_size=128, intermediate_size=256),
    )
    for name, expected in values.items():
        weight = model.get_parameter(name)
        assert isinstance(weight, fb.Tensor)
        # It decodes NVFP4 in bfloat16, rounding twice.
        rtol = 2**-7 if scheme == "NVFP4A16" else 0
        torch.testing.assert_close(weight.dequantize(), expected.float(), rtol=rtol, atol=0)
        original.get_parameter(name).data = weight.dequantize()
    assert relative_error(logits(model), logits(original)) < 1e-4


def test_older_compressed_tensors_with_act_order_and_padded_words(tmp_path):
    def layer(weight):
        rows, cols = weight.shape
        codes, scale = torch.randint(-4, 4, (rows, cols)), torch.rand(rows, cols // 32) / 20
        index = torch.randperm(cols) // 32
        tens = torch.nn.functional.pad(codes + 4, (0, -cols % 10)).view(rows, -1, 10)
        stored = {
            "weight_packed": (tens << 3 * torch.arange(10)).sum(-1).int(),
            "weight_scale": scale,
            "weight_shape": torch.tensor([rows, cols]),
            "weight_g_idx": index.int(),
        }
        return stored, codes * scale[:, index]

    group = {"targets": ["re:.*proj"], "weights": {"num_bits": 3, "group_size": 32}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    assert_holds(tmp_path, strangers.rewrite(tmp_path, settings, layer))


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_gguf(tmp_path, kind):
    original, values = strangers.write_gguf(tmp_path / "m.gguf", Type[kind])
    assert_holds(tmp_path / "m.gguf", values, original)


@pytest.mark.parametrize("write", [strangers.write_gptq, strangers.write_block_fp8])
def test_experts_are_stacked(tmp_path, write):
    values = write(tmp_path / "theirs", model=tiny_model("mixtral"))
    tiny_model("mixtral").save_pretrained(tmp_path / "plain")
    save_file(
        {k: v.contiguous() for k, v in values.items()},
        tmp_path / "plain/model.safetensors",
        {"format": "pt"},
    )
    model, expected = (
        fb.load_model(tmp_path / "theirs", compute="none"),
        fb.load_model(tmp_path / "plain"),
    )
    assert isinstance(model.model.layers[0].mlp.experts.gate_up_proj, fb.Tensor)
    assert relative_error(logits(model), logits(expected)) < 1e-4


@pytest.fixture(scope="module", params=["Q4_1", "Q5_K", "shuffled"])
def unusual(request, tmp_path_factory):
    """A source whose weights have offsets or a column order, one such weight, and its values."""
    path, name = tmp_path_factory.mktemp("unusual") / "model", "model.layers.0.mlp.down_proj.weight"
    if request.param == "shuffled":
        values = strangers.write_gptq(path, shuffled=True)
    else:
        _, values = strangers.write_gguf(path, Type[request.param])
    return path, fb.load_model(path).get_parameter(name).detach(), values[name]


@pytest.mark.parametrize("rows", [1, 3, 30])
def test_offsets_and_orders_in_every_kernel(unusual, isa, rows):
    _, weight, values = unusual
    x = torch.randn(rows, values.shape[1]) + 0.5
    assert relative_error(fb.linear(x, weight), x @ values.T) < 1e-5
    rounded = x.bfloat16().float() @ values.bfloat16().float().T
    assert relative_error(fb.linear(x, weight, compute="bf16"), rounded) < 1e-5
    ours = fb.linear(x, weight, compute="int8:g32")
    with on_backend("reference"):
        assert relative_error(ours, fb.linear(x, weight, compute="int8:g32")) < 1e-5
    ids = torch.tensor([5, 0, 63])
    assert torch.equal(torch.nn.functional.embedding(ids, weight.to(fb.tiled)), values[ids])


def test_offsets_and_orders_behave_as_tensors(unusual, tmp_path):
    _, weight, values = unusual
    for view in lambda t: t[3:9], lambda t: t.T, lambda t: t[:, 32:64], lambda t: t[::2, 5:40]:
        assert torch.equal(view(weight).clone() + 0, view(values))
    part = weight[:, 1:]
    shifted = part.codes().float() - (0 if part.zero_point is None else part.zero_point)
    assert torch.equal(
        shifted * part.scale + (0 if part.offset is None else part.offset), values[:, 1:]
    )
    fb.save_tensors({"w": weight}, tmp_path / "w")
    torch.save(weight, tmp_path / "p")
    for again in (
        fb.load_tensors(tmp_path / "w")["w"],
        torch.load(tmp_path / "p"),
        copy.deepcopy(weight),
    ):
        assert again.format == weight.format
        assert torch.equal(again.dequantize(), values)
    x = torch.randn(2, values.shape[1], requires_grad=True)
    fb.linear(x, weight).sum().backward()
    assert relative_error(x.grad[0], values.sum(0)) < 1e-5


def test_a_write_takes_effect_or_raises(unusual):
    _, weight, values = unusual
    weight = weight.clone()
    if weight.format.offset:
        with pytest.raises(ValueError, match="does not quantize to it"):
            weight[0] = 0
    else:
        weight[0] = 0
        values = torch.cat([values[:1] * 0, values[1:]])
    assert torch.equal(weight.dequantize(), values)


def test_a_foreign_model_saves_as_ours(unusual, tmp_path):
    model = fb.load_model(unusual[0])
    fb.save_model(model, tmp_path)
    assert torch.equal(logits(fb.load_model(tmp_path)), logits(model))


def test_the_commands_take_a_foreign_model(run, tmp_path):
    strangers.write_bitsandbytes(tmp_path / "theirs", nested=True)
    strangers.rewrite(tmp_path / "original", None, lambda weight: ({"weight": weight}, weight))
    assert run("generate", "theirs", "Hi", "--max-new-tokens", 3)[0] == 0
    options = (
        "--max-tokens",
        200,
        "--method",
        "nearest",
        "--compute",
        "fp32",
        "--embeddings",
        "fp16",
    )
    theirs, ours = json.loads(run("compare", "original", "theirs", "nf4", *options, "--json")[1])[
        "rows"
    ]
    assert theirs["kl"] == pytest.approx(ours["kl"], rel=0.3)
    assert theirs["bytes"] == sum(t.nbytes for t in load_file("theirs/model.safetensors").values())
    assert "already quantized" in run("quantize", "theirs", "-o", "out")[2]
