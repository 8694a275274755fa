"""The table of architectures that run fused. docs/architecture.md says how to add one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import modeling_outputs

from fewbits.inference.fusion.attention import Attention
from fewbits.inference.fusion.latent_attention import LatentAttention
from fewbits.inference.fusion.mixtures import Mixture, NormedMixture
from fewbits.inference.fusion.recurrent import DeltaNet, Mamba, ShortConvolution
from fewbits.inference.fusion.sublayers import (
    ByType,
    GatedInput,
    If,
    LayerEmbeddings,
    Mlp,
    Normed,
    Parallel,
    PostNorm,
    Scale,
    Series,
    Sublayer,
    Unfused,
)
from fewbits.inference.kv_cache import Call

Noise = Callable[..., torch.Tensor]  # makes random values of a shape


@dataclass(frozen=True)
class Decoder:
    """What a decoder does around its layers. With this, the engine runs it as a graph."""

    embeddings: str = "embed_tokens"
    embedding_scale: str | None = None
    positions: str | None = None  # learned position embeddings
    rotary: str | None = "rotary_emb"
    norm: str = "norm"
    inputs: Sublayer | None = None  # makes the layers' other inputs, from the embeddings
    logit_divisor: str | None = None  # This and the soft cap are settings of the config.
    soft_cap: str | None = None


@dataclass(frozen=True)
class Shell:
    """What a body without a graph does around its layers. With this, `forward` can be skipped."""

    output: type
    tokens: str
    positions: str
    types: str | None = None  # An encoder has this table, and a decoder has not.
    padding_id: str | None = None  # Positions count on from this token's id, and leave it out.
    first_norm: str | None = None
    last_norm: str | None = None
    pooler: str | None = None


@dataclass(frozen=True)
class Architecture:
    """A body, which is the module that calls a list of layers in turn."""

    layer: Sublayer
    decoder: Decoder | None = None
    layers: str = "layers"
    norm_offset: float = 0  # what the norms add to their weights
    residual_scale: str | None = None  # the layer's attribute that multiplies each sublayer
    repeats_rotary: bool = True  # whether a layer's cosines and sines each come twice over
    # The first layer's module that makes a bias for the scores, which each layer then passes on.
    position_bias: str | None = None
    # Makes a short input for a body that takes no tokens. It gets a copy, which it may change.
    sample: Callable[[Any, Noise], Call] | None = None
    shell: Shell | None = None


def _never(*_: object) -> bool:
    return False


def _pre_norm(attention: Sublayer, mlp: Sublayer) -> Series:
    return Series(Normed(attention, "input_layernorm"), Normed(mlp, "post_attention_layernorm"))


# Llama and its relatives.

_QK_NORMS = Attention(norms=("q_norm", "k_norm"))
_SLIDING = Attention(always_slides=True)


def _llama(attention: Sublayer, mlp: Sublayer | None = None) -> Architecture:
    return Architecture(_pre_norm(attention, mlp or Mlp()), Decoder())


def _grows_with_position(config: Any) -> tuple[torch.Tensor, int]:
    rope = config.rope_parameters
    period = rope["original_max_position_embeddings"]
    turns = torch.arange(config.max_position_embeddings // period + 1024, device="cpu").float()
    return 1 + rope["llama_4_scaling_beta"] * turns[:, None].log1p(), period


_LLAMA = _llama(Attention())
_SMOLLM3 = _llama(Attention(is_rotary=lambda reader, module: bool(reader.get(module, "use_rope"))))
_PHI3 = _llama(
    replace(_SLIDING, qkv=("qkv_proj",)),
    Mlp("mlp", "gate_up_proj", "gate_up_proj", activation="activation_fn"),
)
_OLMO = Architecture(
    Series(
        Normed(_QK_NORMS, after="post_attention_layernorm"),
        Normed(Mlp(), after="post_feedforward_layernorm"),
    ),
    Decoder(),
)
_GRANITE = Architecture(
    _LLAMA.layer,
    Decoder(embedding_scale="embedding_multiplier", logit_divisor="logits_scaling"),
    residual_scale="residual_multiplier",
)

# Gemma.

_CAPPED = Decoder(soft_cap="final_logit_softcapping")


def _gemma(attention: Attention) -> Architecture:
    layer = Series(
        Normed(attention, "input_layernorm", "post_attention_layernorm"),
        Normed(Mlp(), "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
    return Architecture(layer, _CAPPED, norm_offset=1)


_GEMMA4_MLP_AND_EXPERTS = Parallel(
    Normed(Mlp(), "pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
    Normed(
        NormedMixture("", "router", norm="pre_feedforward_layernorm_2"),
        after="post_feedforward_layernorm_2",
    ),
)
_GEMMA4_EMBEDDING = GatedInput(
    "per_layer_input", "per_layer_input_gate", "per_layer_projection", "act_fn"
)
_GEMMA4 = Architecture(
    Series(
        Normed(
            Attention(norms=("q_norm", "k_norm", "v_norm")),
            "input_layernorm",
            "post_attention_layernorm",
        ),
        Normed(
            If(
                "enable_moe_block",
                _GEMMA4_MLP_AND_EXPERTS,
                Normed(Mlp(), "pre_feedforward_layernorm"),
            ),
            after="post_feedforward_layernorm",
        ),
        If(
            "hidden_size_per_layer_input",
            Normed(_GEMMA4_EMBEDDING, after="post_per_layer_input_norm"),
        ),
        Scale("layer_scalar"),
    ),
    replace(_CAPPED, inputs=If("hidden_size_per_layer_input", LayerEmbeddings())),
)

# GPT-2 and GPT-NeoX.

_GPT2 = Architecture(
    Series(
        Normed(Attention("attn", ("c_attn",), output="c_proj", is_rotary=_never), "ln_1"),
        If("crossattention", Unfused("GPT-2's cross-attention")),
        Normed(Mlp("mlp", None, "c_fc", "c_proj", "act"), "ln_2"),
    ),
    Decoder("wte", positions="wpe", rotary=None, norm="ln_f"),
    layers="h",
)
_NEOX_SUBLAYERS = _pre_norm(
    Attention("attention", ("query_key_value",), "head", "dense", dims="head_size"),
    Mlp("mlp", None, "dense_h_to_4h", "dense_4h_to_h", "act"),
)
_NEOX = Architecture(
    If("use_parallel_residual", Parallel(*_NEOX_SUBLAYERS.members), _NEOX_SUBLAYERS),
    Decoder("embed_in", norm="final_layer_norm"),
)

# Mixtures of experts.


def _where_routed(mixture: Mixture) -> If:
    return If("mlp.experts", mixture, Mlp())


_GRANITE_MIXTURE = Mixture("block_sparse_moe", "router")
_GPT_OSS = replace(
    _llama(Attention(), Mixture("mlp", "router")),
    repeats_rotary=False,
)
_DEEPSEEK_MLP = _where_routed(Mixture(scores="sigmoid", shared=Mlp("shared_experts")))
_DEEPSEEK = _llama(LatentAttention(), _DEEPSEEK_MLP)
_DEEPSEEK_V2 = _llama(
    LatentAttention(pairing="neighbours"),
    _where_routed(Mixture(shared=Mlp("shared_experts"), normalizes=False)),
)

# Hybrids.

_QWEN_HYBRID = Architecture(
    _pre_norm(
        If(
            "self_attn",
            replace(_QK_NORMS, is_gated=True),
            DeltaNet("linear_attn"),
        ),
        _where_routed(Mixture(shared=Mlp("shared_expert"), shared_gate="shared_expert_gate")),
    ),
    Decoder(),
    norm_offset=1,
)
_LFM2_ATTENTION = Attention(output="out_proj", norms=("q_layernorm", "k_layernorm"))
_LFM2_MLP = If(
    "feed_forward.experts",
    Mixture("feed_forward", scores="sigmoid"),
    Mlp("feed_forward", "w1", "w3", "w2", None),
)
_LFM2 = Architecture(
    Series(
        Normed(If("self_attn", _LFM2_ATTENTION, ShortConvolution("conv")), "operator_norm"),
        Normed(_LFM2_MLP, "ffn_norm"),
    ),
    Decoder(norm="embedding_norm"),
)
_GRANITE4_MLP = Mlp("shared_mlp", "input_linear", "input_linear", "output_linear", "activation")
_GRANITE4_ATTENTION = Attention(
    is_rotary=lambda reader, _: reader.get(reader.config, "position_embedding_type") == "rope"
)
_GRANITE4 = Architecture(
    _pre_norm(
        If("self_attn", _GRANITE4_ATTENTION, Mamba("mamba")),
        If("has_experts", Parallel(_GRANITE_MIXTURE, _GRANITE4_MLP), _GRANITE4_MLP),
    ),
    _GRANITE.decoder,
    residual_scale="residual_multiplier",
)
_NEMOTRON_MIXTURE = Mixture(
    "mixer",
    scores="sigmoid",
    shared=Mlp("shared_experts", None),
    up="up_proj",
    latent=("fc1_latent_proj", "fc2_latent_proj"),
)
_NEMOTRON_MIXER = ByType(
    linear_attention=Mamba("mixer"),
    full_attention=Attention("mixer", is_rotary=_never),
    mlp=Mlp("mixer", None),
    moe=_NEMOTRON_MIXTURE,
)
_NEMOTRON_H = Architecture(
    Normed(_NEMOTRON_MIXER, "norm"), Decoder("embeddings", rotary=None, norm="norm_f")
)

# Encoders, and the decoders that attend to them.

_BERT_SHELL = Shell(
    modeling_outputs.BaseModelOutputWithPoolingAndCrossAttentions,
    "embeddings.word_embeddings",
    "embeddings.position_embeddings",
    "embeddings.token_type_embeddings",
    first_norm="embeddings.LayerNorm",
    pooler="pooler",
)
_BERT = Architecture(
    Series(
        Attention(
            "attention",
            ("self.query", "self.key", "self.value"),
            output="output.dense",
            settings="self",
            dims="attention_head_size",
            is_rotary=_never,
        ),
        PostNorm("attention.output.LayerNorm"),
        If("add_cross_attention", Unfused("BERT's cross-attention")),
        Mlp("", None, "intermediate.dense", "output.dense", "intermediate.intermediate_act_fn"),
        PostNorm("output.LayerNorm"),
    ),
    layers="encoder.layer",
    shell=_BERT_SHELL,
)
_ROBERTA = replace(_BERT, shell=replace(_BERT_SHELL, padding_id="embeddings.padding_idx"))

_MODERNBERT = Architecture(
    Series(
        Normed(Attention("attn", ("Wqkv",), output="Wo"), "attn_norm"),
        Normed(Mlp("mlp", "Wi", "Wi", "Wo", "act"), "mlp_norm"),
    )
)


def _four_patches(body: Any, noise: Noise) -> Call:
    patches = body.embeddings.patch_embeddings
    pixels = noise(1, patches.num_channels, *(2 * size for size in patches.patch_size))
    return {"pixel_values": pixels, "interpolate_pos_encoding": True}


_VIT = Architecture(
    Series(
        Normed(Attention("attention", is_rotary=_never), "layernorm_before"),
        Normed(Mlp("mlp", None, "fc1", "fc2", "activation_fn"), "layernorm_after"),
    ),
    sample=_four_patches,
)


def _few_frames(body: Any, noise: Noise) -> Call:
    frames = min(4, body.config.max_source_positions)
    body.config.max_source_positions = body.embed_positions.num_embeddings = frames
    return {"input_features": noise(1, body.config.num_mel_bins, 2 * frames)}


_WHISPER_ATTENTION = Attention(output="out_proj", is_rotary=_never)
_WHISPER_CROSS = replace(_WHISPER_ATTENTION, path="encoder_attn", is_cross=True)
_WHISPER = Series(
    Normed(_WHISPER_ATTENTION, "self_attn_layer_norm"),
    If("encoder_attn", Normed(_WHISPER_CROSS, "encoder_attn_layer_norm")),
    Normed(Mlp("", None, "fc1", "fc2", "activation_fn"), "final_layer_norm"),
)
_WHISPER_SHELL = Shell(
    modeling_outputs.BaseModelOutputWithPastAndCrossAttentions,
    "embed_tokens",
    "embed_positions",
    last_norm="layer_norm",
)


def _t5_attention(path: str, is_cross: bool = False) -> Normed:
    attention = Attention(
        path, ("q", "k", "v"), output="o", dims="key_value_proj_dim", is_rotary=_never
    )
    return Normed(replace(attention, is_cross=is_cross), f"{path.rpartition('.')[0]}.layer_norm")


def _t5_mlp(index: int) -> Normed:
    path = f"layer.{index}.DenseReluDense"
    gated, plain = Mlp(path, "wi_0", "wi_1", "wo", "act"), Mlp(path, None, "wi", "wo", "act")
    return Normed(If(f"{path}.wi_0", gated, plain), f"layer.{index}.layer_norm")


_T5 = Architecture(
    Series(
        _t5_attention("layer.0.SelfAttention"),
        If(
            "is_decoder",
            Series(_t5_attention("layer.1.EncDecAttention", is_cross=True), _t5_mlp(2)),
            _t5_mlp(1),
        ),
    ),
    layers="block",
    position_bias="layer.0.SelfAttention",
)

# Each body goes by the folder of its code in transformers, and by the name of its class.
ARCHITECTURES = {
    ("llama", "LlamaModel"): _LLAMA,
    ("mistral", "MistralModel"): _llama(_SLIDING),
    ("ministral", "MinistralModel"): _LLAMA,
    ("ministral3", "Ministral3Model"): _llama(replace(_SLIDING, query_scale=_grows_with_position)),
    ("qwen2", "Qwen2Model"): _LLAMA,
    ("qwen3", "Qwen3Model"): _llama(_QK_NORMS),
    ("smollm3", "SmolLM3Model"): _SMOLLM3,
    ("phi3", "Phi3Model"): _PHI3,
    ("olmo2", "Olmo2Model"): _OLMO,
    ("olmo3", "Olmo3Model"): _OLMO,
    ("granite", "GraniteModel"): _GRANITE,
    ("gemma", "GemmaModel"): replace(_LLAMA, norm_offset=1),
    ("gemma2", "Gemma2Model"): _gemma(Attention(soft_cap="attn_logit_softcapping")),
    ("gemma3", "Gemma3TextModel"): _gemma(_QK_NORMS),
    ("gemma4", "Gemma4TextModel"): _GEMMA4,
    ("gemma4_unified", "Gemma4UnifiedTextModel"): _GEMMA4,
    ("gpt2", "GPT2Model"): _GPT2,
    ("gpt_neox", "GPTNeoXModel"): _NEOX,
    ("mixtral", "MixtralModel"): _llama(_SLIDING, Mixture()),
    ("qwen3_moe", "Qwen3MoeModel"): _llama(
        replace(_QK_NORMS, always_slides=True), _where_routed(Mixture())
    ),
    ("granitemoe", "GraniteMoeModel"): replace(
        _GRANITE, layer=_pre_norm(Attention(), _GRANITE_MIXTURE)
    ),
    ("gpt_oss", "GptOssModel"): _GPT_OSS,
    ("deepseek_v2", "DeepseekV2Model"): _DEEPSEEK_V2,
    ("deepseek_v3", "DeepseekV3Model"): _DEEPSEEK,
    ("glm4_moe", "Glm4MoeModel"): _llama(
        If("self_attn.use_qk_norm", _QK_NORMS, Attention()), _DEEPSEEK_MLP
    ),
    ("glm4_moe_lite", "Glm4MoeLiteModel"): _DEEPSEEK,
    ("qwen2_vl", "Qwen2VLTextModel"): _LLAMA,
    ("qwen2_5_vl", "Qwen2_5_VLTextModel"): _LLAMA,
    ("qwen3_vl", "Qwen3VLTextModel"): _llama(_QK_NORMS),
    ("qwen3_vl_moe", "Qwen3VLMoeTextModel"): _llama(_QK_NORMS, _where_routed(Mixture())),
    ("qwen3_next", "Qwen3NextModel"): _QWEN_HYBRID,
    ("qwen3_5", "Qwen3_5TextModel"): _QWEN_HYBRID,
    ("qwen3_5_moe", "Qwen3_5MoeTextModel"): _QWEN_HYBRID,
    ("lfm2", "Lfm2Model"): _LFM2,
    ("lfm2_moe", "Lfm2MoeModel"): _LFM2,
    ("granitemoehybrid", "GraniteMoeHybridModel"): _GRANITE4,
    ("nemotron_h", "NemotronHModel"): _NEMOTRON_H,
    ("bert", "BertModel"): _BERT,
    ("roberta", "RobertaModel"): _ROBERTA,
    ("xlm_roberta", "XLMRobertaModel"): _ROBERTA,
    ("modernbert", "ModernBertModel"): _MODERNBERT,
    ("vit", "ViTModel"): _VIT,
    ("whisper", "WhisperEncoder"): Architecture(_WHISPER, sample=_few_frames),
    ("whisper", "WhisperDecoder"): Architecture(_WHISPER, shell=_WHISPER_SHELL),
    ("t5", "T5Stack"): _T5,
}


def architecture_of(module: object) -> Architecture | None:
    """Returns the entry for one of transformers' own classes. A subclass has none."""
    home = type(module).__module__.split(".")
    is_stock = home[:2] == ["transformers", "models"] and len(home) > 2
    return ARCHITECTURES.get((home[2], type(module).__name__)) if is_stock else None
