"""Requests to an embedder, whose inputs share passes with those of other requests."""

import concurrent.futures
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from embedders import WIDTH, save_bert, save_embedder, word_pieces

import fewbits as fb
from fewbits.errors import InputError
from fewbits.inference.batched import BatchedModel
from fewbits.runtime.program import Program
from fewbits.runtime.requests import BusyError, TooLongError
from fewbits.runtime.worker import Worker
from fewbits.workflows import encoder_queue
from fewbits.workflows.embedder import Embedder

TOKENIZER = word_pieces()
TEXTS = ["a", "the cat", "the cat is far", "how far is the cat", "It is far. " * 4, "a cat " * 13]
_SIZES = {
    "vocab_size": len(TOKENIZER), "hidden_size": WIDTH, "intermediate_size": 64, "pad_token_id": 0,
    "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128,
}  # fmt: skip
_OWN = {
    "modernbert": {"local_attention": 16},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32},
    "convbert": {"embedding_size": WIDTH},
    "t5": {"d_ff": 64, "d_kv": 32},
}


def encoder(kind="bert"):
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _OWN.get(kind, {}))
    torch.manual_seed(0)
    auto = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
    return auto.from_config(config).eval()


class ManualWorker(Worker):
    """Holds its tasks back once `held` is a list, until a test runs them."""

    held = None

    def submit(self, task, *arguments):
        return super().submit(task, *arguments) if self.held is None else self.held.append(task)

    def run(self, passes=1000):
        for _ in range(passes):
            if self.held:
                self.held.pop(0)()


@pytest.fixture
def worker():
    with closing(ManualWorker()) as worker:
        yield worker


def embedder_of(model, worker, context=None, most_requests=9):
    embedder = Embedder(model, TOKENIZER, context, worker, most_requests)
    worker.held = []
    return embedder


def vectors(embedder, worker, inputs, **options):
    job = embedder.submit(inputs, **options)
    worker.run()
    return np.stack(job.future.result(0))


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("bert", fb.Recipe("int8")),
        ("roberta", fb.Recipe("int4", compute="float32")),
        ("modernbert", fb.Recipe("int8")),
        ("qwen3", fb.Recipe("int4")),
        ("t5", fb.Recipe("int8")),
    ],
)
def test_fused_layers_skip_padding_and_give_what_an_input_gets_alone(worker, kind, recipe):
    model = fb.quantize_model(encoder(kind), recipe, method="nearest")
    embedder = embedder_of(model, worker)
    alone = np.concatenate([vectors(embedder, worker, [text]) for text in TEXTS])
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as spy:
        jobs = [embedder.submit([text]) for text in TEXTS]
        worker.run(1)
    assert np.array_equal([job.future.result(0)[0] for job in jobs], alone)
    passes = [each.args[2].spans for each in spy.call_args_list if each.args[2].contexts]
    assert sum(span.tokens for spans in passes for span in spans) == sum(x.tokens for x in jobs)
    assert max(map(len, passes)) > 1 or kind == "t5"  # Each of its inputs has a bias.
    with torch.no_grad():
        states = [model(torch.tensor([TOKENIZER.encode(text)]))[0][0].mean(0) for text in TEXTS]
    np.testing.assert_allclose(alone, [x / x.norm() for x in states], atol=2e-3)


@pytest.mark.parametrize(("kind", "is_batched"), [("bert", True), ("convbert", False)])
def test_a_float_model_is_padded_only_if_that_changes_nothing(worker, kind, is_batched):
    embedder = embedder_of(encoder(kind), worker)
    alone = np.concatenate([vectors(embedder, worker, [text]) for text in TEXTS])
    np.testing.assert_allclose(vectors(embedder, worker, TEXTS), alone, atol=1e-6)
    assert embedder.is_batched == is_batched


def test_inputs_do_not_share_a_scale_of_their_activations(worker):
    model = fb.quantize_model(encoder(), fb.Recipe("int8", compute="int8:tensor"), method="nearest")
    embedder = embedder_of(model, worker)
    alone = np.concatenate([vectors(embedder, worker, [text]) for text in TEXTS])
    assert np.array_equal(vectors(embedder, worker, TEXTS), alone)


