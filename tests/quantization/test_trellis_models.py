"""Whole models in the trellis formats."""

import json
from functools import partial

import peft
import pytest
import torch
from safetensors import safe_open
from support import on_backend, relative_error
from tiny import byte_tokenizer, logits, tiny_model, token_ids

import fewbits as fb

pytestmark = pytest.mark.filterwarnings("ignore:calibration never reached")


def versions(folder):
    config = json.loads((folder / "config.json").read_text())
    with safe_open(folder / "model.safetensors", "pt") as file:
        return config["quantization_config"]["format_version"], file.metadata()["fewbits.version"]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_calibrated_model_is_fused_saved_and_better_than_integers(kind, runs, tmp_path):
    # A trellis needs long rows to gain much.
    widths = {"n_embd": 256} if kind == "gpt2" else {"hidden_size": 256, "intermediate_size": 256}
    fresh = partial(tiny_model, kind, initializer_range=0.04, **widths)
    original, (guide, ids) = fresh(), token_ids(20, 64).split([16, 4])
    model, plain = (
        fb.quantize_model(fresh(), fb.Recipe(weights, "tcq5"), calibration=guide)
        for weights in ("tcq3", "int3:channel")
    )
    assert fb.evaluate(model, original, ids).kl < 0.9 * fb.evaluate(plain, original, ids).kl
    runs.reset_mock()
    expected = logits(model)
    assert runs.called
    fb.save_model(model, tmp_path / "m")
    assert versions(tmp_path / "m") == (3, "2")  # The config names the automatic cache.
    assert torch.equal(logits(fb.load_model(tmp_path / "m")), expected)
    exact = logits(fb.load_model(tmp_path / "m", compute="fp32"))
    with on_backend("reference"):
        assert relative_error(logits(fb.load_model(tmp_path / "m", compute="fp32")), exact) < 1e-4


def test_a_model_with_nothing_newer_is_saved_as_version_1(tmp_path):
    recipe = fb.Recipe(compute="int8:g32", kv_cache=None)
    fb.save_model(fb.quantize_model(tiny_model(), recipe), tmp_path / "m")
    assert versions(tmp_path / "m") == (1, "1")


def test_adapters_get_the_gradients_that_the_decoded_model_gives():
    model, dense = fb.quantize_model(tiny_model(), fb.Recipe("tcq4", compute=None)), tiny_model()
    dense.load_state_dict({name: value.float() + 0 for name, value in model.state_dict().items()})
    gradients = []
    for each in model, dense:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        adapted, ids = peft.get_peft_model(each, config), token_ids(2, 12)
        adapted(ids, labels=ids).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in adapted.parameters() if p.requires_grad])
        )
    assert relative_error(*gradients) < 1e-4


def test_a_convolution_with_groups():
    model, x = torch.nn.Sequential(torch.nn.Conv1d(32, 8, 2, groups=2)), torch.randn(8, 32, 40)
    expected = model(x).detach()
    assert (
        relative_error(fb.quantize_model(model, "tcq5", calibration=x)(x).detach(), expected) < 0.06
    )


def test_the_commands(quantize, run):
    assert "bfloat16 per row and column" in quantize("--weights", "TCQ4")
    status, out, _ = run("inspect", "out")
    assert (status, "tcq4" in out, "column scale" in out) == (0, True, True)
    assert (
        run("generate", "out", "Hello")[0]
        == run("convert", "out", "--to", "float", "-o", "f")[0]
        == 0
    )
    assert relative_error(logits(fb.load_model("f")), logits(fb.load_model("out"))) < 0.03
    assert json.loads(run("show", "tcq2", "--json")[1])["levels"] == [-60, -19, 6, 34]
    assert "-60, -19, 6, 34" in run("show", "tcq2")[1]
    assert "not single values" in run("show", "tcq2", "1")[2]
    assert run("estimate", "f", "--weights", "tcq3")[0] == 0


@pytest.mark.parametrize(("kind", "name"), [("gguf", "x.gguf"), ("compressed-tensors", "x")])
def test_other_runtimes_get_no_trellis(run, tiny_folder, kind, name):
    fb.save_model(
        fb.quantize_model(fb.load_model(tiny_folder), "tcq4"), "m", tokenizer=byte_tokenizer()
    )
    for command in ("quantize", tiny_folder, "--weights", "tcq4"), ("convert", "m"):
        status, _, err = run(*command, "--to", kind, "-o", name)
        assert status == 1
        assert "cannot hold" in err
    assert run("convert", "m", "--to", kind, "-o", name, "--requantize")[0] == 0


def test_a_budget_takes_them_and_its_recipe_gives_the_same_model(quantize):
    chosen = quantize("--bits", 4, "--json")
    assert chosen["bits_per_weight"] <= 4
    assert any(role["format"].startswith("tcq") for role in chosen["roles"])
    assert quantize("--recipe", "out/recipe.toml", "--json", output="again")["kl"] == chosen["kl"]
