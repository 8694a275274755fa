"""Gives the layers above access to a packed tensor's storage, so they read no private field."""

from collections.abc import Sequence
from operator import attrgetter

import torch

from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.arithmetic import Arithmetic
from fewbits.tensors.core.tensor import Cell, Tensor, wrap
from fewbits.tensors.core.views import View

_STORAGE, _ARITHMETIC = attrgetter("_cell.encoded"), attrgetter("_arithmetic")


def as_weight(tensor: Tensor, dtype: torch.dtype, arithmetic: Arithmetic) -> Tensor:
    """Returns the tensor tiled for the kernel, standing for `dtype` and using `arithmetic`."""
    encoded = tensor._cell.encoded
    # A convolution's weight is decoded for torch's kernel, so tiling it would gain nothing.
    is_convolution = len(tensor._view.size) > len(encoded.shape)
    held = encoded if is_convolution else encoded.tiled()
    weight = wrap(Cell(held), dtype, tensor._view, arithmetic)
    weight._comes_from_weight = True
    return weight


def from_storage(
    encoded: Encoded, dtype: torch.dtype | None = None, view: View | None = None
) -> Tensor:
    """Wraps stored bytes as a tensor that stands for `dtype`, by default its format's usual one."""
    return wrap(Cell(encoded), dtype, view)


def storage_of(tensor: Tensor) -> Encoded:
    """Returns all the stored bytes that this tensor is a view of."""
    return tensor._cell.encoded


def stacked(matrices: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
    """Puts the rows of matrices one after another. Packed ones stay so, if they are alike."""
    if len(matrices) == 1:
        return matrices[0]
    stored = [storage_of(x).packed() for x in matrices if isinstance(x, Tensor)]
    are_alike = len(stored) == len(matrices) and len({x.format for x in stored}) == 1
    if not are_alike or any(x.row_parts != [*x.parts] for x in stored):
        return torch.cat([*map(exact_values, matrices)]).view(shape)
    parts = {name: torch.cat([x.parts[name] for x in stored]) for name in stored[0].parts}
    return from_storage(Encoded(stored[0].format, tuple(shape), parts))


def exact_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values on the CPU, without rounding them to a packed tensor's 16-bit dtype."""
    tensor = tensor.detach()
    # A scaled tensor stays packed under `float`.
    wide = tensor.float() if isinstance(tensor, Tensor) else tensor
    return (wide.dequantize() if isinstance(wide, Tensor) else wide).cpu()


def is_whole(tensor: Tensor, is_transposed: bool = False) -> bool:
    """Tells whether the tensor, or else its transpose, is all of its storage as it is stored."""
    view = tensor._view.transposed() if is_transposed else tensor._view
    return view.is_all_of(tensor._cell.encoded)


def arithmetic_of(weight: Tensor) -> Arithmetic:
    """Returns the compute and accumulation types with which torch's operators multiply by it."""
    return weight._arithmetic


def set_arithmetic(weight: Tensor, arithmetic: Arithmetic) -> None:
    weight._arithmetic = arithmetic


def tile_in_place(weight: Tensor) -> Encoded:
    """Rearranges the weight's bytes for this machine's kernel, and returns them."""
    weight._cell.encoded = weight._cell.encoded.tiled()
    return weight._cell.encoded


def fingerprint(weights: Sequence[Tensor]) -> list[object]:
    """Returns objects of which one is replaced whenever a weight's bytes or arithmetic change."""
    return [*map(_STORAGE, weights), *map(_ARITHMETIC, weights)]  # `map` loops in C.
