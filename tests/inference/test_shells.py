"""Bodies that run without transformers' `forward`, against that `forward`."""

from unittest import mock

import pytest
import torch
from architectures import encoder, unfused
from tiny import token_ids

from fewbits.inference.adapter import describe_path
from fewbits.inference.fusion.layer_runs import FusedLayers
from fewbits.inference.kv_cache import CACHE

IDS = token_ids(3, 7)


@pytest.fixture
def forwards():
    """Counts the calls that go through transformers' `forward`."""
    with mock.patch.object(
        FusedLayers, "forward", autospec=True, side_effect=FusedLayers.forward
    ) as spy:
        yield spy


def assert_agree(ours, expected):
    assert type(ours) is type(expected)
    both = [[x for x in each[:] if isinstance(x, torch.Tensor)] for each in (ours, expected)]
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["bert", "roberta"])
@torch.no_grad()
def test_an_encoders_usual_calls_skip_forward(forwards, name):
    body = encoder(name)[0].base_model
    other, is_real = unfused(body), torch.arange(7) < torch.tensor([[7], [3], [5]])
    padded = torch.where(is_real, IDS, body.config.pad_token_id or 0)
    for call in (
        {"input_ids": IDS[:1, ::2]},
        {"input_ids": padded, "attention_mask": is_real.long(), "token_type_ids": IDS % 2},
    ):
        assert_agree(body(**call), other(**call))
    assert forwards.call_count == 0
    for call in {"position_ids": IDS % 5}, {"return_dict": False}, {"token_type_ids": IDS[:1] % 2}:
        assert_agree(body(IDS, **call), other(IDS, **call))
    assert forwards.call_count == 3
    for bad in -1, body.config.vocab_size:
        with pytest.raises(IndexError):
            body(torch.tensor([[bad]]))


@pytest.mark.parametrize("path", ["embeddings", "embeddings.word_embeddings", "pooler", "encoder"])
@torch.no_grad()
def test_a_hook_around_the_layers_is_called(path):
    (model, _), seen = encoder("bert"), []
    expected, module = model(IDS), model.get_submodule(path)
    with module.register_forward_hook(lambda module, *_: seen.append(module)):
        assert_agree(model(IDS), expected)
    assert seen == [module]


@torch.no_grad()
def test_whispers_steps_skip_forward(forwards):
    decoder = encoder("whisper")[0].model.decoder
    describe_path(decoder)
    states, mask, outputs = torch.randn(3, 11, 64), torch.ones_like(IDS), []
    mask[1, 1] = 0
    for each in decoder, unfused(decoder):
        first = each(IDS[:, :5], mask[:, :5], states)
        second = each(IDS[:, 5:6], mask[:, :6], states, first[CACHE])
        third = each(IDS[:, 6:], mask, states, second[CACHE], position_ids=IDS[:, :1] % 9)
        outputs.append((first, second, third))
    for ours, expected in zip(*outputs, strict=True):
        assert_agree(ours, expected)
    assert forwards.call_count == 0
