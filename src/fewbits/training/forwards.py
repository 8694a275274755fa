"""What stands in for the `forward` of a prepared model, and of its layers.

They are objects, not closures or hooks: a model can be copied and pickled, PEFT calls `forward`
directly, and an interrupt must leave every parameter in its place.
"""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fewbits.algorithms.methods import quantize
from fewbits.numeric.arithmetic import Arithmetic
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe
from fewbits.structure.slots import Slot
from fewbits.tensors.tensor import Tensor
from fewbits.training.products import Precision, Products, RoundGradient
from fewbits.training.saved import PackingSaved


class Forward:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.displaced = module, vars(module).get("forward")

    @property
    def own(self) -> Callable[..., Any]:
        return self.displaced or type(self.module).forward.__get__(self.module)  # type: ignore[no-any-return]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.own)

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.displaced is not None:
            vars(self.module)["forward"] = self.displaced


class Rounded(NamedTuple):
    """A weight as the quantized model will have it."""

    slot: Slot  # whose parameter is a stand-in of the same shape
    format: Format
    arithmetic: Arithmetic

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        try:
            matrix = quantize(self.slot.as_matrix(weight), self.format)
        except ValueError as error:
            raise ValueError(f"{self.slot.name}: {error}") from None
        matrix._arithmetic = self.arithmetic
        return self.slot.from_matrix(matrix)


class LayerForward(Forward):
    def __init__(self, module: nn.Module, precision: Precision) -> None:
        super().__init__(module)
        self._precision, self.multiplies = precision, False
        self.weights: dict[tuple[nn.Module, str], Rounded | None] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gradients = self._precision.gradients
        with ExitStack() as stack:
            for (holder, name), rounded in self.weights.items():
                held: dict[str, Any] = holder._parameters
                weight = held[name]
                stack.callback(held.__setitem__, name, weight)
                if gradients and weight.requires_grad:
                    weight = RoundGradient.apply(weight, gradients)  # type: ignore[no-untyped-call]
                held[name] = rounded.of(weight) if rounded else weight
            with Products(self._precision) if self.multiplies else nullcontext():
                return self.own(*args, **kwargs)


class EncoderLayerForward(Forward):
    """In evaluation, torch's encoder layer calls its linear layers only if it has a hook."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.module.register_forward_pre_hook(lambda *_: None):
            return self.own(*args, **kwargs)


class ModelForward(Forward):
    def __init__(
        self, model: nn.Module, precision: Precision, saved: Format | None, recipe: Recipe | None
    ) -> None:
        super().__init__(model)
        self._autocast, self._saved, self.recipe = precision.autocast, saved, recipe
        self._checks_scaling = self._autocast == torch.float16

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = next(self.module.parameters()).device.type
        with (
            torch.autocast(device, self._autocast) if self._autocast else nullcontext(),
            PackingSaved(self._saved) if self._saved else nullcontext(),
        ):
            out = self.own(*args, **kwargs)
        return tree_map_only(torch.Tensor, self._widened, out) if self._autocast else out

    def _widened(self, out: torch.Tensor) -> torch.Tensor:
        """So that a loss that is worked out from it is in float32."""
        out = out.float() if out.dtype == self._autocast and not isinstance(out, Tensor) else out
        if self._checks_scaling and out.requires_grad:
            out.register_hook(self._check_scaling)
        return out

    def _check_scaling(self, gradient: torch.Tensor | None) -> None:
        if self._checks_scaling and gradient is not None and gradient.numel():
            self._checks_scaling = False
            if gradient.abs().max() <= 1:
                warnings.warn(
                    "this loss seems not to be scaled, so small gradients underflow in float16; "
                    "use torch.amp.GradScaler",
                    stacklevel=1,
                )
