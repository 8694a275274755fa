import copy
import itertools
from collections import Counter
from unittest import mock

import pytest
import torch
from architectures import DECODERS, HYBRIDS, quantized
from tiny import tiny_model, token_ids

import fewbits as fb
from fewbits.inference import drafts, speculation
from fewbits.inference.draft_length import Acceptance, Guess, PassTime, worth_checking
from fewbits.inference.drafts import Text
from fewbits.inference.forwards import decode_together, forward_for, shares_passes

INT8 = fb.Recipe("int4:g32")
PROMPT = token_ids(1, 10).repeat(1, 2)


@pytest.fixture
def clock(monkeypatch):
    """Replaces the time by a model of it, and lists the rows of each pass of each model."""
    now = [0.0]
    state = mock.Mock(target=[], draft=[], row=0.05, draft_pass=0.05)

    def timed(passes, cost):
        def run(forwards, tokens):
            passes.append(rows := sum(map(len, tokens)))
            now[0] += cost(rows)
            return decode_together(forwards, tokens)

        return run

    target = timed(state.target, lambda rows: 1 + state.row * (rows - 1))
    monkeypatch.setattr(speculation, "decode_together", target)
    monkeypatch.setattr(drafts, "decode_together", timed(state.draft, lambda _: state.draft_pass))
    for module in speculation, drafts:
        monkeypatch.setattr(module, "time", mock.Mock(perf_counter=lambda: now[0]))
    return state


def generate(model, count=60, ids=PROMPT, **options):
    return fb.generate(model, ids, count, min_new_tokens=count, **options)


def assert_rows_are_independent(model, cache=None):
    """Three sequences share passes of up to 16 tokens each, beside each token alone."""
    lengths, steps = (3, 40, 17), [(1, 1, 1), (16, 2, 5), (3, 7, 1), (4, 4, 4)]
    texts = token_ids(3, 70).tolist()

    def prefilled():
        forwards = [forward_for(model, cache and fb.KVCache(model.config, cache)) for _ in texts]
        for forward, text, length in zip(forwards, texts, lengths, strict=True):
            forward.read(text[:length])
        return forwards

    with torch.no_grad():
        together, alone, done = prefilled(), prefilled(), lengths
        for counts in steps:
            new = [text[at : at + n] for text, at, n in zip(texts, done, counts, strict=True)]
            for one, tokens, logits in zip(alone, new, decode_together(together, new), strict=True):
                assert torch.equal(logits, torch.cat([one.read([token]) for token in tokens]))
            done = [at + n for at, n in zip(done, counts, strict=True)]


@pytest.mark.parametrize("name", DECODERS)
def test_a_row_does_not_depend_on_the_pass_in_any_architecture(name):
    kind, changes = DECODERS[name]
    model = quantized(kind, INT8, **changes)
    with torch.no_grad():
        shares = shares_passes(forward_for(model, None))
    assert shares == (name not in ("dynamic rope", "phi3", "gemma4", "gemma4 experts"))
    if shares:
        assert_rows_are_independent(model)


@pytest.mark.parametrize("format", ["int4:g32", "iq4:g32", "q4_k", "q6_k", "tcq3", "nf4", "bf16"])
def test_a_row_does_not_depend_on_the_pass_in_any_format(format, native_isa):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    assert_rows_are_independent(quantized("llama", fb.Recipe(format, format), **sizes))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("cache", [None, "int8", "fp16"])
def test_a_row_does_not_depend_on_the_pass_on_any_threads(threads, cache):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_rows_are_independent(quantized("mixtral", fb.Recipe("int8", None, None)), cache)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["llama", "gemma3", "mixtral", "gpt2"])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_draft_changes_no_token(name, sampled, clock):
    kind, changes = DECODERS[name]
    model, similar = (quantized(kind, recipe, **changes) for recipe in (INT8, fb.Recipe("int3")))

    def tokens(draft):
        options = {"do_sample": True, "top_k": 3, "generator": torch.Generator().manual_seed(1)}
        return generate(model, 100, draft=draft, **options if sampled else {})

    expected = tokens(None)
    assert not clock.target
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
    init, sample = speculation.Continuation.__init__, fb.inference.sampling.Sampler.__call__
    current = []

    def noting(self, *arguments):
        init(self, *arguments)
        current[:] = [self]

    def lenient(self, logits):
        guess = current[0].ahead[0][0].token if current[0].ahead else None
        return (
            torch.tensor([guess])
            if guess in logits.topk(2)[1].tolist()[0]
            else sample(self, logits)
        )

    with (
        mock.patch.object(speculation.Continuation, "__init__", noting),
        mock.patch.object(fb.inference.sampling.Sampler, "__call__", lenient),
    ):
        assert chi_squared_of_two_tokens(model, model, 150) > 5


def test_the_cache_and_the_streamer_see_no_guesses(clock):
    model, seen = quantized("llama", INT8), []
    whole = generate(model, 40, draft=None)[0]
    end = next(t for i, t in enumerate(whole.tolist()) if i > 35 and t not in whole[20:i])
    cache, streamer = fb.KVCache(model.config, "fp32"), mock.Mock(put=seen.append)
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
    assert [guess.token for guess in Text(tokens, len(tokens) + 4).look_up()] == expected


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
    plain, fused = tiny_model(), quantized()
    for model, ids, cause in (
        (plain, PROMPT, "fused as a whole"),
        (fused, token_ids(2, 5), "one prompt"),
    ):
        with pytest.warns(UserWarning, match=cause):
            out = generate(model, 8, ids, draft=fused)
        assert torch.equal(out, generate(model, 8, ids, draft=None))
