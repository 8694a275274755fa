"""Distillation, and the efforts that choose it."""

import json

import pytest
import torch
from support import relative_error
from tiny import byte_tokenizer, logits, other_model, tiny_model, token_ids

import fewbits as fb
from fewbits.cli.render.terminal import in_words
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.modules.parameters import parameter_refs
from fewbits.quantization import distillation
from fewbits.quantization.self_calibration import _openings, self_calibration_batches
from fewbits.quantization.tunable import SeparableScales, tunable
from fewbits.tensors.core.weights import from_storage, storage_of

pytestmark = pytest.mark.filterwarnings("ignore:calibration never reached")


def of_narrow_values(kind):
    """As most real models are, whose norms must then stay 16 bits wide in the file."""
    model = tiny_model(kind)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    """A tiny model's few tokens then make enough steps to gain from."""
    monkeypatch.setattr(distillation, "step_tokens", lambda _: 128)


@pytest.mark.parametrize(
    "format",
    [
        "int4:g32",
        "int4:g32:asym",
        "int8:tensor",
        "e4m3:16x32",
        "q5_1",
        "q4_k",
        "q3_k",
        "tcq3",
        "tcq2:residual=1/4",
        "codebook[-1,-0.3,0,0.2,0.5,1]:g32",
        "order",
    ],
)
def test_each_variables_gradient_is_that_of_the_stored_values(format):
    layer = torch.nn.Linear(288, 40, bias=False)
    weight = fb.quantize(layer.weight.detach(), "uint4:g32:offset" if format == "order" else format)
    if format == "order":
        order = {"order": torch.randperm(288).int()}
        weight = from_storage(storage_of(weight).with_parts(order, None), torch.float32)
    (ref,) = parameter_refs(layer)
    ref.set(weight.to(fb.tiled))
    tuned, slope = tunable(*parameter_refs(layer)), torch.randn(40, 288)
    values, tolerance = tuned.differentiable(), {"abs": 1e-3}
    assert torch.equal(values, weight.dequantize())
    if isinstance(tuned, SeparableScales):  # Its columns' gradients pass through bfloat16.
        values, tolerance = tuned.forward(layer, None, torch.eye(288)).T, {"abs": 0.03}
        torch.testing.assert_close(values, weight.dequantize())
    values.backward(slope)
    for variable in tuned.variables:
        # Doubling is exact in every type, and the values are linear in each scale.
        chosen = torch.rand(variable.shape) < 0.5 if variable.numel() > 1 else torch.tensor(True)
        variable.data = (chosen * torch.tensor(2.0).log()).expand_as(variable)
        change = ((tuned.stored().dequantize() - values.detach()) * slope).sum()
        variable.data = torch.zeros_like(variable)
        assert change != 0
        assert float((variable.grad * chosen).sum()) == pytest.approx(float(change), **tolerance)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("llama", "int3:g32"),
        ("llama", "q2_k"),
        ("gpt2", "mxfp4"),
        ("mixtral", "tcq2"),
        ("llama", fb.Recipe("tcq2", "tcq2:residual=1/4")),
    ],
)
def test_it_lowers_the_kl_on_other_text_and_keeps_the_codes_and_the_size(kind, format, tmp_path):
    guide, ids = token_ids(80, 64).split([64, 16])
    plain = fb.quantize_model(of_narrow_values(kind), format, "nearest")
    tuned = fb.quantize_model(of_narrow_values(kind), format, "nearest", guide, True)
    original = of_narrow_values(kind)
    assert fb.evaluate(tuned, original, ids).kl < 0.99 * fb.evaluate(plain, original, ids).kl
    for ours, theirs in zip(tuned.parameters(), plain.parameters(), strict=True):
        assert (ours.requires_grad, ours.grad) == (theirs.requires_grad, None)
        assert not isinstance(ours, fb.Tensor) or torch.equal(ours.codes(), theirs.codes())
    for name, model in ("a", plain), ("b", tuned):
        fb.save_model(model, tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").stat().st_size for name in "ab"}) == 1
    assert torch.equal(logits(fb.load_model(tmp_path / "b")), logits(tuned))


def test_the_levels_of_a_users_codebook_are_tuned_as_one_and_saved(tmp_path):
    start, guide = fb.codebook_dtype([-1, -0.15, 0.15, 1]), token_ids(48, 64)
    tuned = fb.quantize_model(tiny_model(), fb.Recipe(start), "nearest", guide, True)
    (levels,) = {w.storage_dtype for n, w in tuned.named_parameters() if "proj" in n}
    assert levels.values[2] / levels.values[3] > 0.15 * 1.001
    fb.save_model(tuned, tmp_path / "model")
    assert torch.equal(logits(fb.load_model(tmp_path / "model")), logits(tuned))


def test_steps_that_do_harm_are_undone(monkeypatch):
    monkeypatch.setattr(distillation, "_RATE_PER_NOISE", 1.0)
    tuned = fb.quantize_model(tiny_model(), "int6:g32", "nearest", token_ids(16, 64), True)
    assert torch.equal(
        logits(tuned), logits(fb.quantize_model(tiny_model(), "int6:g32", "nearest"))
    )


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    monkeypatch.setattr(distillation, "_loss_gradient", lambda values, *_: values * torch.nan)
    model = tiny_model()
    with pytest.raises(ValueError, match="not finite"):
        fb.quantize_model(model, "int4:g32", "search", token_ids(8, 64), True)
    assert torch.equal(logits(model), logits(tiny_model()))


def test_a_model_without_logits_is_tuned_by_its_error():
    original, guide = other_model("BertModel")[0], token_ids(96, 64)
    plain = fb.quantize_model(other_model("BertModel")[0], fb.Recipe("int2", "int2"), "nearest")
    tuned = other_model("BertModel")[0]
    fb.quantize_model(tuned, fb.Recipe("int2", "int2"), "nearest", guide[:88], distill=True)
    before, after = (fb.evaluate(m, original, guide[88:]).output_error for m in (plain, tuned))
    assert after < 0.995 * before


def test_rounding_never_sees_the_held_out_batches():
    data = distillation.DistillationData.of([*torch.arange(100 * 512).view(100, 1, 512)])
    firsts = sorted(int(batch[0, 0]) for batch in data.training + data.held_out)
    assert (len(data.held_out), firsts) == (8, [*range(0, 100 * 512, 512)])
    with pytest.raises(ValueError, match="at least two"):
        fb.quantize_model(tiny_model(), calibration=token_ids(1, 64), distill=True)


def test_efforts_choose_and_options_override(quantize):
    def chosen(*options):
        result = quantize(*options, "--json", "--overwrite", "--weights", "int3")
        return result["method"], result["distillation"] is not None

    assert chosen("--effort", "QUICK") == ("search", False)
    assert chosen("--effort", "best") == ("autoround", True)
    assert chosen("--effort", "best", "--method", "gptq") == ("gptq", True)
    assert chosen("--effort", "best", "--no-distill", "--method", "nearest") == ("nearest", False)


@pytest.mark.slow
def test_streaming_and_a_gguf_get_the_tuned_values(quantize):
    options = (
        "--weights",
        "int4:g32",
        "--method",
        "nearest",
        "--distill",
        "--calibration-tokens",
        8192,
    )
    whole = quantize(*options, "--json")
    assert whole["distillation"]["after"] < whole["distillation"]["before"]
    assert "held-out" in quantize(*options, "--stream", output="streamed")
    quantize(*options, "--to", "gguf", output="x.gguf")
    expected = logits(fb.load_model("out", compute="fp32"))
    for other in "streamed", "x.gguf":
        assert relative_error(logits(fb.load_model(other, compute="fp32")), expected) < 1e-3


def test_mistakes_and_the_expected_time(run, tiny_folder, tmp_path):
    status, _, err = run("quantize", tiny_folder, "-o", "a", "--effort", "most")
    assert (status, "choose quick, normal, best" in err) == (1, True)
    other_model("ViTForImageClassification")[0].save_pretrained("vit")
    status, _, err = run("quantize", "vit", "-o", "a", "--effort", "best")
    assert (status, "--no-distill" in err) == (1, True)
    _, out, err = run("quantize", tiny_folder, "-o", "a", "--effort", "quick", "--json")
    assert err.startswith("fewbits: estimated time: under a minute")
    assert json.loads(out)["method"] == "search"
    words = [in_words(60 * minutes) for minutes in (1, 4.4, 32, 200)]
    assert words == ["about a minute", "about 4 minutes", "about 30 minutes", "about 3 hours"]


def test_a_model_is_prompted_for_prose_chat_and_code():
    tokenizer = byte_tokenizer()
    documents, chats = _openings(tiny_model(), tokenizer, 9, 100)
    assert (len({*map(tuple, documents)}), len({*map(tuple, chats)})) == (6, 3)
    assert tokenizer.decode(documents[1]).startswith("def ")
    request = [
        {"role": "user", "content": "What is the best way to get a red wine stain out of wool?"}
    ]
    whole = tokenizer.apply_chat_template(request, add_generation_prompt=True, return_dict=False)
    assert chats[0] == whole
    assert _openings(tiny_model(), tokenizer, 9, 20)[1][0] == whole[:5] + whole[-15:]


@pytest.mark.parametrize("context", [20, 100, 4096])
def test_each_written_sequence_goes_on_from_its_opening(context):
    model, tokenizer = tiny_model("gpt2", max_position_embeddings=context), byte_tokenizer()
    rows = self_calibration_batches(FloatModel(model), tokenizer, RunContext(), 480)
    (length,) = {row.shape[1] for row in rows}
    assert (length <= context, 480 - length < length * len(rows) <= 480) == (True, True)
    documents, chats = _openings(model, tokenizer, len(rows), length * 2 // 3)
    for row, opening in zip(rows, documents + chats, strict=True):
        assert row[0, : len(opening)].tolist() == opening


@pytest.mark.parametrize("format", ["int2", "tcq2"])
@pytest.mark.parametrize("streams", ["--stream", "--no-stream"])
def test_a_model_that_is_wide_enough_for_int8_products_gains(quantize, tmp_path, streams, format):
    model = tiny_model(hidden_size=192, intermediate_size=192, num_hidden_layers=1)
    for each in model, byte_tokenizer():
        each.save_pretrained(tmp_path / "wide")
    options = "--weights", format, "--method", "nearest", "--distill", "--calibration-tokens", 4096
    losses = quantize(*options, streams, "--json", source=tmp_path / "wide")["distillation"]
    assert losses["after"] < {"int2": 0.97, "tcq2": 0.99}[format] * losses["before"]
