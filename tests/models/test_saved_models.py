import json
import shutil

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import run_python
from tiny import logits, tiny_model, token_ids

import fewbits as fb
import fewbits.hf

MIXED = fb.Recipe(
    "nf4:dq", overrides={"*.mlp.*": "int4:asym", "*.down_proj": "bf16", "*.k_proj": None}
)


@pytest.fixture(scope="module")
def saved(tiny_folder, tmp_path_factory):
    model, folder = fb.load_model(tiny_folder), tmp_path_factory.mktemp("saved") / "model"
    fb.save_model(fb.quantize_model(model), folder)
    return folder, logits(model)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("llama", MIXED),
        ("llama", fb.Recipe(activations="bf16")),
        ("llama", fb.Recipe("fp8", embeddings=None, compute="fp8:token")),
        ("qwen2", "int8:channel"),
        ("gpt2", "int4"),
        ("gpt2", "fp16"),
        ("mixtral", "iq4"),
    ],
)
def test_a_reload_gives_identical_logits(tmp_path, kind, recipe):
    model = fb.quantize_model(tiny_model(kind), recipe)
    fb.save_model(model, tmp_path / "first")
    loaded = fb.load_model(tmp_path / "first")
    assert type(loaded) is type(model)
    assert torch.equal(logits(loaded), logits(model))
    fb.save_model(loaded, tmp_path / "second")
    first, second = (tmp_path / name / "model.safetensors" for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()


def test_a_reload_in_a_new_process(saved, tmp_path):
    folder, expected = saved
    torch.save(token_ids(2, 12), tmp_path / "ids")
    code = """if True:
        import sys, torch, fewbits.hf
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
        assert model.lm_head.weight is model.model.embed_tokens.weight
        with torch.no_grad():
            torch.save(model(torch.load(sys.argv[2] + "/ids")).logits, sys.argv[2] + "/logits")
    """
    result = run_python(code, folder, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "UNEXPECTED" not in result.stderr
    assert torch.equal(torch.load(tmp_path / "logits"), expected)


def test_without_the_plug_in_loading_fails_loudly(tmp_path):
    for format in "int8", "bf16":
        fb.save_model(fb.quantize_model(tiny_model(), fb.Recipe(format, format)), tmp_path / format)
    code = """if True:
        import sys, transformers
        for folder in sys.argv[1:]:
            try:
                transformers.AutoModelForCausalLM.from_pretrained(folder)
            except RuntimeError as error:
                print("failed:", error)
    """
    result = run_python(code, tmp_path / "int8", tmp_path / "bf16")
    failures = [line for line in result.stdout.splitlines() if line.startswith("failed:")]
    assert len(failures) == 2
    assert all("mismatched_sizes" in line for line in failures)
    assert "fewbits" in result.stderr


def test_the_folder_has_a_tokenizer_one_copy_of_a_tied_weight_and_no_pickle(saved):
    folder, _ = saved
    assert {path.suffix for path in folder.iterdir()} == {".json", ".jinja", ".md", ".safetensors"}
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert not [name for name in load_file(folder / "model.safetensors") if "lm_head" in name]


def test_shards(tmp_path):
    model = fb.quantize_model(tiny_model())
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 2
    assert torch.equal(logits(fb.load_model(tmp_path)), logits(model))


def test_from_pretrained_can_quantize(tiny_folder, saved):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_folder, quantization_config=fewbits.hf.FewbitsConfig("int4:g32"), dtype=torch.float32
    )
    assert torch.equal(logits(model), saved[1])


def test_the_body_loads_without_its_head(saved):
    body = transformers.AutoModel.from_pretrained(saved[0])
    ids = token_ids(1, 5)
    assert torch.equal(
        body(ids).last_hidden_state, fb.load_model(saved[0]).model(ids, use_cache=False)[0]
    )


def test_compute_can_change_on_loading(tiny_folder, saved):
    expected = logits(fb.quantize_model(fb.load_model(tiny_folder), fb.Recipe(compute=None)))
    assert torch.equal(logits(fb.load_model(saved[0], compute="fp32")), expected)
    assert not torch.equal(saved[1], expected)


def test_only_an_earlier_model_is_replaced_and_only_when_asked(saved, tmp_path):
    model = fb.load_model(saved[0])
    fb.save_model(model, tmp_path / "model")
    with pytest.raises(FileExistsError):
        fb.save_model(model, tmp_path / "model")
    fb.save_model(model, tmp_path / "model", overwrite=True)
    with pytest.raises(FileExistsError, match="not a fewbits model"):
        fb.save_model(model, tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_failed_save_leaves_nothing(saved, tmp_path):
    class Broken:
        def save_pretrained(self, folder):
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fb.save_model(fb.load_model(saved[0]), tmp_path / "model", tokenizer=Broken())
    assert not [*tmp_path.iterdir()]


def test_a_newer_format_asks_for_an_upgrade(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["format_version"] = 99
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="upgrade fewbits"):
        fb.load_model(folder)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_missing_tensor_is_an_error(saved, tmp_path, name):
    path = shutil.copytree(saved[0], tmp_path / "model") / "model.safetensors"
    tensors = {k: v.clone() for k, v in load_file(path).items() if k != name}
    save_file(tensors, path, safe_open(path, "pt").metadata())
    with pytest.raises(ValueError, match=name):
        fb.load_model(path.parent)
