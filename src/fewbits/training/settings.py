"""Reads the arguments of `prepare` into the types of each operand of a layer's three products."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch

from fewbits.errors import InputError
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import Accumulator, as_accumulator, as_compute
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format
from fewbits.numeric.names import did_you_mean
from fewbits.numeric.recipes import read_setting
from fewbits.numeric.rounding import as_rounding_mode

NEAREST = "nearest_even"
# Gradients span more binades than activations, so FP8 training gives them the wider exponent.
_WIDER_RANGE: dict[DType, DType] = {
    dtypes.float8_e4m3fn: dtypes.float8_e5m2,
    dtypes.float8_e4m3fnuz: dtypes.float8_e5m2fnuz,
}
_ROLES = "activations", "weights", "gradients"
_PRODUCTS = "forward", "backward", "input_gradient", "weight_gradient"
_HADAMARD_SIZES = 2, 4, 8, 16, 32, 64, 128


class Operand(NamedTuple):
    """How one side of a product is rounded."""

    format: Format | None = None
    rounding: str = NEAREST


class ProductTypes(NamedTuple):
    """How one product is computed. Both operands have the summed axis last."""

    left: Operand
    right: Operand
    accumulate: Accumulator
    hadamard: int | None  # the size of the blocks that both are rotated in

    @property
    def rounds_plainly(self) -> bool:
        """Whether the operands are not rotated, and any rounding is to nearest."""
        sides = self.left, self.right
        return not self.hadamard and all(not x.format or x.rounding == NEAREST for x in sides)


@dataclass(frozen=True)
class Precision:
    """The types that one layer trains in."""

    forward: ProductTypes
    input_gradient: ProductTypes
    weight_gradient: ProductTypes
    parameter_gradients: Operand
    weight_rounding: str  # of a weight that is quantized to its storage format
    has_compute: bool
    autocast: torch.dtype | None  # what autocast runs in, if all of `compute` is that 16-bit type

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        """given: The arguments of `prepare` that can differ between layers."""
        if unknown := given.keys() - _PARSERS.keys():
            name = str(min(unknown))
            hint = did_you_mean(name, _PARSERS) or f"; choose from {', '.join(_PARSERS)}"
            hint = "; give weights= a Recipe with overrides" if name == "weights" else hint
            raise InputError(f"a layer has no setting {name!r}{hint}")
        compute, gradients, rounding, accumulate, hadamard = (
            _Setting(name, given.get(name)) for name in _PARSERS
        )

        def operand(role: str, *product: str) -> Operand:
            key, format = compute.choose(role, *product)
            if role == "gradients" and format and key != role:
                format = replace(format, dtype=_WIDER_RANGE.get(format.dtype, format.dtype))
            format = gradients.of() or format if role == "gradients" else format
            return Operand(format, rounding.of(role, *product) or NEAREST)

        def types(left: str, right: str, *product: str) -> ProductTypes:
            sides = operand(left, *product), operand(right, *product)
            return ProductTypes(*sides, accumulate.of(*product), hadamard.of(*product))

        whole = compute.of()
        is_half = whole is not None and not whole.is_scaled and whole.dtype.bits == 16
        is_half &= {*rounding.values.values()} <= {None, NEAREST}  # Autocast has no other mode.
        return cls(
            types("activations", "weights", "forward"),
            types("gradients", "weights", "backward", "input_gradient"),
            types("gradients", "activations", "backward", "weight_gradient"),
            Operand(gradients.of(), rounding.of("gradients", "backward") or NEAREST),
            rounding.of("weights", "forward") or NEAREST,
            any(compute.values.values()),
            TORCH_DTYPES.get(whole.dtype) if is_half else None,
        )

    @property
    def products(self) -> tuple[ProductTypes, ...]:
        return self.forward, self.input_gradient, self.weight_gradient

    @property
    def formats(self) -> list[Format]:
        """The formats that some operand is rounded to."""
        sides = (side for each in self.products for side in (each.left, each.right))
        return [*dict.fromkeys(side.format for side in sides if side.format)]

    @property
    def multiplies(self) -> bool:
        """Whether any setting applies to the layer's products."""
        return bool(self.formats) or any(x.accumulate or x.hadamard for x in self.products)

    def beyond_autocast(self, types: ProductTypes) -> ProductTypes:
        """Leaves out the formats that the operands have already."""
        held = {torch.float32, self.autocast} - {None}

        def needed(side: Operand) -> Operand:
            format = side.format
            is_held = format and not format.is_scaled and TORCH_DTYPES.get(format.dtype) in held
            return Operand() if is_held else side

        return types._replace(left=needed(types.left), right=needed(types.right))

    @cached_property
    def is_as_torch(self) -> bool:
        """Whether torch's own products are the ones that were asked for."""
        remaining = map(self.beyond_autocast, self.products)
        return not any(
            x.left.format or x.right.format or x.accumulate or x.hadamard for x in remaining
        )


def _as_hadamard_size(size: object) -> int:
    if type(size) is not int or size not in _HADAMARD_SIZES:
        raise InputError(f"a block has a power of two of values, from 2 to 128, not {size!r}")
    return size


# Each setting's parser, and the keys that it takes if it is a dictionary.
_PARSERS: dict[str, tuple[Callable[[Any], object], tuple[str, ...]]] = {
    "compute": (as_compute, _ROLES + _PRODUCTS),
    "gradients": (as_compute, ()),
    "rounding": (as_rounding_mode, _ROLES + _PRODUCTS),
    "accumulate": (as_accumulator, _PRODUCTS),
    "hadamard": (_as_hadamard_size, _PRODUCTS),
}


class _Setting:
    """One value for everything, or a dictionary of values in which the last match wins."""

    def __init__(self, name: str, given: object) -> None:
        parse, keys = _PARSERS[name]
        values = given if isinstance(given, Mapping) else {None: given}
        for key in values.keys() - {*keys} if isinstance(given, Mapping) else ():
            choices = f"its keys are {', '.join(keys)}" if keys else "it takes one format"
            raise InputError(f"{name} has no key {key!r}; {choices}")
        self.values = {key: read_setting(name, parse, value) for key, value in values.items()}

    def choose(self, *keys: str) -> tuple[str | None, Any]:
        """Returns the last entry that has one of these keys, or that is for everything."""
        matches = [entry for entry in self.values.items() if entry[0] in (None, *keys)]
        return matches[-1] if matches else (None, None)

    def of(self, *keys: str) -> Any:
        return self.choose(*keys)[1]
