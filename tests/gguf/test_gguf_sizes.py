"""Choosing a GGUF file's types, and reading the types that are no format of ours."""

import json
import math
import re
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import strangers
import torch
from tiny import byte_tokenizer, tiny_model

import fewbits as fb
from fewbits.gguf.file.file_types import file_bytes, tensor_types
from fewbits.gguf.file.layouts import LAYOUTS
from fewbits.gguf.file.speeds import TIMES, multiplied_weights
from fewbits.inference import compiling
from fewbits.models.export.target import Output
from fewbits.modules.meta_model import skeleton_like
from fewbits.modules.parameters import parameter_refs
from fewbits.tensors.products.plan import plan_of
from fewbits.workflows.targets import TARGETS

Type = gguf.GGMLQuantizationType


def saved(folder, **changes):
    model = tiny_model(hidden_size=256, num_hidden_layers=1, initializer_range=0.03, **changes)
    if not model.config.tie_word_embeddings:
        model.lm_head.weight.data *= 5
        # Tokens then look nearly alike, and even 2 bits hold the large values almost exactly.
        model.model.embed_tokens.weight.data.mul_(0.1).add_(torch.arange(256) % 2)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose rows are whole super-blocks."""
    return saved(tmp_path_factory.mktemp("models") / "wide", intermediate_size=512)


def types_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: each.tensor_type for each in tensors if len(each.shape) > 1}


@pytest.mark.parametrize(
    ("options", "file_type"), [((), "Q4_K_M"), (("--size", "q3_k_m"), "Q3_K_M")]
)
def test_a_file_types_name_is_its_size(quantize, wide, options, file_type):
    screen = quantize("--to", "gguf", *options, output="m.gguf", source=wide)
    outline = TARGETS["gguf"].outline(skeleton_like(fb.load_model(wide)), byte_tokenizer())
    assert 0.97 < Path("m.gguf").stat().st_size / file_bytes(file_type, outline) <= 1
    assert len({*types_in("m.gguf").values()}) > 1
    assert Path("m.recipe.toml").exists() == bool(options)
    assert f"the size and speed of {file_type}" in screen
    stored = {*re.findall(r"\b(?:I?Q\d_\w+|B?F\d\d)\b", screen.partition("Decode")[0])}
    assert stored == {kind.name for kind in types_in("m.gguf").values()}
    assert "llama-cli -m ./m.gguf" in screen
    assert "ollama create m " in screen


def test_the_loss_is_measured_with_llama_cpps_activations(quantize, wide):
    options = "--weights", "q4_k", "--embeddings", "int8", "--method", "search", "--json"
    report = quantize("--to", "gguf", *options, output="m.gguf", source=wide)
    computes = {role["role"]: role["compute"] for role in report["roles"]}
    assert computes == {"weights": "int8:g256:scale=float32", "embeddings": "int8:g32"}


def test_rows_that_are_not_whole_super_blocks_get_a_type_that_fits(run, tmp_path):
    source = saved(tmp_path / "narrow", intermediate_size=96)
    options = "--weights", "q5_k", "--method", "search", "--max-tokens", 64
    status, _, err = run("quantize", source, "--to", "gguf", "-o", "m.gguf", *options)
    assert status == 0
    assert "so it gets int5:g32" in " ".join(err.split())
    types = types_in("m.gguf")
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == (Type.Q5_K, Type.Q5_0)


def with_blocks(source, path, changes):
    """Copies a file with the gguf package, and gives some tensors other blocks and types."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for each in reader.tensors:
        data, kind = changes.get(each.name, (each.data, each.tensor_type))
        writer.add_tensor(each.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    "kinds", [(Type.IQ2_XS,) * 2, (Type.IQ1_S, Type.IQ3_XXS), (Type.IQ2_S, Type.Q4_K)]
)
def test_experts_of_two_types_are_joined_exactly(tmp_path, kinds):
    model = tiny_model("mixtral", hidden_size=256, num_hidden_layers=1)
    TARGETS["gguf"].write(model, Output(tmp_path / "wide.gguf", False, byte_tokenizer()))
    experts, rows, cols = model.model.layers[0].mlp.experts.gate_up_proj.shape
    changes = {
        f"blk.0.ffn_{part}_exps.weight": (
            strangers.random_blocks(kind, experts * rows // 2, cols).reshape(
                experts, rows // 2, -1
            ),
            kind,
        )
        for part, kind in zip(("gate", "up"), kinds, strict=True)
    }
    with_blocks(tmp_path / "wide.gguf", tmp_path / "m.gguf", changes)
    weight = fb.load_model(tmp_path / "m.gguf").model.layers[0].mlp.experts.gate_up_proj
    wanted = np.hstack([gguf.dequantize(*each) for each in changes.values()])
    assert np.array_equal(weight.dequantize().numpy(), wanted)
    assert plan_of(weight).forward.name.endswith("int8")


