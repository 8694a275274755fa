"""Finds which of a body's layers can run fused, and why the others cannot."""

from typing import Any

from fewbits.compat.model_internals import attention_implementation
from fewbits.inference.fusion.architectures import Architecture
from fewbits.inference.fusion.reader import (
    NotCoveredError,
    Reader,
    Steps,
    Storage,
    Watched,
    has_hooks,
)
from fewbits.inference.fusion.sublayers import Sink, Source
from fewbits.runtime.steps import Buffer, Experts, Project

FUSED = "fused blocks"
OUTPUT_FLAGS = "output_attentions", "output_hidden_states", "output_router_logits"


def unfused(reason: str) -> str:
    return f"unfused: {reason}"


class Coverage:
    """The steps of each layer that can be fused.

    watched: gets the attributes on which the outcome depends, even if it raises.
    lenders: for each type of layer, the one of another model whose keys it takes.
    """

    def __init__(
        self,
        body: Any,
        architecture: Architecture,
        storage: Storage,
        watched: Watched,
        has_padding: bool = True,
        lenders: dict[str, int] | None = None,
    ) -> None:
        self.body, self.architecture, decoder = body, architecture, architecture.decoder
        is_decoder = decoder is not None and decoder.inputs is None
        self.reader = reader = Reader(body, storage, architecture.norm_offset, is_decoder, watched)
        _require_usual(body.config)
        self.layers: list[Any] = [*reader.get(body, architecture.layers)]
        holder = reader.get(body, architecture.layers.rpartition(".")[0])
        if holder is not body and (has_hooks(holder) or "forward" in vars(holder)):
            raise NotCoveredError(f"a {type(holder).__name__} is hooked or replaced")
        if not self.layers:
            raise NotCoveredError("the model has no layers")
        self.hidden = Buffer("hidden", reader.get(body.config, "hidden_size"))

        # From this layer on, each takes the keys and values of an earlier one.
        self.first_sharing = len(self.layers) - getattr(body.config, "num_kv_shared_layers", 0)
        reader.lenders = lenders or {reader.layer_type(i): i for i in range(self.first_sharing)}
        reader.has_padding = has_padding

        self.fused: dict[int, Steps] = {}
        self.reasons: dict[int, str] = {}  # of the layers that torch runs whole
        for index, layer in enumerate(self.layers):
            try:
                reader.index, reader.steps, scale = index, Steps(), architecture.residual_scale
                sink = Sink(self.hidden, True, reader.get(layer, scale) if scale else 1)
                architecture.layer.emit(reader, layer, Source(self.hidden), sink)
                reader.require_stock(layer)
                self.fused[index] = reader.steps
            except NotCoveredError as error:
                self.reasons[index] = str(error)
        for index in self.with_sharing({*self.reasons}) - self.reasons.keys():
            self.reasons[index] = self.reasons[min(self.reasons)]
            self.fused.pop(index, None)
        self.steps = sum(self.fused.values(), Steps())

    def require_packed(self) -> None:
        """Raises unless a fused layer has a packed weight."""
        is_adapted = not all(host.is_stock for host in self.steps.hosts)
        if not (is_adapted or any(isinstance(step, Project | Experts) for step in self.steps.main)):
            reasons = *self.reasons.values(), *(host.reason for host in self.steps.hosts)
            raise NotCoveredError(next(iter(reasons), "no layer's weight is quantized"))

    def with_sharing(self, layers: set[int]) -> set[int]:
        """Returns these layers, and all that share keys if one of them does.

        Fused layers pass keys on through the cache, and transformers' layers by themselves.
        """
        borrowers = {*range(self.first_sharing, len(self.layers))}
        sharing = borrowers | {*self.reader.lenders.values()} if borrowers else set()
        return layers | sharing if layers & sharing else layers

    def describe(self) -> str:
        if self.reasons:
            reason = self.reasons[min(self.reasons)]
            return f"{FUSED} in {len(self.fused)} of {len(self.layers)} layers: {reason}"
        if hosts := self.steps.hosts:
            modules = f"{len(hosts)} module{'s' * (len(hosts) > 1)}"
            return f"{FUSED}, with {modules} in torch: {hosts[0].reason}"
        return FUSED


def _require_usual(config: Any) -> None:
    if (attention := attention_implementation(config)) not in (None, "eager", "sdpa"):
        raise NotCoveredError(f"attention is by {attention}")
    if not getattr(config, "is_causal", True):
        raise NotCoveredError("the config turns off causal attention")
    for name in OUTPUT_FLAGS:
        if getattr(config, name, False):
            raise NotCoveredError(f"the config sets {name}")
