"""Writing for other runtimes. transformers, compressed-tensors and gguf read the results."""

import json

import gguf
import pytest
import strangers
import torch
import transformers
from support import relative_error, run_python
from tiny import TEXTS, byte_tokenizer, logits, tiny_model, trained_tokenizer

import fewbits as fb


@pytest.fixture
def convert(run):
    def convert(model, kind, *options, tokenizer=None):
        fb.save_model(model, "ours", tokenizer=tokenizer or byte_tokenizer())
        status, out, err = run("convert", "ours", "--to", kind, "-o", "out", "--json", *options)
        assert status == 0, err
        return json.loads(out)

    return convert


def quantized(format, kind="llama", **changes):
    recipe = format if isinstance(format, fb.Recipe) else fb.Recipe(format, compute=None)
    return fb.quantize_model(tiny_model(kind, **changes), recipe)


def assert_same_values(actual, expected):
    for name, parameter in expected.named_parameters():
        assert torch.equal(actual.get_parameter(name) + 0, parameter + 0), name


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("int4:g32", "Q4_0"), ("int8:g32", "Q8_0"), ("int5:g32", "Q5_0"), ("iq4:g32", "IQ4_NL"),
        ("mxfp4", "MXFP4"), ("int3:g64", "Q4_0"), ("int6:g32", "Q8_0"), ("uint4:g32:asym", "Q5_0"),
        ("int8:channel:scale=fp16", "Q8_0"), ("bf16", "BF16"), ("fp16", "F16"),
    ],
)  # fmt: skip
def test_gguf_has_the_very_values(convert, tmp_path, format, kind):
    model = quantized(format)
    if format == "bf16":
        model.model.layers[0].mlp.down_proj.weight[0, 0] = 1e-10  # which float16 lacks
    convert(model, "gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader("out").tensors}
    down = tensors["blk.0.ffn_down.weight"]
    assert (down.tensor_type.name, "output.weight" in tensors) == (kind, False)
    values = torch.tensor(gguf.dequantize(down.data, down.tensor_type))
    assert torch.equal(values, model.model.layers[0].mlp.down_proj.weight.dequantize())
    assert_same_values(fb.load_model("out"), model)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral"])
def test_transformers_reads_our_gguf(convert, tmp_path, kind):
    model = quantized("int4:g32", kind)
    convert(model, "gguf")
    (tmp_path / "out").rename("m.gguf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        ".", gguf_file="m.gguf", dtype=torch.float32
    )
    assert relative_error(logits(theirs), logits(model)) < 1e-4
    assert relative_error(logits(fb.load_model("m.gguf", compute="none")), logits(model)) < 1e-5


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        *(
            {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | {"original_max_position_embeddings": length}
            for length in (32, 8192)
        ),
    ],
)
def test_scaled_positions_survive(convert, rope):
    model = quantized("int8:g32", rope_parameters=rope | {"rope_theta": 5e5})
    convert(model, "gguf")
    assert relative_error(logits(fb.load_model("out", compute="none")), logits(model)) < 1e-5


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "qwen2", "sentencepiece"])
def test_the_tokenizer_and_its_template_survive(convert, run, name):
    tokenizer = trained_tokenizer(name)
    convert(quantized("int8:g32", vocab_size=600), "gguf", tokenizer=tokenizer)
    written = gguf.GGUFReader("out").fields.get("tokenizer.ggml.pre")
    assert (written.contents() if written else "sentencepiece") == name
    assert run("convert", "out", "--to", "fewbits", "-o", "back")[0] == 0
    again = transformers.AutoTokenizer.from_pretrained("back")
    assert again.chat_template == tokenizer.chat_template
    for text in TEXTS:
        assert again(text).input_ids == (ids := tokenizer(text).input_ids)
        assert again.decode(ids) == tokenizer.decode(ids)


