"""The description of a mixture of experts."""

from dataclasses import dataclass
from typing import Any, Literal

from fewbits.inference.fusion.reader import NotCoveredError, Reader
from fewbits.inference.fusion.sublayers import Child, Mlp, Sink, Source, copy, project, stable
from fewbits.runtime.steps import (
    Buffer,
    Elementwise,
    Experts,
    Linear,
    Operand,
    Routing,
    Target,
)

_STRIP_ROWS = 32  # An expert must be whole strips of its stack, on every instruction set.


@dataclass(frozen=True)
class Mixture(Child):
    """A router, a stack of gated MLPs, and maybe a shared MLP that every token takes.

    The router's attributes give the rest: whether it normalizes, its groups, biases and scales.
    """

    router: str = "gate"
    scores: Literal["softmax", "sigmoid"] = "softmax"
    shared: Mlp | None = None
    shared_gate: str | None = None  # a linear layer whose sigmoid weighs the shared MLP

    def emit_module(self, reader: Reader, module: Any, source: Source, sink: Sink) -> None:
        router, experts = reader.get(module, self.router), reader.get(module, "experts")
        x = stable(reader, source, sink, "routed")
        logits, x = self._inputs(reader, module, x)
        gate_up = _stack(reader, experts, "gate_up_proj")
        down = _stack(reader, experts, "down_proj")
        routing = Routing(
            reader.get(router, "top_k", None) or reader.get(router, "config.top_k_experts"),
            self.scores,
            bool(reader.get(router, "norm_topk_prob", True)),
            reader.floats(reader.get(router, "e_score_correction_bias", None)),
            reader.get(router, "num_group", 1),
            reader.get(router, "topk_group", 1),
            reader.get(router, "routed_scaling_factor", 1) * sink.scale,
            reader.floats(reader.get(router, "per_expert_scale", None)),
        )
        limit, alpha = reader.get(experts, "limit", 0), reader.get(experts, "alpha", 0)
        f = "none" if limit else reader.activation(experts, "act_fn")
        reader.add(
            Experts(x, logits, sink.buffer, routing, gate_up, down, f, limit, alpha, sink.adds)
        )
        if self.shared and not self.shared_gate:
            self.shared.emit(reader, module, Source(x), sink._replace(adds=True))
        elif self.shared and self.shared_gate:
            result = Buffer("shared expert", sink.buffer.width)
            self.shared.emit(reader, module, Source(x), Sink(result))
            gate = _logits(reader, reader.get(module, self.shared_gate), x)
            operands = Operand(gate), Operand(sink.buffer), result.width
            weighed = Elementwise(*operands, activation="sigmoid", factor=Operand(result))
            reader.add(weighed._replace(scale=sink.scale, adds=True))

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
    reader.require_stock(reader.get(experts, "act_fn"))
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
    stack = reader.packed(weight, bias, reader.get(experts, "is_transposed", False))
    if stack.outputs % _STRIP_ROWS and reader.storage.is_for_core:
        raise NotCoveredError(f"experts with {stack.outputs} outputs have no kernel")
    return stack
