import copy

import pytest
import torch
from architectures import DECODERS, HYBRIDS, perturbed
from support import FORMATS, assert_same_storage, relative_error
from tiny import logits, tiny_model, token_ids
from torch import nn

import fewbits as fb
from fewbits.algorithms.feedback import quantize_with_feedback
from fewbits.algorithms.group_feedback import group_kept_together
from fewbits.algorithms.hessians import HessianFactor
from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import Call
from fewbits.execution.residual_stream import residual_additions
from fewbits.execution.run_context import RunContext
from fewbits.numeric.choices import EFFORTS
from fewbits.quantization import gptq_layer, gptq_pass, statistics
from fewbits.quantization.apply import apply_recipe
from fewbits.quantization.statistics import accumulate_hessian

EXACT = fb.Recipe(compute=None)


def correlated(rows, cols=160):
    mixing = torch.randn(cols, cols, generator=torch.Generator().manual_seed(3))
    return torch.randn(rows, cols) * torch.logspace(0, -2, cols) @ mixing


def damped_hessian(x, hessian_factor):
    """Takes only the damped diagonal from the factor."""
    diagonal = hessian_factor.factor.square().sum(1)[hessian_factor.order.argsort()]
    return (x.T @ x).diagonal_scatter(diagonal)


def textbook_gptq(weight, hessian, order, rounded):
    """Frantar et al., equation 2: one column at a time, eliminating it from the inverse."""
    weight, inverse = weight.double().clone(), hessian.double().inverse()
    for j in order:
        error = weight[:, j] - rounded(weight[:, j], j)
        weight -= torch.outer(error / inverse[j, j], inverse[j])
        inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return weight


@pytest.mark.parametrize(
    "name", ["int4:channel", "int4:g32:scale=bf16", "int4:g32", "q2_k", "q3_k", "q4_k", "q5_1"]
)
def test_the_codes_are_those_of_the_published_algorithm(name):
    """Whenever the scales are chosen, the codes must be GPTQ's for those scales."""
    x, weight, format = correlated(600, 280), torch.randn(12, 280), fb.Format(name)
    hessian_factor = HessianFactor.of(x.T @ x, len(x), group_kept_together(format))
    damped = damped_hessian(x, hessian_factor)
    ours = quantize_with_feedback(weight.clone(), format, None, [hessian_factor], 1)
    scale, group = ours.scale.double(), format.block[1] or 280
    offset = ours.offset.double() if format.offset else 0 * scale

    def rounded(column, j):
        step, start = scale[:, j // group], offset[:, j // group]
        codes = ((column - start) / step).round().clamp(format.dtype.min, format.dtype.max)
        return codes * step + start

    expected = textbook_gptq(weight, damped, hessian_factor.order.flip(0).tolist(), rounded)
    assert torch.isclose(ours.dequantize().double(), expected, atol=1e-4).float().mean() > 0.99


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs", "iq4:g32"])
def test_scales_chosen_inside_the_feedback_beat_scales_chosen_before_it(name):
    x, weight, format = correlated(2000, 256), torch.randn(48, 256), fb.Format(name)
    hessian_factor = HessianFactor.of(x.T @ x, len(x), format.block[1])
    damped = damped_hessian(x, hessian_factor)
    ours = quantize_with_feedback(weight.clone(), format, None, [hessian_factor], 1)
    before = fb.quantize(weight, format, "search", importance=hessian_factor.pivots)
    dtype = format.dtype
    grid = torch.tensor(getattr(dtype, "values", None) or range(dtype.min, dtype.max + 1))
    grids = before.scale[..., None] * grid + (before.offset[..., None] if format.offset else 0)

    def rounded(column, j):
        values = grids[:, j // format.block[1]].double()
        return values.gather(1, (values - column[:, None]).abs().argmin(1, keepdim=True))[:, 0]

    fixed = textbook_gptq(weight, damped, hessian_factor.order.flip(0).tolist(), rounded).float()
    ours, fixed = (((q - weight) @ damped * (q - weight)).sum() for q in (ours.dequantize(), fixed))
    assert ours < 0.97 * fixed


def test_the_hessian_is_summed_by_panels():
    x = torch.randn(50, 1100)
    sums, rows = accumulate_hessian(x.split(20), x, Ranks())
    assert relative_error(sums, x.T @ x) < 1e-6
    assert rows == 50


def test_a_single_rank_broadcasts_without_a_copy():
    weight = torch.empty(4, 4, device="meta")  # Copying this to the CPU would raise.
    assert Ranks().broadcast(weight) is weight


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_loses_less_than_by_search(format):
    layer, calibration, x = (
        nn.Linear(160, 48).requires_grad_(False),
        correlated(800),
        correlated(200),
    )
    recipe = fb.Recipe(format, compute=None)
    searched, by_gptq = (
        fb.quantize_model(copy.deepcopy(layer), recipe, method, calibration)
        for method in ("search", "gptq")
    )
    assert (by_gptq.weight.format, by_gptq.weight.nbytes) == (
        searched.weight.format,
        searched.weight.nbytes,
    )
    if format in ("bf16", "fp16", "tf32"):
        assert_same_storage(by_gptq.weight, searched.weight)
    else:
        assert relative_error(by_gptq(x), layer(x)) < 0.8 * relative_error(searched(x), layer(x))


def test_a_layer_makes_up_for_the_error_of_an_earlier_one():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 16)).requires_grad_(False)
    calibration, x = correlated(2000, 64), correlated(500, 64)
    errors = [
        relative_error(
            fb.quantize_model(copy.deepcopy(model), recipe, "gptq", calibration)(x), model(x)
        )
        for recipe in (
            fb.Recipe("int8", compute=None, overrides={"0": "int2", "1": last})
            for last in (None, "int8")
        )
    ]
    assert errors[1] < 0.97 * errors[0]


