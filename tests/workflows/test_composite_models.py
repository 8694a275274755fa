"""Vision-language models, whose text model has a config of its own."""

import json

import pytest
import torch
from tiny import byte_tokenizer, token_ids, vision_language_model

import fewbits as fb
from fewbits.execution import batches
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.inference.kv_cache import CACHE
from fewbits.quantization import sensitivity
from fewbits.quantization.self_calibration import _openings
from fewbits.quantization.statistics import Calibration
from fewbits.runtime import chat
from fewbits.runtime.text.chat_template import ChatTemplate

pytestmark = pytest.mark.filterwarnings("ignore:calibration never reached")
KINDS = ["gemma3", "llava"]


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    vision_language_model(request.param).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("folder", "options"),
    [("gemma3", ""), ("gemma3", "--size 150kB"), ("llava", "--stream --kv-cache int8")],
    indirect=["folder"],
)
def test_quantize_and_generate(run, quantize, folder, options):
    report = quantize("--json", "--calibration-tokens", 32, *options.split(), source=folder)
    assert 0 < report["kl"] < 0.5
    assert report["perplexity"] > 1
    for command in ("generate", "out", "Hi", "--max-new-tokens", 3), ("estimate", "out"):
        status, out, err = run(*command, "--json")
        assert status == 0, err
        assert json.loads(out)["path"] == report["path"]


@pytest.mark.parametrize("folder", KINDS, indirect=True)
def test_compare(run, folder):
    status, _, err = run("compare", folder, "int8", "--method", "nearest", "--max-tokens", 64)
    assert status == 0, err


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_equals_transformers(kind):
    recipe, ids = fb.Recipe("int8", kv_cache="int8"), token_ids(2, 20)
    model = fb.quantize_model(vision_language_model(kind), recipe, "nearest")
    assert torch.equal(fb.generate(model, ids, 5), model.generate(ids, max_new_tokens=5))
    assert isinstance(model(ids)[CACHE], fb.KVCache)
    model.config.text_config.use_cache = False
    assert CACHE not in model(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_no_cache_is_filled_unasked(kind):
    model = vision_language_model(kind)
    assert CACHE not in batches.run(model, token_ids(1, 4))


def test_batches_are_sized_by_the_text_models_vocabulary(monkeypatch):
    model, shapes = vision_language_model().requires_grad_(False), []
    model.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    monkeypatch.setattr(sensitivity, "_MOST_LOGITS", 16 * 258)
    calibration = Calibration(FloatModel(model), [*token_ids(4, 1, 8)], RunContext())
    sensitivity.measure_sensitivity(calibration, False)
    assert shapes == [(2, 8)] * 2


def test_ids_are_checked_against_the_text_models_vocabulary():
    model = vision_language_model()
    with pytest.raises(ValueError, match="from 0 to 257"):
        fb.evaluate(model, model, [1, 300])
    model.config.image_token_index = 300
    assert fb.evaluate(model, model, [1, 300]).kl == 0


def test_calibration_text_starts_from_a_mark_of_either_config():
    model = vision_language_model(bos_token_id=None, eos_token_id=[999, 7])
    assert _openings(model, None, 1, 9) == [[[7]]]
    model.config.bos_token_id = 9
    assert _openings(model, None, 1, 9) == [[[9]]]


def test_a_template_that_reads_only_parts_gets_the_prompt():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}USER: "
        "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}"
        "{% endfor %}.{% endfor %}"
    )
    assert tokenizer.decode(chat.prompt_ids(tokenizer, "Hi", None)) == "USER: Hi."
    assert ChatTemplate(tokenizer).text_around(1)[0] == "USER: "
