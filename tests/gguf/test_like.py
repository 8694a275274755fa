"""`--like`. The files are made with the gguf package, by rearranging as converters do."""

import json
import re
from pathlib import Path

import gguf
import pytest
import torch
from support import relative_error
from tiny import byte_tokenizer, other_model, tiny_model, vision_language_model

import fewbits as fb
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.gguf.export.like.rows import RowFinder, probes_of
from fewbits.gguf.export.like.target import GgufLike
from fewbits.gguf.export.like.tolerance import Tolerance
from fewbits.gguf.file.file_types import padded_bytes
from fewbits.models.export.target import Output

Type = gguf.GGMLQuantizationType
NEAREST = "--weights", "int4:g32", "--method", "nearest", "--json"


def model_of(kind="llama", **changes):
    model = tiny_model(kind, **changes)
    with torch.random.fork_rng([]):
        torch.manual_seed(3)
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector.data += torch.randn_like(vector) / 10
    return model.bfloat16().float()


def named(model, architecture):
    """Returns the model's values under GGUF's names, or under its own where GGUF has none."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 2), {}
    for name, parameter in model.named_parameters():
        bare = name.replace("language_model.", "")
        for spelling in bare, bare.partition(".")[2]:
            name = names.get_name(spelling, (".weight", ".bias")) or name
        tensors[name] = parameter.detach() + 0
    return tensors


def interleaved(rows, size=16):
    return rows.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def llama(model):
    """RoPE's pairs are made neighbours. The vocabulary is padded, and the tied head is repeated."""
    tensors = named(model, "LLAMA")
    tensors |= {n: interleaved(x) for n, x in tensors.items() if re.search(r"attn_[qk]\.", n)}
    padded = torch.cat([tensors["token_embd.weight"], torch.zeros(30, 64)])
    return tensors | {"token_embd.weight": padded, "output.weight": padded}


def gpt2(model):
    return {n: x.T if x.ndim == 2 and "blk" in n else x for n, x in named(model, "GPT2").items()}


def neox(model):
    """Each head's query, key and value are taken apart, into three tensors."""
    tensors = named(model, "GPTNEOX")
    for name in [name for name in tensors if "qkv" in name]:
        parts = tensors.pop(name).unflatten(0, (4, 3, -1)).transpose(0, 1).flatten(1, 2)
        tensors |= {name.replace("qkv", part): x for part, x in zip("qkv", parts, strict=True)}
    return tensors


def fused(model):
    """Queries, keys and values are joined, and so are their biases."""
    tensors = named(model, "QWEN2")
    for name in [name for name in tensors if "attn_q" in name]:
        parts = [tensors.pop(name.replace("_q", f"_{part}")) for part in "qkv"]
        tensors[name.replace("_q", "_qkv")] = torch.cat(parts)
    return tensors


def mixtral(model):
    tensors = named(model, "LLAMA")
    for layer, block in enumerate(model.model.layers):
        experts = block.mlp.experts
        parts = *(experts.gate_up_proj + 0).chunk(2, 1), experts.down_proj + 0
        for part, x in zip(("gate", "up", "down"), parts, strict=True):
            tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = x.detach()
        tensors[f"blk.{layer}.ffn_gate_inp.weight"] = block.mlp.gate.weight.detach() + 0
    return {n: x for n, x in tensors.items() if "model." not in n and "gate_up" not in n}


def gemma(model):
    """A norm's weight has one added. Any vision tower is left out."""
    tensors = {n: x for n, x in named(model, "GEMMA3").items() if not n.startswith("model.")}
    return {name: x + 1 if "norm" in name else x for name, x in tensors.items()}


