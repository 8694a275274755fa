"""Whole models and the commands on a GPU, against the same on the CPU or in transformers."""

import json

import peft
import pytest
import torch
from architectures import ENCODERS, EXACT, encoder, quantized, unfused
from support import relative_error
from test_graphs import CAUSAL, TEXTS, assert_rows_are_independent, build, in_passes
from tiny import byte_tokenizer, logits, save_tiny_model, tiny_model, token_ids
from vision_models import KINDS, asked, picture, tiny_vlm

import fewbits as fb

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
ON_GPU = "--device", "cuda"


@pytest.mark.parametrize("name", [name for name in CAUSAL if name != "longrope"])
def test_the_engine_gives_transformers_logits(name):
    model = build(name)
    expected = [logits(unfused(model), torch.tensor([text]))[0] for text in TEXTS]
    for ours, theirs in zip(in_passes(model.cuda()), expected, strict=True):
        torch.testing.assert_close(ours, theirs[: len(ours)], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "mixtral", "gemma3", "qwen3_next"])
def test_a_row_does_not_depend_on_the_pass(name, dtype):
    assert_rows_are_independent(build(name, fb.Recipe("iq4", compute=None)).to("cuda", dtype))


@pytest.mark.parametrize("cache", ["fp16", "int8", "int4", "fp8"])
def test_a_narrow_cache_gives_the_cpus_logits(cache):
    model = build("gemma3", fb.Recipe("int8", compute=None, kv_cache=cache))
    expected, wide = (torch.cat(in_passes(each)) for each in (model, build("gemma3")))
    error = relative_error(torch.cat(in_passes(model.cuda())), expected)
    assert error < relative_error(wide, expected) / 3


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_generation_gives_the_cpus_tokens(draft):
    model, ids = quantized(), token_ids(1, 6).repeat(1, 3)
    expected = fb.generate(model, ids, max_new_tokens=40, draft=None)
    ours = fb.generate(model.cuda(), ids.cuda(), max_new_tokens=40, draft=draft)
    assert ours.is_cuda
    assert torch.equal(ours.cpu(), expected)
    assert torch.equal(model.generate(ids.cuda(), max_new_tokens=40).cpu(), expected)


def test_an_engine_gives_the_cpus_replies():
    def replies(model):
        with fb.Engine(model, byte_tokenizer()) as engine:
            jobs = [engine.submit("Hello " * count, 3 * count) for count in range(1, 9)]
            return [job.result().ids for job in jobs]

    model = quantized()
    assert replies(model) == replies(model.cuda())


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gives_the_cpus_results(name):
    model, inputs = encoder(name)
    with torch.no_grad():
        expected = unfused(model)(**inputs)[0]
        ours = model.cuda()(**{name: x.cuda() for name, x in inputs.items()})[0]
    assert relative_error(ours.cpu(), expected) < 2e-3  # cuDNN convolves in tf32.


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_about_an_image_is_the_cpus(kind):
    model, processor = tiny_vlm(kind)
    model, inputs = fb.quantize_model(model, EXACT, "nearest"), asked(processor, picture())
    expected = fb.generate(model, **inputs, max_new_tokens=4)
    ours = fb.generate(model.cuda(), **inputs.to("cuda"), max_new_tokens=4)
    assert torch.equal(ours.cpu(), expected)


@pytest.mark.parametrize(
    "options",
    ["", "--effort=quick", "--bits=4", "--weights=tcq3", "--weights=q4_k --distill",
     "--weights=fp8 --compute=fp8:token --kv-cache=fp8", "--weights=int4 --stream",
     "--to=compressed-tensors"],
)  # fmt: skip
def test_quantizing_loses_what_it_does_on_the_cpu(quantize, run, options):
    on_cpu = quantize(*options.split(), "--json", output="cpu")
    on_gpu = quantize(*options.split(), "--json", *ON_GPU, output="gpu")
    assert on_gpu["kl"] < 1.5 * on_cpu["kl"] + 1e-3
    for folder in "cpu", "gpu":
        for device in "cpu", "cuda":
            status, out, err = run("generate", folder, "Hi", "--max-new-tokens=4", "--json",
                                   f"--device={device}")  # fmt: skip
            assert status == 0, err
            assert json.loads(out)["tokens"]


def test_experts_are_quantized(quantize, tmp_path):
    save_tiny_model(source := tmp_path / "experts", "mixtral")
    assert quantize("--json", *ON_GPU, source=source)["kl"] < 0.1


def test_formats_are_compared(run, tiny_folder, short_timings):
    short = "--max-tokens=200", "--calibration-tokens=256"
    status, out, err = run("compare", tiny_folder, "nf4", "int8", "--html=a.html", *short, *ON_GPU)
    assert status == 0, err
    assert "nf4" in out


@pytest.mark.parametrize("has_adapters", [False, True])
def test_training_lowers_the_loss(has_adapters):
    model, ids, losses = tiny_model().cuda(), token_ids(2, 16).cuda(), []
    if has_adapters:
        lora = peft.LoraConfig(target_modules="all-linear")
        model = peft.get_peft_model(fb.quantize_model(model, "nf4"), lora)
    else:
        fb.training.prepare(model, compute="fp8", gradients="int8", weights="int8")
    optimizer = fb.training.AdamW(model.parameters(), lr=0.01)
    for _ in range(10):
        optimizer.zero_grad()
        losses.append((loss := model(ids, labels=ids).loss).item())
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5