@pytest.mark.parametrize(
    "recipe",
    [
        "int4:g32", "int4:g32:asym", "uint4:channel:asym", "int8:tensor", "int3:g32", "fp8:channel",
        "fp8:tensor", "fp8:32x32", "mxfp4", "mxfp8", "nvfp4",
        fb.Recipe("int8:channel", compute="int8:token"), fb.Recipe("fp8", compute="fp8:token"),
        fb.Recipe(compute=None, overrides={"*.down_proj": "fp8", "*.o_proj": "bf16"}),
    ],
)  # fmt: skip
def test_transformers_runs_our_compressed_tensors(convert, recipe):
    model = quantized(recipe)
    convert(model, "compressed-tensors")
    is_narrow = recipe in ("mxfp4", "mxfp8", "nvfp4")  # which it decodes to bfloat16
    dtype = torch.bfloat16 if is_narrow else "auto"
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=dtype)
    rounds_inputs = getattr(recipe, "compute", None) is not None
    limit = 0.1 if rounds_inputs else 0.03 if is_narrow else 1e-5
    assert relative_error(logits(theirs), logits(model)) < limit
    group = json.loads(theirs.config.to_json_string())["quantization_config"]["config_groups"][
        "group_0"
    ]
    assert (group.get("input_activations") is not None) == rounds_inputs
    ours = fb.load_model("out", compute="none")
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(
            ours.get_parameter(name) + 0, parameter + 0, rtol=3e-7 * (recipe == "nvfp4"), atol=0
        )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_floats_load_without_fewbits(convert, kind):
    model = quantized("nf4", kind)
    convert(model, "float")
    plain = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert not hasattr(plain.config, "quantization_config")
    assert not any(isinstance(parameter, fb.Tensor) for parameter in plain.parameters())
    assert_same_values(plain, model)


@pytest.mark.parametrize(
    ("format", "kind", "nearest"),
    [
        ("nf4", "gguf", "iq4:g32"),
        ("int8:channel", "gguf", "int8:g32"),
        ("int4:g16", "gguf", "iq4:g32"),
        ("iq4", "compressed-tensors", "int4:g32"),
    ],
)
def test_nothing_is_requantized_unasked(run, tmp_path, format, kind, nearest):
    model = quantized(format)
    fb.save_model(model, "ours", tokenizer=byte_tokenizer())
    status, _, err = run("convert", "ours", "--to", kind, "-o", "out")
    assert (status, (tmp_path / "out").exists()) == (1, False)
    assert "layers.0.self_attn.q_proj.weight" in err
    assert f"the nearest format is {nearest}" in err
    assert (
        "14 tensors were rounded again"
        in run("convert", "ours", "--to", kind, "-o", "out", "--requantize")[1]
    )
    assert 0 < relative_error(logits(fb.load_model("out")), logits(model)) < 0.5


def test_from_one_runtime_to_another(run, tmp_path):
    strangers.write_gptq(tmp_path / "gptq", sym=True)
    for source, kind in ("gptq", "gguf"), ("gguf", "compressed-tensors"), ("gguf", "fewbits"):
        assert "No value changed" in run("convert", source, "--to", kind, "-o", kind)[1]
        assert_same_values(fb.load_model(kind), fb.load_model("gptq"))
    strangers.write_gptq(tmp_path / "shuffled", sym=True, shuffled=True)
    assert "an order of its own" in run("convert", "shuffled", "--to", "gguf", "-o", "out")[2]


@pytest.mark.parametrize("kind", ["gguf", "compressed-tensors", "float"])
def test_quantize_to_saves_the_calibrated_codes(quantize, kind):
    types = "--weights", "int4", "--embeddings", "bf16", "--compute", "none"
    document, _ = quantize("--json", "--to", kind, *types), quantize(*types, output="ours")
    assert_same_values(fb.load_model("out"), fb.load_model("ours"))
    assert quantize("--json", "--to", kind, "--overwrite", *types)["bytes"] == document["bytes"]


