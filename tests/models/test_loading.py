"""Our loaders build the model that transformers' `from_pretrained` builds from the same files."""

import json
import warnings

import pytest
import strangers
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from odd_models import ROUTED, edit_json, edit_weights, save, vision_model, with_own_head
from safetensors.torch import load_file, save_file
from support import relative_error
from tiny import logits, other_model, tiny_model, token_ids

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.models import foreign, load
from fewbits.models.hf_quantizer import record
from fewbits.models.streaming import StreamedFloatModel
from fewbits.modules.parameters import parameter_refs

MODELS = {
    "llama": tiny_model,
    "qwen2": lambda: tiny_model("qwen2"),
    "gpt2": lambda: tiny_model("gpt2"),
    "mixtral": lambda: tiny_model("mixtral"),
    "glm4_moe": lambda: tiny_model("glm4_moe", **ROUTED),
    "gemma3": vision_model,
    "bert": lambda: other_model("BertForMaskedLM")[0],
    "t5": lambda: other_model("T5ForConditionalGeneration")[0],
}


def names_of(model):
    by_parameter = {ref.parameter: ref for ref in parameter_refs(model)}
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return by_parameter[ends[0].weight].name, by_parameter[ends[1].weight].places[-1].name


def stored_table(tensors, model):
    table = model.get_input_embeddings().weight
    return next(k for k, t in tensors.items() if t.shape == table.shape and t.equal(table))


def copy_head(tensors, model):
    tensors.setdefault(names_of(model)[1], tensors[stored_table(tensors, model)])


def own_head(tensors, model):
    tensors.setdefault(
        names_of(model)[1], 0.1 * torch.randn_like(model.get_input_embeddings().weight)
    )


def head_alone(tensors, model):
    copy_head(tensors, model)
    del tensors[stored_table(tensors, model)]


def legacy_names(tensors, _):
    for name in [*tensors]:
        old = name.replace("LayerNorm.weight", "LayerNorm.gamma")
        tensors[old.replace("LayerNorm.bias", "LayerNorm.beta")] = tensors.pop(name)


def no_prefix(tensors, model):
    for name in [*tensors]:
        tensors[name.removeprefix(f"{model.base_model_prefix}.")] = tensors.pop(name)


def extra(tensors, _):
    tensors |= {"v_head.weight": torch.ones(1, 64), "model.rotary_emb.inv_freq": torch.ones(8)}


def missing(tensors, _):
    del tensors[max(name for name, t in tensors.items() if t.ndim == 2 and ".1." in name)]


def mixed_dtypes(tensors, _):
    for index, name in enumerate(sorted(tensors)):
        tensors[name] = tensors[name].to([torch.bfloat16, torch.float16, torch.float64][index % 3])


def shard(folder):
    tensors, places = load_file(folder / "model.safetensors"), {}
    for index in range(3):
        part = {name: tensors[name] for name in sorted(tensors)[index::3]}
        save_file(part, folder / f"part-{index}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(part, f"part-{index}.safetensors")
    (folder / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def assert_streams_as_transformers_loads(kind, folder):
    def stream():
        return StreamedFloatModel(str(folder), load.load_config(folder), torch.device("cpu"))

    try:
        theirs, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    except RuntimeError:  # an expert is missing
        report = None
    if not report or report["missing_keys"]:
        for attempt in lambda: stream().check_values(), lambda: fb.load_model(folder):
            with pytest.raises(ValueError, match=r"lacks|missing|has shape"):
                attempt()
        return
    ours = stream()
    groups = [
        [sorted(p.name for p in s.places) for s in parameter_refs(m)] for m in (ours.model, theirs)
    ]
    assert sorted(groups[0]) == sorted(groups[1])
    for ref in ours.parameter_refs:
        assert torch.equal(ours.weight(ref), theirs.get_parameter(ref.name)), ref.name
    for name, buffer in theirs.named_buffers():
        assert torch.equal(ours.model.get_buffer(name), buffer), name
    if theirs.can_generate():
        assert ours.model.generation_config.to_dict() == theirs.generation_config.to_dict()
    ids = token_ids(1, 8)
    inputs = {"decoder_input_ids": ids} if theirs.config.is_encoder_decoder else {}
    with ours.running():
        assert torch.equal(ours.model(ids, **inputs).logits, theirs(ids, **inputs).logits)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*does not use")
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    head=st.sampled_from([None, copy_head, own_head, head_alone]),
    edits=st.sets(st.sampled_from([legacy_names, no_prefix, extra, mixed_dtypes]), max_size=2),
    says_tied=st.sampled_from([None, True, False]),
    is_sharded=st.booleans(),
    has_generation_config=st.booleans(),
)
def test_odd_checkpoints_stream_as_transformers_loads_them(
    tmp_path_factory, name, head, edits, says_tied, is_sharded, has_generation_config
):
    model, folder = MODELS[name](), tmp_path_factory.mktemp("odd")
    model.save_pretrained(folder)
    for edit in filter(None, [head, *sorted(edits, key=lambda each: each.__name__)]):
        edit_weights(folder, lambda tensors, edit=edit: edit(tensors, model))
    if says_tied is not None:
        edit_json(folder / "config.json", tie_word_embeddings=says_tied)
    if not has_generation_config:
        (folder / "generation_config.json").unlink(missing_ok=True)
        edit_json(folder / "config.json", repetition_penalty=1.3)
    if is_sharded:
        shard(folder)
    assert_streams_as_transformers_loads(type(model), folder)


@pytest.mark.parametrize("name", MODELS)
def test_a_missing_tensor_is_an_error(tmp_path, name):
    model = MODELS[name]()
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda tensors: missing(tensors, model))
    assert_streams_as_transformers_loads(type(model), tmp_path)


