"""A model's parameters: the role of each, and the modules that hold it."""

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn

from fewbits.compat.transformers_loading import float32_patterns, is_initialized, mark_initialized
from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe, format_for, has_override

Role = Literal["weights", "embeddings"]
Kind = Literal["matrix", "convolution", "experts", "attention", "recurrent"]
_ADAPTER = re.compile(r"\.(lora_[AB]|modules_to_save)\.")  # as PEFT names them
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_LEAST_HIDDEN = 512  # Below this, the Python in each step costs more than a packed product saves.


@dataclass(frozen=True)
class Place:
    """One attribute of one module that holds a parameter."""

    module_name: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}".lstrip(".")


@dataclass(frozen=True, eq=False)
class ParameterRef:
    """A parameter and every place that holds it. Tied weights have several places."""

    parameter: torch.Tensor
    places: tuple[Place, ...]
    # transformers marks some parameters, such as routers', as too sensitive for 16 bits.
    needs_float32: bool = False
    overflows_float16: bool = False

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def names(self) -> list[str]:
        """The names that a recipe's overrides can match.

        These are the names of its modules. Experts also go by their own names, because one module
        holds several of their tensors.
        """
        own = [place.name for place in self.places if self.kind == "experts"]
        return own + [place.module_name for place in self.places]

    @property
    def current(self) -> torch.Tensor:
        """The tensor that the module holds now, which streaming or quantizing may have replaced."""
        held: torch.Tensor = getattr(self.places[0].module, self.places[0].attribute)
        return held

    @cached_property
    def kind(self) -> Kind | None:
        """The kind of layer that it is the weight of, or None if fewbits has no kernel for it."""
        kinds = {_kind(place, self.parameter.ndim) for place in self.places}
        return kinds.pop() if len(kinds) == 1 else None

    @cached_property
    def role(self) -> Role | None:
        """The recipe field that gives its format, or None if fewbits never quantizes it."""
        if self.obstacle:
            return None
        is_table = any(isinstance(place.module, nn.Embedding) for place in self.places)
        return "embeddings" if is_table else "weights"

    @property
    def is_multiplied(self) -> bool:
        """Whether it enters a matrix product. An untied embedding is only looked up."""
        return any(not isinstance(place.module, nn.Embedding) for place in self.places)

    @property
    def obstacle(self) -> str | None:
        """The reason why fewbits never quantizes it, if there is one."""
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
    def is_small_recurrent(self) -> bool:
        """Whether it is faster to decode it for torch's own recurrent kernel."""
        module: Any = self.places[0].module
        return self.kind == "recurrent" and module.hidden_size < _LEAST_HIDDEN

    @property
    def is_depthwise(self) -> bool:
        module: Any = self.places[0].module
        return self.kind == "convolution" and module.groups == module.in_channels > 1

    @property
    def is_transposed(self) -> bool:
        """Whether its inputs come before its outputs."""
        module = self.places[0].module
        if self.kind == "experts":  # Llama 4's experts lack this attribute.
            return bool(getattr(module, "is_transposed", "Llama4" in type(module).__name__))
        # With groups, no view has a row for each output, and rows by input keep the groups apart.
        return (isinstance(module, _TRANSPOSED) and module.groups == 1) or _is_conv1d(module)

    def as_matrix(self, values: torch.Tensor) -> torch.Tensor:
        """Views values of this parameter's shape as [outputs, inputs], or as a stack of those.

        Groups always run along the last axis, so that they follow the inputs.
        """
        if self.kind == "convolution":
            return (values.transpose(0, 1) if self.is_transposed else values).flatten(1)
        return values.mT if self.is_transposed else values

    def from_matrix(self, matrix: torch.Tensor) -> torch.Tensor:
        """Undoes `as_matrix`."""
        shape = self.parameter.shape
        if self.kind == "convolution" and self.is_transposed:
            return matrix.view(shape[1], shape[0], *shape[2:]).transpose(0, 1)
        return matrix.mT if self.is_transposed else matrix.view(shape)

    @property
    def parts(self) -> int:
        """The number of row ranges with separate inputs, such as experts or convolution groups."""
        if self.places[0].attribute == "in_proj_weight":
            return 3
        if self.kind == "convolution" and not isinstance(self.places[0].module, _TRANSPOSED):
            return int(self.places[0].module.groups)  # type: ignore[arg-type]
        return len(self.parameter) if self.kind == "experts" else 1

    def format_in(self, recipe: Recipe) -> Format | None:
        """Returns the format that this recipe gives it, or None if it stays a plain tensor."""
        if not self.role or self.exemption(recipe):
            return None
        return format_for(recipe, self.names, self.role == "embeddings")

    def exemption(self, recipe: Recipe) -> str | None:
        """Returns the reason why it stays plain unless an override names it, if there is one."""
        reason = None
        if self.overflows_float16 if recipe.activations == dtypes.float16 else self.needs_float32:
            reason = "transformers keeps them in float32"
        elif _ADAPTER.search(self.name):
            reason = "adapters are trained as floats"
        elif self.is_depthwise:
            reason = "a depthwise convolution has only a few values for each channel"
        return None if reason is None or has_override(recipe, self.names) else reason

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Adds this parameter's name to any InputError that the block raises."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def set(self, value: torch.Tensor, requires_grad: bool = False) -> None:
        """Puts a new parameter with these values in all of its places, so that ties are kept."""
        parameter = nn.Parameter(value, requires_grad)
        if is_initialized(self.parameter):
            mark_initialized(parameter)
        for place in self.places:
            setattr(place.module, place.attribute, parameter)


