"""Estimates the memory that a model takes, by role, without reading its weights."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fewbits.checkpoints.embedding import cross_encoder_of, pipeline_of
from fewbits.checkpoints.inspection import listing_of
from fewbits.checkpoints.native import open_checkpoint
from fewbits.errors import InputError
from fewbits.evaluation.size_breakdown import CARRIED
from fewbits.execution.batches import is_causal, longest_context, text_config
from fewbits.inference.adapter import predict_path
from fewbits.inference.cache_choice import usual_format
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.fusion.coverage import FUSED, Coverage, unfused
from fewbits.inference.fusion.reader import NotCoveredError, Storage, Watched
from fewbits.inference.kv_cache import cache_layers
from fewbits.inference.packed_layer import ATTENTION_LAYERS, capacity
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.base.adamw import moment_layout
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.ops.cache import cache_codec
from fewbits.kernels.storage.encoded import Encoded, tiled_bytes
from fewbits.models.carrying import find_unused
from fewbits.modules.carried import carried_format
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.modules.plan import activations_of, settle_arithmetic
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.packing import packed_formats
from fewbits.quantization.unmeasured import at_risk, with_safe_format
from fewbits.runtime.steps import (
    Attend,
    Buffer,
    Heads,
    Host,
    Operand,
    Recurrent,
    Scan,
    Step,
    Weight,
)
from fewbits.runtime.store import MOST_ROWS
from fewbits.tensors.products.operands import OperandType
from fewbits.tensors.products.plan import LinearPlan, has_integer_kernel, plan_linear

_META = torch.device("meta")
_MOST_CONTEXT = 1 << 24  # for a model that states no limit


@dataclass(frozen=True)
class Share:
    """One row of an estimate."""

    role: str
    type: str
    bytes: int


class _PlannedStorage(Storage):
    """Says how a meta model's parameters will be held once the recipe has been applied."""

    def __init__(self, refs: list[ParameterRef], recipe: Recipe, device: torch.device) -> None:
        super().__init__()
        self.formats = packed_formats(refs, recipe, device)
        self._by_id = {id(ref.parameter): self.formats.get(ref.name) for ref in refs}
        self._recipe, self._device = recipe, device

    def device(self, parameter: torch.Tensor) -> torch.device:
        return self._device

    def is_float32(self, parameter: torch.Tensor) -> bool:
        return activations_of(self._recipe, self._device) == dtypes.float32

    def weight(self, weight: Any, is_transposed: bool) -> Weight:
        return Weight(None, None, None)  # Planned steps never run.

    def plan(self, weight: torch.Tensor, is_transposed: bool) -> LinearPlan | None:
        if (format := self._by_id.get(id(weight))) is None:
            return None
        arithmetic = settle_arithmetic(self._recipe, format, self._device)
        dtype = TORCH_DTYPES[activations_of(self._recipe, self._device)]
        packed = OperandType(dtype, format, weight.shape[-2 if is_transposed else -1])
        return plan_linear(packed, arithmetic, self._device)