def test_a_large_request_takes_turns_and_can_be_cancelled(worker):
    embedder = embedder_of(encoder(), worker, most_requests=2)
    large = embedder.submit(["a cat " * 50] * 40)
    assert (embedder.load, large.started, large.tokens) == ((0, 1), None, 40 * 102)
    worker.run(1)
    small = embedder.submit(["a"])
    assert (embedder.load, len(worker.held)) == ((1, 1), 1)
    with pytest.raises(BusyError, match="with 2 requests"):
        embedder.submit([""])  # It is refused before its input is looked at.
    worker.run(1)
    assert (small.future.done(), large.ended, embedder.load) == (True, None, (1, 0))
    assert small.submitted <= small.started <= small.ended
    large.cancel()
    assert concurrent.futures.wait([large.future], 0).done
    worker.run(1)
    assert (embedder.load, worker.held, large.ended is None) == ((0, 0), [], False)


def test_an_input_that_fails_ends_only_its_own_request(worker):
    model, outputs = encoder(), BatchedModel.outputs
    model.embeddings.word_embeddings.weight.data[TOKENIZER.vocab["query"]] = torch.nan
    embedder = embedder_of(model, worker)

    def failing(self, inputs):
        if any(TOKENIZER.vocab["far"] in each["input_ids"] for each in inputs):
            raise RuntimeError("out of memory")
        return outputs(self, inputs)

    jobs = [embedder.submit(each) for each in (["a", "query"], ["cat", "a"], ["far"])]
    with mock.patch.object(BatchedModel, "outputs", failing):
        worker.run()
    assert "not finite" in str(jobs[0].future.exception(0))
    assert "out of memory" in str(jobs[2].future.exception(0))
    expected = vectors(embedder, worker, ["cat", "a"])
    np.testing.assert_allclose(jobs[1].future.result(0), expected, atol=1e-6)
    assert embedder.load == (0, 0)


def test_dimensions_and_truncation(worker, tmp_path):
    folder = save_embedder(tmp_path / "model", save_bert(tmp_path / "base"))
    described = Embedder(fb.load_model(folder), TOKENIZER, None, worker, 1)
    bare = embedder_of(encoder(), worker, context=6)
    start = vectors(bare, worker, ["a"])[:, :8]
    cut = vectors(bare, worker, ["a"], dimensions=8)
    np.testing.assert_allclose(cut, start / np.linalg.norm(start), atol=1e-6)
    unnormalized = vectors(described, worker, ["a"], dimensions=8)
    assert np.array_equal(unnormalized, vectors(described, worker, ["a"])[:, :8])
    for text, options in (
        ("a a a a", {"truncates": True}),
        ("a", {"most_tokens": 3, "truncates": False}),
    ):
        expected = vectors(bare, worker, [text])
        assert np.array_equal(vectors(bare, worker, ["a " * 9], **options), expected)
    for embedder, options in (
        (bare, {}),
        (bare, {"most_tokens": 7}),
        (described, {"truncates": False}),
    ):
        with pytest.raises(TooLongError, match="which holds"):
            embedder.submit(["a " * 200], **options)


def test_a_bad_request_is_refused_at_once_and_leaves_the_queue(worker, monkeypatch):
    monkeypatch.setattr(encoder_queue, "_MOST_TOKENS", 10)
    embedder = embedder_of(encoder(), worker, most_requests=1)
    for inputs, options, cause in (
        ([], {}, "no inputs"),
        (["a", ""], {}, "is empty"),
        (["a"] * 4, {}, "over 10 tokens"),
        ([[2, -1, 3]], {}, "start at 0"),
        (["a"], {"dimensions": 0}, "from 1 to 64"),
        (["a"], {"dimensions": 65}, "from 1 to 64"),
        (["a"], {"most_tokens": 2}, "no room"),
    ):
        with pytest.raises(InputError, match=cause):
            embedder.submit(inputs, **options)
    assert (embedder.load, worker.held) == ((0, 0), [])
