import copy
import gc
import math
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import relative_error
from tiny import logits, other_model, tiny_model, token_ids
from torch import nn
from torch.profiler import profile

import fewbits as fb
from fewbits.execution.run_context import RunContext
from fewbits.quantization.api import quantize_in_place
from fewbits.training import AdamW, prepare, range_report

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*emulated exactly", "ignore:.*not to be scaled", "ignore:fan_in_fan_out"
)


def gradients(model, ids=None):
    ids = token_ids(4, 32) if ids is None else ids
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def through(layer, x, incoming):
    """Returns the output, and the gradients of the input, the weight and the bias."""
    x = x.clone().requires_grad_()
    out = layer(x)
    return out, *torch.autograd.grad(out, (x, layer.weight, layer.bias), incoming)


def by_rows(x, dtype):
    scale = x.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
    return (x / scale).to(dtype).float() * scale


def test_fp8_takes_e4m3_forward_and_e5m2_gradients_scaled_along_each_sum():
    layer, x, g = nn.Linear(48, 20), torch.randn(9, 48) * 1e4, torch.randn(9, 20) * 1e-9
    w, narrow, wide = layer.weight.detach(), torch.float8_e4m3fn, torch.float8_e5m2
    expected = (
        by_rows(x, narrow) @ by_rows(w, narrow).T + layer.bias,
        by_rows(g, wide) @ by_rows(w.T, narrow).T,
        by_rows(g.T, wide) @ by_rows(x.T, narrow).T,
        g.sum(0),
    )
    with pytest.warns(UserWarning, match="emulated exactly"):
        prepare(layer, compute="fp8")
    for ours, theirs in zip(through(layer, x, g), expected, strict=True):
        assert relative_error(ours.detach(), theirs.detach()) < 1e-6


def test_tf32_rounds_every_operand():
    def tf32(x):
        bits = x.detach().contiguous().view(torch.int32)
        return (bits + 0xFFF + (bits >> 13 & 1) & -0x2000).view(torch.float32)

    layer, x, g = prepare(nn.Linear(48, 20), compute="tf32"), torch.randn(9, 48), torch.randn(9, 20)
    x_, w_, g_ = map(tf32, (x, layer.weight, g))
    expected = x_ @ w_.T + layer.bias, g_ @ w_, g_.T @ x_, g.sum(0)
    torch.testing.assert_close(through(layer, x, g), expected, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("has_hardware", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_equal_torchs_autocast(dtype, has_hardware, monkeypatch):
    for module in "tensors.products.routes", "training.products":
        monkeypatch.setattr(f"fewbits.{module}.multiplies_in", lambda *_: has_hardware)
    layer, x, g = nn.Linear(48, 20), torch.randn(3, 3, 48), torch.randn(3, 3, 20)
    with torch.autocast("cpu", dtype):
        expected = through(layer, x, g.to(dtype))
    for ours, theirs in zip(through(prepare(layer, compute=dtype), x, g), expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours == theirs).float().mean() > 0.94  # sums in another order can round otherwise
        torch.testing.assert_close(ours.to(dtype), theirs.to(dtype))


def test_parameters_become_float32_master_weights():
    model = prepare(tiny_model().bfloat16(), compute="bf16")
    assert {p.dtype for p in model.parameters()} == {gradients(model).dtype} == {torch.float32}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert prepare(tiny_model().bfloat16(), saved_activations="int8").dtype == torch.bfloat16


def test_float16_needs_loss_scaling_and_says_so():
    layer, x = prepare(nn.Linear(8, 8), compute="fp16"), torch.ones(2, 8)
    with pytest.warns(UserWarning, match="GradScaler"):
        (layer(x).sum() * 1e-8).backward()
    assert not layer.weight.grad.any()
    optimizer, scaler = AdamW(layer.parameters()), torch.amp.GradScaler("cpu")
    scaler.scale(layer(x).sum() * 1e-8).backward()
    scaler.step(optimizer)
    scaler.update()
    torch.testing.assert_close(layer.weight.grad, torch.full((8, 8), 2e-8), rtol=1e-3, atol=0)
    before = layer.weight.detach().clone()
    scaler.scale(layer(x).sum()).backward()  # this scaled loss overflows
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), layer.weight.equal(before)) == (2**15, True)


