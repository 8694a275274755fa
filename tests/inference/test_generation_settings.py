"""Whatever a generation_config.json holds, every user of generation runs."""

import json
import shutil

import pytest
import torch
import transformers
from architectures import quantized, unfused
from test_generate import padded_prompts
from tiny import byte_tokenizer, tiny_model, token_ids

import fewbits as fb
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.inference.settings import read_settings
from fewbits.quantization.self_calibration import self_calibration_batches

# Greedy generation writes the same with these as without.
SET_ASIDE = [
    {"token_healing": True},
    {"penalty_alpha": 0.6, "top_k": 4},
    {"dola_layers": "high"},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "early_stopping": True},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "low_memory": True},
    {"do_sample": True, "num_return_sequences": 3},
    {"force_words_ids": [[5]]},
    *({"cache_implementation": k} for k in ("static", "hybrid", "offloaded", "quantized", "paged")),
    {"use_cache": False},
    {"prefill_chunk_size": 3},
    {"prompt_lookup_num_tokens": 3},
    {"assistant_early_exit": 1},
    {"use_mtp": True},
    {"is_assistant": True},
    {"top_k": -1, "top_p": 0, "temperature": 0},
    {"top_k": 20.0, "top_p": 1.5, "min_p": -1, "typical_p": 0.5, "top_h": 0.5},
    {"return_dict_in_generate": True, "output_scores": True, "output_hidden_states": True},
    {"max_length": 2, "max_new_tokens": 1},
    {"max_time": 1000.0},
    {"pad_token_id": -1},
    {"stop_strings": []},
    {"stop_strings": ""},
    {"repetition_penalty": 0},
]
FOLLOWED = [
    {"min_length": 14},
    {"min_new_tokens": 5},
    {"min_new_tokens": 5, "eos_token_id": [257, 999]},
    {"max_time": 0.0},
    {"guidance_scale": 3.0},
    {"watermarking_config": {"bias": 8.0}},
    {"forced_eos_token_id": 257},
    {"sequence_bias": [[[5], 20.0]]},
    {"suppress_tokens": [*range(128)], "begin_suppress_tokens": [*range(240)]},
    {"exponential_decay_length_penalty": [2, 3.0]},
    {"encoder_repetition_penalty": 5.0, "renormalize_logits": True},
]


@pytest.fixture(scope="module", params=["llama", "stablelm"])
def shared_model(request):
    return quantized(request.param, pad_token_id=257)


@pytest.fixture
def model(shared_model, monkeypatch):
    """One has a graph, and one runs through transformers."""
    plain = transformers.GenerationConfig(eos_token_id=257, pad_token_id=257)
    monkeypatch.setattr(shared_model, "generation_config", plain)
    monkeypatch.setattr(shared_model, "name_or_path", "")
    return shared_model


def configure(model, **settings):
    merged = model.generation_config.to_diff_dict() | settings
    model.generation_config = transformers.GenerationConfig(**merged)


def in_transformers(model, ids, mask, **options):
    return unfused(model).generate(ids, attention_mask=mask, max_new_tokens=10, **options)


@pytest.mark.parametrize("settings", SET_ASIDE, ids=str)
def test_settings_that_change_nothing(model, settings):
    ids, mask = padded_prompts()
    configure(model, eos_token_id=fb.generate(model, ids, 2, attention_mask=mask)[0, -1].item())
    expected = fb.generate(model, ids, 6, attention_mask=mask, pad_token_id=0)
    configure(model, **settings)
    assert torch.equal(fb.generate(model, ids, 6, attention_mask=mask, pad_token_id=0), expected)
    assert not read_settings(model).processor or "typical_p" in settings

    options = {"attention_mask": mask, "cache": fb.KVCache(model.config, "fp32")}
    fb.generate(model, ids[:, :-2], 1, **options | {"attention_mask": mask[:, :-2]})
    assert torch.equal(fb.generate(model, ids, 6, pad_token_id=0, **options), expected)
    assert len(fb.generate(model, ids, 3, True, attention_mask=mask)) == len(ids)


