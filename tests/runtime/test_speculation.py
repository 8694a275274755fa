import copy
import itertools
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from architectures import DECODERS, HYBRIDS, quantized
from tiny import tiny_model, token_ids

import fewbits as fb
from fewbits.inference.model_runners import ForwardRunner
from fewbits.runtime import draft_models, drafts, scheduler
from fewbits.runtime.draft_length import Acceptance, Guess, PassTime, worth_checking
from fewbits.runtime.pages import CachedSequence
from fewbits.runtime.runner import GraphRunner
from fewbits.runtime.sampling import Sampler

INT8 = fb.Recipe("int4:g32")
PROMPT = token_ids(1, 10).repeat(1, 2)


@pytest.fixture
def clock(monkeypatch):
    """Replaces the time by a model of it, and lists the rows of each pass of each model."""
    now = [0.0]
    state = mock.Mock(target=[], draft=[], row=0.05, draft_pass=0.05)

    def timed(run):
        def timed_run(self, chunks, *arguments):
            rows, is_draft = (
                sum(len(x.tokens) for x in chunks),
                sys._getframe(1).f_globals is vars(draft_models),
            )
            if chunks[0].is_decode:
                (state.draft if is_draft else state.target).append(rows)
                now[0] += state.draft_pass if is_draft else 1 + state.row * (rows - 1)
            return run(self, chunks, *arguments)

        return timed_run

    for kind in GraphRunner, ForwardRunner:
        monkeypatch.setattr(kind, "run", timed(kind.run))
    for module in scheduler, drafts:
        monkeypatch.setattr(module, "time", mock.Mock(perf_counter=lambda: now[0]))
    return state


def generate(model, count=60, ids=PROMPT, **options):
    return fb.generate(model, ids, count, min_new_tokens=count, **options)


@pytest.mark.parametrize("name", ["llama", "gemma3", "mixtral", "gpt2"])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_draft_changes_no_token(name, sampled, clock):
    kind, changes = DECODERS[name]
    model, similar = (quantized(kind, recipe, **changes) for recipe in (INT8, fb.Recipe("int3")))

    def tokens(draft):
        options = {"do_sample": True, "top_k": 3, "generator": torch.Generator().manual_seed(1)}
        return generate(model, 100, draft=draft, **options if sampled else {})

    expected = tokens(None)
    assert clock.target == [1] * 99
    for draft in "lookup", similar, model, tiny_model("qwen2"):
        assert torch.equal(tokens(draft), expected)
    assert max(clock.target) > 2


def test_a_perfect_draft_saves_most_passes(clock):
    model = quantized("llama", INT8)
    generate(model, 100, draft=copy.deepcopy(model))
    assert len(clock.target) < 25


def test_a_draft_that_is_wrong_or_slow_is_soon_left_alone(clock):
    model = quantized("llama", INT8, max_position_embeddings=600)
    options = {"do_sample": True, "top_k": 0}
    generate(model, 500, draft=tiny_model("qwen2", max_position_embeddings=600), **options)
    assert len(clock.draft) < 60
    assert sum(clock.target) < 1.15 * len(clock.target)
    clock.draft.clear()
    clock.draft_pass = 2
    generate(model, 500, draft=copy.deepcopy(model), **options)
    assert len(clock.draft) < 15


def test_rows_that_cost_as_much_as_a_pass_are_soon_given_up(clock):
    clock.row, model = 1.2, quantized("llama", INT8)
    for _ in range(3):
        clock.target.clear()
        generate(model, 100, draft=model)
    assert sum(1 + 1.2 * (rows - 1) for rows in clock.target) < 1.08 * 99


def chi_squared_of_two_tokens(model, draft, trials):
    """Returns the statistic over its degrees of freedom, for the third and fourth tokens."""
    prompt, expected = PROMPT[0, :4].tolist(), Counter()

    def expand(tokens, chance):
        if len(tokens) == 4:
            expected[tuple(tokens[2:])] += chance * trials
            return
        values, choices = model(torch.tensor([prompt + tokens])).logits[0, -1].topk(2)
        for token, p in zip(choices.tolist(), values.softmax(0).tolist(), strict=True):
            expand([*tokens, token], chance * p)

    with torch.no_grad():
        expand([], 1)
    options = {"do_sample": True, "top_k": 2, "draft": draft, "eos_token_id": []}
    outputs = (fb.generate(model, prompt, 5, **options)[0, -3:-1].tolist() for _ in range(trials))
    seen = Counter(map(tuple, outputs))
    assert seen.keys() <= expected.keys()
    return sum((seen[key] - n) ** 2 / n for key, n in expected.items()) / (len(expected) - 1)


