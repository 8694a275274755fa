"""Learning the codes by gradient."""

import json
from pathlib import Path

import pytest
import torch
from support import relative_error
from tiny import logits, other_model, tiny_model, token_ids

import fewbits as fb
from fewbits.modules.parameters import parameter_refs
from fewbits.numeric.choices import EFFORTS
from fewbits.quantization import autoround
from fewbits.quantization.packing import with_order
from fewbits.quantization.tunable import TunableCodes
from fewbits.workflows.calibration_plan import usual_method

FORMATS = ["int3:g32", "int4:g32:asym", "uint2:g32:offset", "q3_k", "q4_k", "iq4", "mxfp4", "nvfp4"]


@pytest.mark.parametrize("format", [*FORMATS, "int4:16x32", "order"])
def test_codes_start_as_they_were_rounded_and_move_against_the_gradient(format):
    (ref,) = parameter_refs(torch.nn.Linear(288, 40, bias=False))
    order = torch.randperm(288) if format == "order" else None
    stored = ref.parameter.detach()[:, slice(None) if order is None else order]
    weight = with_order(
        fb.quantize(stored, "int4" if format == "order" else format, "search"), order
    )
    codes, slope = TunableCodes(ref, weight, stored), torch.randn(40, 288)
    codes.rate, start = 0.3, codes.differentiable()
    assert (start != weight.dequantize()).float().mean() < 1e-3  # A tie may go the other way.
    start.backward(slope)
    change = (with_order(codes.matrix(), order).dequantize() - start.detach()) * slope
    assert (change <= 0).all()
    assert 0.15 < (change < 0).float().mean() < 0.5


def low_rank(kind):
    """Returns a model whose layers' inputs are correlated, as those of a trained one are."""
    model = tiny_model(kind, initializer_range=0.05)
    table = model.get_input_embeddings().weight.data
    table.copy_(table[:, :12] @ table[:12] / 0.05 / 12**0.5)
    return model


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", "q2_k"), ("llama", "mxfp4"), ("gpt2", "int3"), ("mixtral", "iq4")],
)
def test_it_loses_less_on_other_text_than_the_search_in_the_same_bytes(kind, format, tmp_path):
    guide, ids = token_ids(80, 32).split([64, 16])
    searched, learned = (
        fb.quantize_model(low_rank(kind), format, method, guide)
        for method in ("search", "autoround")
    )
    before, after = (fb.evaluate(each, low_rank(kind), ids).kl for each in (searched, learned))
    assert after < 0.8 * before
    assert [x.nbytes for x in learned.parameters()] == [x.nbytes for x in searched.parameters()]
    assert all(x.grad is None for x in learned.parameters())
    fb.save_model(learned, tmp_path / "m")
    assert torch.equal(logits(fb.load_model(tmp_path / "m")), logits(learned))


def test_an_encoder_learns_too():
    guide, ids = token_ids(80, 32).split([64, 16])
    errors = [
        fb.evaluate(
            fb.quantize_model(other_model("BertModel")[0], "int2", method, guide),
            other_model("BertModel")[0],
            ids,
        ).output_error
        for method in ("search", "autoround")
    ]
    assert errors[1] < 0.95 * errors[0]


class Block(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.body = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64), body

    def forward(self, x):
        return self.body(x, lambda x: self.second(self.first(x)))


class Blocks(torch.nn.Module):
    def __init__(self, body, unpack):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.unpack = torch.nn.ModuleList([Block(body)]), unpack

    def forward(self, x):
        return self.unpack(self.blocks[0](x.clone()))


@pytest.mark.parametrize(
    ("body", "unpack"),
    [
        (lambda x, f: f(x.mul_(0.5)), lambda y: y),
        (lambda x, f: {"y": f(x)}, lambda y: y["y"]),
        (lambda x, f: (None, x, f(x)), lambda y: y[2]),
    ],
)
def test_a_block_may_change_its_input_and_return_a_container(body, unpack):
    guide, x = (torch.randn(320, 8) @ torch.randn(8, 64)).split([256, 64])
    expected = Blocks(body, unpack)(x).detach()
    searched, learned = (
        relative_error(
            fb.quantize_model(Blocks(body, unpack), "int3", m, guide)(x).detach(), expected
        )
        for m in ("search", "autoround")
    )
    assert learned < 0.7 * searched


@pytest.mark.parametrize("format", ["int3", "mxfp4"])
def test_gradients_that_are_not_finite_are_named(format):
    model = Blocks(lambda x, f: torch.where((y := f(x)) > 0, y.sqrt(), 0), lambda y: y)
    with pytest.raises(ValueError, match=r"blocks\.0.* not finite"):
        fb.quantize_model(model, format, "autoround", torch.randn(16, 64))
    assert type(model.blocks[0].first.weight) is torch.nn.Parameter


def test_wide_weights_are_left_to_gptq():
    one, other = (
        fb.quantize_model(tiny_model(), "int8", method, token_ids(8, 32))
        for method in ("gptq", "autoround")
    )
    assert torch.equal(logits(one), logits(other))
    assert other.config.quantization_config.method == "gptq"


def test_trellis_codes_are_refused_and_a_budget_takes_none(quantize):
    with pytest.raises(ValueError, match="cannot learn trellis codes"):
        fb.quantize_model(tiny_model(), "tcq3", "autoround")
    chosen = quantize("--bits", 4, "--method", "autoround", "--json")
    assert not any("tcq" in role["format"] for role in chosen["roles"])


def test_streaming_and_resuming_give_the_same_model(quantize, run, tiny_folder, monkeypatch):
    options = "--weights", "int3", "--method", "autoround", "--calibration-tokens", 1024
    quantize(*options, "--no-stream", output="whole")
    learn, blocks = autoround._learn, []

    def learn_but_stop_once(block, *rest):
        blocks.append(block)
        if len(blocks) == 2:
            raise KeyboardInterrupt
        learn(block, *rest)

    monkeypatch.setattr(autoround, "_learn", learn_but_stop_once)
    assert run("quantize", tiny_folder, "-o", "out", *options, "--stream")[0] != 0
    quantize(*options, "--stream")
    assert len(blocks) == 3
    assert torch.equal(logits(fb.load_model("out")), logits(fb.load_model("whole")))
    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    assert (config["method"], config["format_version"]) == ("autoround", 3)


def test_a_block_gives_its_float_outputs_only_once(monkeypatch):
    model, runs = tiny_model(), []
    monkeypatch.setattr(autoround, "_learn", lambda *_: runs.append("learned"))
    model.model.layers[0].mlp.register_forward_hook(lambda *_: runs.append("ran"))
    fb.quantize_model(model, "int4", "autoround", token_ids(4, 32))
    assert runs[runs.index("learned") :][:3] == ["learned", "ran", "learned"]  # the quantized pass


@pytest.mark.parametrize(("kind", "method"), [("llama", "autoround"), ("mixtral", "gptq")])
def test_the_best_effort_does_not_learn_the_codes_of_experts(kind, method):
    assert usual_method(tiny_model(kind), EFFORTS["best"], fb.Recipe("q4_k"), "gguf") == method
