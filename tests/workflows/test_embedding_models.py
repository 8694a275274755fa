"""The default weights of models that are not causal, and the cosine of their embeddings."""

import copy
import json

import pytest
import torch
from tiny import byte_tokenizer, other_model, token_ids

import fewbits as fb

# The poolings as sentence-transformers' model cards write them, for right-padded inputs.
POOLINGS = {
    "mean": lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "lasttoken": lambda states, mask: states[range(len(mask)), mask.sum(1) - 1],
}


def save_encoder(folder, pooling=None):
    other_model("BertModel")[0].save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if pooling is not None:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
        paths = {"Transformer": "", "Pooling": "1_Pooling"}
        entries = [
            {"path": x, "type": f"sentence_transformers.models.{k}"} for k, x in paths.items()
        ]
        (folder / "modules.json").write_text(json.dumps(entries))
    return folder


def mean_cosine(model, original, ids, mask=None, pooling="mean"):
    mask = torch.ones_like(ids) if mask is None else mask
    with torch.no_grad():
        a, b = (POOLINGS[pooling](each(ids, mask)[0].double(), mask) for each in (model, original))
    return float(torch.cosine_similarity(a, b).mean())


@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        (None, "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_max_tokens": True}, "max"),
        ({"pooling_mode": "lasttoken"}, "lasttoken"),
    ],
)
def test_the_cosine_is_that_of_the_models_own_pooling(tmp_path, config, pooling):
    original = fb.load_model(save_encoder(tmp_path / "model", config))
    model = fb.quantize_model(copy.deepcopy(original), fb.Recipe("int2", "int3", None))
    ids, mask = token_ids(4, 12), (torch.arange(12) < torch.tensor([[3], [12], [7], [9]])).long()
    report = fb.evaluate(model, original, {"input_ids": ids, "attention_mask": mask})
    expected = mean_cosine(model, original, ids, mask, pooling)
    assert (1 - report.cosine, report.pooling) == (pytest.approx(1 - expected, rel=1e-3), pooling)
    assert f"{pooling} pooling" in report.reading


@pytest.mark.parametrize("name", ["BertForMaskedLM", "T5ForConditionalGeneration"])
def test_a_model_with_a_head_has_no_cosine(name):
    model, inputs = other_model(name)
    assert fb.evaluate(model, model, inputs).cosine is None


def test_the_commands_report_the_lower_of_sentences_and_windows(quantize, run, tmp_path):
    source = save_encoder(tmp_path / "model", {"pooling_mode_mean_tokens": True})
    (tmp_path / "text").write_text(text := "Go. Is it far?\nIt is ten miles to the next town.")
    options = "--text", "text", "--embeddings", "int3", "--json"
    document = quantize(*options, "--weights", "int3", source="model")
    models, encode = (fb.load_model("out"), fb.load_model("model")), byte_tokenizer().encode
    window, *sentences = (
        mean_cosine(*models, torch.tensor([encode(each)]))
        for each in (text, "Go.", "Is it far?", "It is ten miles to the next town.")
    )
    assert 1 - document["cosine"] == pytest.approx(1 - min(window, sum(sentences) / 3), rel=1e-3)
    assert abs(window - sum(sentences) / 3) > 1e-4
    (row,) = json.loads(run("compare", "model", "int3", *options)[1])["rows"]
    assert (row["cosine"], row["pooling"]) == (pytest.approx(document["cosine"]), "mean")
    assert "over 3 sentences" in " ".join(run("compare", "model", "out", *options[:2])[1].split())
    for name in "modules.json", "1_Pooling/config.json":
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize(
    ("options", "recipe", "weights"),
    [
        ((), None, "int8:g128"),
        (("--weights", "iq4:g32"), None, "iq4:g32"),
        (("--recipe", "recipe.toml"), 'weights = "int5:g32"', "int5:g32"),
        (("--recipe", "recipe.toml"), 'embeddings = "int8:g32"', "int8:g128"),
    ],
)
def test_quantize_and_estimate_choose_alike(quantize, run, tmp_path, options, recipe, weights):
    save_encoder(tmp_path / "model")
    (tmp_path / "recipe.toml").write_text(recipe or "")
    screens = quantize(*options, source="model"), run("estimate", "model", *options)[1]
    assert str(fb.Recipe.load("out/recipe.toml").weights) == weights
    assert weights in screens[1]
    for screen in screens:
        assert ("int8:g128, the default" in screen) == (weights == "int8:g128")
    if recipe:
        rows = json.loads(run("compare", "model", "recipe.toml", "out", "--json")[1])["rows"]
        assert rows[0]["cosine"] == pytest.approx(rows[1]["cosine"], abs=1e-9)


def test_a_causal_model_keeps_four_bits(quantize):
    assert "iq4:g32, the default for a causal" in quantize("--method", "nearest")


def test_an_unknown_pooling_is_refused_before_the_work(run, tmp_path):
    save_encoder(tmp_path / "model", {"pooling_mode": "median"})
    status, _, err = run("quantize", "model", "-o", "out")
    assert (status, "pools by 'median'" in err) == (1, True)
