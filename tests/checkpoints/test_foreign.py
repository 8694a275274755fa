"""Reading what other programs quantized. Their own code says what the values are."""

import copy
import json
import warnings
from contextlib import nullcontext

import numpy as np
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
from fewbits.checkpoints import headers, sources
from fewbits.checkpoints.assembly import assemble, to_numpy
from fewbits.inference.adapter import describe_path
from fewbits.tensors.core.weights import arithmetic_of
from fewbits.tensors.products.plan import plan_of

GGUF_TYPES = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "IQ4_XS",
    "IQ4_NL",
    "MXFP4",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ1_M",
    "IQ2_XS",
    "IQ3_XXS",
    "TQ1_0",
    "NVFP4",
    "F16",
    "BF16",
]

UP = "model.layers.0.mlp.up_proj"
GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:5.0.0"]}}


def assert_holds(source, values, original=None, rtol=0.0):
    """Asserts that the loaded weights have these values, stay packed and use the fused kernels."""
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
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is meant to quantize its activations")
        usual = fb.load_model(source)
    assert relative_error(logits(usual), logits(original)) < 0.1
    assert_runs_on_integers(usual, [name for name in values if name.endswith("proj.weight")])
    return model


def assert_runs_on_integers(model, names):
    """FP8 and wider floats have no integer kernel, and multiply in float32."""
    assert describe_path(model) == "fused blocks"
    for weight in map(model.get_parameter, names):
        dtype = weight.storage_dtype
        is_wide = dtype.is_floating_point and dtype.bits >= 8
        assert plan_of(weight).forward.name.endswith("float32" if is_wide else "int8")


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


def read_layer(folder, stored, settings):
    """Saves one layer, and returns its listing and its decoded values."""
    tensors = {f"x.{end}": part.contiguous() for end, part in stored.items()}
    save_file(tensors, folder / "x.safetensors")
    listing = headers.list_files([folder / "x.safetensors"], settings)
    layer = next(tensor for tensor in listing.tensors if tensor.read)
    assert not layer.refusal
    return layer, assemble(layer.read(lambda name: to_numpy(tensors[name]))).dequantize()


def integer_layer(bits, rows=64, cols=96, group=32):
    """Returns codes, zero points near the middle of the range, scales, groups and values."""
    index = torch.arange(cols) // group
    codes = torch.randint(1 << bits, (rows, cols))
    zero = torch.randint(-1, 2, (rows, int(index[-1]) + 1)) + (1 << bits - 1)
    scale = torch.rand(zero.shape).half()
    return codes, zero, scale, index.int(), (codes - zero[:, index]) * scale[:, index].float()


def planes(fields, bits):
    widths = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}[bits]
    blocks, parts = fields.reshape(-1, 32), []
    for width in widths:
        parts.append(strangers.words(blocks & (1 << width) - 1, width))
        blocks = blocks >> width
    return torch.cat(parts, 1).view(len(fields), -1)


@pytest.mark.parametrize(
    ("bits", "layout"), [(3, "gptq_p"), (5, "gptq"), (6, "gptq_v2"), (7, "gptq_p")]
)
def test_gptq_in_planes(tmp_path, bits, layout):
    codes, zero, scale, _, values = integer_layer(bits)
    zeros = planes(zero.T - int(layout == "gptq"), bits)
    stored = {"qweight": planes(codes, bits).T, "qzeros": zeros, "scales": scale.T}
    settings = GPTQMODEL | {"quant_method": "gptq", "bits": bits, "format": layout}
    assert torch.equal(read_layer(tmp_path, stored, settings)[1], values)


