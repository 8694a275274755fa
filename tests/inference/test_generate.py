import math
from types import SimpleNamespace

import pytest
import torch
from architectures import quantized, unfused
from tiny import tiny_model, token_ids

import fewbits as fb


def padded_prompts():
    ids, mask = token_ids(3, 8), torch.ones(3, 8, dtype=torch.long)
    mask[0, :3] = 0
    return ids.masked_fill(mask == 0, 257), mask


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 1}], ids=str
)
def test_greedy_equals_transformers(kind, settings):
    model, (ids, mask) = quantized(kind), padded_prompts()
    model.generation_config.update(**settings)
    general = model if kind == "gpt2" else unfused(model)
    expected = general.generate(ids, attention_mask=mask, max_new_tokens=12)
    assert torch.equal(fb.generate(model, ids, 12, attention_mask=mask), expected)
    assert torch.equal(model.generate(ids, attention_mask=mask, max_new_tokens=12), expected)

    options = {
        "attention_mask": mask,
        "max_new_tokens": 12,
        "eos_token_id": expected[:, 10].tolist(),
    }
    for more in {}, {"min_new_tokens": 5}, {"eos_token_id": expected[0, 9].item()}:
        assert torch.equal(
            fb.generate(model, ids, **options | more), general.generate(ids, **options | more)
        )


def test_a_model_that_is_not_quantized_and_a_list_of_ids():
    model, ids = tiny_model(), token_ids(1, 4)
    assert torch.equal(
        fb.generate(model, ids[0].tolist(), 5), model.generate(ids, max_new_tokens=5)
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_streaming_and_seeds(kind):
    model, ids, seen = quantized(kind), token_ids(2, 4), []
    streamer = SimpleNamespace(put=seen.append, end=lambda: seen.append(None))

    def sample(seed, **options):
        return fb.generate(
            model, ids, 9, True, generator=torch.Generator().manual_seed(seed), **options
        )

    first = sample(1, streamer=streamer)
    assert seen.pop() is None
    assert torch.equal(torch.column_stack(seen), first)
    assert torch.equal(sample(1), first)
    assert not torch.equal(sample(2), first)
    assert torch.equal(sample(3, top_k=1), fb.generate(model, ids, 9))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_cache_carries_on(kind, rows):
    model, ids = quantized(kind), token_ids(rows, 5)
    cache = fb.KVCache(model.config, "fp32")
    first = fb.generate(model, ids, 4, cache=cache)
    assert cache.get_seq_length() == 8
    assert torch.equal(fb.generate(model, first, 6, cache=cache), fb.generate(model, ids, 10))
    with pytest.raises(ValueError, match="holds 14 tokens"):
        fb.generate(model, ids, 1, cache=cache)


def test_hooks_on_the_whole_model_are_called():
    model, seen = quantized(), []
    model.register_forward_hook(lambda *_: seen.append(1))
    fb.generate(model, token_ids(1, 3), 4)
    assert len(seen) == 4


def test_the_models_own_cutoffs_apply():
    model, ids = quantized(), token_ids(1, 3)
    model.generation_config.update(do_sample=True, min_p=0.9999)
    assert torch.equal(fb.generate(model, ids, 6, True), fb.generate(model, ids, 6))


def test_a_nan_is_an_error():
    model = quantized()
    model.model.layers[0].input_layernorm.weight.data[3] = math.nan
    with pytest.raises(ValueError, match="not finite"):
        fb.generate(model, token_ids(1, 3), 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_ids": "text"}, "tokenize"),
        ({"input_ids": [999]}, "from 0 to 257"),
        ({"input_ids": []}, "integers"),
        ({"attention_mask": [1, 0]}, "pad on the left"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"temperature": 0.5}, "do_sample"),
        ({"temperature": 0, "do_sample": True}, "above 0"),
        ({"top_p": 1.5, "do_sample": True}, "top-p"),
    ],
)
def test_mistakes_name_the_cause(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fb.generate(quantized(), **{"input_ids": [1, 2]} | options)


@pytest.mark.parametrize("kind", ["llama", "lfm2", "mamba"])
@pytest.mark.parametrize("recipe", [None, fb.Recipe()], ids=["floats", "quantized"])
def test_a_prompt_of_one_token(kind, recipe):
    model = fb.quantize_model(tiny_model(kind), recipe, "nearest") if recipe else tiny_model(kind)
    ids, options = token_ids(1, 1), {"max_new_tokens": 4, "min_new_tokens": 4}
    assert torch.equal(fb.generate(model, ids, **options), model.generate(ids, **options))
