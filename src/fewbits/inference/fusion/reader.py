"""Reads the weights and settings of transformers' modules, and finds those without a kernel."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fewbits.algorithms.methods import quantize
from fewbits.compat.model_internals import hook_tables, is_output_recorder
from fewbits.inference.fusion.host import HostModule
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.runtime.steps import (
    Activation,
    Buffer,
    Dense,
    Host,
    Linear,
    Norm,
    Operand,
    Step,
    Weight,
)
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import as_weight, is_whole, tile_in_place
from fewbits.tensors.products.plan import LinearPlan, plan_of

STOCK_PACKAGES = "transformers.", "torch.nn.modules."
_STRIP_ROWS = 32  # A matrix must be whole strips of its stack, on every instruction set.
_REQUIRED: Any = object()
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh", "FastGELUActivation": "gelu_tanh", "ReLU": "relu",
    "QuickGELUActivation": "quick_gelu", "ReLUSquaredActivation": "relu_squared",
}  # fmt: skip


class NotCoveredError(Exception):
    """Says why some modules have no kernel."""


class Storage:
    """Says how a model holds its parameters. A subclass answers for one not yet quantized."""

    def __init__(self, is_for_core: bool = True) -> None:
        self.is_for_core = is_for_core  # The interpreter takes any device, dtype and arithmetic.

    def device(self, parameter: torch.Tensor) -> torch.device:
        return parameter.device

    def is_float32(self, parameter: torch.Tensor) -> bool:
        is_plain = type(parameter) in (torch.Tensor, nn.Parameter) and parameter.is_contiguous()
        return is_plain and parameter.dtype == torch.float32

    def plan(self, weight: torch.Tensor, is_transposed: bool) -> LinearPlan | None:
        """Returns the plan of a layer's product, or None if its weight is not packed."""
        if not isinstance(weight, Tensor) or not is_whole(weight, is_transposed):
            return None
        return plan_of(weight)

    def weight(self, weight: Any, is_transposed: bool) -> Weight:
        if not self.is_for_core:
            # torch cannot move a parameter to another device while a view refers to it.
            return Weight(None, None, weight.detach().mT if is_transposed else weight)
        encoded = tile_in_place(weight)
        kind = encoded.format, *map(id, encoded.transform or ())
        return Weight(encoded.native.handle, kind, None)


@dataclass
class Watched:
    """What was read, beside modules and parameters. A change to it makes the steps stale."""

    # Each attribute is here with its module's dictionary.
    attributes: dict[tuple[int, str], tuple[dict[str, Any], str]] = field(default_factory=dict)
    functions: list[Callable[[], object]] = field(default_factory=list)


class Input(NamedTuple):
    """An argument of a layer, and where the steps expect it."""

    layer: int
    name: str
    out: Operand


class Composite(NamedTuple):
    """A linear layer that is more than a packed weight, or has none."""

    base: Linear | None
    steps: Callable[[Buffer, Operand], list[Step]]  # These write the rest, or add it to the base's.
    outputs: int
    inputs: int


AnyLinear = Linear | Composite


@dataclass
class Steps:
    """The steps of some modules, and what they need besides the hidden states."""

    main: list[Step] = field(default_factory=list)
    on_encoder_states: list[Step] = field(default_factory=list)  # These fill the cross cache.
    inputs: list[Input] = field(default_factory=list)

    def __add__(self, other: "Steps") -> "Steps":
        both = self.main + other.main, self.on_encoder_states + other.on_encoder_states
        return Steps(*both, self.inputs + other.inputs)

    @property
    def hosts(self) -> list[HostModule]:
        return [step.module for step in self.main if isinstance(step, Host)]