@pytest.mark.parametrize("is_earlier", [False, True])
def test_three_bits_by_each_release_of_gptqmodel(tmp_path, is_earlier):
    codes, zero, scale, _, values = integer_layer(3)
    ones = torch.tensor([0x24924924, 0x92492492, 0x49249249] * 2).int()
    zeros = strangers.words(zero.T, 3) - ones if is_earlier else strangers.words(zero.T - 1, 3)
    stored = {"qweight": strangers.words(codes, 3).T, "qzeros": zeros, "scales": scale.T}
    settings = GPTQMODEL | {"quant_method": "gptq", "bits": 3}
    assert torch.equal(read_layer(tmp_path, stored, settings)[1], values)


@pytest.mark.parametrize("word", [torch.int8, torch.int16, torch.int32])
def test_gptq_with_overrides_short_groups_and_padded_words(tmp_path, word):
    codes, zero, scale, index, values = integer_layer(4, rows=21, cols=99, group=64)
    zero[0, 0] = 0
    values[0, :64] = codes[0, :64] * scale[0, 0].float()

    def pack(fields):
        count = -(-fields.shape[1] // (2 * word.itemsize))
        return strangers.words(fields, 4).view(word)[:, :count]

    ones = int("11" * word.itemsize, 16)
    stored = {"qweight": pack(codes).T, "qzeros": pack(zero.T) - ones}
    dynamic = {"-:.*head": {}, "+:x": {"bits": 4, "group_size": 64}}
    settings = GPTQMODEL | {"quant_method": "gptq", "bits": 8, "group_size": 32, "dynamic": dynamic}
    stored |= {"scales": scale.T, "g_idx": index}
    assert torch.equal(read_layer(tmp_path, stored, settings)[1], values)


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("other", [None, "gptq_v2"])
def test_symmetric_gptq_that_names_the_wrong_layout(tmp_path, layout, other):
    values = strangers.write_gptq(tmp_path, layout=layout, sym=True)
    strangers.edit_settings(tmp_path, checkpoint_format="gptq", format=other, sym=True)
    assert_holds(tmp_path, values)


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_awq_of_other_widths(tmp_path, bits):
    codes, zero, scale, _, values = integer_layer(bits, rows=40)
    stored = {"qweight": strangers.words(codes.T, bits), "qzeros": strangers.words(zero.T, bits)}
    stored["scales"] = scale.T
    settings = {"quant_method": "awq", "bits": 4, "dynamic": {"x": {"bits": bits}}}
    assert torch.equal(read_layer(tmp_path, stored, settings | GPTQMODEL)[1], values)
    with pytest.raises(ValueError, match=f"not {bits}-bit"):
        read_layer(tmp_path, stored, settings)


@pytest.mark.parametrize(
    ("config", "beside", "expected"),
    [
        ({}, {"quant_config.json": {"w_bit": 4}}, {"quant_method": "awq", "bits": 4}),
        ({}, {"quantize_config.json": {"method": "AWQ"}}, {"quant_method": "awq"}),
        ({}, {"quantize_config.json": {"bits": 4}}, {"quant_method": "gptq"}),
        ({}, {"quant_config.json": {"of": "something else"}}, {"quant_method": None}),
        (
            {"quantization_config": {"quant_method": "gptq", "bits": 4}},
            {"quantize_config.json": {"bits": 4, "checkpoint_format": "gptq_v2"}},
            {"checkpoint_format": "gptq_v2"},
        ),
        (
            {"compression_config": {"quant_method": "sparseml", "config_groups": {"g": {}}}},
            {},
            {"quant_method": "compressed-tensors"},
        ),
        ({"compression_config": {"sparsity_config": {}}}, {}, {"quant_method": None}),
        ({"text_config": {"quantization_config": {"method": "awq"}}}, {}, {"quant_method": "awq"}),
    ],
)
def test_settings_wherever_they_are_kept(tmp_path, config, beside, expected):
    for name, document in (beside | {"config.json": config}).items():
        (tmp_path / name).write_text(json.dumps(document))
    settings = sources.quantization_of(tmp_path)
    assert {key: settings.get(key) for key in expected} == expected


def compressed(scheme):
    return lambda folder: strangers.write_compressed_tensors(folder, scheme)


@pytest.mark.parametrize(
    ("write", "settings", "tensors", "cause"),
    [
        (strangers.write_gptq, {"rotation": "hadamard"}, {}, "its rotation"),
        (strangers.write_gptq, {"activation": {"mode": "w4afp8"}}, {}, "its activation"),
        (strangers.write_gptq, {"format": "gptq_v2"}, {}, "both gptq and gptq_v2"),
        (strangers.write_gptq, {}, {f"{UP}.lora_A": torch.ones(64, 2)}, "its adapter"),
        (lambda folder: strangers.write_gptq(folder, bits=5), {}, {}, "only as GPTQModel"),
        (strangers.write_bitsandbytes, {}, {f"{UP}.weight_scb": torch.ones(96)}, "as GPTQModel"),
        (strangers.write_awq, {"adapter": {"name": "lora", "rank": 8}}, {}, "its adapter"),
        (strangers.write_awq, {"backend": "llm-awq"}, {}, "llm-awq"),
        (strangers.write_awq, {}, {"model.layers.0.mlp.act.scales": torch.ones(96)}, "divides"),
        (compressed("W4A16"), {"moe_sparsity_config": {"method": "prune"}}, {}, "moe_sparsity"),
        (compressed("W4A16_ASYM"), {}, {f"{UP}.weight_zero_point": None}, "point is missing"),
        (compressed("NVFP4A16"), {}, {f"{UP}.weight_global_scale": None}, "scale is missing"),
        (compressed("FP8"), {}, {f"{UP}.weight_zero_point": torch.ones(1)}, "float with zero"),
        (compressed("FP8"), {}, {f"{UP}.weight": torch.ones(256, 128)}, "scales but no codes"),
        (
            compressed("W4A16"),
            {"config_groups": {"g": {"targets": [], "output_activations": {"dynamic": True}}}},
            {},
            "output_activations",
        ),
    ],
)
def test_what_would_run_as_another_model_is_refused(tmp_path, write, settings, tensors, cause):
    write(tmp_path)
    strangers.edit_settings(tmp_path, **settings)
    strangers.edit_tensors(tmp_path, lambda _: tensors)
    with pytest.raises(ValueError, match=cause):
        fb.load_model(tmp_path)


@pytest.mark.parametrize(
    ("key", "grid", "block", "settings"),
    [
        ("weight_scale_inv", (), (64, 96), {"weight_scale_semantics": "inverse"}),
        ("weight_scale_inv", (64,), (1, 96), {"weight_scale_semantics": "inverse"}),
        ("weight_scale_inv", (64, 3), (1, 32), {"quant_method": "mxfp8"}),
        ("scale", (2, 3), (32, 32), {"weight_block_size": [32, 32]}),
        ("qscale_weight", (), (64, 96), {}),
        ("weight_scale", (64, 2), (1, 64), {"weight_block_size": [1, 64]}),
    ],
)
def test_fp8_by_other_writers(tmp_path, key, grid, block, settings):
    codes, exponents = torch.randn(64, 96).to(torch.float8_e4m3fn), torch.randint(1, 9, grid)
    scale = 2.0**exponents
    spread = torch.kron(scale.view((*grid, 1)[0], -1), torch.ones(block))[:, :96]
    values = codes.float() * spread ** (-1 if "weight_scale_semantics" in settings else 1)
    stored = {"weight": codes, key: (exponents + 127).byte() if block == (1, 32) else scale}
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"} | settings
    layer, held = read_layer(tmp_path, stored, settings)
    assert torch.equal(held, values)
    assert layer.activations.dtype == fb.Format("fp8").dtype


def test_compressed_tensors_tries_patterns_in_sorted_order(tmp_path):
    codes, _, scale, index, _ = integer_layer(4)
    stored = {"weight_packed": strangers.words(codes, 4), "weight_scale": scale}
    stored["weight_shape"] = torch.tensor(codes.shape)
    groups = {
        name: {"targets": [name], "weights": {"num_bits": bits, "group_size": 32}}
        for name, bits in (("re:x", 8), ("re:.*", 4))
    }
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    values = (codes - 8) * scale[:, index].float()
    assert torch.equal(read_layer(tmp_path, stored, settings)[1], values)


def bitsandbytes_layer(packed, state):
    parts = {f"weight.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}
    return {"weight": packed} | parts


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "block"),
    [((7, 33), 64), ((64, 96), 32), pytest.param((40, 256), 4096, marks=pytest.mark.slow)],
)
def test_bitsandbytes_blocks_of_any_size(tmp_path, kind, shape, block):
    functional, weight = strangers.bnb.functional, torch.randn(shape)
    packed, state = functional.quantize_4bit(weight, blocksize=block, quant_type=kind)
    held = read_layer(tmp_path, bitsandbytes_layer(packed, state), {})[1]
    # Its CPU decoder mistakes blocks that cross rows, and wants whole bytes.
    state.shape = (1, 2 * len(packed))
    theirs = functional.dequantize_4bit(packed, state)[0, : weight.numel()]
    torch.testing.assert_close(held, theirs.view(shape), rtol=2e-7, atol=0)