@pytest.mark.parametrize("settings", FOLLOWED, ids=lambda settings: "+".join(settings))
def test_settings_that_are_followed(model, settings):
    ids, mask = padded_prompts()
    configure(model, eos_token_id=fb.generate(model, ids, 2, attention_mask=mask)[1, -1].item())
    plain = fb.generate(model, ids, 10, attention_mask=mask)
    configure(model, **settings)
    written = fb.generate(model, ids, 10, attention_mask=mask)
    assert torch.equal(written, in_transformers(model, ids, mask))
    assert not torch.equal(written, plain)
    with fb.Engine(model, byte_tokenizer()) as engine:
        job = engine.submit(ids[1].tolist(), 10).result()
    assert job.ids == written[1, 8 : 8 + len(job.ids)].tolist()


def test_values_that_only_transformers_refuses(model):
    configure(model, repetition_penalty=2.0)
    expected = fb.generate(model, token_ids(1, 4), 6)
    configure(model, repetition_penalty=2, bad_words_ids=[], sequence_bias=[])
    assert torch.equal(fb.generate(model, token_ids(1, 4), 6), expected)


def test_padding_is_no_repetition():
    model, ids = quantized(), token_ids(1, 4)
    configure(model, repetition_penalty=5.0)
    alone = fb.generate(model, ids, 4)
    padded = torch.cat([alone[:, 4:5], ids], 1)
    assert torch.equal(fb.generate(model, padded, 4, attention_mask=[0, 1, 1, 1, 1])[:, 1:], alone)


def test_the_recipes_cache_comes_before_the_settings():
    model, ids = quantized("gpt2", fb.Recipe("int8", kv_cache="int2")), token_ids(2, 9)
    expected = fb.generate(model, ids, 12)
    configure(model, cache_implementation="static")
    assert torch.equal(fb.generate(model, ids, 12), expected)


@pytest.mark.parametrize("ends", [257, None])
def test_stop_strings_equal_transformers(model, tiny_folder, ends):
    (ids, mask), tokenizer = padded_prompts(), byte_tokenizer()
    configure(model, eos_token_id=ends)
    plain = fb.generate(model, ids, 10, attention_mask=mask)
    rows = ([tokenizer.decode(token) for token in row[8:]] for row in plain)
    letters = [[letter for letter in row if letter.isascii()] for row in rows]
    model.name_or_path = str(tiny_folder)
    for strings in [row[-1] for row in letters if row], next(filter(None, letters))[0]:
        configure(model, stop_strings=strings)
        written = fb.generate(model, ids, 10, attention_mask=mask)
        expected = in_transformers(model, ids, mask, tokenizer=tokenizer, eos_token_id=ends or 999)
        assert torch.equal(written, expected)
    assert not torch.equal(written, plain)


def test_stop_strings_without_a_tokenizer(model, tmp_path):
    configure(model, stop_strings=["a"])
    for model.name_or_path, cause in ("", "is empty"), (str(tmp_path), "has none"):
        with pytest.raises(ValueError, match=f"stop_strings need its tokenizer, but .* {cause}"):
            fb.generate(model, [1, 2], 4)
    with fb.Engine(model, byte_tokenizer()) as engine:
        assert engine.submit([1, 2], 4).result().ids


def test_calibration_text_ignores_the_settings():
    model, tokenizer = tiny_model("gpt2"), byte_tokenizer()
    expected = self_calibration_batches(FloatModel(model), tokenizer, RunContext(), 24)
    configure(model, stop_strings=[*"etaoin"], max_time=0.0, num_beams=2, suppress_tokens=[1, 2])
    assert torch.equal(
        *map(
            torch.cat,
            (self_calibration_batches(FloatModel(model), tokenizer, RunContext(), 24), expected),
        )
    )


def test_the_commands_stop_at_the_strings(run, quantize, tiny_folder, tmp_path):
    def text(source, *options):
        status, out, err = run("generate", source, "Hi", "--max-new-tokens", 40, "--json", *options)
        assert status == 0, err
        return json.loads(out)["text"]

    folder = shutil.copytree(tiny_folder, tmp_path / "source")
    settings = {"no_repeat_ngram_size": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    whole = text(folder)
    end = next(i for i in range(4, len(whole)) if whole[i - 2 : i].isascii())
    settings["stop_strings"] = ["never written", whole[end - 2 : end]]
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert text(folder) == whole[: end - 2]

    quantize("--method", "nearest", source=folder)
    assert fb.generate(fb.load_model("out"), [1, 2], 3).shape[1] > 2
    status, _, err = run(
        "compare", folder, "int8", "out", "--method", "nearest", "--max-tokens", 64
    )
    assert status == 0, err