@pytest.mark.parametrize(("kind", "size"), [("gguf", 72_000), ("compressed-tensors", 95_000)])
def test_a_budget_keeps_to_the_target(quantize, tmp_path, kind, size):
    document = quantize("--json", "--to", kind, "--size", size)
    files = [tmp_path / "out"] if kind == "gguf" else [*tmp_path.glob("out/*.safetensors")]
    assert 0.8 * size < document["bytes"] == sum(file.stat().st_size for file in files) <= size
    attention = fb.load_model("out").model.layers[0].self_attn
    if kind == "gguf":
        assert fb.Recipe.load("out.recipe.toml").weights
    else:
        assert attention.q_proj.weight.format == attention.v_proj.weight.format


def test_one_tiny_scale_does_not_stop_a_gguf(quantize, tmp_path):
    model = tiny_model()
    model.model.embed_tokens.weight.data[7] = 1e-20
    model.save_pretrained("faint")
    byte_tokenizer().save_pretrained("faint")
    quantize("--to", "gguf", "--method", "nearest", "--embeddings", "int8:g32", source="faint")
    assert fb.load_model("out").model.embed_tokens.weight.format == fb.Format("int8:g32")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("quantize TINY --to onnx -o out", "--to takes fewbits, gguf"),
        ("quantize TINY --to gguf --weights nf4 -o out", "nearest format that it can is iq4:g32"),
        ("quantize TINY --to gguf --kv-cache int8 -o out", "to its runtime"),
        ("quantize TINY --to compressed-tensors --weights iq4 -o out", "can is int4:g32"),
        ("quantize TINY --to float --size 1MB -o out", "takes no budget"),
        ("quantize TINY --weights uint4:channel:offset -o out", "groups of 2 to 128"),
        ("quantize gpt2 --to gguf -o out", "only with scale_attn_weights=True"),
        ("quantize gpt2 --to compressed-tensors -o out", "Conv1D"),
        ("convert TINY --to fewbits -o out", "not quantized"),
        ("convert TINY --to gguf -o notes", "exists"),
        ("convert TINY --to gguf -o notes --overwrite", "not a GGUF file"),
        ("convert TINY --to float -o gpt2 --overwrite", "not a fewbits model"),
        ("convert gpt2 --to float -o gpt2 --overwrite", "is being read"),
        ("convert absent.gguf --to float -o out", "no file"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(run, tiny_folder, tmp_path, arguments, cause):
    (tmp_path / "notes").write_text("mine")
    tiny_model("gpt2", scale_attn_weights=False).config.save_pretrained("gpt2")
    byte_tokenizer().save_pretrained("gpt2")
    before = sorted(tmp_path.rglob("*"))
    status, out, err = run(*arguments.replace("TINY", str(tiny_folder)).split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
    assert sorted(tmp_path.rglob("*")) == before


def test_bfloat16_crosses_over_in_a_process_that_has_not_imported_ml_dtypes(convert):
    """NumPy knows the name only after that import, which other tests make."""
    model = quantized("bf16")
    model.model.layers[0].mlp.down_proj.weight[0, 0] = 1e-10  # which float16 lacks
    convert(model, "gguf")
    code = """
import sys
from pathlib import Path
import numpy as np
from fewbits.gguf.file import blocks, reader
assert "ml_dtypes" not in sys.modules
print({})
"""
    read = "reader.GgufFile(Path('out')).fetch('blk.0.ffn_down.weight').dtype"
    write = "blocks.write_floats(np.full((1, 1), 2.0**-40, np.float32))[0].name"
    assert run_python(code.format(read)).stdout == "bfloat16\n"
    assert run_python(code.format(write)).stdout == "BF16\n"


@pytest.mark.parametrize(("format", "grows"), [("int6:g64", True), ("int8:g32", False)])
def test_convert_says_when_exact_values_take_more_room(run, format, grows):
    fb.save_model(quantized(format, hidden_size=256), "ours", tokenizer=byte_tokenizer())
    status, out, _ = run("convert", "ours", "--to", "gguf", "-o", "out")
    assert (status, "It grew from" in out) == (0, grows)


def test_a_name_that_ends_in_gguf_never_becomes_a_folder(run, tiny_folder, tmp_path):
    status, _, err = run("quantize", tiny_folder, "-o", "small.GGUF")
    assert (status, "--to gguf" in err, [*tmp_path.iterdir()]) == (1, True, [])