def test_samples_have_the_models_distribution_unless_the_rule_is_wrong(clock):
    model = quantized("llama", num_hidden_layers=1)
    assert chi_squared_of_two_tokens(model, model, 300) < 2.5
    assert sum(rows > 1 for rows in clock.target) > 250

    # The wrong rule accepts a guess whenever the model could have sampled it.
    propose, sample, current = drafts.Drafter.propose, Sampler.__call__, []

    def noting(self, texts):
        current[:] = texts
        return propose(self, texts)

    def lenient(self, logits):
        guess = current[0].ahead[0].token if current and current[0].ahead else None
        return guess if guess in logits.argsort()[-2:] else sample(self, logits)

    with (
        mock.patch.object(drafts.Drafter, "propose", noting),
        mock.patch.object(Sampler, "__call__", lenient),
    ):
        assert chi_squared_of_two_tokens(model, model, 150) > 5


def test_the_cache_and_the_streamer_see_no_guesses(clock):
    model, seen = quantized("llama", INT8), []
    whole = generate(model, 40, draft=None)[0]
    end = next(t for i, t in enumerate(whole.tolist()) if i > 35 and t not in whole[20:i])
    cache, streamer = fb.KVCache(model.config, "int8:token"), mock.Mock(put=seen.append)
    out = fb.generate(
        model, PROMPT, 40, eos_token_id=end, cache=cache, streamer=streamer, draft=model
    )
    assert (
        out[0].tolist()
        == whole[: out.shape[1]].tolist()
        == torch.cat([x.flatten() for x in seen]).tolist()
    )
    assert cache.get_seq_length() == out.shape[1] - 1


def test_no_guess_goes_beyond_either_models_positions(clock):
    model = quantized("gpt2", INT8)
    short = tiny_model("gpt2", n_positions=40)
    for draft in model, short:
        assert torch.equal(generate(model, 108, draft=draft), generate(model, 108, draft=None))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [3, 4, 9]),  # the longest match
        ([7, 1, 8, 7, 2, 9, 7], [2, 9, 7]),  # the latest
        ([5, 6, 5], [6, 5, 6]),  # A loop goes on.
        ([0xD800, 200_000, 0xD800], [200_000, 0xD800, 200_000]),
    ],
)
def test_lookup(tokens, expected):
    text = drafts.Guesses(CachedSequence(tokens, len(tokens)))
    text.most = len(tokens) + 3
    assert [guess.token for guess in text.look_up()] == expected


def test_the_counts_are_the_best_there_are():
    time = PassTime()
    time.record(1, 1.0)
    for _ in range(30):
        chances = torch.rand(3, 4).cumprod(1).tolist()

        def rate(counts, chances=chances):
            tokens = 3 + sum(sum(each[:n]) for each, n in zip(chances, counts, strict=True))
            return tokens / (0.3 + time.seconds(3 + sum(counts)))

        best = max(map(rate, itertools.product(range(5), repeat=3)))
        assert rate(worth_checking(chances, time, 0.3)) == pytest.approx(best)


def test_acceptance_and_time_are_learned():
    acceptance, time, guess = Acceptance(), PassTime(), Guess(0, 1, 0.9)
    for step in range(400):
        acceptance.record(guess, step % 5 == 0)
        time.record(rows := 1 + step % 7, 2 + 0.8 * (rows - 1))
    assert acceptance.chance(guess) == pytest.approx(0.26, abs=0.05)
    assert (time.one_row, time.row_cost) == pytest.approx((2, 0.4), rel=0.05)


@pytest.mark.parametrize(
    ("draft", "cause"),
    [
        (lambda: "smol", "a loaded model"),
        (lambda: torch.nn.Linear(2, 2), "continues no text"),
        (lambda: tiny_model(vocab_size=300), "same tokenizer"),
        (lambda: tiny_model(HYBRIDS["lfm2"][0], **HYBRIDS["lfm2"][1]), "cannot take tokens back"),
    ],
)
def test_a_bad_draft_is_refused(draft, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        generate(quantized(), draft=draft())


def test_a_draft_that_cannot_be_used_is_named():
    model = tiny_model()
    with pytest.warns(UserWarning, match="only a quantized decoder"):
        out = generate(model, 8, draft=quantized())
    assert torch.equal(out, generate(model, 8, draft=None))


def test_a_padded_batch_speculates(clock):
    model, ids = quantized("llama", INT8), token_ids(3, 12)
    mask = (torch.arange(12) >= torch.tensor([[5], [0], [11]])).long()
    expected = generate(model, 40, ids, attention_mask=mask, draft=None)
    assert torch.equal(generate(model, 40, ids, attention_mask=mask, draft=model), expected)
    assert len(clock.target) < 39 + 20
