"""The formats that a GGUF file holds, whichever way its metadata is made."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from fewbits.algorithms.methods import quantize
from fewbits.checkpoints.assembly import assemble, take_apart
from fewbits.checkpoints.gguf import blocks
from fewbits.checkpoints.gguf.layouts import TYPES
from fewbits.checkpoints.gguf.mixtures import mixture_types, padded_bytes
from fewbits.checkpoints.gguf.outline import Outline
from fewbits.checkpoints.gguf.speeds import TIMES, Times, multiplied_weights
from fewbits.checkpoints.native import narrowest
from fewbits.errors import InputError
from fewbits.execution.float_model import FloatModel
from fewbits.io.export.target import (
    Target,
    describe_storage,
    input_width,
    is_wide_float,
    scaled_weight,
)
from fewbits.modules.meta_model import skeleton_like
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.arithmetic import Arithmetic, as_arithmetic
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.file_sizes import FileSizes
from fewbits.quantization.mixed_precision import TimeLimit
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight, exact_values, storage_of

# A K-quant needs rows of whole super-blocks. Other rows get the best type of about its size.
_WITHOUT_SUPER_BLOCKS = {
    "q2_k": "iq4:g32", "q3_k": "iq4:g32", "iq4_xs": "iq4:g32", "q4_k": "iq4:g32",
    "q5_k": "int5:g32", "q6_k": "int8:g32",
}  # fmt: skip
# A file of a mixture's size may take this many times as long as that mixture, by our estimate.
_SLOWDOWN = 1.03


class _GgufSizes:
    """The exact sizes of a GGUF file's parts."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline

    def of_weight(self, ref: ParameterRef, values: torch.Tensor, format: Format | None) -> int:
        own = [tensor for tensor in self._outline.tensors if tensor.parameter == ref.name]
        if not own:
            return 0
        if format is None or not format.is_scaled:
            # A float is written in the narrowest type that holds it exactly.
            bits = 8 * narrowest(values).itemsize if format is None else format.dtype.bits
            kind = Type.F16 if bits <= 16 else Type.F32
        else:
            kind = TYPES[format]
        return sum(padded_bytes(tensor.shape, kind) for tensor in own)

    def of_the_rest(self) -> int:
        fixed = (tensor for tensor in self._outline.tensors if tensor.parameter is None)
        return self._outline.header_bytes + sum(padded_bytes(t.shape, t.kind) for t in fixed)


class _MixtureTime:
    """The time that llama.cpp takes over one of its own mixtures, as a limit for one phase."""

    def __init__(self, outline: Outline, types: dict[str, Type], phase: int) -> None:
        self._phase = phase
        self._weights: dict[str | None, float] = defaultdict(float)
        self._theirs: dict[str | None, float] = defaultdict(float)
        counts = multiplied_weights(outline)
        for name, _, _, parameter in outline.tensors:
            # The IQ types of 3 bits or fewer have not been timed, and count as Q3_K.
            times = TIMES.get(types[name], TIMES[Type.Q3_K])
            self._weights[parameter] += counts[name][phase]
            self._theirs[parameter] += counts[name][phase] * times[phase]

    def time(self, ref: ParameterRef, format: Format) -> float:
        kind = TYPES[format] if format.is_scaled else Type.F16
        return self._weights[ref.name] * TIMES[kind][self._phase]

    def allowance(self, ref: ParameterRef) -> float:
        return self._theirs[ref.name] * _SLOWDOWN


class GgufFormats(Target):
    """The base of the targets that write GGUF. A subclass adds `check`, `outline` and `write`."""

    name = "gguf"
    needs_packed_weights = False
    candidates = (
        "q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k",
        "iq4:g32", "uint4:g32:offset", "int5:g32", "q5_1", "int8:g32", "bf16", "fp16",
    )  # fmt: skip

    def outline(self, skeleton: Any, tokenizer: Any) -> Outline:
        """Describes the file that `write` makes of this model."""
        raise NotImplementedError

    def holds(self, format: Format, cols: int) -> bool:
        return blocks.holds(format, cols) or is_wide_float(format)

    def nearest(self, format: Format, cols: int) -> Format:
        return blocks.nearest(format, cols)

    def substitute(self, format: Format, cols: int) -> Format | None:
        name = _WITHOUT_SUPER_BLOCKS.get(str(format))
        return as_format(name) if name and cols % 32 == 0 else None

    def sizes(self, original: FloatModel, recipe: Recipe, tokenizer: Any) -> FileSizes:
        return _GgufSizes(self.outline(skeleton_like(original.model), tokenizer))

    def time_limits(self, skeleton: Any, tokenizer: Any, mixture: str) -> Sequence[TimeLimit]:
        outline = self.outline(skeleton, tokenizer)
        types = mixture_types(mixture, outline)
        return [_MixtureTime(outline, types, phase) for phase in range(len(Times._fields))]

    def arithmetic(self, format: Format) -> Arithmetic | None:
        """llama.cpp rounds activations to Q8_K, to Q8_0, or to the weights' own float type."""
        if format.has_super_blocks:
            return as_arithmetic("int8:g256:scale=float32")
        return as_arithmetic("int8:g32" if format.is_scaled else format)

    def flaw(self, family: list[ParameterRef]) -> str | None:
        (ref,) = family
        if not isinstance(weight := ref.parameter, Tensor):
            return None
        is_exact = storage_of(weight).transform is None
        if is_exact and weight.format.is_scaled and not self.holds(weight.format, input_width(ref)):
            is_exact = blocks.write(take_apart(_matrix(ref))) is not None
        return None if is_exact else describe_storage(weight)

    def settle(self, weights: list[ParameterRef]) -> None:
        """Rounds scales to GGUF's float16, where one tiny scale had widened a whole tensor's."""
        for ref in weights:
            weight = scaled_weight(ref)
            if weight is not None and not self.holds(weight.format, input_width(ref)):
                matrix = _matrix(ref)
                if weight.format.offset or weight.format.block[1] != 32:  # It was a K-quant.
                    matrix = quantize(exact_values(matrix), "int8:g32")
                fields = take_apart(matrix)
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