class Reader:
    """Reads one body's modules. It needs no values, so it works on the meta device too.

    is_decoder: whether a host step may stand for a module that needs the cache.
    """

    has_padding = True  # The engine's batches have none.

    def __init__(
        self, body: Any, storage: Storage, norm_offset: float, is_decoder: bool, watched: Watched
    ) -> None:
        self.body = body
        self.config = body.config
        self.storage = storage
        self.is_decoder = is_decoder
        self._norm_offset, self._watched, self._adapters = norm_offset, watched, set[nn.Module]()
        self.index, self.steps = 0, Steps()  # the layer that is being read, and its steps so far
        self.lenders: dict[str, int] = {}  # for each type, the last layer with keys of its own

    def add(self, step: Step) -> None:
        self.steps.main.append(step)

    def layer_type(self, index: int) -> str:
        kinds = getattr(self.config, "layer_types", None)
        return str(kinds[index]) if kinds and index < len(kinds) else ""

    def get(self, module: Any, path: str, default: Any = _REQUIRED) -> Any:
        """Returns the attribute at a dotted path. The empty path is the module itself."""
        for name in filter(None, path.split(".")):
            if isinstance(module, nn.Module) and name in vars(module):
                self._watched.attributes[id(module), name] = vars(module), name
            if hasattr(module, name):
                module = getattr(module, name)
            elif default is _REQUIRED:
                raise NotCoveredError(f"a {type(module).__name__} has no {name}")
            else:
                return default
        return module

    def require_stock(self, root: nn.Module) -> None:
        """Raises unless calling these modules would run only transformers' and torch's own code.

        It skips the modules that the steps so far call, or hold as adapters.
        """
        for module in _modules(root, self._adapters | {x.module for x in self.steps.hosts}):
            kind = type(module)
            homes = kind.__module__, getattr(kind.forward, "__module__", None) or ""
            if not all(home.startswith(STOCK_PACKAGES) for home in homes):
                raise NotCoveredError(f"a module is adapted or replaced, by a {kind.__name__}")
            if "forward" in vars(module):
                raise NotCoveredError(f"a {kind.__name__}'s forward is replaced")
            if has_hooks(module):
                raise NotCoveredError("a module has a hook")
            self.require_no_dropout(module)

    def require_no_dropout(self, module: nn.Module) -> None:
        rates = [x for x in vars(module) if "dropout" in x or "jitter" in x or x == "layerdrop"]
        rates += ["p"] if isinstance(module, nn.Dropout) else []
        if any(self.get(module, name) for name in rates) and self.get(module, "training"):
            raise NotCoveredError("dropout is on")

    def require_in_place(self, module: Any) -> None:
        if self.get(module, "layer_idx", None) not in (None, self.index):
            raise NotCoveredError("a layer has been moved from its place")

    def host(self, module: Any, reason: str, is_stateful: bool = False) -> HostModule:
        before, self.steps, is_stock = self.steps, Steps(), False
        with suppress(NotCoveredError):
            self.require_stock(module)
            is_stock = True
        self.steps = before
        return HostModule(module, reason, self.index, is_stock, self.body if is_stateful else None)

    def floats(self, parameter: torch.Tensor | None) -> torch.Tensor | None:
        """Returns a plain parameter, if the steps can read it in place."""
        if parameter is not None and self.storage.is_for_core:
            self._require_cpu(parameter)
            if not self.storage.is_float32(parameter):
                raise NotCoveredError("the activations are not float32")
        return None if parameter is None else parameter.detach()

    def norm(self, parent: nn.Module, path: str) -> Norm:
        module = self.get(parent, path)
        name, is_centered = type(module).__name__, type(module) is nn.LayerNorm
        if not (is_centered or name.endswith(("RMSNorm", "T5LayerNorm"))):
            raise NotCoveredError(f"a {name} replaces a norm")
        weight, bias = (self.floats(self.get(module, each, None)) for each in ("weight", "bias"))
        epsilon = "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
        return Norm(is_centered, weight, bias, self.get(module, epsilon), self._norm_offset)

    def activation(self, parent: nn.Module, path: str) -> Activation:
        function = self.get(parent, path)
        name = "SiLU" if function is nn.functional.silu else type(function).__name__
        if name not in _ACTIVATIONS:
            raise NotCoveredError(f"the activation {name} has no kernel")
        return _ACTIVATIONS[name]

    def linear(self, parent: nn.Module, path: str) -> AnyLinear:
        module = self.get(parent, path)
        try:
            return self._adapted(module) if _is_lora(module) else self._plain(module)
        except NotCoveredError as error:
            shape = self.get(module, "weight").shape[:: -1 if isinstance(module, Conv1D) else 1]
            outputs = self.get(module, "out_features", shape[0])
            host = self.host(module, str(error))
            inputs = self.get(module, "in_features", shape[-1])
            return Composite(None, lambda x, out: [Host(host, x, out, outputs)], outputs, inputs)

    def _plain(self, module: Any) -> AnyLinear:
        self.require_stock(module)
        if type(module) not in (nn.Linear, Conv1D):
            raise NotCoveredError(f"a {type(module).__name__} replaces a linear layer")
        return self.matrix(module.weight, module.bias, type(module) is Conv1D)

    def matrix(
        self, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool = False
    ) -> AnyLinear:
        if (plan := self.storage.plan(weight, is_transposed)) or is_transposed:
            linear = self.packed(weight, bias, is_transposed)
            if plan and plan.w.format and plan.w.format.residual:  # Its kernel has no epilogue.
                return Composite(linear, lambda x, out: [], linear.outputs, linear.inputs)
            return linear
        arrays = self.floats(weight), self.floats(bias)
        return Composite(None, lambda x, out: [Dense(x, out, *arrays)], *weight.shape)

    def _adapted(self, module: Any) -> AnyLinear:
        """Reads one of PEFT's LoRA layers."""

        def state() -> tuple[Any, ...]:
            flags = module.disable_adapters, module.merged, len(module.lora_variant)
            return *flags, *module.active_adapters, *module.scaling.values()

        self._watched.functions.append(state)
        is_on = not (module.disable_adapters or module.merged)
        names = [name for name in module.active_adapters if is_on and name in module.lora_A]
        if has_hooks(module) or "forward" in vars(module):
            raise NotCoveredError("a module has a hook")
        is_variant = any(name in module.lora_variant for name in names)
        if is_variant or (module.disable_adapters and module.merged):
            raise NotCoveredError("an adapter is not a plain LoRA")
        for name in names:
            for table in module.lora_A, module.lora_B, module.lora_dropout:
                self.require_stock(table[name])
        base = self._plain(module.base_layer)
        parts: list[Any] = []
        for name in names:
            a, b = module.lora_A[name], module.lora_B[name]
            parts.append((*map(self.floats, (a.weight, b.weight, b.bias)), module.scaling[name]))

        def steps(x: Buffer, out: Operand) -> list[Step]:
            found = [] if isinstance(base, Linear) else base.steps(x, out)
            for a, b, bias, scale in parts:
                narrow = Buffer("adapter", len(a))
                found.append(Dense(x, Operand(narrow), a, None))
                found.append(Dense(narrow, out, b, bias, scale, True))
            return found

        self._adapters.add(module)
        packed = base if isinstance(base, Linear) else base.base
        return Composite(packed, steps, base.outputs, base.inputs) if parts else base

    def packed(
        self, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool
    ) -> Linear:
        """Returns a packed matrix, or a stack of them, with its bias."""
        if (plan := self.storage.plan(weight, is_transposed)) is None:
            raise NotCoveredError("a layer's weight is not quantized")
        if self.storage.is_for_core:
            self._require_cpu(weight)
            if plan.dtype != torch.float32:
                raise NotCoveredError("the activations are not float32")
            if plan.fusion_obstacle:
                raise NotCoveredError(plan.fusion_obstacle)
        outputs, inputs = weight.shape[-2:][:: -1 if is_transposed else 1]
        held = self.storage.weight(weight, is_transposed)
        return Linear(held, self.floats(bias), plan.forward.int8_options, outputs, inputs)

    def stack(self, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool) -> Linear:
        """Returns a packed stack of matrices, of which a kernel takes one at a time."""
        if not (self.storage.is_for_core or isinstance(weight, Tensor)):
            held = self.storage.weight(weight, is_transposed)
            return Linear(held, bias, None, *held.tensor.shape[-2:])
        return self._in_strips(self.packed(weight, bias, is_transposed))

    def derived(self, stack: torch.Tensor, source: torch.Tensor, is_int8: bool) -> Linear:
        """Returns a stack that was rearranged from a weight's values, so that no codes fit it.

        It is rounded to int8 only where the products round their operands to that anyway.
        """
        if not self.storage.is_for_core or stack.is_meta:
            held = Weight(None, None, stack.to(source.device, source.dtype))
            return self._in_strips(Linear(held, None, None, *stack.shape[1:]))
        self._require_cpu(source)
        packed = quantize(stack.float(), "int8:g32" if is_int8 else "fp32")
        arithmetic = as_arithmetic("int8:g32" if is_int8 else None, None)
        return self.stack(as_weight(packed, torch.float32, arithmetic), None, False)

    def _in_strips(self, stack: Linear) -> Linear:
        if stack.outputs % _STRIP_ROWS and self.storage.is_for_core:
            raise NotCoveredError(f"a stack of matrices with {stack.outputs} outputs has no kernel")
        return stack

    def _require_cpu(self, parameter: torch.Tensor) -> None:
        if (device := self.storage.device(parameter)).type != "cpu":
            raise NotCoveredError(f"the model is on {device.type}")


def _modules(root: nn.Module, skipped: set[Any]) -> Iterator[nn.Module]:
    if root not in skipped:
        yield root
        for child in root.children():
            yield from _modules(child, skipped)


def _is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def has_hooks(module: nn.Module) -> bool:
    """Tells whether a forward hook would be skipped if the module were not called."""
    hooks = (hook for table in hook_tables(module) for hook in table.values())
    return not all(map(is_output_recorder, hooks))