@pytest.mark.parametrize(
    ("name", "norms", "factor"),
    [
        ("qwen3", {"o_proj": "input_layernorm", "down_proj": "post_attention_layernorm"}, 1),
        ("lfm2", {"out_proj": "operator_norm", "w2": "ffn_norm"}, 1),
        ("granitemoe", {"o_proj": "input_layernorm"}, 0.4),
        ("gemma3", {}, None),  # It and OLMo 2 normalize an output before adding it.
        ("olmo2", {}, None),
        ("gpt_neox", {}, None),  # It adds two outputs at once.
    ],
)
def test_the_layers_that_add_to_the_residual_stream_are_found(name, norms, factor):
    kind, settings = (DECODERS | HYBRIDS)[name]
    model = perturbed(tiny_model(kind, **settings))
    names = {module: path.rpartition(".")[2] for path, module in model.named_modules()}
    found = residual_additions(FloatModel(model), [{"input_ids": token_ids(2, 20)}])
    assert {names[layer]: names[each.norm] for layer, each in found.items()} == {
        layer: norm for layer, norm in norms.items() if layer in names.values()
    }
    assert all(each.factor == pytest.approx(factor, 1e-3) for each in found.values())


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), DECODERS["granite"]])
def test_a_layer_makes_up_for_the_error_of_the_residual_stream(kind, settings, monkeypatch):
    """After a least squares fit, the error that is left is uncorrelated with the layer's inputs."""
    recipe = fb.Recipe("int8", "int8", compute=None, overrides={"model.layers.0.*": "int2"})
    model, ids = tiny_model(kind, **settings), token_ids(128, 64)
    monkeypatch.setattr(gptq_layer, "_CORRECTION_FRACTION", 1)

    def inputs_and_stream(model):
        seen, model = [], copy.deepcopy(model).model
        for module in model.layers[-1].mlp.down_proj, model.norm:
            module.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, 1)))
        with torch.no_grad():
            model(ids)
        return seen

    def correlation():
        q, stream = inputs_and_stream(fb.quantize_model(copy.deepcopy(model), recipe, "gptq", ids))
        return (q.T @ (stream - inputs_and_stream(model)[1])).norm()

    with_stream = correlation()
    monkeypatch.setattr(gptq_pass, "residual_additions", lambda *_: {})
    assert with_stream < 0.25 * correlation()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "mixtral"])
def test_a_whole_model_loses_less_than_by_search(kind):
    calibration, ids = token_ids(40, 64).split([32, 8])
    searched, by_gptq = (
        fb.evaluate(
            fb.quantize_model(tiny_model(kind), EXACT, m, calibration), tiny_model(kind), ids
        ).kl
        for m in ("search", "gptq")
    )
    assert by_gptq < 0.9 * searched


def calibrated(model, ids, paired, recipe=EXACT):
    original, effort = FloatModel(model), EFFORTS["normal"]._replace(tokens=(paired, paired))
    calibration = statistics.Calibration(original, [*ids.split(1)], RunContext(), effort)
    apply_recipe(model, original, recipe, "gptq", calibration, RunContext())
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_unpaired_tokens_reach_every_hessian_once(kind, monkeypatch):
    """At 8 bits, the quantized pass and the float pass give nearly the same inputs."""
    ids, recipe, hessians, factored = (
        token_ids(8, 64),
        fb.Recipe("int8", compute=None),
        [],
        HessianFactor.of,
    )

    def recorded(hessian, *others):
        hessians[-1].append(hessian.clone())
        return factored(hessian, *others)

    monkeypatch.setattr(HessianFactor, "of", recorded)
    monkeypatch.setattr(gptq_pass, "_PASS_TOKENS", 64)
    for paired in 512, 128:
        hessians.append([])
        calibrated(tiny_model(kind), ids, paired, recipe)
    errors = [relative_error(a, b) for a, b in zip(*hessians, strict=True)]
    assert 0 < max(errors) < (0.2 if kind == "mixtral" else 0.02)  # A token may change experts.


