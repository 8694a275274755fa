import json

import peft
import pytest
import torch
from tiny import tiny_model, token_ids
from torch.utils.flop_counter import FlopCounterMode

import fewbits as fb


@pytest.fixture
def estimate(run):
    def estimate(model, *options):
        """From a folder that has only the config."""
        model.config.save_pretrained("config")
        status, out, err = run("estimate", "config", "--json", *options)
        assert status == 0, err
        document, roles = json.loads(out), {}
        for share in document["roles"]:
            roles[share["role"]] = roles.get(share["role"], 0) + share["bytes"]
        return document, roles

    return estimate


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        ("llama", {"weights": "iq4"}),
        ("llama", {"weights": "nvfp4", "kv_cache": "int4"}),
        ("llama", {"weights": "fp8:32x32", "activations": "bf16"}),
        ("mistral", {"weights": "none", "embeddings": "none"}),
        ("qwen2", {"weights": "int3:g64:asym", "kv_cache": "fp8"}),
        ("gpt2", {"weights": "nf4"}),
        ("mixtral", {"weights": "int8", "kv_cache": "int8"}),
    ],
)
def test_weights_and_cache_are_those_of_a_real_run(estimate, kind, types):
    model = tiny_model(kind)
    options = [
        word for name, value in types.items() for word in (f"--{name.replace('_', '-')}", value)
    ]
    _, roles = estimate(model, "--context", 100, "--batch", 3, *options)
    fb.quantize_model(model, fb.Recipe(**types))
    with torch.no_grad():
        cache = model(token_ids(3, 100)).cache
    parts = (getattr(layer, "stored", None) or (layer.keys, layer.values) for layer in cache.layers)
    assert roles.pop("KV cache") == sum(part.nbytes for layer in parts for part in layer)
    assert roles.pop("activations") > 0
    assert sum(roles.values()) == sum(parameter.nbytes for parameter in model.parameters())


def test_a_saved_model_has_its_own_recipe(estimate):
    plain, _ = estimate(tiny_model(), "--weights", "int3", "--kv-cache", "int8")
    assert estimate(fb.quantize_model(tiny_model(), fb.Recipe("int3", kv_cache="int8")))[0] == plain


@pytest.mark.parametrize("rank", [None, 4])
def test_training_holds_what_adamw_does(estimate, rank):
    model = tiny_model()
    document, roles = estimate(model, "--context", 64, *(["--lora", rank] if rank else ["--train"]))
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
        model.enable_input_require_grads()
    model.set_attn_implementation("eager")
    trained, ids = [p for p in model.parameters() if p.requires_grad], token_ids(1, 64)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    optimizer = torch.optim.AdamW(trained)
    optimizer.step()
    moments = (
        state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")
    )
    assert roles["adapters" if rank else "master weights"] == sum(p.nbytes for p in trained)
    assert roles["gradients"] == sum(p.grad.nbytes for p in trained)
    assert roles["optimizer state"] == sum(moment.nbytes for moment in moments)
    assert document["flops_per_token"] == pytest.approx(counter.get_total_flops() / 64, rel=0.001)


def test_the_longest_context_fits_and_no_longer_one(estimate, run):
    model = tiny_model(max_position_embeddings=100_000)
    longest = estimate(model, "--memory", "5MB")[0]["longest_context"]
    fits, exceeds = (estimate(model, "--context", n)[0]["bytes"] for n in (longest, longest + 1))
    assert fits <= 5e6 < exceeds
    assert "not even one token fits" in run("estimate", "config", "--memory", "1kB")[1]
    assert (
        "all that the model takes"
        in run("estimate", "config", "--memory", "1TB", "--device", "cuda")[1]
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--context 1000", "lower --context"),
        ("--memory lots", "not a size"),
        ("--train --weights int4", "add --lora"),
        ("--optimizer-state int8", "add --train"),
        ("--lora 8 --kv-cache int8", "no KV cache"),
        ("--device abacus", "try cpu or cuda"),
    ],
)
def test_a_mistake_is_one_line(run, tiny_folder, options, cause):
    status, _, err = run("estimate", tiny_folder, *options.split())
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err
