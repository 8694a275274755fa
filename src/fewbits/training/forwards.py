"""What stands in for the `forward` of a prepared model, and of its layers."""

import warnings
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fewbits.algorithms.methods import quantize
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.stand_ins import Forward, replaced_weight
from fewbits.numeric.arithmetic import Arithmetic
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import set_arithmetic
from fewbits.training.products import Precision, Products, RoundGradient
from fewbits.training.saved import PackingSaved


class Prepared(Forward):
    """One that `prepare` installs, and a second call removes."""


class Rounded(NamedTuple):
    """A weight as the quantized model will have it."""

    ref: ParameterRef  # whose parameter is a stand-in of the same shape
    format: Format
    arithmetic: Arithmetic

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        with self.ref.naming():
            matrix = quantize(self.ref.as_matrix(weight), self.format)
        set_arithmetic(matrix, self.arithmetic)
        return self.ref.from_matrix(matrix)


class LayerForward(Prepared):
    def __init__(self, module: nn.Module, precision: Precision) -> None:
        super().__init__(module)
        self._precision, self.multiplies = precision, False
        self.weights: dict[tuple[nn.Module, str], Rounded | None] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gradients = self._precision.gradients
        with ExitStack() as stack:
            for (holder, name), rounded in self.weights.items():
                weight = getattr(holder, name)
                if gradients and weight.requires_grad:
                    weight = RoundGradient.apply(weight, gradients)  # type: ignore[no-untyped-call]
                weight = rounded.of(weight) if rounded else weight
                stack.enter_context(replaced_weight(holder, name, weight))
            with Products(self._precision) if self.multiplies else nullcontext():
                return self.own(*args, **kwargs)


class EncoderLayerForward(Prepared):
    """In evaluation, torch's encoder layer calls its linear layers only if it has a hook."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.module.register_forward_pre_hook(lambda *_: None):
            return self.own(*args, **kwargs)


class ModelForward(Prepared):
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