def saved_after_running_on_a_cpu(dtype, nested):
    """`Linear4bit` rearranges its weight for the CPU's kernel, and undoes that to save it."""
    functional, weight = strangers.bnb.functional, torch.randn(64, 512, dtype=dtype)
    quantized = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)
    rearranged = functional._convert_weight_packed_for_cpu(*quantized)
    return bitsandbytes_layer(*functional._convert_weight_packed_for_cpu_inverse(*rearranged))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bitsandbytes_with_nested_scales_of_16_bits(tmp_path, dtype):
    functional, stored = strangers.bnb.functional, saved_after_running_on_a_cpu(dtype, nested=True)
    parts = {key: part for key, part in stored.items() if key != "weight"}
    state = functional.QuantState.from_dict(parts, "cpu")
    state.dtype = torch.float32
    theirs = functional.dequantize_4bit(stored["weight"], state)
    assert torch.equal(read_layer(tmp_path, stored, {})[1], theirs)


def test_bitsandbytes_with_scales_left_as_its_cpu_kernel_has_them(tmp_path):
    with pytest.raises(ValueError, match="save it before it runs"):
        read_layer(tmp_path, saved_after_running_on_a_cpu(torch.bfloat16, nested=False), {})


def test_bitsandbytes_int8_with_scales_of_16_bits(tmp_path):
    codes, largest, _ = strangers.bnb.functional.int8_vectorwise_quant(torch.randn(8, 64).half())
    held = read_layer(tmp_path, {"weight": codes, "SCB": largest.half()}, {})[1]
    theirs = strangers.bnb.functional.int8_vectorwise_dequant(codes, largest)
    torch.testing.assert_close(held, theirs, rtol=3e-7, atol=0)


