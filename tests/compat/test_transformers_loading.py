"""Each test is named for the private name of transformers or torch that it depends on."""

import json

import pytest
import torch
import transformers
from tiny import other_model, tiny_model

from fewbits.compat import transformers_converters as converters
from fewbits.compat import transformers_loading as loading
from fewbits.compat.introspection import parameter_table
from fewbits.modules.experts import one_expert_at_a_time


def test_from_config():
    config = tiny_model().config
    config.dtype = torch.bfloat16
    for kind in transformers.LlamaForCausalLM, transformers.AutoModelForCausalLM:
        assert loading.build_from_config(kind, config).dtype == torch.bfloat16


def test_is_hf_initialized(tiny_folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_folder)
    assert loading.is_initialized(model.model.norm.weight)
    assert not loading.is_initialized(model.score.weight)
    model = tiny_model()
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    mlp = model.model.layers[0].mlp
    before = [each.weight.clone() for each in (mlp.up_proj, mlp.down_proj, mlp.gate_proj)]
    loading.mark_initialized(mlp.up_proj.weight)
    loading.mark_initialized(mlp.down_proj)
    model.initialize_weights()
    after = (each.weight for each in (mlp.up_proj, mlp.down_proj, mlp.gate_proj))
    assert [*map(torch.equal, before, after)] == [True, True, False]


def test_weight_conversions_mark_a_pretrained_model(tiny_folder):
    assert loading.is_pretrained(transformers.AutoModel.from_pretrained(tiny_folder))
    assert not loading.is_pretrained(tiny_model())


def test_hf_peft_config_loaded():
    from peft import LoraConfig

    model = tiny_model()
    assert not loading.saves_adapter(model)
    model.add_adapter(LoraConfig())
    assert loading.saves_adapter(model)


def test_keep_in_fp32_modules():
    model = other_model("T5ForConditionalGeneration")[0]
    assert [loading.float32_patterns(model, each) for each in (False, True)] == [[], ["wo"]]


def test_keep_in_fp32_modules_strict():
    patterns = loading.float32_patterns(transformers.Glm4MoeForCausalLM, False)
    assert "e_score_correction_bias" in patterns


def test_finalize_model_loading_and_keys_to_ignore_on_load_unexpected():
    source = tiny_model()
    with torch.device("meta"), converters.no_tie_weights():
        model = loading.build_from_config(type(source), source.config)
    settings = converters.LoadStateDictConfig(dtype=torch.float32)
    state = dict(source.named_parameters()) | dict.fromkeys(("scale", "other"), torch.ones(1))
    report, _ = converters.convert_and_load_state_dict_in_model(model, state, settings)
    loading.ignore_stored_keys(model, ["scale$"])
    loading.finalize_loading(model, settings, report)
    assert (report.unexpected_keys, report.missing_keys) == ({"other"}, set())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.model.rotary_emb.inv_freq, source.model.rotary_emb.inv_freq)


def test_from_model_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"min_length": 3, "hidden_size": 8}))
    settings = loading.legacy_generation_config(str(tmp_path))
    assert (settings.min_length, hasattr(settings, "hidden_size")) == (3, False)


def test_is_quantized():
    model = tiny_model()
    model.is_quantized = True
    with pytest.raises(ValueError, match="quantized"):
        model.half()
    loading.allow_casts_and_plain_saving(model)
    assert model.half().dtype == torch.float16


def test_weight_conversions():
    model = tiny_model("mixtral")
    state = model.state_dict()
    assert converters.revert_weight_conversion(model, state).keys() != state.keys()
    loading.allow_casts_and_plain_saving(model)
    assert converters.revert_weight_conversion(model, state).keys() == state.keys()


def test_rename_source_key_and_the_steps_that_stack_experts():
    every = converters.get_model_conversion_mapping(tiny_model("mixtral"))
    renamings, joins = (
        [each for each in every if isinstance(each, kind)]
        for kind in (converters.WeightRenaming, converters.WeightConverter)
    )
    stored = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    name, pattern = converters.rename_source_key(stored, renamings, joins)
    (join,) = (each for each in joins if pattern in each.source_patterns)
    assert name == "model.layers.0.mlp.experts.gate_up_proj"
    assert [*map(type, join.operations)] == [converters.MergeModulelist, converters.Concatenate]


def test_dot_natural_key():
    assert sorted(["a.10.b", "a.9.b"], key=converters.dot_natural_key) == ["a.9.b", "a.10.b"]


def test_module_parameters():
    layer = torch.nn.Linear(2, 2)
    parameter_table(layer)["weight"] = doubled = 2 * layer.weight
    assert layer.weight is doubled


@pytest.mark.parametrize("part", ["", "model.layers"])
def test_experts_implementation(part):
    model = tiny_model("mixtral")
    before = model.get_experts_implementation()
    with one_expert_at_a_time(model.get_submodule(part)):
        assert model.get_experts_implementation() == {"": "eager"} != before
    assert model.get_experts_implementation() == before
