"""gpt-oss's MXFP4 experts. transformers' own dequantizer says what the values are."""

import json

import pytest
import torch
from odd_models import edit_json
from safetensors.torch import load_file, save_file
from support import relative_error
from tiny import byte_tokenizer, logits, tiny_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.tensors.products.plan import plan_of

SETTINGS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
DOWN = "model.layers.0.mlp.experts.down_proj"


# At 64, down_proj is square, as the real one is, and only its values can show a transposition.
@pytest.fixture(params=[64, 96])
def decoded(request, tmp_path):
    """Saves a checkpoint of random codes, and returns the float model with the same values."""
    model = tiny_model("gpt_oss", intermediate_size=request.param, **SETTINGS).bfloat16()
    model.save_pretrained(folder := tmp_path / "source")
    byte_tokenizer().save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    for name, stack in model.float().requires_grad_(False).named_parameters():
        if stack.ndim == 3:
            experts, inputs, outputs = stored.pop(name).shape
            grid = experts, outputs, inputs // 32
            blocks = stored[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            scales = stored[f"{name}_scales"] = torch.randint(118, 124, grid, dtype=torch.uint8)
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    edit_json(folder / "config.json", quantization_config=settings)
    return model


def assert_holds(model, decoded):
    stacks = {name: p for name, p in model.named_parameters() if p.ndim == 3}
    assert len(stacks) == 4
    for name, stack in stacks.items():
        assert (stack.format, stack.nbytes) == (fb.Format("mxfp4"), stack.numel() * 4.25 / 8)
        assert torch.equal(stack.dequantize(), decoded.get_parameter(name))


def test_the_experts_load_and_convert_as_they_are_stored(decoded, run):
    model = fb.load_model("source")
    assert_holds(model, decoded)
    ids = torch.arange(24).view(2, 12)
    wanted = logits(decoded.to(torch.float32), ids)
    assert relative_error(logits(fb.load_model("source", compute="none"), ids), wanted) < 0.01
    # Rounding may send a token to another expert, so only the usual token is close.
    errors = (logits(model, ids) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.median() < 0.02
    assert plan_of(model.get_parameter(DOWN).mT[0]).forward.name.endswith("int8")
    assert describe_path(model) == "fused blocks"
    assert run("convert", "source", "--to", "fewbits", "-o", "ours")[0] == 0
    assert_holds(fb.load_model("ours"), decoded)
    assert run("convert", "source", "--to", "float", "-o", "floats")[0] == 0
    assert torch.equal(fb.load_model("floats").get_parameter(DOWN), decoded.get_parameter(DOWN))


@pytest.mark.parametrize("has_config", [True, False])
def test_inspect_lists_each_stack_once(decoded, run, tmp_path, has_config):
    if not has_config:
        (tmp_path / "source/config.json").unlink()
    status, out, _ = run("inspect", "source/model.safetensors", "--tensors", "--json")
    (down,) = (each for each in json.loads(out)["tensors"] if each["name"] == DOWN)
    assert (status, down["storage"]) == (0, "float4_e2m1fn")
    assert down["bytes"] == decoded.get_parameter(DOWN).numel() * 4.25 / 8
    assert "_blocks" not in out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda scales: scales[..., :1].clone(), "down_proj_scales should have shape"),
        (lambda scales: torch.full_like(scales, 255), "NaN"),
    ],
)
def test_damaged_scales_are_refused(decoded, tmp_path, damage, message):
    stored = load_file(path := tmp_path / "source/model.safetensors")
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    save_file(stored | {f"{DOWN}_scales": damage(stored[f"{DOWN}_scales"])}, path)
    with pytest.raises(ValueError, match=message):
        fb.load_model(path.parent)
