"""The objects that `prepare` installs as the `forward` of a model and of its layers."""

import warnings
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from fewbits.compat.torch_pytree import tree_map_only
from fewbits.modules.replacements import Forward, replaced_weight, with_attributes
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.transformed import refuse_transforms
from fewbits.training.products import Products, RoundGradient
from fewbits.training.saved import PackingSaved
from fewbits.training.settings import Precision
from fewbits.training.weights import Rounded


class Prepared(Forward):
    """Marks a `forward` that `prepare` installed, so that its next call can remove it."""


class LayerForward(Prepared):
    """Runs a layer with its weights quantized, and its products and gradients in low precision.

    `weights` maps each of its parameters, by module and attribute, to its quantization, if any.
    `precisions` has each of those modules, which are two in torch's attention. `multiplies` says
    whether the matrix products are intercepted. `autocast` is the model's.
    """

    def __init__(self, module: nn.Module, autocast: torch.dtype | None) -> None:
        super().__init__(module)
        self._autocast = autocast
        self.precisions: dict[nn.Module, Precision] = {}
        self.multiplies = False
        self.weights: dict[tuple[nn.Module, str], Rounded | None] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        usual, by_weight = next(iter(self.precisions.values())), {}
        dtype, has_own_autocast = usual.autocast, usual.autocast != self._autocast
        with ExitStack() as stack:
            if has_own_autocast:
                device = next(self.module.parameters()).device.type
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
                args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
            for (holder, name), rounded in self.weights.items():
                weight = getattr(holder, name)
                gradients = self.precisions[holder].parameter_gradients
                if gradients.format and weight.requires_grad:
                    refuse_transforms("gradients")
                    weight = RoundGradient.apply(weight, gradients)  # type: ignore[no-untyped-call]
                if rounded:
                    weight = rounded.quantize(weight)
                stack.enter_context(replaced_weight(holder, name, weight))
                by_weight[id(weight)] = self.precisions[holder]
            with Products(usual, by_weight) if self.multiplies else nullcontext():
                out = self.own(*args, **kwargs)
        return tree_map_only(torch.Tensor, _widened, out) if has_own_autocast else out

    @property
    def changes_anything(self) -> bool:
        own = self.precisions.values()
        has_types = any(x.parameter_gradients.format or x.autocast != self._autocast for x in own)
        return self.multiplies or has_types or any(self.weights.values())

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


class EncoderForward(Prepared):
    """Turns off the fast paths of torch's encoder and its layers, which bypass their submodules.

    A layer takes that path in evaluation mode unless it has a hook, and the encoder then passes it
    nested tensors.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        unnested = with_attributes(self.module, {"use_nested_tensor": False})
        with self.module.register_forward_pre_hook(lambda *_: None):
            if isinstance(self.module, nn.TransformerEncoder) and not self.displaced:
                return type(self.module).forward(unnested, *args, **kwargs)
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