def test_gradients_are_rounded_where_they_enter_and_where_they_end():
    layer, x, g = nn.Linear(48, 20), torch.randn(9, 48), torch.randn(9, 20)
    out, to_x, to_w, to_bias = through(prepare(layer, gradients="e5m2:none"), x, g)
    narrow = g.to(torch.float8_e5m2).float()
    torch.testing.assert_close(
        (out, to_x), (F.linear(x, *layer.parameters()), narrow @ layer.weight)
    )
    assert torch.equal(to_w, (narrow.T @ x).to(torch.float8_e5m2).float())
    assert torch.equal(to_bias, g.sum(0).to(torch.float8_e5m2).float())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    ("types", "limit"),
    [({"compute": "tf32"}, 0.005), ({"compute": "bf16"}, 0.15), ({"compute": "fp8"}, 0.4),
     ({"compute": "mxfp8"}, 0.4), ({"compute": "int8:g32"}, 0.15), ({"gradients": "bf16"}, 0.01),
     ({"saved_activations": "int8"}, 0.04), ({"saved_activations": "bf16"}, 0.02),
     ({"weights": "int8", "compute": "bf16", "gradients": "int8", "saved_activations": "fp8"},
      0.3)],
    ids=str,
)  # fmt: skip
def test_a_model_gets_nearly_its_float32_gradients(kind, types, limit):
    model = tiny_model(kind, num_local_experts=2)  # all are chosen, so rounding changes no route
    expected = gradients(model)
    prepare(model, **types)
    assert 0 < relative_error(gradients(model), expected) < limit
    assert relative_error(gradients(prepare(model)), expected) < 1e-5


def test_compute_reaches_each_expert():
    experts = prepare(tiny_model("mixtral"), compute="fp4:g32").model.layers[0].mlp.experts
    inputs = torch.randn(5, 64), torch.tensor([[0, 1]] * 5), torch.ones(5, 2)
    plain = tiny_model("mixtral").model.layers[0].mlp.experts
    assert relative_error(experts(*inputs).detach(), plain(*inputs).detach()) > 0.05


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_recomputes_in_the_same_types():
    model = prepare(tiny_model().train(), compute="fp8", weights="int4")
    expected = gradients(model)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model), expected)


def test_a_prepared_model_is_copied_and_pickled():
    model = prepare(tiny_model(num_hidden_layers=1), compute="fp8", weights="int4")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(gradients(twin), gradients(model))
        twin.model.layers[0].mlp.up_proj.weight.data.zero_()
        assert not torch.equal(logits(twin), logits(model))
    assert model.state_dict().keys() == tiny_model(num_hidden_layers=1).state_dict().keys()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize(
    "types",
    [
        {"weights": "int4"},
        {"compute": "bf16"},
        {"compute": "fp8"},
        {"gradients": "e5m2"},
        {"saved_activations": "int8"},
        {"weights": fb.Recipe("nf4", compute="int8"), "saved_activations": "fp8"},
    ],
    ids=str,
)
def test_a_compiled_model_gives_the_eager_results(types):
    torch.compiler.reset()
    model = prepare(nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 4)), **types)
    x, results = torch.randn(16, 64), []
    for run in model, torch.compile(model, backend="aot_eager"):
        out = run(x)
        results.append((out, torch.autograd.grad(out.square().sum(), [*model.parameters()])))
    torch.testing.assert_close(*results)


def test_an_interrupt_leaves_the_parameters_in_place(monkeypatch):
    layer = prepare(nn.Linear(32, 4), weights="int4", compute="fp8")
    weight = layer.weight

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(nn.Linear, "forward", interrupt)
    with pytest.raises(KeyboardInterrupt):
        layer(torch.ones(32))
    assert layer.weight is weight


def held_by_graph(model):
    ids = token_ids(8, 64)
    with profile(profile_memory=True) as run:
        loss = model(ids, labels=ids, use_cache=False).loss
        gc.collect()
    assert loss.requires_grad
    return sum(event.self_cpu_memory_usage for event in run.events())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_saved_activations_are_really_packed(kind):
    wide = held_by_graph(tiny_model(kind).train())
    narrow = held_by_graph(prepare(tiny_model(kind).train(), saved_activations="int8"))
    assert 0.2 < narrow / wide < 0.35


def test_saving_keeps_outputs_weights_and_what_is_not_finite():
    plain, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(32, 64)
    packing = prepare(copy.deepcopy(plain), saved_activations="int4")
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    outputs = [model(each) for model, each in zip((plain, packing), inputs, strict=True)]
    sum(out.sum() for out in outputs).backward()
    assert torch.equal(*outputs)
    assert torch.equal(*(each.grad for each in inputs))
    x[0, 0] = math.nan
    packing(x).sum().backward()
    assert packing[1].weight.grad.isnan().all()