@pytest.mark.parametrize("kind", [Type.IQ2_XXS, Type.IQ3_S, Type.TQ2_0], ids=lambda x: x.name)
def test_a_type_that_fewbits_only_reads_is_measured_saved_and_converted(run, wide, kind):
    assert run("convert", wide, "--to", "gguf", "-o", "wide.gguf")[0] == 0
    name = "blk.0.ffn_up.weight"
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(0, 256, (512, size), np.uint8)
    blocks.view(np.float16)[:, -1 if kind == Type.TQ2_0 else 0] = 1e-3  # each block's scale
    with_blocks("wide.gguf", "their.gguf", {name: (blocks, kind)})
    assert run("convert", "their.gguf", "--to", "fewbits", "-o", "ours")[0] == 0
    assert run("convert", "ours", "--to", "gguf", "-o", "again.gguf")[0] == 0
    for source in "their.gguf", "ours", "again.gguf":
        weight = fb.load_model(source).model.layers[0].mlp.up_proj.weight
        assert torch.equal(weight + 0, torch.tensor(gguf.dequantize(blocks, kind)))
        assert plan_of(weight).forward.name.endswith("int8")
    assert types_in("again.gguf")[name] == kind
    assert "codebook" in run("inspect", "ours")[1]
    status, out, err = run("compare", wide, "their.gguf", "--max-tokens", 64, "--json")
    assert status == 0, err
    assert json.loads(out)["rows"][-1]["kl"] > 0.001


def test_a_file_types_name_also_keeps_its_speed(quantize, tmp_path):
    """Bytes taken from a table that is only looked up would slow every token elsewhere."""
    changes = {"vocab_size": 4096, "intermediate_size": 512, "tie_word_embeddings": False}
    source = saved(tmp_path / "untied", **changes)
    outline = TARGETS["gguf"].outline(skeleton_like(fb.load_model(source)), byte_tokenizer())
    sizes = {tensor.name: math.prod(tensor.shape) for tensor in outline.tensors}

    def decode_time(types):
        read = [name for name in types if name != "token_embd.weight" and "norm" not in name]
        return sum(sizes[name] * TIMES[types[name]].decode for name in read)

    theirs, ratios = decode_time(tensor_types("Q4_K_S", outline)), []
    for index, size in enumerate(["Q4_K_S", file_bytes("Q4_K_S", outline)]):
        options = "--to", "gguf", "--size", size, "--method", "search"
        quantize(*options, output=f"{index}.gguf", source=source)
        ratios.append(decode_time(types_in(f"{index}.gguf")) / theirs)
    assert ratios[0] <= 1.03 < ratios[1]


@pytest.mark.parametrize(("file_type", "is_slow"), [("Q4_K_M", True), ("Q4_0", False)])
def test_a_type_that_needs_repacking_counts_as_slow_among_k_quants(wide, file_type, is_slow):
    skeleton = skeleton_like(fb.load_model(wide))
    prefill, _ = TARGETS["gguf"].time_limits(skeleton, byte_tokenizer(), file_type)
    ref = next(ref for ref in parameter_refs(skeleton) if "up_proj" in ref.name)
    assert (prefill.time(ref, fb.Format("iq4:g32")) > 2 * prefill.allowance(ref)) == is_slow


def test_a_budget_replaces_a_recipes_weights_that_the_file_cannot_hold(quantize, wide):
    Path("nf4.toml").write_text('weights = "nf4:g64"\n')
    options = "--to", "gguf", "--recipe", "nf4.toml", "--bits", 6, "--method", "search", "--json"
    assert quantize(*options, output="m.gguf", source=wide)["bits_per_weight"] <= 6


def test_a_token_is_multiplied_by_its_own_experts_and_by_the_head_only_in_decode():
    model = tiny_model("mixtral", num_experts_per_tok=1, tie_word_embeddings=True)
    counts = multiplied_weights(TARGETS["gguf"].outline(skeleton_like(model), byte_tokenizer()))
    assert counts["blk.0.ffn_up_exps.weight"] == (96 * 64, 96 * 64)
    assert counts["token_embd.weight"] == (0, 258 * 64)


def test_a_file_is_run_by_the_integer_kernels_and_compared_as_llama_cpp_runs_it(
    quantize, run, wide
):
    options = "--to", "gguf", "--weights", "q6_k", "--method", "nearest", "--json"
    report = quantize(*options, output="m.gguf", source=wide)
    (row,) = json.loads(run("compare", wide, "m.gguf", "--max-tokens", 200, "--json")[1])["rows"]
    assert row["kl"] == pytest.approx(report["kl"], rel=0.01)
    assert "rounded with" not in run("compare", wide, "m.gguf", "--max-tokens", 8)[1]

    with mock.patch.object(compiling, "compile_model", wraps=compiling.compile_model) as made:
        assert run("generate", "m.gguf", "Hi", "--max-new-tokens", 2)[0] == 0
    weight = made.call_args.args[0].model.layers[0].mlp.up_proj.weight
    assert plan_of(weight).forward.name.endswith("int8")


def test_a_type_without_a_layout_is_held_in_float32(tmp_path, monkeypatch):
    """That is what becomes of a type which a newer gguf package has added."""
    monkeypatch.delitem(LAYOUTS, Type.IQ3_S)
    _, values = strangers.write_gguf(tmp_path / "m.gguf", Type.IQ3_S)
    with pytest.warns(UserWarning, match="no kernel for IQ3_S"):
        model = fb.load_model(tmp_path / "m.gguf")
    assert all(torch.equal(model.get_parameter(name) + 0, x) for name, x in values.items())
