"""The table of the vision towers that fewbits writes to a projector file and reads from one.

Each entry follows llama.cpp's code for that projector's type, in its tools/mtmd. Its settings are
those of the vision config, and its outer ones those of the whole model.
"""

import math
from dataclasses import replace
from typing import Any

from fewbits.contents.fields import Array
from fewbits.errors import InputError
from fewbits.gguf.file.pairing import image_tokens
from fewbits.gguf.file.projector import FAMILIES, MERGE, TYPE, type_of
from fewbits.gguf.file.reader import GgufFile
from fewbits.gguf.model.architecture import Architecture, Placement, placement_of
from fewbits.gguf.model.rules import PLUS_ONE, Rearrange, Rule, float32, to
from fewbits.gguf.model.settings import (
    TANH_GELUS,
    Derived,
    Fixed,
    Key,
    Metadata,
    Setting,
    Values,
    present,
)
from fewbits.gguf.model.tensor_names import Tensors, in_layers
from fewbits.modules.parameters import saved_refs

_MERGE, _DEEPSTACK = f"vision.{MERGE}", "vision.is_deepstack_layers"
_CAUSAL_WIDTHS = 1536, 2560  # By these, llama.cpp knows the Gemma 4s whose images are causal.


class _Deepstack(Setting):
    """The layers of Qwen3-VL's tower whose features are added within the decoder."""

    def write(self, config: Any) -> Values:
        layers = [*getattr(config, "deepstack_visual_indexes", ())]
        flags = [index in layers for index in range(config.depth)]
        if layers != [index for index, is_on in enumerate(flags) if is_on]:
            raise InputError(f"llama.cpp cannot run deepstack_visual_indexes={layers}")
        return {_DEEPSTACK: flags}

    def read(self, file: Metadata, fields: Values) -> Values:
        layers = range(fields["depth"])  # Like llama.cpp, this goes by the tensors.
        found = [x for x in layers if f"v.deepstack.{x}.fc1.weight" in file.shapes]
        return {"deepstack_visual_indexes": found}


class _Theta(Setting):
    """The base of a tower's rotary positions, which llama.cpp does not read from the file."""

    def __init__(self, theta: float) -> None:
        self._theta = theta

    def write(self, config: Any) -> Values:
        theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", self._theta)
        if theta != self._theta:
            raise InputError(f"llama.cpp cannot run {config.model_type} with rope_theta={theta}")
        return {}


def _activation(file: Metadata, _: Any) -> str:
    is_gelu, is_silu = (file.get(f"use_{name}", bool, False) for name in ("gelu", "silu"))
    return TANH_GELUS[0] if is_gelu else "silu" if is_silu else "quick_gelu"


def _siglip_width(config: Any) -> int:
    # llama.cpp tells by their shapes whether an older file has the two layers' names swapped.
    if config.intermediate_size == config.hidden_size:
        raise InputError("llama.cpp would swap the layers of an MLP that is as wide as the tower")
    return int(config.intermediate_size)


