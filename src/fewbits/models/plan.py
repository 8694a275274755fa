"""What a recipe means for each parameter of a model. This reads no values."""

import sys
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from fewbits.numeric.formats import Format
from fewbits.numeric.names import did_you_mean
from fewbits.numeric.recipes import Recipe, matches

Role = Literal["weights", "embeddings"]


@dataclass(frozen=True)
class Place:
    """One module's reference to a parameter."""

    module_name: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}".lstrip(".")


@dataclass(frozen=True)
class Slot:
    """A parameter, and every place that holds it: more than one where weights are tied."""

    parameter: torch.Tensor
    places: tuple[Place, ...]

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def role(self) -> Role | None:
        """None for a parameter that fewbits does not quantize."""
        if self.obstacle:
            return None
        is_table = any(isinstance(place.module, nn.Embedding) for place in self.places)
        return "embeddings" if is_table else "weights"

    @property
    def is_multiplied(self) -> bool:
        return any(not isinstance(place.module, nn.Embedding) for place in self.places)

    @property
    def is_transposed(self) -> bool:
        """Whether its shape is [inputs, outputs]. Groups always run along the inputs."""
        return _is_conv1d(self.places[0].module)

    @property
    def obstacle(self) -> str | None:
        """Why it is not quantized."""
        if not self.parameter.is_floating_point():
            return "integers are labels, never quantized"
        if sum(size > 1 for size in self.parameter.shape) < 2 and not self._is_matrix_weight:
            return "norms and biases are small and sensitive"
        if not self._is_matrix_weight:
            return f"no kernel for {type(self.places[0].module).__name__} layers"
        if any(getattr(place.module, "max_norm", None) is not None for place in self.places):
            return "max_norm rewrites these embeddings as they are used"
        return None

    @property
    def _is_matrix_weight(self) -> bool:
        return self.parameter.ndim == 2 and all(
            place.attribute == "weight"
            and (isinstance(place.module, nn.Linear | nn.Embedding) or _is_conv1d(place.module))
            for place in self.places
        )

    def format_in(self, recipe: Recipe) -> Format | None:
        if self.role is None:
            return None
        names = (place.module_name for place in self.places)
        return recipe.format_for(names, self.role == "embeddings")

    def set(self, value: torch.Tensor, requires_grad: bool = False) -> None:
        parameter = nn.Parameter(value, requires_grad)
        for place in self.places:
            setattr(place.module, place.attribute, parameter)


def _is_conv1d(module: nn.Module) -> bool:
    utilities = sys.modules.get("transformers.pytorch_utils")  # loaded if a model uses it
    return utilities is not None and isinstance(module, utilities.Conv1D)


def slots(model: nn.Module) -> list[Slot]:
    found: dict[int, tuple[torch.Tensor, list[Place]]] = {}
    for module_name, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            _, places = found.setdefault(id(parameter), (parameter, []))
            places.append(Place(module_name, module, name))
    return [Slot(parameter, tuple(places)) for parameter, places in found.values()]


def check_recipe(model: nn.Module, recipe: Recipe) -> None:
    """Raises if the recipe cannot be carried out on a model of this structure."""
    if recipe.kv_cache is not None:
        raise ValueError("kv_cache is not supported: the cache stays in the activations' dtype")
    names = [place.module_name for slot in slots(model) if slot.role for place in slot.places]
    if not names:
        raise ValueError(f"{type(model).__name__} has no Linear, Conv1D or Embedding to quantize")
    for pattern in recipe.overrides:
        if not any(matches(name, pattern) for name in names):
            endings = {f"*.{name.rpartition('.')[2]}" for name in names if "." in name}
            hint = did_you_mean(pattern, {*names, *endings}, cutoff=0.5)
            raise ValueError(
                f"the override {pattern!r} matches no linear or embedding module"
                + (hint or f"; their names are like {names[len(names) // 2]!r}")
            )
