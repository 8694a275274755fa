"""Finds which of a body's layers can run fused, and why the others cannot."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from fewbits.compat.model_internals import attention_implementation
from fewbits.inference.fusion.architectures import Architecture
from fewbits.inference.fusion.reader import (
    NotCoveredError,
    Reader,
    Settings,
    Steps,
    Storage,
    may_be_copied,
)
from fewbits.inference.fusion.sublayers import FeedForward, PostNorm, Sink, Source, Sublayer
from fewbits.kernels import cpu
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.ops.steps import Attend, Buffer

FUSED = "fused blocks"
OUTPUT_FLAGS = "output_attentions", "output_hidden_states", "output_router_logits"


def general_path(reason: str) -> str:
    return f"general path: {reason}"


class Coverage:
    """The steps of each layer that can be fused. Raises if none can be.

    settings: gets the attributes on which the outcome depends, even if it raises.
    """

    def __init__(
        self, body: Any, architecture: Architecture, storage: Storage, settings: Settings
    ) -> None:
        self.body, self.architecture = body, architecture
        self.reader = reader = Reader(body.config, storage, architecture.norm_offset, settings)
        _require_usual(body.config)
        self.layers: list[Any] = [*reader.get(body, architecture.layers)]
        if not self.layers:
            raise NotCoveredError("the model has no layers")
        width = reader.get(body.config, "hidden_size")
        self.hidden, self.result = Buffer("hidden", width), Buffer("result", width)

        self.fused: dict[int, Steps] = {}
        self.reasons: dict[int, str] = {}
        for index, layer in enumerate(self.layers):
            try:
                reader.require_stock(layer)
                scale = architecture.residual_scale
                sink = Sink(self.hidden, True, reader.get(layer, scale) if scale else 1)
                self.fused[index] = self._steps(architecture.layer, layer, index, sink)
            except NotCoveredError as error:
                self.reasons[index] = str(error)
        self.shares_keys = bool(getattr(body.config, "num_kv_shared_layers", 0))
        if self.shares_keys:
            self._keep_sharing_layers_alike()
        self.parts = {i: parts for i in self.reasons if (parts := [*self._feed_forwards(i)])}
        if not self.fused and not self.parts:
            raise NotCoveredError(self.reasons[0])
        self.whole_body = self._whole_body()

    def _steps(self, sublayer: Sublayer, module: Any, index: int, sink: Sink) -> Steps:
        self.reader.index, self.reader.steps = index, Steps()
        sublayer.emit(self.reader, module, Source(self.hidden), sink)
        return self.reader.steps

    def _keep_sharing_layers_alike(self) -> None:
        """Fused layers pass keys on through the cache, and transformers' layers by themselves."""
        config, layer_type = self.body.config, self.reader.layer_type
        first = config.num_hidden_layers - config.num_kv_shared_layers
        lenders = {layer_type(index): index for index in range(first)}
        sharing = {*lenders.values(), *range(first, len(self.layers))}
        if unfused := sharing & self.reasons.keys():
            for index in sharing - unfused:
                self.reasons[index] = self.reasons[min(unfused)]
                self.fused.pop(index, None)

    def _feed_forwards(self, index: int) -> Iterator[tuple[FeedForward, Steps]]:
        layer = self.layers[index]
        if not may_be_copied(layer):
            return
        for part in self.architecture.layer.feed_forwards(self.reader, layer):
            with suppress(NotCoveredError):
                self.reader.require_stock(self.reader.get(layer, part.path))
                yield part, self._steps(part, layer, index, Sink(self.result))

    def _whole_body(self) -> Steps | None:
        """Returns the steps from the embeddings to the last hidden states, if all are fused."""
        decoder, count = self.architecture.decoder, len(self.layers)
        if decoder is None or self.reasons or self.body.config.num_hidden_layers != count:
            return None
        steps = sum(self.fused.values(), Steps())
        is_causal = all(step.is_causal for step in steps.main if isinstance(step, Attend))
        if not is_causal or not getattr(self.body.config, "is_causal", True):
            return None
        try:
            # The embeddings are called, and so may be anything.
            called = decoder.embeddings, decoder.positions, self.architecture.layers
            for name, child in self.body.named_children():
                if name not in called:
                    self.reader.require_stock(child)
            return steps + self._steps(PostNorm(decoder.norm), self.body, 0, Sink(self.hidden))
        except NotCoveredError:
            return None

    def runs(self) -> Iterator[list[int]]:
        """Yields each run of neighbouring layers that one call into the core can take."""
        config = self.body.config
        count = len(self.layers)
        if not config.is_encoder_decoder:  # An assistant lowers this setting to exit early.
            count = min(count, config.num_hidden_layers)
        # A body may drop tokens before its first layer that has no keys of its own.
        first_sharing = count - config.num_kv_shared_layers if self.shares_keys else count
        for (is_fused, _), run in groupby(
            range(count), lambda i: (i in self.fused, i < first_sharing)
        ):
            if is_fused:
                yield [*run]

    def describe(self) -> str:
        if not self.reasons:
            return FUSED
        count, reason = len(self.layers), self.reasons[min(self.reasons)]
        if not self.fused:
            return f"fused MLPs in {len(self.parts)} of {count} layers: {reason}"
        more = f", and fused MLPs in {len(self.parts)} more" if self.parts else ""
        return f"{FUSED} in {len(self.fused)} of {count} layers{more}: {reason}"


def _require_usual(config: Any) -> None:
    if not isinstance(cpu_backend(), cpu.CpuBackend):
        raise NotCoveredError("the reference back end is in use")
    if (attention := attention_implementation(config)) not in (None, "eager", "sdpa"):
        raise NotCoveredError(f"attention is by {attention}")
    if not getattr(config, "is_causal", True):
        raise NotCoveredError("the config turns off causal attention")
    for name in OUTPUT_FLAGS:
        if getattr(config, name, False):
            raise NotCoveredError(f"the config sets {name}")
