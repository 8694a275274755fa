"""A served reranker, with sentence-transformers' `CrossEncoder` as the oracle."""

from contextlib import closing
from unittest import mock

import pytest
import torch
import transformers
from embedders import classic, edit_json, generative, pooled, save_bert, save_decoder, save_embedder
from sentence_transformers import CrossEncoder

import fewbits as fb
from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.errors import InputError
from fewbits.models.load import load_config
from fewbits.runtime.requests import TooLongError
from fewbits.runtime.worker import Worker
from fewbits.workflows.encoders import kind_of
from fewbits.workflows.reranker import Reranker

DOCUMENTS = [
    "A cat.",
    "a [SEP] far",
    "",
    "naïve 中文",
    "a " * 70,
    "cat " * 110,
    "It is far. " * 900,
]


@pytest.fixture(scope="module")
def worker():
    with closing(Worker()) as worker:
        yield worker


def reranker_of(folder, worker, model=None):
    return Reranker(model or fb.load_model(folder), load_tokenizer(folder), None, worker, 4)


def scores(reranker, query, documents, **options):
    return reranker.submit(query, documents, **options).future.result()


def old_identity(folder):
    name = "torch.nn.modules.linear.Identity"
    edit_json(classic(folder) / "config.json", sbert_ce_default_activation_function=name)
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    return folder


def saved_with_tanh(folder):
    base = classic(folder.with_name("base"))
    model = CrossEncoder(str(base), activation_fn=torch.nn.Tanh(), max_length=41)
    model.save(str(folder), create_model_card=False)
    return folder


def unknown_head(folder):
    name = {"activation_fn": "torch.nn.Identity"}
    return save_bert(
        folder, "ElectraForSequenceClassification", num_labels=1, sentence_transformers=name
    )


@pytest.mark.parametrize(
    "save", [classic, old_identity, saved_with_tanh, unknown_head, pooled, generative]
)
def test_the_scores_are_those_of_cross_encoder(worker, tmp_path, save):
    folder = save(tmp_path / "model")
    assert kind_of(load_config(folder)) == "rerank"
    ours, theirs = reranker_of(folder, worker), CrossEncoder(str(folder), device="cpu")
    for query in "how far", "far " * 100:
        expected = theirs.predict([(query, each) for each in DOCUMENTS], batch_size=1)
        assert scores(ours, query, DOCUMENTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("save", [classic, generative])
def test_a_quantized_score_is_the_same_in_any_batch(worker, tmp_path, save):
    model = fb.quantize_model(fb.load_model(save(tmp_path / "model")), "int8", method="nearest")
    reranker = reranker_of(tmp_path / "model", worker, model)
    alone = [scores(reranker, "far", [each])[0] for each in DOCUMENTS]
    assert (scores(reranker, "far", DOCUMENTS), reranker.is_batched) == (alone, True)
    # The template's own tokens do not count.
    first = load_tokenizer(tmp_path / "model").tokenize(" a" * 3)
    cut = scores(reranker, "far", ["a " * 500], most_tokens=len(first), truncates=False)
    assert cut == scores(reranker, "far", ["a a a"])
    with pytest.raises(TooLongError, match="holds 128"):
        reranker.submit("far", ["a " * 500], truncates=False)


def test_relevance_is_from_0_to_1_and_huge_texts_are_not_tokenized_whole(worker, tmp_path):
    raw, squashed = (reranker_of(f(tmp_path / f.__name__), worker) for f in (old_identity, classic))
    (logit,), (share,) = (scores(each, "a", ["cat"]) for each in (raw, squashed))
    assert raw.relevance(logit) == pytest.approx(squashed.relevance(share))
    assert (raw.relevance(-1000), raw.relevance(1000), squashed.relevance(share)) == (0, 1, share)
    call = transformers.BertTokenizer.__call__
    with mock.patch.object(transformers.BertTokenizer, "__call__", autospec=True) as spy:
        spy.side_effect = call
        scores(raw, "a cat " * 500_000, ["is far " * 500_000])
    assert sum(len(str(each.args[1:])) for each in spy.call_args_list) < 20_000


def test_other_models_are_told_apart_by_their_configs(tmp_path):
    base = save_bert(tmp_path / "base")
    assert kind_of(load_config(save_embedder(tmp_path / "embedder", base))) == "embedding"
    assert kind_of(load_config(save_decoder(tmp_path / "decoder"))) is None
    own = {"num_labels": 1, "sentence_transformers": {"activation_fn": "mine.Sigmoid"}}
    for name, settings, cause in (
        ("BertForSequenceClassification", {"num_labels": 3}, "classifier with 3 labels"),
        ("BertForSequenceClassification", own, "activation mine.Sigmoid"),
        ("BertForQuestionAnswering", {}, "BertForQuestionAnswering, .* cannot rerank"),
    ):
        with pytest.raises(InputError, match=cause):
            kind_of(load_config(save_bert(tmp_path / "other", name, **settings)))
