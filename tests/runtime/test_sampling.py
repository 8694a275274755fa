import math

import numpy as np
import pytest
import torch
import transformers
from tiny import byte_tokenizer, tiny_model

import fewbits as fb
from fewbits.runtime.sampling import Sampler

SIZE = 128_000


def zipf(exponent):
    """Returns logits that fall as a power of the rank, as a language model's do."""
    return -exponent * torch.arange(1.0, SIZE + 1).log()[torch.randperm(SIZE)]


def draws(logits, count, temperature=1, top_k=0, top_p=1, min_p=0):
    sampler = Sampler(temperature, top_k, top_p, min_p, np.random.default_rng(0))
    values = logits.numpy()
    return torch.tensor([sampler(values) for _ in range(count)])


def chances(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    scores = transformers.TopKLogitsWarper(top_k or len(logits))(
        None, logits[None].double() / temperature
    )
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    return transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0]


@pytest.mark.parametrize(
    "settings",
    [(1, 0, 1), (0.5, 5, 1), (2, 0, 0.7), (0.8, 9, 0.9), (2, 0, 0.8, 0.3), (3, 0, 0.2)],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings):
    logits = torch.randn(12) * 2
    shares, expected = (
        draws(logits, 10_000, *settings).bincount(minlength=12) / 10_000,
        chances(logits, *settings),
    )
    torch.testing.assert_close(shares, expected.float(), rtol=0, atol=0.017)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("top_p", [0.1, 0.9])
def test_top_p_over_a_large_vocabulary(top_p):
    masked = zipf(1.1).masked_fill(torch.rand(SIZE) < 0.5, -torch.inf)
    for logits in zipf(1), torch.randn(SIZE), masked:
        expected, drawn = chances(logits, top_p=top_p), draws(logits, 300, top_p=top_p)
        assert expected[drawn].all()
        # The mass of the likelier tokens, and a random part of a token's own, is uniform.
        above = (expected > expected[drawn, None]).double() @ expected
        spread = (above + torch.rand(300) * expected[drawn]).sort().values
        assert (spread - torch.linspace(0, 1, 300)).abs().max() < 0.11


def test_top_p_keeps_only_the_ties_that_it_needs():
    assert len(draws(torch.zeros(16), 500, top_p=0.5).unique()) == 8


@pytest.mark.parametrize("top_k", [0, 50, 10**30])
@pytest.mark.parametrize(
    ("temperature", "top_p", "min_p"),
    [(1, 1e-46, 0), (1, 5e-324, 0), (1e-46, 1, 0), (1e-39, 0.9, 0), (1e300, 1e-46, 0), (1, 1, 1)],
)
def test_extreme_settings_take_the_likeliest_token(temperature, top_k, top_p, min_p):
    logits = (torch.randn(300) * 30).index_fill(0, torch.tensor([7]), -torch.inf)
    assert (draws(logits, 8, temperature, top_k, top_p, min_p) == logits.argmax()).all()


def test_a_huge_temperature_draws_any_token_that_is_not_masked():
    assert {*draws(torch.tensor([50, -torch.inf, -50]), 200, 1e300).tolist()} == {0, 2}


@pytest.fixture(scope="module")
def engine():
    model = fb.quantize_model(tiny_model(num_hidden_layers=1))
    with fb.Engine(model, byte_tokenizer()) as engine:
        yield engine


def test_an_engine_takes_extreme_settings(engine):
    def ids(**settings):
        return engine.submit("A tensor", 6, **settings).result().ids

    assert ids(repetition_penalty=1e-46) == ids(repetition_penalty=1e-9)
    assert ids(repetition_penalty=1e300) == ids(repetition_penalty=1e9)
    assert ids(temperature=1, seed=-(10**40)) == ids(temperature=1, seed=-(10**40), min_p=1e-46)
    first = ids()[0]
    assert first not in ids(logit_bias={first: -math.inf})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("presence_penalty", math.nan),
        ("frequency_penalty", -1e39),
        ("logit_bias", {5: math.inf}),
        ("logit_bias", {5: math.nan}),
        ("max_new_tokens", 2.5),
        ("top_k", 2.5),
        ("seed", "1"),
        ("stop", [5]),
    ],
)
def test_an_engine_refuses_an_unusable_setting_by_name(engine, name, value):
    with pytest.raises(ValueError, match=name):
        engine.submit("A tensor", **{name: value})