def test_saving_still_notices_a_weight_that_changed():
    layer = prepare(nn.Linear(64, 64), saved_activations="int8")
    loss = layer(torch.randn(4, 64, requires_grad=True)).sum()
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    "weights",
    ["int4", "nvfp4", fb.Recipe("int3", compute="int8", overrides={"*.1.*": "nf4"})],
    ids=str,
)
def test_training_for_a_format_gives_that_model(kind, weights, tmp_path):
    model = prepare(tiny_model(kind), weights=weights)
    optimizer, start = AdamW(model.parameters(), lr=3e-3), gradients(model).norm()
    for _ in range(3):
        gradients(model)
        optimizer.step()
    assert gradients(model).norm() != start
    expected, unfused = logits(model), copy.deepcopy(model)
    quantize_in_place(unfused, None, None, None, RunContext())
    assert relative_error(logits(unfused), expected) < 1e-5
    fb.save_model(fb.quantize_model(model), tmp_path / "trained")
    loaded = fb.load_model(tmp_path / "trained")
    assert isinstance(loaded.get_input_embeddings().weight, fb.Tensor)
    for name, weight in loaded.named_parameters():
        assert torch.equal(weight.float(), unfused.get_parameter(name).float()), name
    # Fused steps may round an activation to the neighbouring int8 code, which later layers spread.
    expected = expected if isinstance(weights, str) else logits(model)
    assert relative_error(logits(loaded), expected) < 1e-5


@pytest.mark.parametrize("cache", ["auto", "int8:token"])
def test_a_trained_model_rounds_its_keys_only_if_its_recipe_names_a_format(cache):
    recipe = fb.Recipe("int4", compute="int8", kv_cache=cache)
    model = fb.quantize_model(prepare(tiny_model(), weights=recipe))
    with torch.no_grad():
        cached, plain = (model(token_ids(2, 24), use_cache=x).logits for x in (True, False))
    assert (relative_error(cached, plain) < 1e-5) == (cache == "auto")


def test_training_for_a_format_covers_convolutions_and_torchs_attention():
    vision, inputs = other_model("ViTForImageClassification")
    expected = prepare(vision, weights="int3")(**inputs).logits
    torch.testing.assert_close(fb.quantize_model(vision, "int3")(**inputs).logits, expected)
    encoder, x = (
        nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(),
        torch.randn(2, 5, 32),
    )
    with torch.no_grad():
        expected = prepare(encoder, weights="int3")(x)
        torch.testing.assert_close(fb.quantize_model(encoder)(x), expected)