def _gemma3_merge(config: Any) -> int:
    side = config.vision_config.image_size // config.vision_config.patch_size
    return int(side // math.isqrt(config.mm_tokens_per_image))


def _gemma3_tokens(file: Metadata, config: Any) -> int:
    side = config.vision_config["image_size"] // config.vision_config["patch_size"]
    return int(side // file.get(_MERGE, int, 4)) ** 2


def _qwen_image_size(config: Any) -> int:
    return int(math.isqrt(config.num_position_embeddings) * config.patch_size)


def _rows_of(tensor: str) -> Any:
    def rows(file: Metadata, _: Any) -> int:
        if len(shape := file.shapes.get(tensor, ())) < 2:
            raise InputError(f"it lacks its tensor {tensor}")
        return shape[-2]

    return rows


def _kernels(pieces: dict[str, Rearrange]) -> Rule:
    """llama.cpp takes the patch embedding as a convolution's kernels, which it never unpacks."""
    return Rule(pieces, is_float32=True, is_turned=True)


def _squares(config: Any, x: Array) -> Array:
    return x.reshape(len(x), 3, config.patch_size, config.patch_size)


def _channels_first(config: Any, x: Array) -> Array:
    return x.reshape(len(x), config.patch_size, config.patch_size, 3).transpose(0, 3, 1, 2)


def _frame(index: int) -> Rearrange:
    return lambda config, x: _squares(config, x.reshape(len(x), 3, 2, -1)[:, :, index])


_PATCHES, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
_WIDTHS = (
    Key("vision.embedding_length", "hidden_size"),
    Key("vision.feed_forward_length", "intermediate_size"),
    Key("vision.patch_size", "patch_size"),
    Key("use_gelu", None, bool, get=lambda c: True),
)
_LAYERS = Key("vision.block_count", "num_hidden_layers")
_HEADS = Key("vision.attention.head_count", "num_attention_heads")
_NORM = Key("vision.attention.layer_norm_epsilon", "layer_norm_eps", float)
_GELU = Fixed("hidden_act", *TANH_GELUS, "gelu"), Derived("hidden_act", _activation)
_IMAGE_SIZE = Key("vision.image_size", "image_size")
_SIGLIP = (
    *_WIDTHS, _LAYERS, _HEADS, _NORM, *_GELU, _IMAGE_SIZE, Fixed("num_channels", 3),
    Key("vision.feed_forward_length", None, get=_siglip_width),
)  # fmt: skip


def _siglip(module: str) -> Tensors:
    layer = {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
    layer |= {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")}
    return {
        **in_layers(layer, f"{module}.encoder.layers", "v.blk"),
        f"{module}.embeddings.patch_embedding.weight": _kernels({_PATCHES: _squares}),
        f"{module}.embeddings.patch_embedding.bias": "v.patch_embd.bias",
        f"{module}.embeddings.position_embedding.weight": float32(_POSITIONS),
        f"{module}.post_layernorm": "v.post_ln",
    }


def _clipped(layers: dict[str, str]) -> Tensors:
    """Gemma 4's linear layers may clip their inputs and their outputs."""
    limits = [f".{side}_{end}" for side in ("input", "output") for end in ("min", "max")]
    endings = {".linear": ""} | dict(zip(limits, limits, strict=True))
    return {ours + a: theirs + b for ours, theirs in layers.items() for a, b in endings.items()}


_GEMMA4_LAYER = {
    "input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm",
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **_clipped({f"self_attn.{name[0]}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")}),
    **_clipped({f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}),
}  # fmt: skip
_QWEN_LAYER = {
    "norm1": "ln1", "attn.qkv": "attn_qkv", "attn.proj": "attn_out",
    "norm2": "ln2", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down",
}  # fmt: skip
_QWEN_MERGER = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}

TOWERS = {each.name: each for each in (
    Architecture(
        "idefics3", _SIGLIP,
        _siglip("vision_model") | {"connector.modality_projection.proj": "mm.model.fc"},
        outer=(Key(_MERGE, "scale_factor", default=1),),
    ),
    Architecture(
        "gemma3", (*_SIGLIP, Fixed("vision_use_head", False)),
        _siglip("vision_tower") | {
            "multi_modal_projector.mm_input_projection_weight":
                float32("mm.input_projection.weight"),
            "multi_modal_projector.mm_soft_emb_norm": to("mm.soft_emb_norm", change=PLUS_ONE),
        },
        outer=(
            Key(_MERGE, None, get=_gemma3_merge), Derived("mm_tokens_per_image", _gemma3_tokens),
        ),
    ),
    Architecture(
        "gemma4v",
        (
            *_WIDTHS, _LAYERS, _HEADS, replace(_NORM, field="rms_norm_eps"), _Theta(100),
            Key(_MERGE, "pooling_kernel_size", default=3),
            replace(_IMAGE_SIZE, field=None, get=lambda c: 224),  # It is needed, but never used.
            Fixed("hidden_activation", *TANH_GELUS, "gelu"), Fixed("attention_bias", False),
            Fixed("head_dim", lambda c: c.hidden_size // c.num_attention_heads),
            Fixed("num_key_value_heads", lambda c: c.num_attention_heads),
            Derived("position_embedding_size", _rows_of(_POSITIONS)),
            present("use_clipped_linears", ("v.blk.0.attn_q.input_max",)),
            present("standardize", ("v.std_bias",)),
        ),
        in_layers(_GEMMA4_LAYER, "vision_tower.encoder.layers", "v.blk") | {
            "vision_tower.patch_embedder.input_proj.weight": _kernels({_PATCHES: _channels_first}),
            "vision_tower.patch_embedder.position_embedding_table": float32(_POSITIONS),
            "vision_tower.std_bias": "v.std_bias", "vision_tower.std_scale": "v.std_scale",
            "embed_vision.embedding_projection": "mm.input_projection",
        },
        text=(
            Fixed(
                "use_bidirectional_attention",
                lambda c: None if c.hidden_size in _CAUSAL_WIDTHS else "vision",
            ),
            # Each layer's own embedding of an image's token is that of this one.
            Derived("pad_token_id", lambda f, _: f.get("tokenizer.ggml.padding_token_id", int, 0)),
        ),
    ),
    Architecture(
        "qwen3vl_merger",
        (
            *_WIDTHS, replace(_LAYERS, field="depth"), replace(_HEADS, field="num_heads"), *_GELU,
            replace(_NORM, field=None, get=lambda c: 1e-6), _Theta(10000), _Deepstack(),
            replace(_IMAGE_SIZE, field=None, get=_qwen_image_size),
            Derived("num_position_embeddings", _rows_of(_POSITIONS)),
            Key("vision.projection_dim", "out_hidden_size"),
            Key("vision.spatial_merge_size", None, get=lambda c: 2), Fixed("spatial_merge_size", 2),
            Fixed("temporal_patch_size", 2), Fixed("in_channels", 3),
        ),
        in_layers(_QWEN_LAYER, "visual.blocks", "v.blk")
        | in_layers(_QWEN_MERGER, "visual.deepstack_merger_list", "v.deepstack")
        | {
            "visual.patch_embed.proj.weight": _kernels(
                {_PATCHES: _frame(0), f"{_PATCHES}.1": _frame(1)}
            ),
            "visual.patch_embed.proj.bias": "v.patch_embd.bias",
            "visual.pos_embed.weight": float32(_POSITIONS), "visual.merger.norm": "v.post_ln",
            "visual.merger.linear_fc1": "mm.0", "visual.merger.linear_fc2": "mm.2",
        },
    ),
)}  # fmt: skip
# By the model type of the whole model. SmolVLM's code is a copy of Idefics3's.
TOWER_OF = {"smolvlm": TOWERS["idefics3"]} | {
    model: TOWERS[kind] for kind, family in FAMILIES.items() for model in family.models.values()
}


def tower_placements(model: Any) -> list[Placement]:
    """Returns the place of each tensor of a model's tower and connector."""
    tower, config, placed = TOWER_OF[model.config.model_type], model.config.vision_config, []
    modules = {name.partition(".")[0] for name in tower.tensors}
    for ref in saved_refs(model):
        # Some releases of transformers have one more module around SigLIP.
        name = ref.name.removeprefix("model.").replace("_tower.vision_model.", "_tower.")
        if name.partition(".")[0] in modules:
            each = placement_of(ref, name, tower, config)
            if ".deepstack_merger_list." in name:  # The file numbers these by the tower's layers.
                each = replace(each, layer=str(config.deepstack_visual_indexes[int(each.layer)]))
            placed.append(each)
    return placed


def tower_metadata(config: Any) -> Values:
    """Returns the keys of a model's projector file, or raises if llama.cpp could not run it."""
    tower, text = TOWER_OF[config.model_type], config.get_text_config()
    values: Values = {"has_vision_encoder": True, "vision.projection_dim": text.hidden_size}
    parts = (tower.settings, config.vision_config), (tower.outer, config), (tower.text, text)
    for settings, part in parts:
        for setting in settings:
            values |= setting.write(part)
    general = {"general.architecture": "clip", "general.type": "mmproj", TYPE: tower.name}
    return general | {f"clip.{key}": value for key, value in values.items()}


def whole_fields(file: GgufFile, projector: GgufFile, text: Values) -> tuple[str, Values]:
    """Returns the model type and the config of a pair of files, given the text config."""
    tower, metadata, vision = TOWERS[type_of(projector.values)], Metadata(projector), Values()
    if metadata.get(_LAYERS.key, int) > len(projector.shapes):
        raise InputError(f"it claims more layers than its {len(projector.shapes)} tensors")
    for setting in tower.settings:
        vision |= setting.read(metadata, vision)
    for setting in tower.text:
        text = text | setting.read(Metadata(file), text)
    fields = {"text_config": text, "vision_config": vision}
    for setting in tower.outer:
        fields |= setting.read(metadata, fields)
    tokens = file.values["tokenizer.ggml.tokens"]
    ids = {f"{name}_id": tokens.index(token) for name, token in image_tokens(file).items()}
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    return FAMILIES[tower.name].models[file.architecture], fields | ids | tied
