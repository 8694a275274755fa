"""What every kind of file says about itself. The base class is fewbits' own format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewbits.io.save import write_folder
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import storage_of


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool
    tokenizer: Any  # the one that came with the model
    recipe: Recipe | None = None  # to save beside the model


class Obstacle(NamedTuple):
    """Why a weight stays a float in some kind of file."""

    reason: str
    yields_to_override: bool = False


class Target:
    """fewbits' own format, which holds everything. The others are its subclasses."""

    name = "fewbits"
    # For a budget. All have fast kernels; of the grids of 4 bits, iq4 loses least.
    candidates: tuple[str, ...] = (
        "int2:g64", "int2:g32", "int3:g64", "int3:g32", "iq4:g128", "iq4:g64", "iq4:g32",
        "int5:g128", "int5:g64", "int5:g32", "int6:g128", "int6:g64", "int6:g32", "int7:g64",
        "int8:g64", "int8:g32", "bf16", "fp16",
    )  # fmt: skip

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        """Raises if it cannot describe this model, and warns of what it would leave behind."""

    def obstacles(self, skeleton: Any) -> dict[str, Obstacle]:
        """The weights that it does not pack, whatever their format, by name."""
        return {}

    def holds(self, format: Format, cols: int) -> bool:
        """Whether it stores a matrix of so many inputs in this very format."""
        return True

    def nearest(self, format: Format, cols: int) -> Format:
        return format

    def family(self, ref: ParameterRef) -> str:
        """Weights of one family must be stored alike."""
        return ref.name

    def scheme(self, format: Format | None) -> object:
        """Equal for formats that count as alike."""
        return format

    def review(self, formats: Mapping[ParameterRef, Format], compute: Format | None) -> None:
        """Raises or warns if its runtime would not compute what fewbits does with these."""

    def flaw(self, family: list[ParameterRef]) -> str | None:
        """What keeps it from storing the exact values of a family of packed weights."""
        return None

    def extra_bytes(self, skeleton: Any, tokenizer: Any) -> int:
        """At most what its weight files take beyond ours."""
        return 0

    def settle(self, weights: list[ParameterRef]) -> None:
        """Changes what quantizing left in a form that it cannot hold."""

    def write(self, model: Any, output: Output) -> None:
        write_folder(model, output.path, None, output.overwrite, output.recipe)


def input_width(ref: ParameterRef) -> int:
    return ref.as_matrix(ref.parameter.detach()).shape[-1]


def scaled_weight(ref: ParameterRef) -> Tensor | None:
    weight = ref.parameter
    return weight if isinstance(weight, Tensor) and weight.format.is_scaled else None


def exact_values(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU. A packed tensor may stand for a narrower float than its values need."""
    tensor = tensor.detach()
    if isinstance(tensor, Tensor):
        tensor = (
            tensor.to(torch.float32).dequantize() if tensor.format.is_scaled else tensor.float()
        )
    return tensor.cpu()


def is_wide_float(format: Format) -> bool:
    return not format.is_scaled and format.dtype.name in ("float16", "bfloat16", "float32")


def describe_storage(weight: Tensor) -> str:
    has_order = storage_of(weight).order is not None
    return f"{weight.format}, in an order of its own" if has_order else str(weight.format)