def test_bitsandbytes_holds_gpt2s_layers_transposed(tmp_path):
    original = tiny_model("gpt2")
    original.save_pretrained(tmp_path)
    strangers.edit_json(tmp_path / "config.json", quantization_config={"load_in_4bit": True})
    stored = {}
    for name, parameter in original.named_parameters():
        if ".h." in name and parameter.ndim == 2:
            packed, state = strangers.bnb.functional.quantize_4bit(parameter.data.T.contiguous())
            parts = state.as_dict(packed=True)
            stored |= {name: packed} | {
                f"{name}.{key}": part.clone() for key, part in parts.items()
            }
            parameter.data = strangers.bnb.functional.dequantize_4bit(packed, state).T
    strangers.edit_tensors(tmp_path, lambda _: stored)
    assert relative_error(logits(fb.load_model(tmp_path, compute="none")), logits(original)) < 1e-4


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
    is_emulated = scheme == "FP8_DYNAMIC"
    with pytest.warns(UserWarning, match="set compute to float8") if is_emulated else nullcontext():
        assert_runs_on_integers(fb.load_model(tmp_path), values)


@pytest.mark.parametrize(("scheme", "stated"), [("W8A8", "int8:channel"), ("W8A16", None)])
def test_a_conversion_asks_for_no_rounding_that_its_source_does_not(run, tmp_path, scheme, stated):
    def compute(model):
        return arithmetic_of(model.get_submodule(UP).weight).compute

    strangers.write_compressed_tensors(tmp_path / "source", scheme)
    usual = fb.load_model("source")
    assert compute(usual) == (
        fb.Format(stated) if stated else compute(fb.load_model("source", compute="auto"))
    )
    for kind in "fewbits", "compressed-tensors":
        assert run("convert", "source", "--to", kind, "-o", kind)[0] == 0
        assert torch.equal(logits(fb.load_model(kind)), logits(usual))
    (group,) = sources.quantization_of("compressed-tensors")["config_groups"].values()
    assert bool(group.get("input_activations")) == bool(stated)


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


