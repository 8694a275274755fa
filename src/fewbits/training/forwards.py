"""The objects that `prepare` installs as the `forward` of a model and of its layers."""

import warnings
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits.algorithms.methods import quantize
from fewbits.compat.torch_pytree import tree_map_only
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.replacements import Forward, replaced_weight
from fewbits.numeric.arithmetic import Arithmetic
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import set_arithmetic
from fewbits.training.products import Precision, Products, RoundGradient
from fewbits.training.saved import PackingSaved


class Prepared(Forward):
    """Marks a `forward` that `prepare` installed, so that its next call can remove it."""


class Rounded(NamedTuple):
    """How one weight is quantized in quantization-aware training."""

    ref: ParameterRef  # its parameter is a meta tensor of the weight's shape
    format: Format
    arithmetic: Arithmetic

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the weight as `quantize_model` will make it, with a straight-through gradient."""
        with self.ref.naming():
            matrix = quantize(self.ref.as_matrix(weight), self.format)
        set_arithmetic(matrix, self.arithmetic)
        return self.ref.from_matrix(matrix)


class LayerForward(Prepared):
    """Runs a layer with its weights quantized, and its products and gradients in low precision.

    `weights` maps each of its parameters, by module and attribute, to its quantization, if any.
    `multiplies` says whether its matrix products are intercepted.
    """

    def __init__(self, module: nn.Module, precision: Precision) -> None:
        super().__init__(module)
        self._precision = precision
        self.multiplies = False
        self.weights: dict[tuple[nn.Module, str], Rounded | None] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gradients = self._precision.gradients
        with ExitStack() as stack:
            for (holder, name), rounded in self.weights.items():
                weight = getattr(holder, name)
                if gradients and weight.requires_grad:
                    weight = RoundGradient.apply(weight, gradients)  # type: ignore[no-untyped-call]
                if rounded:
                    weight = rounded.quantize(weight)
                stack.enter_context(replaced_weight(holder, name, weight))
            with Products(self._precision) if self.multiplies else nullcontext():
                return self.own(*args, **kwargs)


class EncoderLayerForward(Prepared):
    """Turns off the fast path of torch's encoder layer, which would bypass its linear layers.

    The layer takes that path in evaluation mode, unless it has a hook.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.module.register_forward_pre_hook(lambda *_: None):
            return self.own(*args, **kwargs)


class ModelForward(Prepared):
    """Runs a model under autocast, quantizes its saved activations, and remembers its recipe."""

    def __init__(
        self, model: nn.Module, precision: Precision, saved: Format | None, recipe: Recipe | None
    ) -> None:
        super().__init__(model)
        self._autocast, self._saved, self.recipe = precision.autocast, saved, recipe
        self._checks_scaling = self._autocast == torch.float16

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = next(self.module.parameters()).device.type
        with torch.autocast(device, self._autocast) if self._autocast else nullcontext():
            out = (self._packing_saved if self._saved else self.own)(*args, **kwargs)
        return tree_map_only(torch.Tensor, self._to_float32, out) if self._autocast else out

    # A compiled graph would save tensors of its own choice, which could not be told from masks and
    # parameters, and so would stay unpacked.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _packing_saved(self, *args: Any, **kwargs: Any) -> Any:
        assert self._saved
        with PackingSaved(self._saved):
            return self.own(*args, **kwargs)

    def _to_float32(self, out: torch.Tensor) -> torch.Tensor:
        """Casts an output of autocast to float32, so that the loss is computed in float32."""
        if out.dtype == self._autocast and not isinstance(out, Tensor):
            out = out.float()
        if self._checks_scaling and out.requires_grad:
            out.register_hook(self._check_loss_scaling)
        return out

    def _check_loss_scaling(self, gradient: torch.Tensor | None) -> None:
        """Warns if the first gradient is too small to have come from a scaled loss."""
        if self._checks_scaling and gradient is not None and gradient.numel():
            self._checks_scaling = False
            if gradient.abs().max() <= 1:
                warnings.warn(
                    "this loss seems not to be scaled, so small gradients underflow in float16; "
                    "use torch.amp.GradScaler",
                    stacklevel=1,
                )
