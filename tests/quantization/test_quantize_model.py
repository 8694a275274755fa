import copy
import math

import peft
import pytest
import torch
import transformers
from support import relative_error
from tiny import logits, tiny_model, token_ids
from torch import nn

import fewbits as fb
from fewbits.evaluation.size_breakdown import inventory

EXACT = fb.Recipe(compute=None)


def formats(model):
    return {n: str(p.format) for n, p in model.named_parameters() if isinstance(p, fb.Tensor)}


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "mixtral"])
def test_a_model_equals_its_decoded_copy(isa, kind):
    model, decoded = tiny_model(kind), tiny_model(kind)
    assert fb.quantize_model(model, EXACT, "nearest") is model
    decoded.load_state_dict(model.state_dict())
    assert relative_error(logits(model), logits(decoded)) < 1e-5
    assert 1e-4 < relative_error(logits(model), logits(tiny_model(kind))) < 0.6


def test_any_module_works():
    model = nn.Sequential(nn.Embedding(10, 33), nn.Linear(33, 5), nn.ReLU(), nn.Linear(5, 3))
    ids = torch.arange(10)
    before = model(ids)
    fb.quantize_model(model, "int8")
    assert len(formats(model)) == 3
    assert relative_error(model(ids).detach(), before.detach()) < 0.05


def test_torchs_own_attention_layers_work():
    model, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    with torch.no_grad():
        before = model(x)
        assert 0 < relative_error(fb.quantize_model(model, "int8")(x), before) < 0.02


def test_a_tied_head_stays_tied_and_takes_the_embeddings_format():
    model = fb.quantize_model(tiny_model())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert str(model.lm_head.weight.format) == "int8:g32"
    duplicate = copy.deepcopy(model)
    assert duplicate.lm_head.weight is duplicate.model.embed_tokens.weight
    assert torch.equal(logits(duplicate), logits(model))


def test_conv1d_is_grouped_along_its_inputs():
    model = tiny_model("gpt2")
    expected = fb.quantize(model.transformer.h[0].mlp.c_fc.weight.detach().T, "int4").dequantize().T
    fb.quantize_model(model, method="nearest")
    assert torch.equal(model.transformer.h[0].mlp.c_fc.weight.dequantize(), expected)


def test_what_stays_wide_is_listed_with_its_bytes():
    model = nn.Sequential(nn.Bilinear(3, 9, 8, bias=False), nn.Flatten(), nn.Linear(8, 4))
    _, wide = inventory(fb.quantize_model(model))
    assert [(w.example, w.bytes) for w in wide] == [("0.weight", 4 * 8 * 27), ("2.bias", 16)]
    assert "Bilinear" in wide[0].reason


def test_the_last_matching_override_wins():
    overrides = {"*.mlp.*": "nf4", "*.down_proj": "int8", "*.1.mlp.*": None}
    found = formats(fb.quantize_model(tiny_model(), fb.Recipe(overrides=overrides)))
    assert found["model.layers.0.mlp.up_proj.weight"] == "nf4:g64"
    assert found["model.layers.0.mlp.down_proj.weight"] == "int8:g32"
    assert found["model.layers.1.self_attn.q_proj.weight"] == "int4:g32"
    assert "model.layers.1.mlp.down_proj.weight" not in found


def test_a_dead_override_suggests_near_names():
    with pytest.raises(ValueError, match=r"did you mean '\*\.down_proj'"):
        fb.quantize_model(tiny_model(), fb.Recipe(overrides={"*.dwon_proj": "int8"}))


@pytest.mark.parametrize(("format", "compute"), [("int4", "int8:g32"), ("fp8", None)])
def test_auto_compute_suits_the_weights(format, compute):
    layer, x = fb.quantize_model(nn.Linear(64, 8), format), torch.randn(3, 64)
    assert torch.equal(layer(x), fb.linear(x, layer.weight, layer.bias, compute))


