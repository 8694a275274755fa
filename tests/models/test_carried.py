"""Tensors that transformers' class does not use go along to every output."""

import copy
import json
import warnings

import pytest
import strangers
import torch
import transformers
from architectures import HYBRIDS
from odd_models import ROUTED, TEXT, edit_json, edit_weights, save, vision_model
from safetensors.torch import load_file
from support import relative_error
from tiny import logits, tiny_model, token_ids

import fewbits as fb
import fewbits.hf

NEAREST = "--method", "nearest"
UP = "mtp.layers.0.mlp.up_proj.weight"


def qwen_head():
    shapes = {
        "mtp.fc.weight": (64, 128),
        UP: (96, 64),
        "mtp.layers.0.mlp.experts.gate_up_proj": (4, 64, 64),
        "mtp.layers.0.mlp.gate.weight": (4, 64),
        "mtp.layers.0.mlp.down_proj.weight": (64, 40),
        "mtp.norm.weight": (64,),
    }
    generator = torch.Generator().manual_seed(0)
    return {k: (torch.randn(x, generator=generator) / 10).bfloat16() for k, x in shapes.items()}


def qwen():
    kind, settings = HYBRIDS["qwen3_5"][:2]
    return tiny_model(kind, **settings)


def with_tensors(model, folder, tensors):
    edit_weights(save(model, folder), lambda stored: stored.update(tensors))
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    stale = {"mtp.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    return with_tensors(qwen(), tmp_path_factory.mktemp("qwen"), qwen_head() | stale)


@pytest.fixture(autouse=True)
def _in_silence():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not use")
        yield


def stored(folder, start="mtp."):
    tensors = fb.load_tensors(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if name.startswith(start)}


def values(tensor):
    return tensor.float().dequantize() if isinstance(tensor, fb.Tensor) else tensor.float()


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(values(found[name]), values(tensor)), name


def assert_has_8_bits(folder):
    found, head = stored(folder), qwen_head()
    assert found.keys() == head.keys()
    for name, tensor in head.items():
        if name in ("mtp.fc.weight", UP, "mtp.layers.0.mlp.experts.gate_up_proj"):
            assert found[name].format == fb.Format("int8:g32")
            assert relative_error(values(found[name]), tensor.float()) < 0.01
        else:
            assert torch.equal(found[name], tensor)


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_quantize_keeps_a_head_in_8_bits(quantize, source, tmp_path, stream):
    quantize(stream, *NEAREST, source=source)
    assert_has_8_bits(tmp_path / "out")


@pytest.mark.parametrize("way", ["load_model", "from_pretrained", "quantization_config"])
def test_the_library_keeps_a_head(source, tmp_path, way):
    auto = transformers.AutoModelForCausalLM
    if way == "quantization_config":
        model = auto.from_pretrained(source, quantization_config=fewbits.hf.FewbitsConfig())
    else:
        original = (fb.load_model if way == "load_model" else auto.from_pretrained)(source)
        model = fb.quantize_model(copy.deepcopy(original))
    assert not [name for name in model.state_dict() if "mtp" in name]
    fb.save_model(model, tmp_path / "first")
    assert_has_8_bits(tmp_path / "first")
    loaded, report = auto.from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not report["unexpected_keys"]
    assert torch.equal(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "second", max_shard_size="30KB")
    fb.save_model(fb.load_model(tmp_path / "second"), tmp_path / "third")
    assert_equal(stored(tmp_path / "third"), stored(tmp_path / "first"))


def test_a_head_whose_files_are_gone_is_missed(tmp_path):
    edit_json(save(qwen(), tmp_path) / "config.json", mtp_num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="the prediction head of .* is left out"):
        fb.quantize_model(model)


def test_wide_weights_leave_a_head_as_it_is(source, tmp_path):
    fb.save_model(fb.quantize_model(fb.load_model(source), "bf16"), tmp_path)
    assert_equal(stored(tmp_path), qwen_head())


@pytest.mark.parametrize("kind", ["float", "compressed-tensors"])
def test_an_export_has_the_heads_own_values(quantize, source, tmp_path, kind):
    quantize("--to", kind, *NEAREST, source=source)
    assert_equal(stored(tmp_path / "out"), qwen_head())
    if kind == "compressed-tensors":
        from compressed_tensors.utils import is_match

        settings = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
        layer, ignore = torch.nn.Linear(1, 1), settings["ignore"]
        assert not is_match(UP.removesuffix(".weight"), layer, "Linear", ignore)
        assert is_match("model.layers.0.mlp.up_proj", layer, "Linear", ignore)


def test_an_export_does_not_rename_a_head(run, tmp_path):
    head = {"model.language_model.mtp.fc.weight": torch.randn(64, 128)}
    with_tensors(vision_model(), tmp_path / "source", head)
    assert run("convert", "source", "--to", "float", "-o", "out")[0] == 0
    assert_equal(*(load_file(f"{name}/model.safetensors") for name in ("out", "source")))


def test_an_fp8_head_keeps_its_codes(run, tmp_path):
    model = qwen()
    model.mtp = torch.nn.ModuleDict({"layers": copy.deepcopy(model.model.layers[1:])})
    expected = strangers.write_block_fp8(tmp_path / "fp8", model)
    expected = {name: tensor for name, tensor in expected.items() if name.startswith("mtp.")}
    for kind, source in ("fewbits", "fp8"), ("float", "fewbits"):
        status, _, err = run("convert", source, "--to", kind, "-o", kind)
        assert status == 0, err
        assert_equal(stored(tmp_path / kind), expected)
    assert stored(tmp_path / "fewbits")[UP].storage_dtype == fb.float8_e4m3fn


def test_an_fp8_mixture_in_its_vision_language_class(run, tmp_path):
    text = TEXT | HYBRIDS["qwen3_5_moe"][1]
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe", text_config=text, vision_config=vision | {"out_hidden_size": 64}
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    strangers.write_block_fp8(tmp_path / "fp8", model)

    def head(tensors):
        layer = "model.language_model.layers.1."
        names = (name for name in tensors if name.startswith(layer))
        return {name.replace(layer, "mtp.layers.0."): tensors[name].clone() for name in names}

    strangers.edit_tensors(tmp_path / "fp8", head)
    for kind, source in ("fewbits", "fp8"), ("float", "fewbits"):
        status, _, err = run("convert", source, "--to", kind, "-o", kind)
        assert status == 0, err
    assert_equal(stored(tmp_path / "float"), head(load_file("float/model.safetensors")))
    assert run("generate", "fewbits", "Hello", "--max-new-tokens", 2)[0] == 0


@pytest.mark.parametrize("kind", ["fewbits", "compressed-tensors"])
def test_a_budget_and_the_report_count_a_head(quantize, run, tmp_path, kind):
    head = {"mtp.fc.weight": torch.randn(2048, 128).bfloat16()}
    with_tensors(tiny_model(), tmp_path / "source", head)
    size = {"fewbits": 345_000, "compressed-tensors": 660_000}[kind]
    report = quantize("--to", kind, "--size", f"{size}B", *NEAREST, "--json", source="source")
    assert report["bytes"] == (tmp_path / "out/model.safetensors").stat().st_size <= size
    listed = json.loads(run("inspect", "out", "--json")[1])
    assert listed["elements"] == tiny_model().num_parameters() + 2048 * 128
    assert report["bits_per_weight"] == pytest.approx(8 * report["bytes"] / listed["elements"])
    assert "Prediction heads (mtp.*) take" in listed["notes"][0]


def test_a_last_extra_layer_still_drafts_in_transformers(quantize, run, tmp_path):
    model = tiny_model("glm4_moe", **ROUTED, num_hidden_layers=3)
    parts = {"eh_proj": torch.randn(64, 128) / 10}
    parts |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), torch.ones(64))
    extra = {f"model.layers.2.{name}.weight": tensor for name, tensor in parts.items()}
    source = with_tensors(model, tmp_path / "source", extra)
    edit_json(source / "config.json", num_hidden_layers=2)
    quantize(*NEAREST, source=source)
    assert run("convert", "out", "--to", "float", "-o", "float")[0] == 0
    before, after = (stored(tmp_path / name, "model.layers.2.") for name in ("source", "float"))
    assert before.keys() == after.keys()
    assert (
        max(
            relative_error(after[name].float(), before[name] + 1e-9)
            for name in before
            if "bias" not in name
        )
        < 0.01
    )
    exported = transformers.AutoModelForCausalLM.from_pretrained("float")
    # transformers knows the layer by its number in the published models.
    exported._keys_to_ignore_on_load_unexpected = {r"model\.layers\.2\."}
    options = {"max_new_tokens": 5, "do_sample": False}
    drafted = exported.generate(token_ids(1, 6) * 0 + 5, use_mtp=True, **options)
    assert torch.equal(drafted, exported.generate(token_ids(1, 6) * 0 + 5, **options))


