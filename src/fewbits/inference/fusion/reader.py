"""Reads the weights and settings of transformers' modules, and refuses those without a kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fewbits.compat.model_internals import hook_tables, is_output_recorder
from fewbits.kernels.ops.steps import Activation, Buffer, Linear, Norm, Step
from fewbits.kernels.storage.encoded import Encoded
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import is_whole, tile_in_place
from fewbits.tensors.products.plan import LinearPlan, plan_of

Call = dict[str, Any]  # the arguments with which a model calls one of its layers
# The attributes that were read, each with its module's dictionary. A change makes the steps stale.
Settings = dict[tuple[int, str], tuple[dict[str, Any], str]]
STOCK_PACKAGES = "transformers.", "torch.nn.modules."
_REQUIRED: Any = object()
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh", "FastGELUActivation": "gelu_tanh", "ReLU": "relu",
    "QuickGELUActivation": "quick_gelu", "ReLUSquaredActivation": "relu_squared",
}  # fmt: skip


class NotCoveredError(Exception):
    """Says why some modules take the general path."""


class Storage:
    """Says how a model holds its parameters. A subclass answers for one not yet quantized."""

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

    def tiled(self, weight: Any) -> Encoded:
        return tile_in_place(weight)


class Input(NamedTuple):
    """A buffer that is filled from the arguments of a layer's call."""

    layer: int
    read: Callable[[Call], torch.Tensor]


@dataclass
class Steps:
    """The steps of some modules, and what they need besides the hidden states."""

    main: list[Step] = field(default_factory=list)
    on_encoder_states: list[Step] = field(default_factory=list)  # These fill the cross cache.
    inputs: dict[Buffer, Input] = field(default_factory=dict)

    def __add__(self, other: "Steps") -> "Steps":
        both = self.main + other.main, self.on_encoder_states + other.on_encoder_states
        return Steps(*both, other.inputs | self.inputs)


class Reader:
    """Reads one body's modules. It needs no values, so it works on the meta device too."""

    def __init__(
        self, config: Any, storage: Storage, norm_offset: float, settings: Settings
    ) -> None:
        self.config, self.storage = config, storage
        self._norm_offset, self._settings = norm_offset, settings
        self.index, self.steps = 0, Steps()  # the layer that is being read, and its steps so far

    def add(self, step: Step) -> None:
        self.steps.main.append(step)

    def layer_type(self, index: int) -> str:
        kinds = getattr(self.config, "layer_types", None)
        return str(kinds[index]) if kinds else ""

    def get(self, module: Any, path: str, default: Any = _REQUIRED) -> Any:
        """Returns the attribute at a dotted path. The empty path is the module itself."""
        for name in filter(None, path.split(".")):
            if isinstance(module, nn.Module) and name in vars(module):
                self._settings[id(module), name] = vars(module), name
            if hasattr(module, name):
                module = getattr(module, name)
            elif default is _REQUIRED:
                raise NotCoveredError(f"a {type(module).__name__} has no {name}")
            else:
                return default
        return module

    def require_stock(self, root: nn.Module) -> None:
        """Raises unless calling these modules would run only transformers' and torch's own code."""
        for module in root.modules():
            kind = type(module)
            homes = kind.__module__, getattr(kind.forward, "__module__", "")
            if not all(home.startswith(STOCK_PACKAGES) for home in homes):
                raise NotCoveredError(f"a module is adapted or replaced, by a {kind.__name__}")
            if "forward" in vars(module):
                raise NotCoveredError(f"a {kind.__name__}'s forward is replaced")
            if has_hooks(module):
                raise NotCoveredError("a module has a hook")
            rates = [name for name in vars(module) if "dropout" in name or "jitter" in name]
            rates += ["p"] if isinstance(module, nn.Dropout) else []
            if any(self.get(module, name) for name in rates) and self.get(module, "training"):
                raise NotCoveredError("dropout is on")

    def floats(self, parameter: torch.Tensor | None) -> torch.Tensor | None:
        """Returns a plain parameter, if the core can read it in place."""
        if parameter is not None:
            self._require_cpu(parameter)
            if not self.storage.is_float32(parameter):
                raise NotCoveredError("the activations are not float32")
        return parameter

    def norm(self, parent: nn.Module, path: str) -> Norm:
        module = self.get(parent, path)
        name, is_centered = type(module).__name__, type(module) is nn.LayerNorm
        if not (is_centered or name.endswith(("RMSNorm", "T5LayerNorm"))):
            raise NotCoveredError(f"a {name} stands in for a norm")
        weight, bias = (self.floats(self.get(module, each, None)) for each in ("weight", "bias"))
        epsilon = self.get(
            module, "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
        )
        return Norm(is_centered, weight, bias, epsilon, self._norm_offset)

    def activation(self, parent: nn.Module, path: str) -> Activation:
        name = type(self.get(parent, path)).__name__
        if name not in _ACTIVATIONS:
            raise NotCoveredError(f"the activation {name} has no kernel")
        return _ACTIVATIONS[name]

    def linear(self, parent: nn.Module, path: str) -> Linear:
        module = self.get(parent, path)
        if type(module) not in (nn.Linear, Conv1D):
            raise NotCoveredError("a linear layer is adapted or replaced")
        return self.packed(module.weight, module.bias, type(module) is Conv1D)

    def packed(
        self, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool
    ) -> Linear:
        """Returns a packed matrix, or a stack of them, with its bias."""
        self._require_cpu(weight)
        if (plan := self.storage.plan(weight, is_transposed)) is None:
            raise NotCoveredError("a layer's weight is not quantized")
        if plan.dtype != torch.float32:
            raise NotCoveredError("the activations are not float32")
        if plan.fusion_obstacle:
            raise NotCoveredError(plan.fusion_obstacle)
        outputs, inputs = weight.shape[-2:][:: -1 if is_transposed else 1]
        options = plan.forward.int8_options
        return Linear(self.storage.tiled(weight), self.floats(bias), options, outputs, inputs)

    def _require_cpu(self, parameter: torch.Tensor) -> None:
        if (device := self.storage.device(parameter)).type != "cpu":
            raise NotCoveredError(f"the model is on {device.type}")


def may_be_copied(module: nn.Module) -> bool:
    """Tells whether a shallow copy can be called in its place. A hook would get the copy."""
    is_stock = type(module).__module__.startswith(STOCK_PACKAGES)
    return is_stock and not has_hooks(module) and "forward" not in vars(module)


def has_hooks(module: nn.Module) -> bool:
    """Tells whether a forward hook would be skipped if the module were not called."""
    hooks = (hook for table in hook_tables(module) for hook in table.values())
    return not all(map(is_output_recorder, hooks))