@pytest.mark.parametrize("bad", [math.nan, 1e5])
def test_a_failure_names_the_tensor_and_changes_nothing(bad):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = bad
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj\.weight"):
        fb.quantize_model(model, "fp16")
    assert not formats(model)


def test_quantizing_twice_is_refused():
    with pytest.raises(ValueError, match="already quantized"):
        fb.quantize_model(fb.quantize_model(tiny_model()))


@pytest.mark.parametrize(
    ("activations", "dtype"), [(None, torch.float32), ("bf16", torch.bfloat16)]
)
def test_activations(activations, dtype):
    model = fb.quantize_model(tiny_model().half(), fb.Recipe(activations=activations))
    assert model.dtype == logits(model).dtype == dtype


def test_a_quantized_model_can_be_halved():
    model = fb.quantize_model(tiny_model(), EXACT)
    before, kept = logits(model), formats(model)
    assert relative_error(logits(model.half()), before) < 0.01
    assert formats(model) == kept


def test_calibration_lowers_the_error_on_like_inputs():
    x = torch.randn(500, 64) * torch.randn(64).mul(1.5).exp()
    layer = nn.Linear(64, 200).requires_grad_(False)
    errors = [
        relative_error(fb.quantize_model(copy.deepcopy(layer), EXACT, "search", c)(x), layer(x))
        for c in (None, x[:100])
    ]
    assert errors[1] < 0.8 * errors[0]


def test_a_layer_that_calibration_misses_is_reported():
    model = tiny_model()
    model.unused = nn.Linear(32, 4)
    with pytest.warns(UserWarning, match=r"unused\.weight"):
        fb.quantize_model(model, calibration=token_ids(1, 1).repeat(2, 8))
    assert logits(model).isfinite().all()


def test_an_encoder():
    config = transformers.BertConfig(
        vocab_size=258, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.BertForMaskedLM(config).eval()
    before = logits(model)
    assert 0 < relative_error(logits(fb.quantize_model(model, "int8")), before) < 0.03


def test_lora_trains_and_its_merge_takes_effect():
    model = fb.quantize_model(tiny_model(), fb.Recipe("int8", compute=None))
    base = logits(model)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted(token_ids(1, 8), labels=token_ids(1, 8)).loss.backward()
    assert all(p.grad.any() for p in adapted.parameters() if p.requires_grad)
    wanted = logits(adapted)
    merged = adapted.merge_and_unload()
    assert relative_error(logits(merged), wanted) < 0.1 * relative_error(base, wanted)


def test_a_model_with_unscaled_weights_can_change_its_dtype():
    model = fb.quantize_model(tiny_model("gpt2"), fb.Recipe("bf16", "bf16"))
    before = logits(model)
    assert relative_error(logits(model.bfloat16()), before) < 0.05


def test_calibration_is_cut_to_the_models_context():
    model = fb.quantize_model(tiny_model("gpt2"), calibration=token_ids(300))
    assert logits(model).isfinite().all()


@pytest.mark.parametrize(
    "call",
    [fb.quantize_model, lambda m: fb.training.prepare(m, weights="int4")],
    ids=["now", "later"],
)
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.Bilinear(16, 16, 16), r"9\d% .*0.weight \(16,384 bytes.*Bilinear"),
        (lambda: nn.EmbeddingBag(99, 32), "EmbeddingBag"),
        (lambda: nn.Embedding(99, 32, max_norm=1), "max_norm"),
    ],
)
def test_layers_that_stay_wide_are_named_with_their_share(call, layer, message):
    with pytest.warns(UserWarning, match=message) as caught:
        call(nn.Sequential(layer(), nn.Linear(32, 4)))
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_norms_routers_and_overrides_to_none_bring_no_warning(kind):
    model = fb.quantize_model(tiny_model(kind), fb.Recipe(overrides={"*.0.*": None}), "nearest")
    assert formats(model)
