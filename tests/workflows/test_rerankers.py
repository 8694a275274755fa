"""The loss of cross-encoders and of other heads, and verdicts that need enough evidence."""

import copy
import itertools
import json

import pytest
import torch
from embedders import classic, generative, pooled, save_bert
from sentence_transformers import CrossEncoder
from tiny import tiny_model, token_ids
from torch import nn

import fewbits as fb
import fewbits.hf
from fewbits.workflows.pairs import built_in_queries, queries_in

QUERIES = built_in_queries("evaluation")


def assert_figures_of_cross_encoder(document, source, queries):
    models = [CrossEncoder(str(each), device="cpu") for each in ("out", source)]
    errors, alike, best = [], [], []
    for query, passages in queries:
        pairs = [(query, passage) for passage in passages]
        ours, theirs = (m.predict(pairs, batch_size=1, activation_fn=nn.Identity()) for m in models)
        errors += [*(ours - theirs)]
        best.append(ours.argmax() == theirs.argmax())
        for i, j in itertools.combinations(range(len(pairs)), 2):
            alike.append((ours[i] > ours[j]) == (theirs[i] > theirs[j]))
    assert document["inputs"] == len(errors)
    error = (sum(each**2 for each in errors) / len(errors)) ** 0.5
    assert document["score_error"] == pytest.approx(error, rel=0.01)
    assert document["order"] == pytest.approx(sum(alike) / len(alike))
    assert document["same_best"] == pytest.approx(sum(best) / len(best))


@pytest.mark.parametrize("save", [classic, pooled, generative])
def test_scores_and_order_are_those_of_cross_encoder(quantize, tmp_path, save):
    lines = (f"{query}\t{passage}\n" for query, passages in QUERIES[:3] for passage in passages)
    (tmp_path / "pairs.txt").write_text("".join(lines), encoding="utf-8")
    options = "--weights", "int3", "--text", "pairs.txt", "--max-tokens", 9999, "--json"
    document = quantize(*options, source=save(tmp_path / "model"))
    assert_figures_of_cross_encoder(document, "model", QUERIES[:3])
    assert (document["method"], document["cosine"]) == ("gptq", None)
    assert document["order"] < 1
    assert "Almost nothing" not in document["reading"]


def test_the_defaults_measure_built_in_pairs(quantize, run, tmp_path):
    screen = quantize("--max-tokens", 4096, source=classic(tmp_path / "model"))
    assert "pairs of a query and a passage" in " ".join(screen.split())
    assert "Same order" in screen
    assert "Order" in run("compare", "model", "out", "--max-tokens", 400)[1]
    status, _, err = run("quantize", "model", "-o", "other", "--max-kl", 0.1)
    assert (status, "probabilities" in err) == (1, True)


def test_calibration_shares_no_text_with_the_evaluation():
    first, second = (
        {text for query, passages in built_in_queries(use) for text in (query, *passages)}
        for use in ("evaluation", "calibration")
    )
    assert (len(first), len(second), first & second) == (64, 48, set())


def test_pairs_are_made_of_plain_text():
    ((query, passages),) = queries_in("One two three four five six seven. Go on.\nStop")
    assert (query, len(passages)) == ("One two three four five six", 3)
    assert queries_in("q\ta\tb\r\n\nq\tc\nr\td\n") == [("q", ["a", "b", "c"]), ("r", ["d"])]
    with pytest.raises(ValueError, match="takes pairs"):
        queries_in("Only one sentence.")


@pytest.mark.parametrize(
    ("name", "settings", "has_kl"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}, True),
        ("BertForSequenceClassification", {"num_labels": 3, "problem_type": "regression"}, False),
        ("BertForQuestionAnswering", {}, True),
    ],
)
def test_other_heads_are_measured_on_many_inputs(quantize, tmp_path, name, settings, has_kl):
    source = save_bert(tmp_path / "model", name, **settings)
    document = quantize("--json", "--max-tokens", 4096, "--method", "search", source=source)
    assert document["tokens"] >= 50
    assert (document["kl"] is not None) == has_kl


def test_few_positions_give_no_reassuring_verdict():
    model = tiny_model()
    assert "this rests on 4" in fb.evaluate(model, model, token_ids(4)).reading
    assert "Almost nothing" in fb.evaluate(model, model, token_ids(60)).reading
    damaged = fb.quantize_model(tiny_model(), "int2")
    assert "rests on" not in fb.evaluate(damaged, model, token_ids(4)).reading


@pytest.mark.parametrize(("outputs", "offset"), [(1, 100), (3, 0)])
def test_a_small_figure_does_not_hide_changed_outputs(outputs, offset):
    """An offset makes the relative error small, and small outputs make the KL small."""
    original = nn.Linear(64, outputs).requires_grad_(False)
    original.weight *= 0.01
    original.bias.fill_(offset)
    model = fb.quantize_model(copy.deepcopy(original), "int2")
    report = fb.evaluate(model, original, torch.randn(200, 64))
    assert (report.output_error if offset else report.kl) < 1e-3
    assert report.reading.startswith(("Much was lost", "The loss is noticeable"))


def test_a_vector_of_scores_is_not_taken_for_logits():
    model = nn.Sequential(nn.Linear(8, 1), nn.Flatten(0))
    report = fb.evaluate(model, model, torch.randn(60, 8))
    assert (report.kl, report.inputs, report.order) == (None, 60, 1)


@pytest.mark.slow
def test_a_real_reranker(run):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    status, out, err = run("quantize", name, "-o", "out", "--json")
    assert status == 0, err
    assert_figures_of_cross_encoder(json.loads(out), name, QUERIES)
