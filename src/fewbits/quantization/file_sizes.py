"""How many bytes a model's files take, for each choice of its weights' formats."""

import json
import math
from typing import Protocol

import torch

from fewbits.algorithms.methods import stored_format
from fewbits.checkpoints.native import narrowest
from fewbits.execution.float_model import FloatModel
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.storage.blocks import Blocks
from fewbits.modules.carried import carried_of
from fewbits.modules.meta_model import float32_names
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.plan import activations_of
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.serialization import part_layout
from fewbits.tensors.core.tensor import Tensor

# Upper bounds on the bytes of a safetensors header apart from its tensors, and on the metadata of a
# packed tensor apart from its name and format. A budget is a promise, so sizes must err upward.
_HEADER_BYTES = 200
_METADATA_BYTES = 230


class FileSizes(Protocol):
    """Upper bounds on the parts of a kind of file, whose sum is its size."""

    def of_weight(self, ref: ParameterRef, values: torch.Tensor, format: Format | None) -> int:
        """Returns the bytes of a parameter with these values, in `format` or as a plain tensor."""

    def of_the_rest(self) -> int:
        """Returns the bytes of all that is no parameter."""


class SafetensorsSizes:
    """The sizes of fewbits' own format."""

    def __init__(self, original: FloatModel, recipe: Recipe) -> None:
        self._original = original
        self._activations = TORCH_DTYPES[activations_of(recipe, original.device)]
        self._in_float32 = float32_names(original.model, self._activations)

    def of_weight(self, ref: ParameterRef, values: torch.Tensor, format: Format | None) -> int:
        name = max((place.name for place in ref.places), key=len)  # Any of them may be saved.
        if format is None:
            return self._plain_bytes(name, values)
        matrix = ref.as_matrix(values)
        return _packed_bytes(name, stored_format(matrix, format), matrix.shape)

    def of_the_rest(self) -> int:
        original = self._original
        parameters = {place.name for ref in original.parameter_refs for place in ref.places}
        buffers = ((k, x) for k, x in original.model.state_dict().items() if k not in parameters)
        carried = sum(_carried_bytes(*each) for each in carried_of(original.model).items())
        return _HEADER_BYTES + carried + sum(self._plain_bytes(name, x) for name, x in buffers)

    def _plain_bytes(self, name: str, values: torch.Tensor) -> int:
        dtype = torch.float32 if name in self._in_float32 else self._activations
        stored = narrowest(values.to(dtype)) if values.is_floating_point() else values
        return stored.nbytes + _entry_bytes(name, stored.shape)


def _packed_bytes(name: str, format: Format, shape: tuple[int, ...]) -> int:
    parts = part_layout(Blocks(format, tuple(shape)))
    metadata = len(name) + len(str(format)) + _METADATA_BYTES
    return metadata + sum(
        math.prod(size) * dtype.itemsize + _entry_bytes(f"{name}.{part}", size)
        for part, (size, dtype) in parts.items()
    )


def _carried_bytes(name: str, values: torch.Tensor) -> int:
    if isinstance(values, Tensor):
        return _packed_bytes(name, values.format, values.shape)
    return narrowest(values).nbytes + _entry_bytes(name, values.shape)


def _entry_bytes(name: str, shape: tuple[int, ...]) -> int:
    """Returns an upper bound on the bytes of a tensor's entry in a safetensors header."""
    entry = {"dtype": "BF16", "shape": list(shape), "data_offsets": [10**11, 10**11]}
    return len(json.dumps({name: entry}, separators=(",", ":")))
