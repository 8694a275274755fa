"""GPTQ for mixtures of experts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import FORMATS, relative_error
from tiny import tiny_model, token_ids

import fewbits as fb
from fewbits.algorithms import feedback, stack_feedback
from fewbits.algorithms.feedback import quantize_with_feedback, uses_feedback
from fewbits.algorithms.group_feedback import group_kept_together
from fewbits.algorithms.hessians import HessianFactor
from fewbits.algorithms.stack_feedback import ExpertStatistics, quantize_stack_with_feedback
from fewbits.execution.expert_inputs import ExpertInputs
from fewbits.execution.layerwise import Call
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import parameter_refs


def factors(count, cols, group):
    """Hessians that differ in which columns matter, and so in their order."""
    inputs = torch.randn(count, 300, cols) @ torch.randn(count, cols, cols)
    return [HessianFactor.of(x.T @ x, 300, group) for x in inputs * torch.rand(count, 1, cols)]


@pytest.mark.parametrize("elements", [1 << 23, 700])
@pytest.mark.parametrize("name", [name for name in FORMATS if uses_feedback(fb.Format(name))])
def test_a_stack_gets_the_codes_of_its_experts_alone(name, elements, monkeypatch):
    for module in feedback, stack_feedback:
        monkeypatch.setattr(module, "SLICE_ELEMENTS", elements)
    stack, format = torch.randn(3, 20, 70), fb.Format(name)
    hessians = [*factors(2, 70, group_kept_together(format)), None]
    statistics = [ExpertStatistics(each, None) for each in hessians]
    ours = quantize_stack_with_feedback(stack.clone(), format, statistics)
    assert (ours.format, ours.nbytes) == (format, fb.quantize(stack, format).nbytes)
    # Experts that share a scale are searched as a whole, with each one's importance in turn.
    is_shared = stack_feedback.has_one_scale(format)
    for expert, hessian in enumerate(hessians):
        importance = hessian.pivots if hessian and not is_shared else None
        alone = quantize_with_feedback(stack.clone(), format, importance, hessians, 3)
        assert (ours.dequantize()[expert] == alone.dequantize()[expert]).float().mean() > 0.98


def test_down_proj_is_calibrated_on_the_quantized_gate_up_proj():
    model = tiny_model("mixtral").requires_grad_(False)
    experts = model.model.layers[0].mlp.experts
    x, route = torch.randn(30, 64), (torch.rand(30, 4).argsort()[:, :2], torch.rand(30, 2))
    calls = [Call((x, *route), {})]
    packed = fb.quantize(experts.gate_up_proj, "int3:g32")
    up, down = (
        ExpertInputs(ref, ref.places[0], calls, done)
        for ref, done in zip(parameter_refs(experts), ({}, {"gate_up_proj": packed}), strict=True)
    )

    def neurons(rows, weight):
        gate, up = (rows @ weight.T).chunk(2, -1)
        return F.silu(gate) * up

    routed = x[(route[0] == 2).any(1)]
    expected = neurons(routed, experts.gate_up_proj[2]), neurons(routed, packed.dequantize()[2])
    with one_expert_at_a_time(model):
        torch.testing.assert_close([*up.of(2)], [(None, routed)])
        torch.testing.assert_close([*down.of(2)], [expected])
        torch.testing.assert_close(up.shared(), [x])
        assert not down.shared()


def test_down_proj_makes_up_for_the_error_of_gate_up_proj():
    original = tiny_model("mixtral", num_hidden_layers=1)
    calibration, ids = token_ids(72, 64).split([64, 8])
    errors = []
    for experts in None, "int8":
        overrides = {"*.experts": experts, "*.experts.gate_up_proj": "int2"}
        recipe = fb.Recipe(None, None, None, overrides=overrides)
        model = fb.quantize_model(copy.deepcopy(original), recipe, "gptq", calibration)
        errors.append(fb.evaluate(model, original, ids).output_error)
    assert errors[1] < 0.97 * errors[0]


def test_an_expert_without_tokens_learns_from_those_of_the_others():
    experts = tiny_model("mixtral").requires_grad_(False).model.layers[0].mlp.experts
    x = torch.randn(900, 64) * torch.logspace(0, -2, 64) @ torch.randn(64, 64)
    routes = {"top_k_index": torch.zeros(800, 1).long(), "top_k_weights": torch.ones(800, 1)}
    weight = experts.gate_up_proj.clone()
    with pytest.warns(UserWarning, match=r"never reached gate_up_proj\[1\] and 5 more"):
        fb.quantize_model(experts, "int4", calibration={"hidden_states": x[:800]} | routes)
    ours, searched = (
        relative_error(x[800:] @ each.dequantize()[3].T, x[800:] @ weight[3].T)
        for each in (experts.gate_up_proj, fb.quantize(weight, "int4", "search"))
    )
    assert ours < 0.8 * searched


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt_oss", {"num_experts_per_tok": 2}),
        ("llama4_text", {"intermediate_size_mlp": 96}),
        ("granitemoe", {}),
    ],
)
def test_other_mixtures_lose_less_than_by_search(kind, settings):
    original = tiny_model(kind, num_local_experts=4, head_dim=16, **settings)
    calibration, ids = token_ids(40, 64).split([32, 8])
    recipe = fb.Recipe(None, None, None, overrides={"*.experts": "int4"})
    searched, by_gptq = (
        fb.evaluate(
            fb.quantize_model(copy.deepcopy(original), recipe, m, calibration), original, ids
        )
        for m in ("search", "gptq")
    )
    assert by_gptq.kl < searched.kl