def _kind(place: Place, axes: int) -> Kind | None:
    module, is_weight = place.module, place.attribute == "weight"
    if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)):
        return "convolution" if is_weight else None
    if isinstance(module, nn.MultiheadAttention):
        return "attention" if place.attribute.endswith("proj_weight") else None
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "recurrent" if place.attribute.startswith("weight_") and axes == 2 else None
    if axes == 3 and "expert" in f"{type(module).__name__} {place.name}".lower():
        return "experts"
    is_layer = isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(module)
    return "matrix" if is_layer and is_weight and axes == 2 else None


def _is_conv1d(module: nn.Module) -> bool:
    utilities = sys.modules.get("transformers.pytorch_utils")  # Importing it would be slow.
    return utilities is not None and isinstance(module, utilities.Conv1D)


def is_plain_embedding(module: nn.Module) -> bool:
    """Tells whether a module only looks up rows, and at most multiplies them by a constant."""
    return type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")


def is_transformers_model(model: nn.Module) -> bool:
    """Checks without importing transformers, which a plain module should not wait for."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def parameter_refs(model: nn.Module) -> list[ParameterRef]:
    """Lists each of the model's parameters once, in the order of its modules."""
    found: dict[int, tuple[torch.Tensor, list[Place]]] = {}
    for module_name, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            _, places = found.setdefault(id(parameter), (parameter, []))
            places.append(Place(module_name, module, name))
    names = [places[0].name for _, places in found.values()]
    kept = [kept_in_float32(model, names, is_float16) for is_float16 in (False, True)]
    return [
        ParameterRef(parameter, tuple(places), *(places[0].name in each for each in kept))
        for parameter, places in found.values()
    ]


def kept_in_float32(model: nn.Module, names: Collection[str], is_float16: bool) -> set[str]:
    """Returns those of `names` that a transformers model keeps in float32 beside 16 bits."""
    globs = float32_patterns(model, is_float16)
    pattern = "|".join(glob.replace("*", ".*") for glob in globs)
    return {name for name in names if re.search(pattern, name)} if globs else set()


def saved_refs(model: nn.Module) -> list[ParameterRef]:
    """Returns a module's parameters, and then the buffers that are saved with them."""
    saved = model.state_dict(keep_vars=True)
    return parameter_refs(model) + [
        ParameterRef(buffer, (place,))
        for module_name, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if (place := Place(module_name, module, name)).name in saved
    ]