def write(tensors, kind=Type.F16, architecture="llama", path="like.gguf", wide=(), **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(2)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_IQ1_S)
    writer.add_string("quantize.imatrix.file", "imatrix.dat")
    writer.add_key_value("tokenizer.ggml.tokens", [b"\xff", b"a"], 9, gguf.GGUFValueType.STRING)
    for name, x in tensors.items():
        is_wide = x.ndim == 1 or name in wide or re.search("position|gate_inp", name)
        own = Type.F32 if is_wide else Type.F16 if x.shape[-1] % 32 else kind
        writer.add_tensor(name, gguf.quantize(x.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save(model, folder="model"):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def read(path="out.gguf"):
    tensors = gguf.GGUFReader(path).tensors
    values = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}
    return values, {t.name: t.tensor_type for t in tensors}


def assert_holds(expected, path="out.gguf"):
    values, kinds = read(path)
    assert [*values] == [*expected]
    for name, x in expected.items():
        assert torch.equal(values[name], x), name
    return kinds


def as_reported(model, report):
    """Quantizes the model as the report says that it was, which is what the loss is of."""
    overrides = report["recipe"].get("overrides", {})
    return fb.quantize_model(model, fb.Recipe("int4:g32", overrides=overrides), "nearest")


@pytest.fixture
def like(quantize):
    def like(model, *options, file="like.gguf"):
        options = options or NEAREST
        return quantize("--like", file, *options, source=save(model), output="out.gguf")

    return like


@pytest.fixture
def refusal(run, monkeypatch):
    monkeypatch.setattr("fewbits.workflows.source_model.SourceModel.calibration", None)

    def refusal(model, *options, output="out.gguf"):
        status, out, err = run("quantize", save(model), "-o", output, *options)
        assert (status, out) == (1, "")
        assert not Path("out.gguf").exists()
        return err

    return refusal


@pytest.mark.parametrize(
    ("kind", "convert", "architecture", "type", "options"),
    [
        ("llama", llama, "llama", Type.Q4_0, ["--stream"]),
        ("llama", llama, "too-new-for-gguf", Type.F32, []),
        ("gpt2", gpt2, "gpt2", Type.Q8_0, []),
        ("gpt_neox", neox, "gptneox", Type.Q5_1, []),
        ("qwen2", fused, "qwen2", Type.BF16, []),
        ("mixtral", mixtral, "llama", Type.MXFP4, ["--stream"]),
        ("gemma3_text", gemma, "gemma3", Type.F16, []),
    ],
)
def test_the_file_gets_our_values_in_its_own_arrangement(
    like, kind, convert, architecture, type, options
):
    model = model_of(kind, **{"head_dim": 16} if "gemma" in kind else {})
    write(convert(model), type, architecture)
    report = like(model, *NEAREST, *options)
    kinds = assert_holds(convert(as_reported(model, report)))
    assert (report["kind"], report["kept"]) == ("gguf", [])
    for name, found in kinds.items():
        if re.search("norm|bias|position|gate_inp", name):
            assert found == Type.F32, name
        else:
            assert (
                found == (Type.Q8_0 if name == "token_embd.weight" else Type.Q4_0)
                or name == "output.weight"
            ), name


def test_the_metadata_is_kept_but_for_what_became_false(like):
    write(llama(model := model_of()), Type.Q8_0, split_max_tensors=12)
    like(model, file="like-00002-of-00002.gguf")
    fields = gguf.GGUFReader("out.gguf").fields
    assert not [key for key in fields if key.startswith(("split", "quantize"))]
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    assert fields["llama.block_count"].contents() == 2
    tokens = fields["tokenizer.ggml.tokens"]
    assert [bytes(tokens.parts[at]) for at in tokens.data] == [b"\xff", b"a"]


def test_what_matches_nothing_is_kept_and_its_parameter_is_not_packed(run):
    def convert(model):
        tensors = llama(model)
        tensors["blk.0.ffn_up.weight"] = tensors["blk.0.ffn_up.weight"] * 0.85
        tensors["blk.0.ffn_gate.weight"] = tensors["blk.0.ffn_gate.weight"].T
        tensors["blk.0.attn_output.weight"] = tensors["blk.0.attn_output.weight"].roll(16, 1)
        return tensors | {"rope_freqs.weight": torch.arange(8.0)}

    write(convert(model := model_of()), Type.Q4_0, wide=["blk.1.ffn_up.weight"])
    status, out, err = run(
        "quantize", save(model), "--like", "like.gguf", "-o", "out.gguf", *NEAREST
    )
    assert status == 0, err
    report = json.loads(out)
    kept = {each["name"]: (each["type"], each["lossy"]) for each in report["kept"]}
    assert kept == {"blk.0.ffn_up.weight": ("Q4_0", True), "rope_freqs.weight": ("F32", False)}
    assert all(name in err for name in kept)
    assert err.count("is in no figure") == 1
    overrides = {name.removeprefix("model.layers.") for name in report["recipe"]["overrides"]}
    assert overrides == {"0.mlp.up_proj", "0.mlp.gate_proj", "1.mlp.up_proj"}
    copied = {name: values for name, values in read("like.gguf")[0].items() if name in kept}
    # A weight with reordered columns is rounded as the file has it.
    rolled = fb.quantize(convert(model)["blk.0.attn_output.weight"], "int4:g32").dequantize()
    kinds = assert_holds(
        convert(as_reported(model, report)) | copied | {"blk.0.attn_output.weight": rolled}
    )
    assert (kinds["blk.1.ffn_up.weight"], kinds["blk.0.ffn_gate.weight"]) == (Type.F32, Type.Q8_0)


def test_a_tower_that_the_file_lacks_is_not_packed(like):
    write(gemma(model := vision_language_model()), architecture="gemma3")
    report = like(model)
    assert_holds(gemma(as_reported(model, report)))
    packed = [n for n, p in model.named_parameters() if isinstance(p, fb.Tensor)]
    assert packed
    assert not [name for name in packed if "vision" in name]


def test_an_encoder_and_a_decoder_share_layer_numbers(run):
    model = other_model("T5ForConditionalGeneration")[0].half().float()
    write(tensors := named(model, "T5"), Type.F32, "t5")
    assert run("convert", save(model), "--like", "like.gguf", "-o", "out.gguf")[0] == 0
    assert_holds(tensors)


def trained(pattern, amount):
    def change(model):
        for name, parameter in model.named_parameters():
            if re.search(pattern, name):
                parameter.data += amount * parameter.std() * torch.randn_like(parameter)
        return model

    return change


def with_new_token(model):
    model.model.embed_tokens.weight.data[100].normal_(std=0.1)
    return model


@pytest.mark.parametrize(
    ("change", "type", "cause"),
    [
        (lambda _: model_of(hidden_size=160, intermediate_size=256), Type.F16, "of shape"),
        (lambda _: model_of(intermediate_size=128), Type.F16, ""),
        (lambda _: model_of(num_hidden_layers=3), Type.F16, ""),
        (trained("proj|embed", 100), Type.Q4_0, "most of it matches nothing"),
        (trained("1.*v_proj", 0.01), Type.F16, "blk.1.attn_v.weight differs"),
        (trained("q_proj", 0.03), Type.Q8_0, "blk.0.attn_q.weight differs"),
        (trained("", 0.1), Type.Q4_0, "norm.weight differs"),
        (with_new_token, Type.Q4_0, "differs from model.embed_tokens"),
    ],
)
def test_a_file_of_another_model_is_refused(refusal, change, type, cause):
    write(llama(model_of()), type)
    err = refusal(change(model_of()), "--like", "like.gguf")
    assert "like.gguf is not a GGUF of this model" in err
    assert cause in err


def test_a_file_of_a_pruned_or_a_deeper_model_is_refused(refusal):
    tensors = llama(model := model_of())
    write({name: x for name, x in tensors.items() if "blk.1" not in name})
    assert "lacks the layer of model.layers.1" in refusal(model, "--like", "like.gguf")
    write(tensors | {"blk.2.ffn_up.weight": torch.randn(96, 64)})
    assert "its layer 2" in refusal(model, "--like", "like.gguf")
    write(tensors | {"blk.0.ffn_up.weight": tensors["blk.0.ffn_up.weight"][:64]})
    assert "only a part of model.layers.0.mlp.up_proj" in refusal(model, "--like", "like.gguf")


def test_mistakes_in_the_options(refusal):
    write(fused(model := model_of("qwen2")), architecture="qwen2", split_max_tensors=12)
    first, second = sorted(Path().glob("like-*"))
    before = second.read_bytes()
    assert "being read" in refusal(model, "--like", first, "--overwrite", output=second)
    assert second.read_bytes() == before
    assert "leave --to fewbits out" in refusal(model, "--like", first, "--to", "fewbits")
    assert "no file" in refusal(model, "--like", "absent.gguf")
    assert "not a GGUF file" in refusal(model, "--like", "model/config.json")
    Path("r.toml").write_text('weights = "int4:g32"\n[overrides]\n"*.k_proj" = "int8:g32"')
    assert "--like joins" in refusal(model, "--like", first, "--recipe", "r.toml")


@pytest.mark.parametrize(
    ("kind", "convert", "format"),
    [("gpt2", gpt2, "int3:g32"), ("mixtral", mixtral, "iq4:g32"), ("qwen2", fused, "mxfp4")],
)
def test_convert_allows_for_both_errors(run, kind, convert, format):
    write(convert(model := model_of(kind)), Type.Q8_0)
    fb.save_model(fb.quantize_model(model, format), "ours")
    status, out, err = run("convert", "ours", "--like", "like.gguf", "-o", "out.gguf", "--json")
    assert status == 0, err
    assert json.loads(out)["kept"] == []
    assert assert_holds(convert(model))["blk.0.attn_output.weight"] not in (Type.F16, Type.F32)


def test_convert_rounds_again_only_when_asked(run):
    write(gpt2(model := model_of("gpt2")), Type.Q8_0)
    fb.save_model(fb.quantize_model(model, "nf4:g32"), "ours")
    command = "convert", "ours", "--like", "like.gguf", "-o", "out.gguf"
    assert "--requantize" in run(*command)[2]
    assert run(*command, "--requantize")[0] == 0
    name = "blk.0.ffn_up.weight"
    assert 0 < relative_error(read()[0][name], gpt2(model)[name]) < 0.15


def test_the_outline_gives_the_size_and_a_budget_is_met(like):
    write(fused(model := model_of("qwen2")) | {"extra.weight": torch.randn(64, 64)}, Type.Q8_0)
    target = GgufLike(Path("like.gguf"))
    with pytest.warns(UserWarning, match="extra.weight"):
        target.check_weights(FloatModel(model), RunContext())
    outline = target.outline(model, None)
    target.write(model, Output(Path("floats.gguf"), False, None))
    size = outline.header_bytes + sum(padded_bytes(t.shape, t.kind) for t in outline.tensors)
    assert size == Path("floats.gguf").stat().st_size
    most = size * 2 // 5
    assert 0.8 * most < like(model, "--size", most, "--method", "search", "--json")["bytes"] <= most


def found_order(theirs, ours, kind):
    return RowFinder().find(theirs, ours, probes_of(theirs), Tolerance.of_type(kind))


def test_rows_that_look_alike_are_placed_by_their_neighbours():
    ours = torch.randn(256, 256)
    ours[[3, 50, 51, 200]] = 0
    ours[100:120] = ours[7] + 1e-3 * torch.randn(20, 256)
    ours[[9, 17]] = ours[30].clone()
    order = interleaved(torch.arange(256))
    theirs = gguf.dequantize(gguf.quantize(ours[order].numpy(), Type.Q4_0), Type.Q4_0)
    assert torch.equal(found_order(torch.from_numpy(theirs), ours, Type.Q4_0).order, order)


def test_rows_that_nothing_tells_apart_are_not_guessed():
    ours, order = torch.randn(256, 256), torch.randperm(256)
    assert torch.equal(found_order(ours[order], ours, Type.F32).order, order)
    ours[:40] = ours[0] + 0.03 * torch.randn(40, 256)
    theirs = ours[order] + 0.3 * torch.randn(256, 256)
    assert found_order(theirs, ours, Type.Q2_K).is_ambiguous
