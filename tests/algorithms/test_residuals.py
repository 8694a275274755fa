"""Trellis formats in which some rows also store their rounding error."""

import pickle
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from support import on_backend, relative_error
from tiny import logits, tiny_model, token_ids

import fewbits as fb
from fewbits.algorithms.trellis_feedback import error_share
from fewbits.tensors.core.serialization import describe, restore
from fewbits.tensors.core.weights import storage_of

pytestmark = pytest.mark.filterwarnings("ignore:calibration never reached")
FORMAT = "tcq4:residual=1/4"


def refined_rows(weight):
    return storage_of(weight).residual.rows.tolist()


def test_a_file_holds_two_trellis_matrices_and_the_rows_of_the_second(native_isa, tmp_path):
    q = fb.quantize(torch.randn(70, 192) * torch.rand(192), FORMAT)
    fb.save_tensors({"w": q}, path := tmp_path / "w.safetensors")
    with safe_open(path, "pt") as file:
        assert file.metadata()["fewbits.version"] == "3"
        parts = {name.removeprefix("w."): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def values(format, codes, scale):
        own = {"codes": codes, "scale": scale, "column_scale": parts["column_scale"]}
        facts = {"shape": [len(codes), 192], "dtype": "float32", "transposed": False}
        return restore({"format": format, **facts}, own).dequantize()

    expected = values("tcq4", parts["w"], parts["scale"])
    added = values("tcq2", parts["residual_codes"][..., None], parts["residual_scale"])
    expected[parts["residual_rows"]] += added
    assert q.nbytes == 70 * (96 + 2) + 2 * 192 + 18 * (48 + 2 + 4)
    for each in q, q.to(fb.tiled), fb.load_tensors(path)["w"], pickle.loads(pickle.dumps(q)):
        assert each.format == fb.Format("tcq4", residual=4)
        assert torch.equal(each.dequantize(), expected)


def test_the_largest_rows_get_two_more_bits_and_the_others_stay():
    x = torch.randn(64, 1024)
    x[3::4] *= 3
    plain, refined = (fb.quantize(x, format) for format in ("tcq4", FORMAT))
    assert refined_rows(refined) == [*range(3, 64, 4)]
    plain, refined = plain.dequantize(), refined.dequantize()
    assert relative_error(refined[3::4], x[3::4]) < 0.35 * relative_error(plain[3::4], x[3::4])
    assert torch.equal(refined[::2], plain[::2])
    predicted = (error_share(fb.Format(f), x.shape[1]) for f in (FORMAT, "tcq4"))
    assert 0.2 < next(predicted) / next(predicted) < 0.3


@pytest.mark.parametrize("format", ["tcq2:residual=1/1", "tcq3:residual=1/4", "tcq5:residual=1/99"])
@pytest.mark.parametrize("rows", [1, 3, 65, 150])
def test_products_gradients_and_lookups(isa, format, rows):
    with on_backend(""):
        q = fb.quantize(torch.randn(70, 352), format)
    dense, x, bias = q.dequantize(), torch.randn(rows, 352, requires_grad=True), torch.randn(70)
    expected, gradient = F.linear(x, dense, bias).detach(), torch.randn(rows, 70)
    (y := fb.linear(x, q, bias)).backward(gradient)
    assert relative_error(y.detach(), expected) < 1e-5
    assert relative_error(x.grad, gradient @ dense) < 1e-5
    assert 1e-4 < relative_error(fb.linear(x.detach(), q, bias, "int8:g128"), expected) < 0.015
    assert relative_error(fb.linear(x.detach(), q, bias, "bf16"), expected) < 0.005
    ids = torch.randperm(70).view(7, 10)
    assert torch.equal(F.embedding(ids, q), dense[ids])
    assert torch.equal(F.embedding(ids, q.to(fb.tiled)), dense[ids])


@pytest.mark.parametrize("layout", [fb.packed, fb.tiled])
def test_views_copies_and_writes(layout):
    q = fb.quantize(torch.randn(3, 32, 64), FORMAT).to(layout)
    before = q.dequantize()
    for view in lambda t: t[1], lambda t: t[:, 2:5], lambda t: t[0, :, 8:40], lambda t: t[2].T:
        assert torch.equal(pickle.loads(pickle.dumps(view(q))) + 0, view(before))
        x = torch.randn(2, view(before).shape[-1])
        assert relative_error(x @ view(q).mT, x @ view(before).mT) < 1e-5
    index = divmod(refined_rows(q)[5], 32)
    q[index] = row = torch.randn(64)
    assert relative_error(q.dequantize()[index], row) < 0.05
    assert (q.dequantize() != before).any(-1).sum() == 1
    assert fb.quantize(torch.ones(0, 64), FORMAT).dequantize().shape == (0, 64)


@pytest.mark.parametrize("rows", [[0, 0], [5, 2], [-1, 2], [2, 8]])
def test_damaged_rows_are_refused(rows):
    description, parts = describe(fb.quantize(torch.randn(8, 32), FORMAT))
    with pytest.raises(ValueError, match="residual_rows"):
        restore(description, parts | {"residual_rows": torch.tensor(rows, dtype=torch.int32)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.Format("int4:residual=1/4"), "only for trellis codes"),
        (lambda: fb.Format("tcq4:residual=4"), "residual=1/N"),
        (lambda: fb.Format("tcq4", residual=0.25), "one row in N"),
        (lambda: fb.quantize_model(tiny_model("mixtral"), FORMAT), "linear layers and embeddings"),
        (lambda: fb.quantize_model(tiny_model(), fb.Recipe(FORMAT, accumulate="int16")), "accumul"),
        (
            lambda: fb.linear(
                torch.ones(2, 32), fb.quantize(torch.ones(4, 32), FORMAT), None, "int8", "int16"
            ),
            "residuals",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("method", ["search", "gptq"])
def test_the_tokens_of_the_calibration_text_get_the_residual(is_tied, method):
    text = 200 + token_ids(8, 32) % 40
    model = tiny_model(tie_word_embeddings=is_tied)
    fb.quantize_model(model, fb.Recipe("int8", FORMAT), method, calibration=text)
    assert {*range(200, 240)} <= {*refined_rows(model.get_input_embeddings().weight)}


def test_the_tokens_that_an_untied_head_predicts_get_it():
    model = tiny_model(tie_word_embeddings=False)
    model.lm_head.bias = torch.nn.Parameter(8.0 * (torch.arange(258) // 40 == 5))
    recipe = fb.Recipe("int8", overrides={"lm_head": FORMAT})
    fb.quantize_model(model, recipe, calibration=token_ids(8, 32))
    assert {*range(200, 240)} <= {*refined_rows(model.lm_head.weight)}


def test_without_text_the_first_tokens_get_it():
    model = fb.quantize_model(tiny_model().double(), fb.Recipe("int8", FORMAT), "search")
    assert {*range(32)} <= {*refined_rows(model.get_input_embeddings().weight)}


def test_a_model_is_fused_and_saved_and_computes_what_its_values_say(runs, tmp_path):
    fresh = partial(tiny_model, tie_word_embeddings=True)
    model, dense = fb.quantize_model(fresh(), fb.Recipe(FORMAT, FORMAT, compute=None)), fresh()
    dense.load_state_dict({name: value.float() + 0 for name, value in model.state_dict().items()})
    runs.reset_mock()
    assert relative_error(expected := logits(model), logits(dense)) < 1e-4
    assert runs.called
    fb.save_model(model, tmp_path / "m")
    assert torch.equal(logits(fb.load_model(tmp_path / "m")), expected)
    for each in model, dense:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(each, config).eval()
    assert relative_error(logits(model), logits(dense)) < 1e-4


def test_the_commands(quantize, run, tiny_folder):
    assert FORMAT in run("compare", tiny_folder, FORMAT, "--json")[1]
    assert "tcq4+tcq2/4" in quantize("--embeddings", FORMAT)
    status, out, _ = run("inspect", "out")
    assert (status, "residual codes" in out) == (0, True)
    assert run("generate", "out", "Hello")[0] == run("estimate", "out")[0] == 0