def test_training_for_a_format_lowers_its_loss():
    teacher, x = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4)), torch.randn(256, 32)
    student, wanted = prepare(copy.deepcopy(teacher), weights="int3"), teacher(x).detach()
    optimizer, before = AdamW(student.parameters()), F.mse_loss(student(x), wanted)
    for _ in range(100):
        F.mse_loss(student(x), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert F.mse_loss(fb.quantize_model(student)(x), wanted) < 0.7 * before


def test_quantizing_otherwise_than_trained_warns_and_a_failure_changes_nothing():
    model = prepare(tiny_model(), weights="int4")
    expected = logits(model)
    with pytest.raises(ValueError, match="method"):
        fb.quantize_model(model, method="best")
    assert torch.equal(logits(model), expected)
    with pytest.warns(UserWarning, match="trained for"):
        fb.quantize_model(model, "int8")


@pytest.mark.parametrize(
    ("types", "message"),
    [({"compute": "int9"}, "compute: "), ({"gradients": "uint4"}, "gradients: "),
     ({"saved_activations": "fp32"}, "saves no memory"),
     ({"weights": fb.Recipe(overrides={"*.nope": "int8"})}, "matches no module"),
     ({"weights": fb.Recipe(compute="int8"), "compute": "bf16"}, "recipe's compute")],
)  # fmt: skip
def test_mistakes_are_named(types, message):
    with pytest.raises(ValueError, match=message):
        prepare(tiny_model(), **types)


def test_layers_that_compute_does_not_reach_are_named():
    with pytest.warns(UserWarning, match="depthwise convolution layers still multiply as torch"):
        prepare(nn.Conv2d(2, 2, 1, groups=2), compute="fp8")


def adapted(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("format", ["nf4:g64:dq", "int4:g32:asym", "fp8", "mxfp4"])
def test_adapters_get_the_gradients_of_the_decoded_model(kind, format):
    packed = fb.quantize_model(tiny_model(kind), fb.Recipe(format, compute=None))
    decoded = copy.deepcopy(packed).dequantize()
    assert relative_error(gradients(adapted(packed)), gradients(adapted(decoded))) < 1e-5


@pytest.mark.parametrize("compute", [None, "int8", "bf16"])
def test_the_backward_pass_keeps_only_the_packed_weight(compute):
    layer = fb.quantize_model(nn.Linear(256, 512, False), fb.Recipe("iq4", compute=compute))
    x, g, saved = torch.randn(3, 256, requires_grad=True), torch.randn(3, 512), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = layer(x)
    assert [type(each) for each in saved] == [fb.Tensor]
    with profile(profile_memory=True) as run:
        out.backward(g)
    assert max(event.self_cpu_memory_usage for event in run.events()) < layer.weight.numel()
    w = layer.weight.dequantize()
    assert relative_error(x.grad, g @ (w.bfloat16().float() if compute == "bf16" else w)) < 1e-6


@pytest.mark.parametrize("compute", ["bf16", "fp8"])
def test_adapters_train_under_prepare(compute):
    model = adapted(fb.quantize_model(tiny_model(), fb.Recipe("nf4", compute=None)))
    expected = gradients(model)
    prepare(model, compute=compute, saved_activations="int8")
    assert 1e-3 < relative_error(gradients(model), expected) < 0.4
    assert isinstance(model.get_input_embeddings().weight, fb.Tensor)


def test_adapters_save_load_and_merge(tmp_path):
    fb.save_model(fb.quantize_model(tiny_model(), fb.Recipe("int8", compute=None)), tmp_path / "b")
    model = adapted(fb.load_model(tmp_path / "b"))
    model.save_pretrained(tmp_path / "a")
    expected, base = logits(model), logits(fb.load_model(tmp_path / "b"))
    loaded = peft.PeftModel.from_pretrained(fb.load_model(tmp_path / "b"), tmp_path / "a")
    assert torch.equal(logits(loaded), expected)
    fb.save_model(loaded.merge_and_unload(), tmp_path / "m")
    merged = fb.load_model(tmp_path / "m")
    assert isinstance(merged.model.layers[0].mlp.up_proj.weight, fb.Tensor)
    assert relative_error(logits(merged), expected) < relative_error(base, expected) / 10
    decoded = peft.PeftModel.from_pretrained(
        fb.load_model(tmp_path / "b").dequantize(), tmp_path / "a"
    )
    assert relative_error(logits(decoded.merge_and_unload()), expected) < 1e-5


@pytest.mark.parametrize("is_qlora", [False, True])
def test_transformers_trainer_trains_and_resumes_exactly(is_qlora, tmp_path):
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in token_ids(8, 16)]

    def trained(checkpoint):
        model = adapted(fb.quantize_model(tiny_model(), "nf4")) if is_qlora else tiny_model()
        prepare(model, compute="fp8", saved_activations="int8")
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, per_device_train_batch_size=4, use_cpu=True,
            disable_tqdm=True,
        )  # fmt: skip
        optimizers = AdamW(model.parameters(), lr=0.01), None
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        before = model(token_ids(8, 16), labels=token_ids(8, 16)).loss
        trainer.train(checkpoint)
        assert model(token_ids(8, 16), labels=token_ids(8, 16)).loss < before
        return logits(model)

    assert torch.equal(trained(None), trained(str(tmp_path / "checkpoint-2")))


def test_the_range_report_counts_as_torchs_casts_do():
    layer, x = (
        nn.Linear(64, 64, bias=False),
        torch.randn(50, 64) * torch.logspace(-9, 5, 50)[:, None],
    )
    with range_report(layer, "fp16", "fp8", "fp8:token") as report:
        out = layer(x)
        out.backward(g := torch.randn(50, 64) * 1e-8)
    layer(x * math.inf).sum().backward()  # outside the block, so it is not recorded
    rows = {(row.role, row.format): row for row in report.rows}
    seen = torch.cat([x, out.detach()])
    half = rows["activations", "float16"]
    assert half.overflow == seen.half().isinf().double().mean() > 0
    assert half.underflow == (seen.half() == 0).double().mean() > 0
    assert half.largest == seen.abs().max()
    assert rows["gradients", "float16"].underflow == (g.half() == 0).double().mean() > 0.9
    assert rows["activations", "float8_e4m3fn:none"].overflow == (seen.abs() > 464).double().mean()
    assert rows["weight gradients", "float16"].largest == (g.T @ x).abs().max()
    assert [report.is_safe(f) for f in ("fp16", "fp8", "fp8:token")] == [False, False, True]
    assert "float16: not safe in 1 layer" in str(report)


def test_the_range_report_tells_what_loss_scaling_does():
    model, ids, verdicts = tiny_model(), token_ids(4, 32), []
    for scale in 1, 2**20, 2**50:
        with range_report(model, "fp16", loss_scale=scale) as report:
            (model(ids, labels=ids).loss * 1e-5).backward()
        verdicts.append(report.is_safe("fp16"))
    assert verdicts == [False, True, False]
    assert "loss scale of up to 2^3" in str(report)
    assert "model.layers.1.mlp.down_proj" in {row.layer for row in report.rows}
    with pytest.raises(ValueError, match="nothing has been recorded"):
        report.is_safe("bf16")
