"""The description of a mixture of experts."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from fewbits.inference.fusion.reader import NotCoveredError, Reader
from fewbits.inference.fusion.sublayers import (
    Child,
    Mlp,
    Sink,
    Source,
    copy,
    project,
    stable,
    write,
)
from fewbits.runtime.steps import Buffer, Elementwise, Experts, Linear, Operand, Routing, Target


@dataclass(frozen=True)
class Mixture(Child):
    """A router, a stack of MLPs, and maybe a shared MLP that every token takes.

    The router's attributes give the rest: whether it normalizes, its groups, biases and scales.
    """

    router: str = "gate"
    scores: Literal["softmax", "sigmoid"] = "softmax"
    shared: Mlp | None = None
    shared_gate: str | None = None  # a linear layer whose sigmoid weighs the shared MLP
    up: str = "gate_up_proj"
    normalizes: bool = True  # unless the router says
    latent: tuple[str, str] | None = None  # linear layers to the experts' width, and back

    def emit_module(self, reader: Reader, module: Any, source: Source, sink: Sink) -> None:
        experts = reader.get(module, "experts")
        logits, x = self._inputs(reader, module, stable(reader, source, sink, "routed"))
        stacks = _stack(reader, experts, self.up), _stack(reader, experts, "down_proj")
        limit, alpha = reader.get(experts, "limit", 0), reader.get(experts, "alpha", 0)
        f = "none" if limit else reader.activation(experts, "act_fn")

        def run_experts(x: Buffer, to: Sink) -> None:
            routing = self._routing(reader, module, to.scale)
            reader.add(Experts(x, logits, to.buffer, routing, *stacks, f, limit, alpha, to.adds))

        if self.latent and type(reader.get(module, self.latent[0])) is not nn.Identity:
            into, back = (reader.linear(module, path) for path in self.latent)
            narrow, mixed = (Buffer(name, into.outputs) for name in ("latent", "mixed latent"))
            write(reader, x, into, Sink(narrow))
            run_experts(narrow, Sink(mixed))
            write(reader, mixed, back, sink)
        else:
            run_experts(x, sink)
        if self.shared and not self.shared_gate:
            self.shared.emit(reader, module, Source(x), sink._replace(adds=True))
        elif self.shared and self.shared_gate:
            result = Buffer("shared expert", sink.buffer.width)
            self.shared.emit(reader, module, Source(x), Sink(result))
            gate = _logits(reader, reader.get(module, self.shared_gate), x)
            operands = Operand(gate), Operand(sink.buffer), result.width
            weighed = Elementwise(*operands, activation="sigmoid", factor=Operand(result))
            reader.add(weighed._replace(scale=sink.scale, adds=True))

    def _routing(self, reader: Reader, module: Any, scale: float) -> Routing:
        router = reader.get(module, self.router)
        method = reader.get(router, "topk_method", None)
        if method == "group_limited_greedy":
            raise NotCoveredError("ranking groups by their best expert has no kernel")
        groups = (1 if method else reader.get(router, x, 1) for x in ("num_group", "topk_group"))
        bias = reader.get(
            router, "e_score_correction_bias", reader.get(module, "expert_bias", None)
        )
        return Routing(
            reader.get(router, "top_k", None) or reader.get(router, "config.top_k_experts"),
            self.scores,
            bool(reader.get(router, "norm_topk_prob", self.normalizes)),
            reader.floats(bias),
            next(groups),
            next(groups),
            reader.get(router, "routed_scaling_factor", 1) * scale,
            reader.floats(reader.get(router, "per_expert_scale", None)),
        )

    def _inputs(self, reader: Reader, module: Any, x: Buffer) -> tuple[Buffer, Buffer]:
        """Returns the router's logits and the experts' input."""
        return _logits(reader, reader.get(module, self.router), x), x


@dataclass(frozen=True)
class NormedMixture(Mixture):
    """Gemma 4's mixture, whose router and experts each apply their own norm to the input."""

    norm: str = ""

    def _inputs(self, reader: Reader, module: Any, x: Buffer) -> tuple[Buffer, Buffer]:
        router, normed = reader.get(module, self.router), Buffer("normed for experts", x.width)
        norm = reader.norm(router, "norm")._replace(
            weight=reader.floats(reader.get(router, "scale"))
        )
        copy(reader, Source(x, norm), Sink(normed), scale=reader.get(router, "scalar_root_size"))
        logits = _logits(reader, reader.get(router, "proj"), normed)
        copy(reader, Source(x, reader.norm(module, self.norm)), Sink(normed))
        return logits, normed


def given_routing(reader: Reader, experts: Any, top_k: int) -> Experts:
    """Returns the step of experts whose weights for each token come from elsewhere."""
    gate_up, down = _stack(reader, experts, "gate_up_proj"), _stack(reader, experts, "down_proj")
    x, result = Buffer("x", gate_up.inputs), Buffer("result", down.outputs)
    scores = Buffer("scores", len(experts.down_proj))
    for child in experts.children():
        reader.require_stock(child)
    routing = Routing(top_k, "given", False, None, 1, 1, 1, None)
    f = reader.activation(experts, "act_fn")
    return Experts(x, scores, result, routing, gate_up, down, f, 0, 0, False)


def _logits(reader: Reader, module: Any, x: Buffer) -> Buffer:
    """Adds a narrow linear layer, whether its weight is packed or plain."""
    weight, bias = reader.get(module, "weight"), reader.get(module, "bias", None)
    logits = Buffer("logits", len(weight))
    project(reader, Source(x), logits, Target(reader.matrix(weight, bias)))
    return logits


def _stack(reader: Reader, experts: Any, name: str) -> Linear:
    weight, bias = reader.get(experts, name), reader.get(experts, f"{name}_bias", None)
    return reader.stack(weight, bias, reader.get(experts, "is_transposed", False))
