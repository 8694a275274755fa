"""Each architecture through GGUF and back. tests/checks/check_llama_cpp.py runs the same files."""

from types import SimpleNamespace

import gguf
import pytest
from gguf_models import (
    NAMES,
    assistant,
    drafted,
    float_model,
    is_fused,
    outputs,
    quantized_for_gguf,
    saved,
    values_in,
    write,
)
from support import relative_error
from tiny import byte_tokenizer

import fewbits as fb
from fewbits.errors import InputError
from fewbits.gguf.model.config import entry_of_file
from fewbits.gguf.model.experts import SoftmaxRouter
from fewbits.gguf.model.settings import Metadata
from fewbits.inference.adapter import describe_path
from fewbits.modules.meta_model import skeleton_like
from fewbits.workflows.targets import TARGETS

GGUF = TARGETS["gguf"]
QUICK = "gpt2", "gpt_neox", "granitemoe", "gemma3 with vision", "gpt_oss", "qwen3_5", "bert"
QUICK += "glm4_moe_lite", "nemotron_h latent experts", "modernbert"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.exhaustive) for x in NAMES]
)
def test_a_model_comes_back_from_its_file(tmp_path, name):
    model = float_model(name)
    outline = GGUF.outline(skeleton_like(model), byte_tokenizer())
    path = write(quantized_for_gguf(model), tmp_path / "m.gguf")
    again = fb.load_model(path, compute="none")
    assert relative_error(outputs(again), outputs(model)) < 1e-4
    if is_fused(model):
        assert describe_path(again) == describe_path(model)
        assert describe_path(again).startswith("fused")

    file = gguf.GGUFReader(path)
    assert outline.header_bytes == file.data_offset
    for planned, tensor in zip(outline.tensors, file.tensors, strict=True):
        assert (planned.name, planned.shape) == (tensor.name, tuple(tensor.shape[::-1]))
        assert tensor.tensor_type.name == ("Q8_0" if planned.parameter else planned.kind.name)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((x, x) for x in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")),
        ("qwen3_vl", "qwen3"),
        ("qwen3_vl_moe", "qwen3_moe"),
    ],
)
def test_a_file_is_read_as_the_right_class(tmp_path, name, kind):
    assert fb.load_model(write(float_model(name), tmp_path / "m.gguf")).config.model_type == kind


def deepseek2(values):
    values = {"block_count": 27} | values
    file = {"architecture": "deepseek2", "shapes": {}, "fetch": None, "projector": None}
    return Metadata(SimpleNamespace(values=values, **file))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ({}, "deepseek_v2"),
        ({"expert_gating_func": 2}, "deepseek_v3"),
        ({"expert_gating_func": 2, "tokenizer.ggml.pre": "glm4"}, "glm4_moe_lite"),
        ({"block_count": 48, "nextn_predict_layers": 1, "vocab_size": 154880}, "glm4_moe_lite"),
    ],
)
def test_another_programs_deepseek2_is_told_apart(values, kind):
    assert entry_of_file(deepseek2(values))[0] == kind


def test_a_softmax_router_unlike_llama_cpps_is_not_read_silently():
    file = deepseek2({"expert_group_count": 8, "expert_group_used_count": 3})
    with pytest.warns(UserWarning, match="by their best two"):
        assert SoftmaxRouter().read(file, {})["topk_method"] == "group_limited_greedy"
    with pytest.raises(InputError, match="its router is neither"):
        SoftmaxRouter().read(deepseek2({"expert_weights_norm": True}), {})


def test_qwen3_vl_is_ready_for_a_vision_tower_and_rotates_every_frequency(tmp_path):
    model = float_model("qwen3_vl", head_dim=128)
    model.config.text_config.rope_parameters["mrope_section"] = [24, 20, 20]
    values = values_in(write(model, tmp_path / "m.gguf"))
    assert values["qwen3vl.n_deepstack_layers"] == 3
    assert values["qwen3vl.rope.dimension_sections"] == [22, 21, 21, 0]


@pytest.mark.parametrize("is_ordered", [False, True])
def test_gemma_4s_assistant_comes_back_from_its_file(run, is_ordered):
    model = assistant(use_ordered_embeddings=is_ordered)
    status, _, err = run("convert", saved(model, "source"), "--to", "gguf", "-o", "wide.gguf")
    assert (status, "leaves out the centroids" in err) == (0, is_ordered)
    model.config.use_ordered_embeddings = False
    again = fb.load_model("wide.gguf")
    assert type(again) is type(model)
    assert relative_error(drafted(again), drafted(model)) < 1e-5
    path = write(quantized_for_gguf(model), "m.gguf")
    assert relative_error(drafted(fb.load_model(path, compute="none")), drafted(model)) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
         "topk_method"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("glm4_moe", {"n_shared_experts": 0}, "n_shared_experts"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        ("glm4_moe_lite", {"rope_interleave": False}, "rope_interleave"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
        ("lfm2_moe", {"use_expert_bias": False}, "use_expert_bias"),
        ("granite4", {"mamba_conv_bias": False}, "mamba_conv_bias"),
        ("nemotron_h", {"layers_block_type": ["full_attention", "mlp", "moe"]}, "both mlp and moe"),
        ("nemotron_h", {"time_step_limit": (0.1, 1.0)}, "time_step_limit"),
        ("nemotron_h", {"use_conv_bias": False}, "use_conv_bias"),
        ("nemotron_h", {"layers_block_type": ["linear_attention", "mlp"] * 2}, "attention"),
        ("nemotron_h experts", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3_vl_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("modernbert", {"norm_bias": True}, "norm_bias"),
        ("modernbert", {"hidden_activation": "relu"}, "hidden_activation"),
        ("assistant", {"backbone_hidden_size": 32}, "as wide as its target"),
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_what_llama_cpp_would_run_otherwise_is_refused(name, changes, cause):
    model = assistant(**changes) if name == "assistant" else float_model(name, **changes)
    with pytest.raises(InputError, match=cause):
        GGUF.check(skeleton_like(model), byte_tokenizer())
