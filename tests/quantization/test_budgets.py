import itertools
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import save_tiny_model, tiny_model, token_ids

import fewbits as fb
from fewbits.algorithms.allocation import Option, ParetoFrontier
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.kernels.ops.linear import suits_int8
from fewbits.models.export.target import Target
from fewbits.numeric.budgets import parse_size
from fewbits.quantization.sensitivity import measure_sensitivity
from fewbits.quantization.statistics import Calibration

pytestmark = pytest.mark.exhaustive  # Each search quantizes a model many times over.


@pytest.mark.parametrize(
    ("text", "count"),
    [("90MB", 90_000_000), (" 1.5 gb ", 1_500_000_000), ("2MiB", 2 << 20), ("123", 123)],
)
def test_sizes_as_people_type_them(text, count):
    assert parse_size(text) == count


def test_every_candidate_has_a_fast_kernel():
    assert all(
        suits_int8(format) or not format.is_scaled for format in map(fb.Format, Target.candidates)
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_near_the_best_of_all(seed):
    rng = random.Random(seed)
    options = {}
    for name in "abcde":
        size, weight = rng.randint(1, 9), rng.lognormvariate(0, 1)
        options[name] = [Option(bits, size * bits, weight / 4**bits) for bits in (2, 3, 4, 6, 8)]
    every = [
        (sum(o.bytes for o in choice), sum(o.loss for o in choice))
        for choice in itertools.product(*options.values())
    ]
    frontier = ParetoFrontier(options)
    for size, loss in zip(frontier.sizes, frontier.losses, strict=True):
        assert loss == pytest.approx(min(other for used, other in every if used <= size))
    limit = rng.randint(frontier.sizes[0], frontier.sizes[-1])
    choice = frontier.best_within(limit).values()
    assert sum(o.bytes for o in choice) <= limit
    assert sum(o.loss for o in choice) <= 1.25 * min(loss for used, loss in every if used <= limit)


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.0.mlp.down_proj", "lm_head"])
def test_sensitivity_predicts_the_kl_of_noise(name):
    original, noisy, ids = tiny_model("qwen2"), tiny_model("qwen2"), token_ids(32, 64)
    samples = measure_sensitivity(
        Calibration(FloatModel(original), [*ids.split(1)], RunContext()), False
    ).samples
    noisy.get_submodule(name).weight.data += 0.003 * torch.randn_like(
        original.get_submodule(name).weight
    )
    predicted = 0.003**2 * float(samples[f"{name}.weight"].gradient.float().square().sum())
    assert predicted == pytest.approx(fb.evaluate(noisy, original, ids).kl, rel=0.3)


@pytest.mark.parametrize("size", [42_000, 60_000, 90_000])
def test_the_file_fits_and_the_room_is_used(quantize, size):
    assert 0.93 * size < quantize("--json", "--size", size)["bytes"] <= size


def test_bits(quantize):
    assert 5.6 < quantize("--json", "--bits", 6)["bits_per_weight"] <= 6


def test_a_budget_beats_one_format_of_the_same_size(quantize):
    even = quantize("--json", "--weights", "int4", output="even")
    assert quantize("--json", "--size", even["bytes"])["kl"] < even["kl"]


def test_a_tensor_that_does_not_matter_gets_the_fewest_bits(quantize, tmp_path):
    save_tiny_model(tmp_path / "model")
    path = tmp_path / "model/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.1.mlp.down_proj.weight"] /= 1024
    save_file(tensors, path, {"format": "pt"})
    quantize("--bits", 6, source="model")
    bits = {n: fb.as_dtype(p).bits for n, p in fb.load_model("out").named_parameters()}
    assert bits["model.layers.1.mlp.up_proj.weight"] == 2
    assert bits["model.layers.0.mlp.up_proj.weight"] >= 5


def test_the_smallest_size_that_is_named_can_be_had(run, quantize, tiny_folder):
    complaint = run("quantize", tiny_folder, "-o", "out", "--size", "1kB")[2]
    smallest = complaint.partition("the smallest is ")[2].partition(",")[0]
    assert quantize("--json", "--size", smallest)["bytes"] <= parse_size(smallest)


def test_the_saved_recipe_gives_the_same_model_and_can_be_edited(quantize, tmp_path):
    quantize("--bits", 6)
    quantize("--recipe", "out/recipe.toml", output="again")
    first, again = (load_file(tmp_path / f"{n}/model.safetensors") for n in ("out", "again"))
    assert first.keys() == again.keys()
    assert all(torch.equal(first[name], again[name]) for name in first)
    with (tmp_path / "out/recipe.toml").open("a") as file:
        file.write('"*.0.*.q_proj" = "nf4"\n')
    quantize("--recipe", "out/recipe.toml", output="edited")
    assert fb.load_model("edited").model.layers[0].self_attn.q_proj.weight.storage_dtype == fb.nf4


def test_what_the_user_fixes_stays(quantize, tmp_path):
    fb.Recipe(overrides={"*.v_proj": "fp8"}).save(tmp_path / "r.toml")
    quantize("--bits", 6.5, "--recipe", "r.toml", "--embeddings", "nf4")
    model = fb.load_model("out").model
    assert model.embed_tokens.weight.storage_dtype == fb.nf4
    assert model.layers[1].self_attn.v_proj.weight.storage_dtype == fb.float8_e4m3fn


def test_a_looser_loss_gives_a_smaller_model(quantize):
    tight, loose = (quantize("--json", "--max-kl", kl, output=kl) for kl in (0.002, 0.02))
    assert 0.001 < tight["kl"] <= 0.002
    assert 0.01 < loose["kl"] <= 0.02
    assert loose["bytes"] < tight["bytes"]


def test_a_loss_that_cannot_be_reached_names_the_least(run, tiny_folder, tmp_path):
    options = "--max-kl", 1e-6, "--kv-cache", "int4", "--method", "search", "--max-tokens", 100
    status, _, err = run("quantize", tiny_folder, "-o", "out", *options)
    assert status == 1
    assert "the least is 0.0" in err
    assert not (tmp_path / "out").exists()