def test_an_unpaired_input_counts_as_it_was_before_the_model_changed_it(monkeypatch):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 32)

        def forward(self, x):
            return x.add_(100 * self.layer(x))

    model, ids, diagonals = nn.Sequential(nn.Embedding(258, 32), Block()), token_ids(4, 16), []
    with torch.no_grad():
        expected = model[0](ids).square().sum((0, 1))
    monkeypatch.setattr(HessianFactor, "of", lambda hessian, *_: diagonals.append(hessian.diag()))
    with pytest.warns(UserWarning, match="never reached"):
        calibrated(model, ids, 16)
    assert relative_error(diagonals[0], expected) < 0.01


def test_only_paired_tokens_wait_inside_a_block(monkeypatch):
    model, inside, most = tiny_model(), [], []
    block = model.model.layers[1]
    monkeypatch.setattr(gptq_pass, "residual_additions", lambda *_: {})  # It makes a pass too.
    block.register_forward_pre_hook(lambda _, args: inside.append(args[0].shape[:2].numel()))
    block.register_forward_hook(lambda _, args, out: inside.append(-args[0].shape[:2].numel()))
    block.mlp.down_proj.register_forward_hook(lambda *_: most.append(sum(inside)))
    monkeypatch.setattr(gptq_pass, "_PASS_TOKENS", 64)
    calibrated(model, token_ids(20, 64), 128)
    assert (len(most), max(most)) == (22, 2 * 128 + 64)


def test_a_language_model_writes_the_same_calibration_text_every_time():
    first = fb.quantize_model(tiny_model(), method="gptq")
    state = torch.manual_seed(9).get_state()
    assert torch.equal(logits(fb.quantize_model(tiny_model(), method="gptq")), logits(first))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(logits(fb.quantize_model(tiny_model(), method="search")), logits(first))


def test_other_models_need_to_be_given_calibration():
    with pytest.raises(ValueError, match="pass calibration="):
        fb.quantize_model(nn.Linear(8, 8), method="gptq")
    with pytest.raises(ValueError, match="use quantize_model"):
        fb.quantize(torch.randn(8, 8), "int4", "gptq")


def test_one_repeated_row_gives_sound_weights():
    layer, row = nn.Linear(64, 8).requires_grad_(False), torch.randn(1, 64)
    by_gptq = fb.quantize_model(copy.deepcopy(layer), EXACT, "gptq", row.repeat(50, 1))
    assert relative_error(by_gptq.weight.dequantize(), layer.weight) < 0.15
    assert relative_error(by_gptq(row), layer(row)) < 0.02


def test_inputs_that_are_all_zero_are_reported():
    layer = nn.Linear(64, 8)
    expected = fb.quantize(layer.weight.detach(), "int4", "search")
    before = layer.weight.detach().clone()
    with pytest.warns(UserWarning, match="never reached weight; .* without error feedback"):
        fb.quantize_model(layer, EXACT, "gptq", torch.zeros(4, 64))
    ours, searched = (relative_error(q.dequantize(), before) for q in (layer.weight, expected))
    assert ours == pytest.approx(searched, rel=0.02)


def test_an_expert_that_saw_no_token_is_reported():
    with pytest.warns(UserWarning, match=r"never reached .*experts\.\w+\[\d\]"):
        model = fb.quantize_model(tiny_model("mixtral"), calibration=token_ids(1, 1))
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_a_failure_leaves_the_model_as_it_was(method):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).train()
    before = [*model.parameters()]
    with pytest.raises(ValueError, match=r"0\.weight.* not finite"):
        fb.quantize_model(model, "int4", method, torch.full((4, 8), torch.inf))
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert model.training
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_the_first_token_is_protected_at_little_cost_to_the_others(monkeypatch):
    original, ids = tiny_model("llama", max_position_embeddings=512), token_ids(8, 512)
    ids[:, 0] = 1

    def errors():
        model = fb.quantize_model(
            copy.deepcopy(original), fb.Recipe("int3:g32", None, None), calibration=ids[:6]
        )
        with torch.no_grad():
            squares = (model.model(ids[6:])[0] - original.model(ids[6:])[0]).square()
        return squares[:, 0].mean(), squares[:, 1:].mean()

    first, others = errors()
    monkeypatch.setattr(statistics, "_FIRST_TOKEN_SHARE", 0)
    first_unweighted, others_unweighted = errors()
    assert first < 0.5 * first_unweighted
    assert others < 1.1 * others_unweighted


def test_a_first_row_that_is_massive_already_gets_no_more_weight():
    x = torch.ones(3, 128, 4)
    x[1, 0], x[2, 0] = 2, 1000
    x[0] *= 3  # Each sequence is measured against its own tokens.
    scaled = statistics.with_heavier_first_tokens(x.flatten(0, 1), Call((x,), {})).view_as(x)
    assert scaled[:, 0, 0].tolist() == [12, 4, 1000]
    assert torch.equal(scaled[:, 1:], x[:, 1:])
