"""The objects that `prepare` installs as the `forward` of a model and of its layers."""

import warnings
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from fewbits.compat.torch_pytree import tree_map_only
from fewbits.modules.replacements import Forward, replaced_weight
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.training.products import Products, RoundGradient
from fewbits.training.saved import PackingSaved
from fewbits.training.settings import Precision
from fewbits.training.weights import Rounded


class Prepared(Forward):
    """Marks a `forward` that `prepare` installed, so that its next call can remove it."""


class LayerForward(Prepared):
    """Runs a layer with its weights quantized, and its products and gradients in low precision.

    `weights` maps each of its parameters, by module and attribute, to its quantization, if any.
    `multiplies` says whether its matrix products are intercepted. With `own_autocast`, the layer's
    autocast replaces the model's.
    """

    def __init__(self, module: nn.Module, precision: Precision, own_autocast: bool) -> None:
        super().__init__(module)
        self._precision, self._own_autocast = precision, own_autocast
        self.multiplies = False
        self.weights: dict[tuple[nn.Module, str], Rounded | None] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gradients, dtype = self._precision.parameter_gradients, self._precision.autocast
        with ExitStack() as stack:
            if self._own_autocast:
                device = next(self.module.parameters()).device.type
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
                args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
            for (holder, name), rounded in self.weights.items():
                weight = getattr(holder, name)
                if gradients.format and weight.requires_grad:
                    weight = RoundGradient.apply(weight, gradients)  # type: ignore[no-untyped-call]
                if rounded:
                    weight = rounded.quantize(weight)
                stack.enter_context(replaced_weight(holder, name, weight))
            with Products(self._precision) if self.multiplies else nullcontext():
                out = self.own(*args, **kwargs)
        return tree_map_only(torch.Tensor, _widened, out) if self._own_autocast else out

    def install(self) -> None:
        super().install()
        for owner, name, scales in self._scales():
            owner.add_module(name, scales)

    def remove(self) -> None:
        super().remove()
        for owner, name, _ in self._scales():
            delattr(owner, name)

    def _scales(self) -> list[tuple[nn.Module, str, nn.Module]]:
        """Returns the learned scales that this layer holds. A tied weight's are held only once."""
        return [
            (holder, f"{name}_scales", how.scales)
            for (holder, name), how in self.weights.items()
            if how and how.scales and how.ref.places[0].module is holder
        ]


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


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
