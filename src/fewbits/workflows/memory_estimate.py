"""How much memory a model takes, by role, from its config alone."""

import math
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fewbits.checkpoints.native import open_checkpoint
from fewbits.errors import InputError
from fewbits.execution.batches import is_causal, longest_context, text_config
from fewbits.inference.architectures import Storage
from fewbits.inference.fused_forward import ROWS_AT_ONCE, path_name, structural_obstacle
from fewbits.inference.kv_cache import cached_layers, capacity
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.base.adamw import moment_layout
from fewbits.kernels.ops.cache import cache_codec
from fewbits.kernels.storage.encoded import Encoded, tiled_bytes
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.modules.plan import activations_of, settle_arithmetic
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.packing import packed_formats
from fewbits.tensors.products.operands import OperandType
from fewbits.tensors.products.plan import LinearPlan, has_integer_kernel, plan_linear

_META = torch.device("meta")
_MOST_CONTEXT = 1 << 24  # for a model that states no limit


@dataclass(frozen=True)
class Training:
    lora_rank: int | None  # None: every weight is trained
    state: DType  # of each of AdamW's two moments


@dataclass(frozen=True)
class Share:
    role: str
    type: str
    bytes: int


class _Planned(Storage):
    """How a skeleton's parameters will be held once the recipe is carried out."""

    def __init__(
        self,
        parameter_refs: list[ParameterRef],
        formats: dict[str, Format],
        recipe: Recipe,
        device: torch.device,
    ) -> None:
        self._formats = {id(ref.parameter): formats.get(ref.name) for ref in parameter_refs}
        self._recipe, self._device = recipe, device

    def device(self, parameter: torch.Tensor) -> torch.device:
        return self._device

    def is_float32(self, parameter: torch.Tensor) -> bool:
        return activations_of(self._recipe, self._device) == dtypes.float32

    def plan(self, weight: torch.Tensor) -> LinearPlan | None:
        if (format := self._formats[id(weight)]) is None:
            return None
        arithmetic = settle_arithmetic(self._recipe, format, self._device)
        packed = OperandType(torch.float32, format, weight.shape[-1])
        return plan_linear(packed, arithmetic, self._device)


def as_quantized(saved: Recipe, source: str) -> Recipe:
    """A saved recipe, with compute="auto" again if that is how its weights got their arithmetic.

    It names only the compute of the usual format, which "auto" does not give to an override that
    the integer kernel cannot read. The files, where they are at hand, tell if one has it anyway.
    """
    automatic = replace(saved, compute="auto")
    usual = settle_arithmetic(automatic, saved.weights, torch.device("cpu")).compute
    if usual is None or usual != saved.compute:
        return saved
    if files := sorted(Path(source).glob("*.safetensors")):
        # The estimate needs only the config, so files that cannot be read do not stop it.
        with suppress(OSError, InputError), open_checkpoint(files) as checkpoint:
            for entry in checkpoint.descriptions.values():
                if entry.get("compute") and not has_integer_kernel(Format(entry["format"])):
                    return saved
    return automatic