DIVISORS = {"rope_freqs.weight": np.linspace(1, 3, 32, dtype=np.float32)}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("keys", "divisors", "gain"),
    [
        ({"rope.scale_linear": 4.0}, 4, 1),
        ({"rope.scaling.attn_factor": 1.5, "rope.scaling.factor": 2.0}, 2, 1.5),
        ({"extra": DIVISORS, "rope.scaling.factor": 2.0}, torch.linspace(2, 6, 32), 1),
        (YARN | {"rope.scaling.attn_factor": 0.5}, None, 0.5 * (1 + np.log(4) / 10)),
    ],
)
def test_gguf_positions(tmp_path, keys, divisors, gain):
    strangers.write_gguf(tmp_path / "m.gguf", Type.Q8_0, **keys)
    rotary = fb.load_model(tmp_path / "m.gguf").model.rotary_emb
    assert rotary.attention_scaling == pytest.approx(gain)
    if divisors is not None:
        torch.testing.assert_close(rotary.inv_freq, 1e4 ** -(torch.arange(32) / 32) / divisors)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention.causal": False}, "not causal"),
        ({"attention.value_length": 32}, "value_length"),
        (YARN | {"extra": DIVISORS}, "yarn"),
        ({"extra": {"output.bias": np.ones(258, np.float32)}}, "no place for output.bias"),
    ],
)
def test_gguf_that_would_run_as_another_model_is_refused(tmp_path, keys, cause):
    strangers.write_gguf(tmp_path / "m.gguf", Type.Q8_0, **keys)
    with pytest.raises(ValueError, match=cause):
        fb.load_model(tmp_path / "m.gguf")


def test_a_causal_gguf_that_pools_is_an_embedder(tmp_path):
    strangers.write_gguf(tmp_path / "m.gguf", Type.Q8_0, pooling_type=3)
    assert type(fb.load_model(tmp_path / "m.gguf")).__name__ == "Qwen2Model"


def test_a_llama_gguf_with_some_biases_and_a_window(tmp_path):
    path, keys = tmp_path / "m.gguf", {"attention.sliding_window": 16}
    strangers.write_gguf(path, Type.Q8_0, architecture="llama", **keys)
    with pytest.warns(UserWarning, match="without this file's attention.sliding_window"):
        attention = fb.load_model(path).model.layers[0].self_attn
    assert attention.v_proj.bias is not None
    assert not attention.o_proj.bias.any()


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
    """Returns a source with offsets or a column order, one of its weights, and its values."""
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


def test_a_write_takes_effect(unusual):
    _, weight, values = unusual
    weight = weight.clone()
    weight[0] = 0
    assert torch.equal(weight.dequantize(), torch.cat([values[:1] * 0, values[1:]]))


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