def test_a_strange_tensor_is_named_once_and_kept(tmp_path):
    head = {"v_head.summary.weight": torch.randn(1, 64)}
    with pytest.warns(UserWarning, match=r"does not use these tensors .*v_head"):
        model = fb.load_model(with_tensors(tiny_model(), tmp_path / "source", head))
    fb.save_model(fb.quantize_model(model), tmp_path / "first")
    fb.save_model(fb.load_model(tmp_path / "first"), tmp_path / "second")
    assert_equal(stored(tmp_path / "second", "v_head"), head)


def test_layers_that_the_config_lacks_are_not_taken_for_a_head(tmp_path):
    strangers.write_block_fp8(tmp_path / "fp8")
    fb.save_model(fb.quantize_model(tiny_model()), tmp_path / "ours")
    for name in "fp8", "ours":
        edit_json(tmp_path / name / "config.json", num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"no place for model\.layers\.1"):
        fb.load_model(tmp_path / "fp8")
    with pytest.warns(UserWarning, match=r"does not use these tensors .*model\.layers\.1"):
        fb.load_model(tmp_path / "ours")


def test_what_the_user_left_out_stays_out(tmp_path):
    source = save(tiny_model("qwen2"), tmp_path / "source")
    options = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    body = transformers.AutoModel.from_pretrained(source, **options)
    fb.save_model(fb.quantize_model(body), tmp_path / "out")
    assert stored(tmp_path / "out", "").keys() == body.state_dict().keys()
