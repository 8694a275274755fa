"""A model that has been through a file of the cache, against transformers and against itself."""

import numpy as np
import pytest
import torch
from architectures import DECODERS, HYBRIDS, quantized, unfused
from predicting import model_and_head, save_with_head
from tiny import byte_tokenizer, logits, token_ids

import fewbits as fb
from fewbits.inference.compiling import compile_model
from fewbits.inference.engine import engine_for
from fewbits.kernels.native import KERNELS, chosen_isa
from fewbits.runtime.cached.entries import Label
from fewbits.runtime.cached.folder import ModelCache
from fewbits.runtime.cached.model import NotCacheableError
from fewbits.runtime.draft_models import PredictionHead, SmallerModel
from fewbits.runtime.engine import Limits
from fewbits.runtime.program import Core
from fewbits.runtime.requests import Settings
from fewbits.runtime.timed_reply import reply

TOKENIZER, PROMPT, LIMITS = byte_tokenizer(), token_ids(40).tolist(), Limits(100, 1, 0, 10**8)
NAME, LABEL, CAUSAL = "0" * 16, Label("m", "", "stamp", False), DECODERS | HYBRIDS
USUAL = "longrope", "gemma4", "deepseek_v3", "granite4"


def build(name, recipe):
    return quantized(CAUSAL[name][0], recipe, **CAUSAL[name][1])


def from_file(model, folder, draft="none"):
    cache, kernels = ModelCache(folder, 10**9), KERNELS[chosen_isa()]
    cache.keep(NAME, LABEL, compile_model(model, TOKENIZER, draft), kernels)
    found = cache.find(NAME, LABEL, kernels).model
    return found.engine(Core(kernels, lambda: 1), TOKENIZER, draft, LIMITS)


def scores(engine):
    return reply(engine, PROMPT, Settings(6, min_new_tokens=6, logprobs=3)).job.scores


@pytest.mark.parametrize(
    "name",
    [x if x in USUAL else pytest.param(x, marks=pytest.mark.exhaustive) for x in CAUSAL],
)
def test_an_architecture_gives_transformers_probabilities(name, tmp_path):
    model = build(name, fb.Recipe("int8", "int8", compute=None, kv_cache="fp32"))
    found = scores(from_file(model, tmp_path))
    assert found == scores(engine_for(model, TOKENIZER, None, LIMITS))
    expected = logits(unfused(model), torch.tensor([PROMPT]))[0, -1].log_softmax(-1)
    assert found[0].logprob == pytest.approx(float(expected[found[0].token]), abs=2e-3)


@pytest.mark.parametrize(
    "recipe",
    [
        fb.Recipe("int4:g32:asym", None, kv_cache="int8"),
        fb.Recipe("tcq3", "nf4:g64:dq", kv_cache="fp8"),
        fb.Recipe("tcq4", "tcq4:residual=1/4"),
        fb.Recipe("nvfp4", "fp8", overrides={"*.v_proj": fb.codebook_dtype([-1, 0, 0.3, 1])}),
    ],
    ids=lambda recipe: str(recipe.weights),
)
def test_a_format_gives_the_same_bits(recipe, tmp_path):
    model = quantized("llama", recipe, intermediate_size=128)
    assert scores(from_file(model, tmp_path)) == scores(engine_for(model, TOKENIZER, None, LIMITS))


def test_a_tied_weight_is_stored_once_and_across_huge_pages(tmp_path):
    model = quantized("llama", fb.Recipe("int8", "int8"), vocab_size=70_000)
    assert scores(from_file(model, tmp_path)) == scores(engine_for(model, TOKENIZER, None, LIMITS))
    ((_, size, *_),) = ModelCache(tmp_path, 0).entries()
    assert 1 < size / model.lm_head.weight.nbytes < 1.1


def test_the_arrays_are_aligned_views_of_the_file(tmp_path):
    table = from_file(build("llama", fb.Recipe()), tmp_path).scheduler.runner.graph.body[0].table
    codes = table.tiled.tiles.planes[0][0]
    assert isinstance(codes, np.ndarray)
    assert not codes.flags.writeable
    assert codes.ctypes.data % 64 == 0


def test_a_prediction_head_and_a_smaller_model_draft(tmp_path):
    save_with_head(tmp_path / "model", *model_and_head("qwen3_5"))
    model = fb.quantize_model(fb.load_model(tmp_path / "model"), fb.Recipe("int8"))
    expected = scores(engine_for(model, TOKENIZER, None, LIMITS))
    for draft, kind in ("auto", PredictionHead), (build("llama", fb.Recipe()), SmallerModel):
        engine = from_file(model, tmp_path / kind.__name__, draft)
        assert isinstance(engine.scheduler._drafter._model, kind)
        assert scores(engine) == expected


def test_what_needs_torch_is_refused_with_its_reason():
    model = build("llama", fb.Recipe())
    model.generation_config.suppress_tokens = [3]
    with pytest.raises(NotCacheableError, match="logits processors"):
        compile_model(model, TOKENIZER, "auto")
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(NotCacheableError, match="runs in torch: a module has a hook"):
        compile_model(model, TOKENIZER, "auto")
