"""Quality on a pretrained model, which is downloaded on the first run."""

import copy

import pytest
import transformers

import fewbits as fb
from fewbits.checkpoints.sources import check_source

pytestmark = pytest.mark.exhaustive

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_int4_search_keeps_its_size_and_quality(test_data, tmp_path):
    try:
        check_source(MODEL)
    except FileNotFoundError as error:
        pytest.skip(str(error))
    text = (test_data / "wikitext-2/test.txt").read_text(encoding="utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids[:4096]
    original = fb.load_model(MODEL)
    fb.save_model(fb.quantize_model(copy.deepcopy(original), "int4:g32", "search"), tmp_path)
    report = fb.evaluate(fb.load_model(tmp_path), original, ids)
    assert (tmp_path / "model.safetensors").stat().st_size <= 91e6
    assert report.reference_perplexity == pytest.approx(21.19, abs=0.01)
    assert report.kl <= 0.21
