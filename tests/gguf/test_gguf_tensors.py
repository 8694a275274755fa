"""The tensors of a GGUF that are not simply a model's rows: reordered ones and prediction heads."""

from pathlib import Path

import pytest
import torch
from gguf_models import (
    float_model,
    outputs,
    quantized_for_gguf,
    saved,
    saved_with_head,
    tensors_in,
    values_in,
)
from safetensors.torch import load_file, save_file
from support import relative_error

import fewbits as fb
from fewbits.modules.carried import carried_of, set_carried

# Its heads are narrower than a K-quant's blocks, as Qwen3.5's are.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 16}
WIDE |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}
LATENT, NEAREST = "deepseek_v3 in whole blocks", ("--method", "nearest")


def kinds_of(path, part):
    return {kind for name, (kind, _) in tensors_in(path).items() if part in name}


def converts(run, *arguments):
    status, _, err = run("convert", *arguments)
    assert status == 0, err
    return err


def assert_same_tensors(actual, expected):
    actual, expected = tensors_in(actual), tensors_in(expected)
    assert {k: x[0] for k, x in actual.items()} == {k: x[0] for k, x in expected.items()}
    for name, (_, values) in expected.items():  # A decay passes through its logarithm.
        torch.testing.assert_close(actual[name][1], values, atol=0, rtol=1e-6 * ("ssm_a" in name))


@pytest.mark.parametrize(
    "method",
    ["search", "gptq", pytest.param("gptq --stream --distill", marks=pytest.mark.exhaustive)],
)
def test_reordered_columns_are_quantized_in_the_files_order(run, quantize, method):
    source = saved(float_model("qwen3_5", **WIDE), "source")
    converts(run, source, "--to", "gguf", "-o", "wide.gguf")
    options = "--weights", "q4_k", "--method", *method.split()
    quantize("--to", "gguf", *options, source=source, output="m.gguf")
    name = "blk.0.ssm_out.weight"
    (kind, values), exact = tensors_in("m.gguf")[name], tensors_in("wide.gguf")[name][1]
    assert (kind, relative_error(values, exact) < 0.25) == ("Q4_K", True)
    if method == "search":
        quantize("--like", "wide.gguf", *options, source=source, output="like.gguf")
        kind, values = tensors_in("like.gguf")[name]
        assert (kind, relative_error(values, exact) < 0.08) == ("Q4_K", True)
        converts(run, "m.gguf", "--to", "fewbits", "-o", "folder")
        converts(run, "folder", "--to", "gguf", "-o", "again.gguf")
        assert_same_tensors("again.gguf", "m.gguf")


def test_convert_moves_whole_groups_and_rounds_others_only_when_asked(run, quantize):
    source = saved(float_model("qwen3_5", **WIDE), "source")
    for format in "int4:g32", "q4_k":
        quantize(
            "--weights", format, "--embeddings", "int8", *NEAREST, source=source, output=format[:2]
        )
    converts(run, "in", "--to", "gguf", "-o", "a.gguf")
    assert kinds_of("a.gguf", "ssm_out") == {"Q4_0"}
    exact = [outputs(fb.load_model(each, compute="none")) for each in ("a.gguf", "in")]
    assert relative_error(*exact) < 1e-5
    assert "--requantize packs them" in converts(run, "q4", "--to", "gguf", "-o", "b.gguf")
    converts(run, "q4", "--to", "gguf", "-o", "c.gguf", "--requantize")
    assert (kinds_of("b.gguf", "ssm_out"), kinds_of("c.gguf", "ssm_out")) == ({"F32"}, {"Q4_K"})


