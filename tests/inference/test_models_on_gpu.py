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
from fewbits.inference.runners import graph_runner
from fewbits.tensors.core.weights import arithmetic_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
ON_GPU = "--device", "cuda"


@pytest.mark.parametrize("name", [name for name in CAUSAL if name != "longrope"])
def test_the_engine_gives_transformers_logits(name):
    if not graph_runner(model := build(name)):  # tests/inference/test_graphs.py would fail.
        pytest.skip("a CPU has no graph either with this release of transformers")
    expected = [logits(unfused(model), torch.tensor([text]))[0] for text in TEXTS]
    for ours, theirs in zip(in_passes(model.cuda()), expected, strict=True):
        torch.testing.assert_close(ours, theirs[: len(ours)], rtol=1e-3, atol=1e-3)
    # Other kernels take 16 bits. A token that rounding sends to another expert can double the
    # error of all later ones.
    ours = in_passes(model.half())[1]
    theirs = logits(unfused(model), torch.tensor([TEXTS[1][: len(ours)]]).cuda())[0].cpu()
    errors = [(x - expected[1][: len(ours)]).norm(dim=1).median() for x in (ours, theirs)]
    assert errors[0] < 4 * errors[1]


@pytest.mark.parametrize(("format", "table"), [("iq4", "q6_k"), ("tcq4", "tcq5:residual=1/4")])
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_prompt_can_be_cut_anywhere(name, format, table):
    sizes = {"hidden_size": 512, "intermediate_size": 1024}
    model = build(name, fb.Recipe(format, table, None), **sizes).to("cuda", torch.bfloat16)
    assert graph_runner(model).alignment == 1
    whole, cut = (
        [(3, 200, 97), (9, 9, 9)],
        [(1, 7, 90), (2, 133, 0), (0, 60, 7), *[(3, 1, 1), (0, 2, 2)] * 3],
    )
    assert all(map(torch.equal, in_passes(model, whole), in_passes(model, cut)))


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-4), (torch.float16, 0.01)])
def test_a_residual_is_added_in_the_engine(dtype, most):
    model = build("llama", fb.Recipe("tcq2:residual=1/2", "tcq2:residual=1/4", None))
    expected = torch.cat(in_passes(model))
    assert relative_error(torch.cat(in_passes(model.to("cuda", dtype))), expected) < most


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
     "--to=compressed-tensors", "--embeddings=tcq3:residual=1/4",
     "--weights=int3 --method=autoround", "--weights=tcq2 --distill"],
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


def test_each_kind_of_device_chooses_its_own_arithmetic(tmp_path):
    def loaded(name, device, **options):
        model = fb.load_model(tmp_path / name, device, **options)
        return model.dtype, arithmetic_of(model.model.layers[0].mlp.up_proj.weight).compute

    on_cpu, on_gpu = (torch.float32, fb.Format("int8:g32:fold")), (torch.bfloat16, None)
    for device in "cpu", "cuda":
        fb.save_model(fb.quantize_model(tiny_model().to(device), "int4"), tmp_path / device)
        assert (loaded(device, "cpu"), loaded(device, "cuda")) == (on_cpu, on_gpu)
    assert loaded("cpu", "cuda", compute="int8:g32:fold") == on_cpu
    named = fb.quantize_model(tiny_model(), fb.Recipe("int4", compute="int8:token"))
    fb.save_model(named, tmp_path / "named")
    assert loaded("named", "cuda") == (torch.float32, fb.Format("int8:token"))


def test_a_gguf_file_runs_in_16_bits(quantize):
    quantize("--to=gguf", "--weights=int4", "--method=nearest", output="a.gguf")
    on_cpu, on_gpu, ids = fb.load_model("a.gguf"), fb.load_model("a.gguf", "cuda"), token_ids(1, 9)
    assert (on_gpu.dtype, graph_runner(on_gpu).alignment) == (torch.bfloat16, 1)
    assert relative_error(logits(on_gpu, ids.cuda()).cpu(), logits(on_cpu, ids)) < 0.05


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
