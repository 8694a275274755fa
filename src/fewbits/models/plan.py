"""What a recipe means for each parameter of a model. This reads no values."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn

from fewbits.kernels.linear import suits_int8
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import PLAIN, Arithmetic, as_arithmetic, code_type
from fewbits.numeric.dtypes import DType, IntDType
from fewbits.numeric.formats import Format, require_makeable
from fewbits.numeric.names import did_you_mean
from fewbits.numeric.recipes import Recipe, matches
from fewbits.numeric.tensor_cores import TensorCore

Role = Literal["weights", "embeddings"]
Kind = Literal["matrix", "convolution", "experts"]


@dataclass(frozen=True)
class Place:
    """One module's reference to a parameter."""

    module_name: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}".lstrip(".")


@dataclass(frozen=True, eq=False)
class Slot:
    """A parameter, and every place that holds it: more than one where weights are tied."""

    parameter: torch.Tensor
    places: tuple[Place, ...]

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def names(self) -> list[str]:
        """What a recipe's overrides know it by: its module, or its own name if that has several."""
        own = [place.name for place in self.places if self.kind == "experts"]
        return own + [place.module_name for place in self.places]

    @property
    def current(self) -> torch.Tensor:
        """What the module holds now."""
        held: torch.Tensor = getattr(self.places[0].module, self.places[0].attribute)
        return held

    @cached_property
    def kind(self) -> Kind | None:
        kinds = {_kind(place, self.parameter.ndim) for place in self.places}
        return kinds.pop() if len(kinds) == 1 else None

    @cached_property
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
    def obstacle(self) -> str | None:
        """Why it is not quantized."""
        if not self.parameter.is_floating_point():
            return "integers are labels, never quantized"
        if sum(size > 1 for size in self.parameter.shape) < 2 and not self.kind:
            return "norms and biases are small and sensitive"
        if not self.kind:
            return f"no kernel for {type(self.places[0].module).__name__} layers"
        if any(getattr(place.module, "max_norm", None) is not None for place in self.places):
            return "max_norm rewrites these embeddings as they are used"
        return None

    @property
    def _is_transposed(self) -> bool:
        module = self.places[0].module
        if self.kind == "experts":  # Llama 4's do not say so themselves
            return bool(getattr(module, "is_transposed", "Llama4" in type(module).__name__))
        return _is_conv1d(module)

    def as_matrix(self, values: torch.Tensor) -> torch.Tensor:
        """[outputs, inputs], or a stack of those: groups always run along the inputs."""
        if self.kind == "convolution":
            return values.flatten(1)
        return values.mT if self._is_transposed else values

    def from_matrix(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.mT if self._is_transposed else matrix.view(self.parameter.shape)

    @property
    def parts(self) -> int:
        """How many runs of its rows have inputs of their own."""
        if self.kind == "convolution":
            return int(self.places[0].module.groups)  # type: ignore[arg-type]
        return len(self.parameter) if self.kind == "experts" else 1

    def format_in(self, recipe: Recipe) -> Format | None:
        return recipe.format_for(self.names, self.role == "embeddings") if self.role else None

    def arithmetic(self, recipe: Recipe, format: Format, device: torch.device) -> Arithmetic:
        return PLAIN if self.kind == "convolution" else settle_arithmetic(recipe, format, device)

    def set(self, value: torch.Tensor, requires_grad: bool = False) -> None:
        parameter = nn.Parameter(value, requires_grad)
        for place in self.places:
            setattr(place.module, place.attribute, parameter)


def _kind(place: Place, axes: int) -> Kind | None:
    module, is_weight = place.module, place.attribute == "weight"
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "convolution" if is_weight else None
    if axes == 3 and "expert" in f"{type(module).__name__} {place.name}".lower():
        return "experts"
    is_layer = isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(module)
    return "matrix" if is_layer and is_weight and axes == 2 else None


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


def activations_of(recipe: Recipe, device: torch.device) -> DType:
    return recipe.activations or (dtypes.float32 if device.type == "cpu" else dtypes.bfloat16)


def settle_arithmetic(recipe: Recipe, format: Format | None, device: torch.device) -> Arithmetic:
    """With compute="auto": int8 wherever the integer kernel can read the weight."""
    compute: object = recipe.compute
    if isinstance(compute, str) and isinstance(recipe.accumulate, TensorCore):
        compute = "bfloat16"
    elif isinstance(compute, str):
        sums_integers = recipe.accumulate is None or isinstance(recipe.accumulate, IntDType)
        is_faster = sums_integers and device.type == "cpu" and format and suits_int8(format)
        compute = "int8:g32" if is_faster else None
    return as_arithmetic(compute, recipe.accumulate)


def _check_arithmetic(recipe: Recipe, formats: set[Format | None]) -> None:
    if recipe.weights is None and (recipe.accumulate or isinstance(recipe.compute, Format)):
        raise ValueError("compute and accumulate apply to packed weights; set weights, say to fp32")
    for format in filter(None, formats):
        arithmetic = settle_arithmetic(recipe, format, torch.device("cpu"))
        compute = arithmetic.compute
        x = code_type(compute, compute) if compute else recipe.activations or dtypes.float32
        w = x if compute and not compute.is_scaled else code_type(format, compute)
        arithmetic.accumulator_for(x, w)  # raises if a tensor core cannot take them
        if isinstance(recipe.accumulate, IntDType) and not arithmetic.sums_codes(x, w):
            raise ValueError(
                f"sums in {recipe.accumulate} need integer weights and compute, not {w} and {x}"
            )


def require_cache(model: Any) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise ValueError(
            f"kv_cache needs a transformers model that generates, not {type(model).__name__}"
        )
    from fewbits.models.kv_cache import cached_layers  # which loads transformers

    cached_layers(model.config)


def check_recipe(model: nn.Module, recipe: Recipe) -> None:
    """Raises if the recipe cannot be carried out on a model of this structure."""
    if recipe.kv_cache is not None:
        require_cache(model)
    names = [name for slot in slots(model) if slot.role for name in slot.names]
    if not names:
        raise ValueError(f"{type(model).__name__} has no linear layer, convolution or embedding")
    for format in filter(None, {slot.format_in(recipe) for slot in slots(model)}):
        require_makeable(format)
    _check_arithmetic(recipe, {s.format_in(recipe) for s in slots(model) if s.is_multiplied})
    for pattern in recipe.overrides:
        if not any(matches(name, pattern) for name in names):
            endings = {f"*.{name.rpartition('.')[2]}" for name in names if "." in name}
            hint = did_you_mean(pattern, {*names, *endings}, cutoff=0.5)
            raise ValueError(
                f"the override {pattern!r} matches no module that is quantized"
                + (hint or f"; their names are like {names[len(names) // 2]!r}")
            )