@pytest.mark.parametrize(
    "model",
    [
        LATENT,
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("deepseek_v2", "glm4_moe_lite")),
    ],
)
def test_a_transposed_weight_takes_8_bits(run, quantize, model):
    source = saved(float_model(model), "source")
    converts(run, source, "--to", "gguf", "-o", "wide.gguf")
    quantize("--to", "gguf", "--weights", "int4", source=source, output="m.gguf")
    quantize(
        "--like", "wide.gguf", "--weights", "int4", *NEAREST, source=source, output="like.gguf"
    )
    converts(run, "m.gguf", "--to", "gguf", "-o", "again.gguf")
    weight = fb.load_model("m.gguf").model.layers[0].self_attn.kv_b_proj.weight
    assert weight.storage_dtype == fb.int8
    for path in "m.gguf", "like.gguf", "again.gguf":
        for name in "blk.0.attn_k_b.weight", "blk.0.attn_v_b.weight":
            kind, values = tensors_in(path)[name]
            assert kind == "Q8_0"
            assert relative_error(values, tensors_in("wide.gguf")[name][1]) < 0.05


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        LATENT,
        "glm4_moe_lite",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("qwen3_next", "qwen3_5_moe", "glm4_moe", "nemotron_h latent experts")
        ),
    ],
)
def test_a_prediction_head_survives(run, quantize, name):
    head = saved_with_head(name, "source")
    converts(run, "source", "--to", "gguf", "-o", "wide.gguf")
    values, layers = values_in("wide.gguf"), fb.load_model("wide.gguf").config.num_hidden_layers
    prefix = values["general.architecture"]
    assert (values[f"{prefix}.nextn_predict_layers"], values[f"{prefix}.block_count"]) == (
        1,
        layers + 1,
    )
    assert carried_of(fb.load_model("wide.gguf")).keys() == head.keys()
    converts(run, "wide.gguf", "--to", "float", "-o", "back")
    back = load_file("back/model.safetensors")
    for key, expected in head.items():
        torch.testing.assert_close(back[key].float(), expected.float(), atol=1e-6, rtol=0)

    options = "--weights", "int4", *NEAREST
    quantize("--to", "gguf", *options, source="source", output="m.gguf")
    quantize("--like", "wide.gguf", *options, source="source", output="like.gguf")
    ours, like = tensors_in("m.gguf"), tensors_in("like.gguf")
    assert ours[f"blk.{layers}.nextn.eh_proj.weight"][0] == "Q8_0"
    for key in (key for key in ours if key.startswith(f"blk.{layers}.")):
        assert (like[key][0], torch.equal(like[key][1], ours[key][1])) == (ours[key][0], True), key
    converts(run, "m.gguf", "--to", "fewbits", "-o", "folder")
    converts(run, "folder", "--to", "gguf", "-o", "again.gguf")
    assert_same_tensors("again.gguf", "m.gguf")


@pytest.mark.exhaustive
def test_a_size_counts_the_head(quantize):
    saved_with_head("qwen3_5", "source")
    first = quantize("--to", "gguf", *NEAREST, "--json", source="source", output="a.gguf")
    assert kinds_of("a.gguf", "eh_proj") == {"Q5_0"}  # as in llama.cpp's Q4_K_M of this width
    size = first["bytes"] + 20_000
    quantize("--to", "gguf", "--size", size, *NEAREST, source="source", output="b.gguf")
    assert size - 3000 < Path("b.gguf").stat().st_size <= size


def test_a_head_in_a_format_that_gguf_lacks_is_rounded_only_when_asked(run):
    saved_with_head("qwen3_5", "source")
    model = quantized_for_gguf(fb.load_model("source"))
    carried = dict(carried_of(model))
    carried["mtp.fc.weight"] = fb.quantize(torch.randn(64, 128), "fp8:128x128")
    set_carried(model, carried)
    fb.save_model(model, "fp8")
    converts(run, "fp8", "--to", "gguf", "-o", "exact.gguf")
    converts(run, "fp8", "--to", "gguf", "-o", "small.gguf", "--requantize")
    exact, small = (
        tensors_in(x)["blk.2.nextn.eh_proj.weight"] for x in ("exact.gguf", "small.gguf")
    )
    assert torch.equal(exact[1], carried["mtp.fc.weight"].dequantize())
    assert (small[0], relative_error(small[1], exact[1]) < 0.01) == ("Q8_0", True)


def test_tensors_without_a_place_are_named(run):
    saved_with_head("qwen3_5", "source")
    stored = load_file(path := "source/model.safetensors")
    save_file(stored | {"value_head.weight": torch.ones(2, 64)}, path, {"format": "pt"})
    assert "leaves them out: value_head.weight\n" in converts(
        run, "source", "--to", "gguf", "-o", "a"
    )
    # llama.cpp would refuse a file with only a part of a head.
    save_file({k: x for k, x in stored.items() if k != "mtp.fc.weight"}, path, {"format": "pt"})
    assert "leaves them out: mtp." in converts(run, "source", "--to", "gguf", "-o", "b")
    assert not any("nextn" in name for name in [*tensors_in("b"), *values_in("b")])
    save_file(stored, path, {"format": "pt"})
    assert "leaves them out: mtp." in converts(run, "source", "--like", "b", "-o", "c")


def test_a_heads_matrix_that_llama_cpp_keeps_in_floats_is_not_rounded_to_two_bits(run, quantize):
    head = saved_with_head("deepseek_v3", "source", v_head_dim=8, qk_rope_head_dim=8)
    quantize("--to", "gguf", *NEAREST, source="source", output="m.gguf")
    converts(run, "m.gguf", "--to", "float", "-o", "back")
    name = "model.layers.2.self_attn.kv_b_proj.weight"
    assert (
        relative_error(load_file("back/model.safetensors")[name].float(), head[name].float()) < 0.01
    )
