import math

import pytest
import torch
import torch.nn.functional as F
from tiny import logits, tiny_model, token_ids
from torch import nn

import fewbits as fb


@pytest.fixture(scope="module")
def models():
    return fb.quantize_model(tiny_model()), tiny_model()


def test_the_figures_match_torch_and_transformers(models):
    ids = token_ids(3, 20)
    report = fb.evaluate(*models, ids.flatten(), context=20)
    q, p = (logits(model, ids).double().log_softmax(-1) for model in models)
    kl = F.kl_div(q, p, log_target=True, reduction="none").sum(-1).numpy()
    assert report.kl == pytest.approx(kl.mean(), rel=1e-3)
    assert report.kl_standard_error == pytest.approx(kl.std(ddof=1) / math.sqrt(60), rel=1e-3)
    assert report.top1 == pytest.approx((q.argmax(-1) == p.argmax(-1)).numpy().mean())
    for perplexity, model in zip(
        (report.perplexity, report.reference_perplexity), models, strict=True
    ):
        assert perplexity == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-3)
    assert f"{report.kl:.4f}" in report._repr_html_()


def test_a_model_loses_nothing_against_itself(models):
    report = fb.evaluate(models[1], models[1], token_ids(30))
    assert (report.kl, report.top1, report.tokens) == (0, 1, 30)


def test_padding_is_left_out(models):
    ids, mask = token_ids(1, 20), (torch.arange(20) < 12).long()[None]
    padded = fb.evaluate(*models, {"input_ids": ids, "attention_mask": mask})
    cut = fb.evaluate(*models, ids[:, :12])
    assert padded.tokens == 12
    assert (padded.kl, padded.perplexity) == pytest.approx((cut.kl, cut.perplexity), rel=0.01)


def test_the_reference_runs_in_float32_and_is_left_as_it_was(models):
    narrow, ids = tiny_model().bfloat16().train(), token_ids(20)
    assert fb.evaluate(models[0], narrow, ids) == fb.evaluate(
        models[0], tiny_model().bfloat16().float(), ids
    )
    assert (narrow.dtype, narrow.training) == (torch.bfloat16, True)


def test_a_classifier_has_no_perplexity():
    report = fb.evaluate(nn.Linear(8, 3), nn.Linear(8, 3), torch.randn(10, 8))
    assert report.kl > 0
    assert report.perplexity is None


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("text", "tokenize"),
        ([], "no inputs"),
        ([1, 999], "from 0 to 257"),
        ([1] * 200, "128 tokens"),
    ],
)
def test_wrong_inputs_name_the_cause(models, inputs, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        fb.evaluate(*models, inputs)


def test_every_form_of_one_sequence_gives_the_same(models):
    ids = token_ids(30)
    mapping = {"input_ids": ids.tolist(), "attention_mask": [1] * 30}
    forms = ids, ids.tolist(), ids.numpy().astype("uint16"), mapping
    assert len({fb.evaluate(*models, form, context=20) for form in forms}) == 1
