"""The formats that a GGUF file holds, whichever way its metadata is made."""

from dataclasses import replace
from typing import Any

import numpy as np

from fewbits.checkpoints.assembly import assemble, take_apart
from fewbits.checkpoints.gguf import blocks
from fewbits.checkpoints.gguf.outline import Outline
from fewbits.errors import InputError
from fewbits.io.export.target import (
    Target,
    describe_storage,
    input_width,
    is_wide_float,
    scaled_weight,
)
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.formats import Format
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight, storage_of


class GgufFormats(Target):
    """The base of the targets that write GGUF. A subclass adds `check`, `outline` and `write`."""

    name = "gguf"
    needs_packed_weights = False
    candidates = "iq4:g32", "int5:g32", "int8:g32", "bf16", "fp16"

    def outline(self, skeleton: Any, tokenizer: Any) -> Outline:
        """Describes the file that `write` makes of this model."""
        raise NotImplementedError

    def holds(self, format: Format, cols: int) -> bool:
        return blocks.holds(format, cols) or is_wide_float(format)

    def nearest(self, format: Format, cols: int) -> Format:
        return blocks.nearest(format, cols)

    def flaw(self, family: list[ParameterRef]) -> str | None:
        (ref,) = family
        if not isinstance(weight := ref.parameter, Tensor):
            return None
        if not weight.format.is_scaled or self.holds(weight.format, input_width(ref)):
            is_exact = storage_of(weight).transform is None
        else:
            is_exact = blocks.write(take_apart(_matrix(ref))) is not None
        return None if is_exact else describe_storage(weight)

    def settle(self, weights: list[ParameterRef]) -> None:
        """Rounds scales to GGUF's float16, where one tiny scale had widened a whole tensor's."""
        for ref in weights:
            weight = scaled_weight(ref)
            if weight is not None and not self.holds(weight.format, input_width(ref)):
                fields = take_apart(matrix := _matrix(ref))
                if np.abs(fields.scale).max() > np.finfo(np.float16).max:
                    raise InputError(f"{ref.name} is too large for GGUF's float16 scales")
                format = Format(fields.format, scale_dtype="float16")
                narrow = replace(fields, format=format, scale=fields.scale.astype(np.float16))
                again = as_weight(
                    assemble(narrow, (*matrix.shape,)), weight.dtype, arithmetic_of(weight)
                )
                ref.set(ref.from_matrix(again))


def _matrix(ref: ParameterRef) -> Tensor:
    """Returns a packed weight as it is stored, which for some layers is its transpose."""
    matrix = ref.as_matrix(ref.parameter.detach())
    assert isinstance(matrix, Tensor)
    return matrix