class Estimator:
    """`device` need not be present: it only decides the defaults, and whether blocks are fused."""

    def __init__(
        self, skeleton: Any, recipe: Recipe, device: torch.device, training: Training | None
    ) -> None:
        check_recipe(skeleton, recipe)
        self._recipe, self._device, self._training = recipe, device, training
        self._config, self._wide = text_config(skeleton), activations_of(recipe, device)
        self._slots = parameter_refs(skeleton)
        self._formats = packed_formats(self._slots, recipe, device)
        self.parameters = sum(ref.parameter.numel() for ref in self._slots)
        self.longest = longest_context(skeleton)
        self.is_decoder = is_causal(skeleton)
        planned = _Planned(self._slots, self._formats, recipe, device)
        obstacle = structural_obstacle(skeleton, planned, recipe.kv_cache)
        obstacle = obstacle or ("gradients are recorded" if training else None)
        self.is_fused, self.path = not obstacle, path_name(obstacle)
        if self.is_decoder:
            self._text_slots = _text_slots(skeleton, self._slots)
            self._layers = cached_layers(skeleton.config)  # which refuses other kinds of layer
            self._read_sizes()
        self._fixed = self._weights() + self._trained()

    def _read_sizes(self) -> None:
        config = self._config
        if getattr(config, "kv_lora_rank", None):
            raise InputError(f"fewbits cannot estimate the latent attention of {config.model_type}")
        self._hidden: int = config.hidden_size
        self._heads: int = config.num_attention_heads
        self._vocabulary: int = config.vocab_size
        self._kv_heads: int = getattr(config, "num_key_value_heads", None) or self._heads
        if getattr(config, "multi_query", False) and not getattr(
            config, "new_decoder_architecture", False
        ):
            self._kv_heads = 1
        self._dims: int = getattr(config, "head_dim", None) or self._hidden // self._heads
        names = "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim"
        self._inner: int = next(
            filter(None, (getattr(config, n, None) for n in names)), 4 * self._hidden
        )
        self._is_gated = any("gate" in ref.name for ref in self._text_slots)

    def _stored_bytes(self, ref: ParameterRef) -> int:
        format = self._formats.get(ref.name)
        if format is None:
            itemsize = self._wide.bits // 8 if ref.parameter.is_floating_point() else 0
            return ref.parameter.numel() * (itemsize or ref.parameter.itemsize)
        encoded = Encoded.empty(format, tuple(ref.as_matrix(ref.parameter).shape), _META)
        is_tiled = self._device.type == "cpu" and ref.kind != "convolution"
        return tiled_bytes(encoded, cpu_backend()) if is_tiled else encoded.nbytes

    def _weights(self) -> list[Share]:
        if self._training and not self._training.lora_rank:
            return []
        totals: dict[tuple[str, str], int] = {}
        for ref in self._slots:
            key = ref.role or "norms and biases", str(self._formats.get(ref.name, self._wide))
            totals[key] = totals.get(key, 0) + self._stored_bytes(ref)
        order = "weights", "embeddings", "norms and biases"
        return [Share(*key, totals[key]) for key in sorted(totals, key=lambda k: order.index(k[0]))]

    def _adapted(self, among: list[ParameterRef]) -> list[tuple[int, ...]]:
        """LoRA's "all-linear": every matrix but the embeddings and the head."""
        matrices = (s for s in among if s.role == "weights" and s.kind == "matrix")
        return [tuple(s.as_matrix(s.parameter).shape) for s in matrices if "lm_head" not in s.name]

    def _trained(self) -> list[Share]:
        if not self._training:
            return []
        rank, state = self._training.lora_rank, self._training.state
        shapes = [tuple(ref.parameter.shape) for ref in self._slots]
        if rank:
            shapes = [
                shape
                for out, inner in self._adapted(self._slots)
                for shape in ((rank, inner), (out, rank))
            ]
        floats = 4 * sum(map(math.prod, shapes))
        parts = (part for shape in shapes for part in moment_layout(state, shape).values())
        moments = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
        return [
            Share("adapters" if rank else "master weights", "float32", floats),
            Share("gradients", "float32", floats),
            Share("optimizer state", str(state), moments),
        ]

    def shares(self, context: int, batch: int) -> list[Share]:
        if not self.is_decoder:
            return self._fixed
        if self._training:
            return [
                *self._fixed,
                Share("activations", self._wide.name, self._saved(context * batch)),
            ]
        passing = Share("activations", self._wide.name, self._passing(context, batch))
        return [*self._fixed, self._cache(context, batch), passing]

    def _windows(self, context: int) -> list[int]:
        """The tokens that each layer attends to."""
        window = getattr(self._config, "sliding_window", None) or context
        kinds = getattr(self._config, "layer_types", None) or ["sliding"] * self._layers
        return [min(context, window) if "sliding" in kind else context for kind in kinds]

    def _cache(self, context: int, batch: int) -> Share:
        format = self._recipe.kv_cache or as_format(self._wide)
        row = sum(part.nbytes for part in cache_codec(format, self._dims).empty((), _META))
        # transformers' own cache keeps a view of all that it read, even under a sliding window.
        is_ours = self._recipe.kv_cache or self.is_fused
        tokens = self._layers * (capacity(format, context) if is_ours else context)
        return Share("KV cache", str(format), 2 * batch * self._kv_heads * tokens * row)

    def _passing(self, context: int, batch: int) -> int:
        """The peak while a prompt of the whole context is read."""
        hidden, inner, queries = self._hidden, self._inner, self._heads * self._dims
        tokens, logits = context * batch, 4 * batch * self._vocabulary
        if self.is_fused:
            at_once = batch * min(context, max(1, ROWS_AT_ONCE // batch))
            scratch = at_once * (2 * queries + 2 * self._kv_heads * self._dims + inner + self._dims)
            joined = tokens * hidden * (tokens > at_once)  # made once the scratch is freed
            return 4 * (2 * tokens * hidden + max(scratch, joined)) + logits
        # A gate holds three wide results at once, and an unfused GELU four.
        widest = (3 if self._is_gated else 4) * inner
        return tokens * (widest + 4 * hidden) * self._wide.bits // 8 + logits

    def _saved(self, tokens: int) -> int:
        """What the backward pass needs, and the loss's own float32 tensors at their peak."""
        assert self._training is not None
        hidden, keys = self._hidden, self._kv_heads * self._dims
        inner = self._inner * (getattr(self._config, "num_experts_per_tok", None) or 1)
        norms = 2 * hidden * (2 if self._training.lora_rank else 3)
        layer = (
            norms + 2 * self._heads * self._dims + 2 * keys + (4 if self._is_gated else 5) * inner
        )
        return tokens * (self._layers * layer * self._wide.bits // 8 + 12 * self._vocabulary)

    def flops(self, context: int) -> int:
        """For one token at the end of the context. A multiplication and its addition count as 2."""
        weights = 0
        for ref in (ref for ref in self._text_slots if ref.role and ref.is_multiplied):
            count = ref.parameter.numel()
            if ref.kind == "experts":
                count = count // ref.parts * getattr(self._config, "num_experts_per_tok", ref.parts)
            weights += 2 * count
        attention = 4 * self._heads * self._dims * sum(self._windows(context))
        if not self._training:
            return weights + attention
        if rank := self._training.lora_rank:  # frozen weights pass gradients on, but get none
            adapted = sum(map(sum, self._adapted(self._text_slots)))
            return 2 * weights + 3 * attention + 6 * rank * adapted
        return 3 * (weights + attention)

    def longest_within(self, memory: int, batch: int) -> int:
        """0 if not even one token fits."""

        def total(context: int) -> int:
            return sum(share.bytes for share in self.shares(context, batch))

        return bisect_right(range(1, (self.longest or _MOST_CONTEXT) + 1), memory, key=total)


def _text_slots(skeleton: Any, every: list[ParameterRef]) -> list[ParameterRef]:
    """Those that a token of text passes through, which leaves a vision tower out."""
    if text_config(skeleton) is skeleton.config:
        return every
    parts = skeleton.get_decoder(), skeleton.get_output_embeddings()
    used = {id(parameter) for part in parts if part is not None for parameter in part.parameters()}
    return [ref for ref in every if id(ref.parameter) in used]
