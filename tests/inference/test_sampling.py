import math
from unittest import mock

import pytest
import torch
import transformers
from tiny import byte_tokenizer, tiny_model

import fewbits as fb
from fewbits.inference import sampling
from fewbits.inference.sampling import Sampler

SIZE = 128_000


def zipf(exponent):
    """Returns logits that fall as a power of the rank, as a language model's do."""
    return -exponent * torch.arange(1.0, SIZE + 1).log()[torch.randperm(SIZE)]


def distribution(sampler, logits):
    """Returns the chance that the sampler gives each token, and how many tokens it sorts."""
    drawn = []

    def first(probs, *_, **__):
        drawn.append(probs / probs.sum(1, keepdim=True))
        return torch.zeros(len(probs), 1, dtype=torch.long)

    def noted(*arguments, likeliest=sampling._likeliest):
        drawn.append(likeliest(*arguments))
        return drawn[0]

    with mock.patch("torch.multinomial", first), mock.patch.object(sampling, "_likeliest", noted):
        assert torch.equal(sampler(logits), drawn[0][:, 0])
    return torch.zeros_like(logits).scatter(1, *drawn), drawn[0].shape[1]


@pytest.mark.parametrize("top_p", [0.1, 0.9, 0.99])
@pytest.mark.parametrize(("temperature", "min_p"), [(1, 0), (0.6, 0), (1.5, 0.01)])
def test_top_p_keeps_the_tokens_that_transformers_does(top_p, temperature, min_p):
    masked = zipf(1.5).masked_fill(torch.rand(SIZE) < 0.5, -torch.inf)
    rows = torch.stack([zipf(2), zipf(1.2), torch.randn(SIZE), masked])
    for logits in rows, *rows[:, None]:
        scores = transformers.TopPLogitsWarper(top_p)(None, logits.double() / temperature)
        expected = transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1).float()
        found, _ = distribution(Sampler(True, temperature, 0, top_p, min_p=min_p), logits)
        # In float32, the last few of many thousand tokens may fall on either side.
        differing = ((found > 0) != (expected > 0)).sum(1)
        assert (differing <= (expected > 0).sum(1) // 500).all()
        assert (found - expected).abs().sum(1).max() < 1e-4


def test_top_p_sorts_few_tokens_and_keeps_only_the_ties_that_it_needs():
    assert distribution(Sampler(True, 1, 0, 0.95), zipf(2)[None])[1] < SIZE / 100
    found, _ = distribution(Sampler(True, 1, 0, 0.5), torch.zeros(1, 1024))
    assert found.count_nonzero() == 512


@pytest.mark.parametrize("top_k", [0, 50, 10**30])
@pytest.mark.parametrize(
    ("temperature", "top_p", "min_p"),
    [(1, 1e-46, 0), (1, 5e-324, 0), (1e-46, 1, 0), (1e-39, 0.9, 0), (1e300, 1e-46, 0), (1, 1, 1)],
)
def test_extreme_settings_take_the_likeliest_token(temperature, top_k, top_p, min_p):
    logits = (torch.randn(8, 300) * 30).index_fill(1, torch.tensor([7]), -torch.inf)
    sampler = Sampler(True, temperature, top_k, top_p, min_p=min_p)
    assert torch.equal(sampler(logits), logits.argmax(1))


def test_a_huge_temperature_draws_any_token_that_is_not_masked():
    logits = torch.tensor([[50, -torch.inf, -50]]).expand(200, -1)
    assert {*Sampler(True, 1e300, 0, 1)(logits).tolist()} == {0, 2}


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