def as_quantized(saved: Recipe, source: str) -> Recipe:
    """Returns a saved recipe, with compute="auto" restored if that is how it was quantized.

    A saved recipe names only the compute of its main format, but "auto" gives none to an override
    that the integer kernel cannot read. The files, if present, show whether such a weight has one.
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


def as_quantize_would(skeleton: Any, recipe: Recipe) -> Recipe:
    """Returns the recipe with 8 bits for the parts of a language model that text does not run."""
    every = parameter_refs(skeleton)
    text = set(_text_refs(skeleton, every) if is_causal(skeleton) else every)
    unrun = [ref for ref in every if ref not in text]
    return with_safe_format(recipe, at_risk(unrun, recipe), every)


def carried_shares(source: str, skeleton: Any, recipe: Recipe) -> list[Share]:
    """Returns the memory of the tensors that the model only carries, if the headers are at hand."""
    try:
        carried = find_unused(listing_of(source), skeleton).carried
    except (OSError, InputError):  # The estimate needs only the config.
        return []
    totals: Counter[str] = Counter()
    for tensor in carried:
        is_wide = not tensor.parts and tensor.bytes >= 2 * tensor.elements
        if is_wide and (format := carried_format(tensor.name, tensor.shape, recipe)):
            totals[str(format)] += Encoded.empty(format, tensor.shape, _META).nbytes
        else:
            totals[tensor.storage] += tensor.bytes
    return [Share(CARRIED, *each) for each in totals.items()]


class Estimator:
    """Estimates memory and FLOPs for a model on the meta device, under a recipe.

    `device` need not be present. It only decides the defaults, and whether blocks are fused.
    `state` is the dtype of AdamW's two moments, or None if the model is not trained.
    """

    def __init__(
        self,
        skeleton: Any,
        recipe: Recipe,
        device: torch.device,
        state: DType | None,
        lora_rank: int | None = None,
        carried: Sequence[Share] = (),
    ) -> None:
        check_recipe(skeleton, recipe)
        self._recipe, self._device, self._state, self._rank = recipe, device, state, lora_rank
        self._config, self._activations = text_config(skeleton), activations_of(recipe, device)
        self._refs = parameter_refs(skeleton)
        planned = _PlannedStorage(self._refs, recipe, device)
        self._formats = planned.formats
        self.parameters = sum(ref.parameter.numel() for ref in self._refs)
        self.longest = longest_context(skeleton)
        self.is_decoder = is_causal(skeleton)
        self._cache_format = usual_format(skeleton, recipe, device)
        self.path = predict_path(skeleton.eval(), planned, self._cache_format)
        if state and self.path.startswith("fused"):
            self.path = unfused("gradients are recorded")
        self.is_fused = self.path == FUSED
        if self.is_decoder:
            self._text_refs = _text_refs(skeleton, self._refs)
            self._read_sizes(_steps_of(skeleton))
        held = *self._weight_shares(), *_pipeline_shares(skeleton), *carried
        self.weight_bytes = sum(share.bytes for share in held)
        self._fixed = [*held, *self._training_shares()]

    def _read_sizes(self, steps: list[Step]) -> None:
        config = self._config
        self._layers: int = config.num_hidden_layers
        self._hidden: int = config.hidden_size
        self._vocabulary: int = config.vocab_size
        names = "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim"
        sizes = (getattr(config, name, None) for name in names)
        self._inner: int = next(filter(None, sizes), 4 * self._hidden)
        self._is_gated = any("gate" in ref.name for ref in self._text_refs)
        self._attention = [x for x in steps if isinstance(x, Attend)] if steps else self._guessed()
        heads = (step.heads for step in self._attention)
        self._heads = max(heads, key=lambda x: x.queries * x.dims, default=Heads(0, 0, 0))
        recurrent = [step for step in steps if isinstance(step, Recurrent)]
        self._recurrent_values = sum(math.prod(step.state_shape) for step in recurrent)
        self._scanned_values = sum(math.prod(x.state_shape) for x in steps if isinstance(x, Scan))
        if self._state and (recurrent or getattr(config, "kv_lora_rank", None)):
            raise InputError(f"fewbits estimates only inference for {config.model_type}")

    def _guessed(self) -> list[Attend]:
        """Returns the attention of a model that is not in the table of architectures."""
        config, layers = self._config, cache_layers(self._config)
        if getattr(config, "kv_lora_rank", None):
            raise InputError(f"fewbits cannot estimate the latent attention of {config.model_type}")
        if any(type(layer) not in ATTENTION_LAYERS for layer in layers):
            raise InputError(
                f"fewbits estimates listed decoders, and those with keys in every layer; not "
                f"{config.model_type}"
            )
        queries = config.num_attention_heads
        keys = getattr(config, "num_key_value_heads", None) or queries
        is_multi_query = getattr(config, "multi_query", False)
        if is_multi_query and not getattr(config, "new_decoder_architecture", False):
            keys = 1
        dims = getattr(config, "head_dim", None) or self._hidden // queries
        some, heads = Operand(Buffer("", 0)), Heads(queries, keys, dims)
        windows = (getattr(layer, "sliding_window", None) for layer in layers)
        return [Attend(heads, some, some, some, None, window=window) for window in windows]

    def _stored_bytes(self, ref: ParameterRef) -> int:
        format = self._formats.get(ref.name)
        if format is None:
            itemsize = self._activations.bits // 8 if ref.parameter.is_floating_point() else 0
            return ref.parameter.numel() * (itemsize or ref.parameter.itemsize)
        encoded = Encoded.empty(format, tuple(ref.as_matrix(ref.parameter).shape), _META)
        is_tiled = self._device.type == "cpu" and ref.kind != "convolution"
        return tiled_bytes(encoded, cpu_backend()) if is_tiled else encoded.nbytes

    def _weight_shares(self) -> list[Share]:
        if self._state and not self._rank:
            return []
        totals: Counter[tuple[str, str]] = Counter()
        for ref in self._refs:
            stored = self._formats.get(ref.name, self._activations)
            totals[ref.role or "norms and biases", str(stored)] += self._stored_bytes(ref)
        order = "weights", "embeddings", "norms and biases"
        return [Share(*key, totals[key]) for key in sorted(totals, key=lambda k: order.index(k[0]))]

    def _lora_shapes(self, among: list[ParameterRef]) -> list[tuple[int, ...]]:
        """Returns the shapes that LoRA's "all-linear" adapts: no embeddings, and not the head."""
        matrices = (ref for ref in among if ref.role == "weights" and ref.kind == "matrix")
        adapted = (ref for ref in matrices if "lm_head" not in ref.name)
        return [tuple(ref.as_matrix(ref.parameter).shape) for ref in adapted]

    def _training_shares(self) -> list[Share]:
        rank, state = self._rank, self._state
        if not state:
            return []
        shapes = [tuple(ref.parameter.shape) for ref in self._refs]
        if rank:
            adapted = self._lora_shapes(self._refs)
            shapes = [shape for out, inner in adapted for shape in ((rank, inner), (out, rank))]
        floats = 4 * sum(map(math.prod, shapes))
        parts = (part for shape in shapes for part in moment_layout(state, shape).values())
        moments = sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
        return [
            Share("adapters" if rank else "master weights", "float32", floats),
            Share("gradients", "float32", floats),
            Share("optimizer state", str(state), moments),
        ]

    def shares(self, context: int, batch: int) -> list[Share]:
        """Returns the memory of each role, for `batch` sequences of `context` tokens."""
        if not self.is_decoder:
            return self._fixed
        dtype = self._activations.name
        if self._state:
            return [*self._fixed, Share("activations", dtype, self._saved_bytes(context * batch))]
        activations = Share("activations", dtype, self._prefill_bytes(context, batch))
        states = [Share("recurrent state", "float32", 4 * batch * self._recurrent_values)]
        cache = self._cache_share(context, batch), *(states if self._recurrent_values else ())
        return [*self._fixed, *cache, activations]

    def _cache_share(self, context: int, batch: int) -> Share:
        format = self._cache_format or as_format(self._activations)
        # transformers' own cache keeps a view of the whole prompt, even under a sliding window.
        is_ours = self._cache_format or self.is_fused
        at_once = min(context, MOST_ROWS) if self.is_fused else context
        total = 0
        for step in self._attention:
            tokens = capacity(format, context, step.window, at_once) if is_ours else context
            row = sum(cache_codec(format, step.heads.dims).row_bytes)
            total += (bool(step.keys) + bool(step.values)) * step.heads.keys * tokens * row
        return Share("KV cache", str(format).replace("channel", "token"), batch * total)

    def _prefill_bytes(self, context: int, batch: int) -> int:
        """Returns the peak of the activations during the prefill of a whole context."""
        hidden, inner, heads = self._hidden, self._inner, self._heads
        tokens, logits = context * batch, 4 * batch * self._vocabulary
        if self.is_fused:
            at_once = min(tokens, MOST_ROWS)
            scratch = at_once * ((2 * heads.queries + 2 * heads.keys + 1) * heads.dims + inner)
            if top_k := getattr(self._config, "num_experts_per_tok", None):
                scratch += at_once * (top_k + 1) * hidden  # each expert's results, and their input
            return 4 * (2 * tokens * hidden + scratch) + logits
        # A gate holds three wide results at once, and an unfused GELU four.
        widest = (3 if self._is_gated else 4) * inner
        return tokens * (widest + 4 * hidden) * self._activations.bits // 8 + logits

    def _saved_bytes(self, tokens: int) -> int:
        """Returns the bytes saved for the backward pass, plus the loss's float32 tensors."""
        hidden, heads = self._hidden, self._heads
        inner = self._inner * (getattr(self._config, "num_experts_per_tok", None) or 1)
        norms = 2 * hidden * (2 if self._rank else 3)
        attention = 2 * (heads.queries + heads.keys) * heads.dims
        layer = norms + attention + (4 if self._is_gated else 5) * inner
        return tokens * (self._layers * layer * self._activations.bits // 8 + 12 * self._vocabulary)

    def flops(self, context: int) -> int:
        """Returns the FLOPs of one token at the end of the context. A multiply-add counts as 2."""
        weights = 0
        for ref in (ref for ref in self._text_refs if ref.role and ref.is_multiplied):
            count = ref.parameter.numel()
            if ref.kind == "experts":
                count = count // ref.parts * getattr(self._config, "num_experts_per_tok", ref.parts)
            weights += 2 * count
        attention = 6 * self._scanned_values + sum(
            4 * x.heads.queries * x.heads.dims * min(context, x.window or context)
            for x in self._attention
        )
        if not self._state:
            return weights + attention
        if rank := self._rank:  # Frozen weights pass gradients on, but get none.
            adapted = sum(map(sum, self._lora_shapes(self._text_refs)))
            return 2 * weights + 3 * attention + 6 * rank * adapted
        return 3 * (weights + attention)

    def longest_within(self, memory: int, batch: int) -> int:
        """Returns the longest context that fits in `memory` bytes, which may be 0."""

        def total(context: int) -> int:
            return sum(share.bytes for share in self.shares(context, batch))

        return bisect_right(range(1, (self.longest or _MOST_CONTEXT) + 1), memory, key=total)


def _steps_of(skeleton: Any) -> list[Step]:
    """Returns the steps of a listed decoder, if they show all that it keeps for a sequence."""
    if not (architecture := architecture_of(body := skeleton.get_decoder())):
        return []
    with suppress(NotCoveredError):
        coverage = Coverage(body, architecture, Storage(False), Watched())
        steps = coverage.steps.main
        if not (coverage.reasons or any(isinstance(x, Host) and x.is_stateful for x in steps)):
            return steps
    return []


def _pipeline_shares(skeleton: Any) -> list[Share]:
    """Returns the memory of the modules that follow an embedder's pooling, if they take any."""
    encoder = cross_encoder_of(skeleton)
    pipeline = encoder.pipeline if encoder else pipeline_of(skeleton)
    parts = (part for step in (pipeline.steps if pipeline else ()) for part in vars(step).values())
    size = sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))
    return [Share("modules after pooling", "float32", size)] if size else []


def _text_refs(skeleton: Any, every: list[ParameterRef]) -> list[ParameterRef]:
    """Returns the parameters that a token of text passes through, without any vision tower."""
    if text_config(skeleton) is skeleton.config:
        return every
    parts = skeleton.get_decoder(), skeleton.get_output_embeddings()
    used = {id(parameter) for part in parts if part is not None for parameter in part.parameters()}
    return [ref for ref in every if id(ref.parameter) in used]
