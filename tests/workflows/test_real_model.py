"""Quality on a pretrained model, which is downloaded on the first run."""

import copy

import pytest
import transformers

import fewbits as fb
from fewbits.checkpoints.sources import check_source
from fewbits.inference.adapter import describe_path

pytestmark = pytest.mark.exhaustive

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def available(name):
    try:
        check_source(name)
    except OSError as error:
        pytest.skip(str(error))
    return name


@pytest.mark.parametrize(
    ("tokens", "perplexity"), [(1024, 15.31), pytest.param(4096, 21.19, marks=pytest.mark.slow)]
)
def test_int4_search_keeps_its_size_and_quality(test_data, tmp_path, tokens, perplexity):
    available(MODEL)
    text = (test_data / "wikitext-2/test.txt").read_text(encoding="utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    original = fb.load_model(MODEL)
    fb.save_model(fb.quantize_model(copy.deepcopy(original), "int4:g32", "search"), tmp_path)
    report = fb.evaluate(fb.load_model(tmp_path), original, ids[:tokens])
    assert (tmp_path / "model.safetensors").stat().st_size <= 91e6
    assert report.reference_perplexity == pytest.approx(perplexity, abs=0.01)
    assert report.kl <= 0.21


@pytest.mark.filterwarnings("error:.*runs unfused")
def test_a_fused_t5_translates_as_the_original_does():
    name = available("google-t5/t5-small")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), fb.load_model(name)
    texts = [f"translate English to German: {text}" for text in ("Thank you.", "The house is old.")]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=8)
    fb.quantize_model(model, "int8:g32", "nearest")
    assert describe_path(model) == "fused blocks"
    assert model.generate(**inputs, max_new_tokens=8).equal(expected)
