"""Calls outside `no_grad`: when they are fused, and their gradients against transformers' own."""

import copy

import peft
import pytest
import torch
from architectures import EXACT, encoder, quantized, unfused
from support import relative_error
from tiny import token_ids

import fewbits as fb
from fewbits.errors import InputError
from fewbits.inference.kv_cache import CACHE, cache_format_of

IDS = token_ids(2, 9)


def loss_of(model):
    return model(IDS, labels=IDS).loss


def gradients(model, loss):
    loss(model).backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same_gradients(model, loss=loss_of):
    other = unfused(model)
    ours, expected = gradients(model, loss), gradients(other, loss)
    assert expected
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


def test_a_loaded_model_is_fused_and_has_its_gradients(runs, tmp_path):
    fb.save_model(quantized(tie_word_embeddings=True), tmp_path)
    assert_same_gradients(fb.load_model(tmp_path))
    assert runs.call_count == 1


@pytest.mark.parametrize("name", ["roberta", "whisper", "t5"])
def test_gradients_pass_through_every_body(runs, name):
    model, inputs = encoder(name)
    inputs = {key: x[:2] for key, x in inputs.items()}
    assert_same_gradients(model, lambda each: each(**inputs).logits.square().mean())
    assert runs.call_count > 0


def test_the_gradient_is_that_of_the_models_own_cache_format(runs):
    model = quantized(recipe=fb.Recipe(EXACT.weights, compute=None, kv_cache="int4:g16"))
    other = unfused(model)
    ours, expected = (torch.cat([*gradients(x, loss_of).values()]) for x in (model, other))
    assert relative_error(ours, expected) < 0.01
    assert runs.call_count == 1


def test_float_embeddings_get_each_gradient_once(runs):
    def loss(model):
        weight = model.model.embed_tokens.weight
        weight.register_hook(lambda gradient: 2 * gradient)
        return model(inputs_embeds=weight[IDS], labels=IDS).loss + loss_of(model)

    assert_same_gradients(quantized(recipe=fb.Recipe(embeddings=None, compute=None)), loss)
    assert runs.call_count == 2


def test_a_gradient_can_be_differentiated():
    def penalty(model):
        weight = model.model.layers[0].input_layernorm.weight
        return torch.autograd.grad(loss_of(model), weight, create_graph=True)[0].norm()

    assert_same_gradients(quantized(attn_implementation="eager"), penalty)


def test_inputs_may_be_overwritten_before_the_backward_pass():
    def loss(model):
        result = model(ids := IDS.clone()).logits.square().mean()
        ids.zero_()
        return result

    assert_same_gradients(quantized(), loss)


def _hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: 2 * y)
    return model


def _with_lora(model):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


TRAINED = {
    "train": lambda model: model.train(),
    "lora in eval mode": _with_lora,
    "prepared": lambda model: fb.training.prepare(model, gradients="bf16"),
    "hooked": _hooked,
}


@pytest.mark.parametrize("name", TRAINED)
def test_a_model_that_is_being_trained_runs_unfused(runs, name):
    loss_of(model := quantized())
    assert_same_gradients(TRAINED[name](model))
    assert runs.call_count == 1


def test_an_input_that_asks_for_a_gradient_runs_unfused(runs):
    found = []
    for model in (first := quantized()), unfused(first):
        x = model.model.embed_tokens(IDS).requires_grad_()
        found += torch.autograd.grad(model(inputs_embeds=x, labels=IDS).loss, x)
    torch.testing.assert_close(*found)
    assert runs.call_count == 0


def test_a_cache_keeps_calls_fused_and_refuses_a_partial_gradient(runs):
    cache = (model := quantized())(IDS)[CACHE]
    for each in copy.deepcopy(cache), cache:
        loss = model(IDS, **{CACHE: each}).logits.sum()
        with pytest.raises(InputError, match=r"model\.train\(\)"):
            torch.autograd.grad(loss, model.model.norm.weight, allow_unused=True)
    assert runs.call_count == 3


@pytest.mark.parametrize("is_trained", [False, True])
def test_gradients_after_a_cache_that_lacks_none(is_trained):
    def loss(model):
        with torch.set_grad_enabled(is_trained):
            cache = model(IDS)[CACHE]
        return model(IDS, labels=IDS, **{CACHE: cache}).loss

    assert_same_gradients(quantized().train(is_trained), loss)


def test_adapters_get_gradients_through_the_default_cache():
    def in_two_calls(model):
        cache = model(IDS[:, :5])[CACHE]
        return model(IDS[:, 5:], **{CACHE: cache}).logits.square().mean()

    models = [quantized(recipe=fb.Recipe(kv_cache=format)) for format in ("auto", None)]
    assert cache_format_of(models[0]).is_automatic
    found = []
    for model in models:
        torch.manual_seed(0)
        found.append(gradients(_with_lora(model), in_two_calls))
    torch.testing.assert_close(*found)


def test_a_model_that_changes_before_the_backward_pass_is_an_error():
    loss = loss_of(model := quantized())
    model.model.layers[0].mlp.up_proj.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = loss_of(model)
    with pytest.raises(InputError, match="has changed"):
        _hooked(model) and loss.backward()