def test_a_missing_expert_is_an_error(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    edit_weights(tmp_path, lambda tensors: tensors.pop(name))
    assert_streams_as_transformers_loads(type(model), tmp_path)


@pytest.mark.parametrize("kind", ["fewbits", "gguf", "compressed-tensors", "float"])
@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_a_stored_head_is_kept_though_the_config_says_tied(quantize, tmp_path, kind, stream):
    with_own_head(tiny_model(), tmp_path / "merged")
    quantize(stream, "--to", kind, "--weights", "int8", "--method", "nearest", source="merged")
    original = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert relative_error(logits(fb.load_model("out")), logits(original)) < 0.05
    if kind != "gguf":  # vLLM would believe the config
        assert not transformers.AutoConfig.from_pretrained("out").tie_word_embeddings


def test_packed_weights_with_equal_codes_are_not_tied(tmp_path):
    model = other_model("T5ForConditionalGeneration")[0]
    model.lm_head.weight = torch.nn.Parameter(2 * model.shared.weight.detach())
    fb.save_model(fb.quantize_model(model, "int8", "nearest"), tmp_path)
    again = fb.load_model(tmp_path)
    assert torch.equal(again.lm_head.weight, 2 * again.shared.weight)
    assert again.encoder.embed_tokens.weight is again.shared.weight


def test_a_foreign_checkpoint_keeps_its_own_head(tmp_path):
    strangers.write_gptq(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    head = torch.randn(258, 64).bfloat16()
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": head}))
    model = fb.load_model(tmp_path)
    assert torch.equal(model.lm_head.weight, head.float())
    assert not torch.equal(model.model.embed_tokens.weight, head.float())


@pytest.mark.parametrize("write", [strangers.write_gptq, strangers.write_awq, "plain", "ours"])
def test_a_tensor_that_nothing_uses_is_named(tmp_path, write):
    if write == "plain":
        tiny_model().save_pretrained(tmp_path)
    elif write == "ours":
        fb.save_model(fb.quantize_model(tiny_model()), tmp_path)
    else:
        write(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not use")
        fb.load_model(tmp_path)
    name = "model.layers.0.mlp.up_proj.bias"
    tensors = fb.load_tensors(tmp_path / "model.safetensors") | {name: torch.ones(96)}
    fb.save_tensors(tensors, tmp_path / "model.safetensors", overwrite=True)
    with pytest.warns(UserWarning, match=f"does not use these tensors of .*: {name}$"):
        fb.load_model(tmp_path)


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_the_command_names_unused_tensors(run, tmp_path, stream):
    edit_weights(save(tiny_model(), tmp_path / "odd"), lambda tensors: extra(tensors, None))
    status, _, err = run("quantize", "odd", "-o", "out", stream, "--method", "nearest")
    assert (status, err.count("v_head.weight"), "inv_freq" in err) == (0, 1, False)


def test_an_adapter_beside_the_weights_is_not_dropped_in_silence(run, tmp_path):
    (save(tiny_model(), tmp_path / "odd") / "adapter_config.json").write_text("{}")
    assert "merge_and_unload" in run("quantize", "odd", "-o", "out", "--stream")[2]


def test_an_adapter_alone_is_named_as_one(run, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "only a PEFT adapter" in run("generate", tmp_path, "hi")[2]


def test_the_config_may_name_the_weight_file(tmp_path):
    model = tiny_model()
    tiny_model(initializer_range=0.5).save_pretrained(tmp_path / "other")
    model.save_pretrained(tmp_path)
    (tmp_path / "other/model.safetensors").rename(tmp_path / "chosen.safetensors")
    edit_json(tmp_path / "config.json", transformers_weights="chosen.safetensors")
    assert_streams_as_transformers_loads(type(model), tmp_path)
    fb.save_model(fb.quantize_model(fb.load_model(tmp_path)), tmp_path / "out")
    assert isinstance(fb.load_model(tmp_path / "out").lm_head.weight, fb.Tensor)


@pytest.mark.parametrize("activations", ["bf16", "fp16"])
def test_what_transformers_keeps_in_float32_stays_so(quantize, tmp_path, activations):
    model, name = (
        tiny_model("glm4_moe", **ROUTED),
        "model.layers.1.mlp.gate.e_score_correction_bias",
    )
    biases = model.state_dict()[name].uniform_(4.99, 5.01).clone()
    save(model, tmp_path / "routed")
    quantize("--activations", activations, "--method", "nearest", "--stream", source="routed")
    fb.quantize_model(model, fb.Recipe(activations=activations))
    for each in model, fb.load_model("out"), fb.load_model("out").dequantize():
        assert torch.equal(each.state_dict()[name], biases)
        assert logits(each).dtype.itemsize == 2


def test_layers_that_overflow_float16_stay_plain_unless_named(tmp_path):
    for overrides in {}, {"*.wo": "int8"}:
        model, inputs = other_model("T5ForConditionalGeneration")
        fb.quantize_model(model, fb.Recipe(activations="fp16", overrides=overrides))
        fb.save_model(model, tmp_path, overwrite=True)
        for each in model, fb.load_model(tmp_path):
            weight = each.encoder.block[0].layer[1].DenseReluDense.wo.weight
            assert (weight.dtype, isinstance(weight, fb.Tensor)) == (torch.float32, bool(overrides))
            assert each(**inputs, decoder_input_ids=token_ids(8, 2)).logits.isfinite().all()


def test_a_first_parameter_in_float32_does_not_change_the_saved_activations(tmp_path):
    model = tiny_model("qwen2")
    model._keep_in_fp32_modules_strict = {"embed_tokens"}
    fb.save_model(fb.quantize_model(model, fb.Recipe(activations="bf16")), tmp_path)
    assert fb.load_model(tmp_path).lm_head.weight.dtype == torch.bfloat16


def test_a_table_that_transformers_computes_loads_packed(tmp_path):
    model = fb.quantize_model(tiny_model("roformer", is_decoder=True))
    fb.save_model(model, tmp_path)
    assert torch.equal(logits(fb.load_model(tmp_path)), logits(model))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_cpu_replaces_the_arithmetic_that_a_gpu_chose(device, tmp_path):
    recipe = fb.Recipe("int4", compute=None, activations="bf16")
    model = fb.quantize_model(tiny_model(), recipe, "nearest")
    record(model.config.quantization_config, recipe, device)
    fb.save_model(model, tmp_path / "first")
    loaded = fb.load_model(tmp_path / "first")
    fb.save_model(loaded, tmp_path / "second")
    chosen = fb.quantize_model(tiny_model(), "int4", "nearest") if device == "cuda" else model
    for each in loaded, fb.load_model(tmp_path / "second"):
        assert (each.dtype, describe_path(each)) == (chosen.dtype, describe_path(chosen))
        assert torch.equal(logits(each, token_ids(1, 9)), logits(chosen, token_ids(1, 9)))
    assert fb.load_model(tmp_path / "first", compute="none").dtype == torch.bfloat16
    assert load.load_to_convert(str(tmp_path / "first"), None).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("compute", "is_chosen_again"), [("auto", True), ("int8:g32", True), ("int8:token", False)]
)
def test_a_gpu_replaces_the_arithmetic_that_a_cpu_chose(compute, is_chosen_again, tmp_path):
    model = fb.quantize_model(tiny_model(), fb.Recipe("int4", compute=compute), "nearest")
    fb.save_model(model, folder := str(tmp_path / "model"))
    recipe = load.saved_recipe(folder, load.load_config(folder), torch.device("cuda"))
    assert ((recipe.compute, recipe.activations) == ("auto", None)) == is_chosen_again


def test_a_gguf_files_floats_stay_packed_for_a_gpu(quantize):
    quantize("--to=gguf", "--weights=fp16", "--method=nearest", output="a.gguf")
    rounding = foreign.Rounding("auto", torch.device("cuda"), "never")
    model = load._load("a.gguf", load.load_config("a.gguf"), None, rounding)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert (weight.format, weight.dtype) == (fb.Format("fp16"), torch.bfloat16)
    assert model.model.norm.weight.dtype == torch.bfloat16
    expected = logits(fb.load_model("a.gguf"), ids := token_ids(1, 9))
    assert (logits(model, ids) - expected).norm() < 0.05 * expected.norm()
