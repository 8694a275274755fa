"""The formats that a GGUF file holds, whichever way its metadata is made."""

import warnings
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from fewbits.algorithms.methods import quantize
from fewbits.checkpoints.assembly import assemble, take_apart
from fewbits.checkpoints.gguf_names import projector_file
from fewbits.checkpoints.native import narrowest
from fewbits.checkpoints.outputs import recipe_file, require_replaceable
from fewbits.contents.fields import Array
from fewbits.errors import InputError
from fewbits.evaluation.report import abridged
from fewbits.execution.float_model import FloatModel
from fewbits.gguf.export.projector import projector_of
from fewbits.gguf.file import blocks, digests
from fewbits.gguf.file.file_types import padded_bytes, tensor_types
from fewbits.gguf.file.header import entries_for
from fewbits.gguf.file.layouts import FORMATS
from fewbits.gguf.file.outline import Outline, OutlinedTensor
from fewbits.gguf.file.provenance import with_provenance
from fewbits.gguf.file.reader import GgufFile
from fewbits.gguf.file.speeds import BESIDE_K_QUANTS, TIMES, Times, multiplied_weights
from fewbits.gguf.file.writer import Writer
from fewbits.gguf.model.architecture import matrix_of
from fewbits.models.export.fitting import set_matrix
from fewbits.models.export.target import (
    Obstacle,
    Output,
    Target,
    describe_storage,
    input_width,
    is_wide_float,
    scaled_weight,
)
from fewbits.modules.carried import (
    carried_of,
    carried_refs,
    keep_carried,
    pack_carried,
    set_carried,
)
from fewbits.modules.meta_model import skeleton_like
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.arithmetic import Arithmetic, as_arithmetic
from fewbits.numeric.formats import SUPER_BLOCK, Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.file_sizes import FileSizes
from fewbits.quantization.mixed_precision import TimeLimit
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import exact_values, storage_of
from fewbits.utils.digests import digest_of, file_digest
from fewbits.utils.files import set_aside, staged

# A K-quant needs rows of whole super-blocks. Other rows get the best type of about its size.
_WITHOUT_SUPER_BLOCKS = {
    "q2_k": "iq4:g32", "q3_k": "iq4:g32", "iq4_xs": "iq4:g32", "q4_k": "iq4:g32",
    "q5_k": "int5:g32", "q6_k": "int8:g32",
}  # fmt: skip
# A file of a file type's size may take this many times as long as that file type, by our estimate.
_SLOWDOWN = 1.03


class LanguageFile(NamedTuple):
    """A model's main file, which holds all but a vision tower."""

    values: dict[str, Any]
    tensors: list[OutlinedTensor]
    writer: Writer
    data: Iterator[tuple[Type, Array]]  # It reads no weight until it is advanced.


class _GgufSizes:
    def __init__(self, outline: Outline) -> None:
        files = [outline, *filter(None, [outline.projector])]
        self._tensors = [tensor for file in files for tensor in file.tensors]
        self._headers = sum(file.header_bytes for file in files)

    def of_weight(self, ref: ParameterRef, values: torch.Tensor, format: Format | None) -> int:
        own = [tensor for tensor in self._tensors if tensor.parameter == ref.name]
        if not own:
            return 0
        if format is None or not format.is_scaled:
            # A float is written in the narrowest type that holds it exactly.
            bits = 8 * narrowest(values).itemsize if format is None else format.dtype.bits
            kind = Type.F16 if bits <= 16 else Type.F32
        else:
            kind = blocks.HELD[format]
        return sum(padded_bytes(tensor.shape, kind) for tensor in own)

    def of_the_rest(self) -> int:
        fixed = (tensor for tensor in self._tensors if tensor.parameter is None)
        return self._headers + sum(padded_bytes(t.shape, t.kind) for t in fixed)


class _FileTypeTime:
    """The time that llama.cpp takes over one of its own file types, as a limit for one phase."""

    def __init__(self, outline: Outline, types: dict[str, Type], phase: int) -> None:
        self._phase = phase
        self._weights: dict[str | None, float] = defaultdict(float)
        self._theirs: dict[str | None, float] = defaultdict(float)
        counts = multiplied_weights(outline)
        in_k_quants = sum(
            x.prefill for name, x in counts.items() if types[name].name.endswith("_K")
        )
        is_mostly_k = 2 * in_k_quants > sum(x.prefill for x in counts.values())
        self._times = BESIDE_K_QUANTS if is_mostly_k else TIMES
        for name, _, _, parameter in outline.tensors:
            # The IQ types of 3 bits or fewer have not been timed, and count as Q3_K.
            times = self._times.get(types[name], TIMES[Type.Q3_K])
            self._weights[parameter] += counts[name][phase]
            self._theirs[parameter] += counts[name][phase] * times[phase]

    def time(self, ref: ParameterRef, format: Format) -> float:
        kind = blocks.HELD[format] if format.is_scaled else Type.F16
        return self._weights[ref.name] * self._times[kind][self._phase]

    def allowance(self, ref: ParameterRef) -> float:
        return self._theirs[ref.name] * _SLOWDOWN


class GgufFormats(Target):
    """The base of the GGUF targets. A subclass adds `check` and the methods that raise."""

    name = "gguf"
    needs_packed_weights = False
    candidates = (
        "q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k",
        "iq4:g32", "uint4:g32:offset", "int5:g32", "q5_1", "int8:g32", "bf16", "fp16",
    )  # fmt: skip

    def language_file(self, model: Any, tokenizer: Any) -> LanguageFile:
        raise NotImplementedError

    def language_obstacles(self, skeleton: Any) -> dict[str, str]:
        """Returns the reason for each weight that the language file does not hold in blocks."""
        raise NotImplementedError

    def carried_names(self, model: Any) -> dict[str, str]:
        """Returns GGUF's name for a tensor that holds each carried one."""
        raise NotImplementedError

    def obstacles(self, skeleton: Any) -> dict[str, Obstacle]:
        reasons = self.language_obstacles(skeleton)
        if projector := projector_of(skeleton)[0]:
            reasons = {name: why for name, why in reasons.items() if name not in projector.names}
            reasons |= projector.obstacles()
        return {name: Obstacle(why, covers_embeddings=True) for name, why in reasons.items()}

    def outline(self, skeleton: Any, tokenizer: Any) -> Outline:
        """Describes the files that `write` makes of this model."""
        with warnings.catch_warnings(action="ignore"):  # `write` gives these warnings.
            values, tensors, writer, _ = self.language_file(skeleton, tokenizer)
        if not (projector := projector_of(skeleton)[0]):
            return Outline(values, tensors, writer.header_size)
        size = _naming(writer, digest_of(b"")).header_size
        return Outline(values, tensors, size, projector.outline())

    def write(self, model: Any, output: Output) -> None:
        require_replaceable(output.path, self.name)
        _, _, writer, data = self.language_file(model, output.tokenizer)
        writer = replace(writer, entries=with_provenance(writer.entries, output.provenance))
        earlier, edited = _values_of(output.path), []
        with ExitStack() as stack:  # No file is replaced until all are whole.
            recipe = b""
            if output.recipe is not None:
                beside = recipe_file(output.path)
                output.recipe.save(new := stack.enter_context(staged(beside, output.overwrite)))
                recipe = new.read_bytes()
                known = digest_of(recipe), earlier.get(digests.RECIPE)
                edited += [beside] if beside.is_file() and file_digest(beside) not in known else []
            beside = projector_file(output.path)
            if projector := projector_of(model)[0]:
                require_replaceable(beside, self.name)
                new = stack.enter_context(staged(beside, output.overwrite))
                writer = _naming(writer, digest := projector.write(new, output.provenance))
                known = digest, earlier.get(digests.PROJECTOR, digest)
                is_other = beside.exists() and _values_of(beside).get(digests.DATA) not in known
                edited += [beside] * is_other
            elif beside.exists():
                warnings.warn(f"{beside} is not this model's; remove it", stacklevel=1)
            writer.write(stack.enter_context(staged(output.path, output.overwrite)), data, recipe)
            for path in edited:
                set_aside(path, by_copying=True)

    def pack_carried(
        self, model: Any, recipe: Recipe, tokenizer: Any, file_type: str | None
    ) -> None:
        """Gives them llama.cpp's own types in a file type, whose size leaves no room for more."""
        if not (before := carried_of(model)):
            return
        skeleton, names, formats = skeleton_like(model), self.carried_names(model), {}
        if file_type:
            types = tensor_types(file_type, self.outline(skeleton, tokenizer))
            # Only the IQ types of 3 bits or fewer are not ours to write.
            kinds = {k: types[x] for k, x in names.items() if types[x] not in blocks.PLAIN}
            formats = {k: FORMATS.get(kind, FORMATS[Type.Q2_K]) for k, kind in kinds.items()}
        formats |= {k: x.format for k, x in self.rearranged(skeleton).items() if x.format}
        pack_carried(model, recipe, formats)
        packed = [x for x in carried_refs(model) if not isinstance(before[x.name], Tensor)]
        self.settle(packed)
        keep_carried(model, packed)

    def holds(self, format: Format, cols: int) -> bool:
        return blocks.holds(format, cols) or is_wide_float(format)

    def nearest(self, format: Format, cols: int) -> Format:
        return blocks.nearest(format, cols)

    def substitute(self, format: Format, cols: int) -> Format | None:
        name = _WITHOUT_SUPER_BLOCKS.get(str(format))
        return as_format(name) if name and cols % 32 == 0 else None

    def sizes(self, original: FloatModel, recipe: Recipe, tokenizer: Any) -> FileSizes:
        return _GgufSizes(self.outline(skeleton_like(original.model), tokenizer))

    def time_limits(self, skeleton: Any, tokenizer: Any, file_type: str) -> Sequence[TimeLimit]:
        outline = self.outline(skeleton, tokenizer)
        types = tensor_types(file_type, outline)
        return [_FileTypeTime(outline, types, phase) for phase in range(len(Times._fields))]

    def arithmetic(self, format: Format) -> Arithmetic | None:
        """llama.cpp rounds activations to Q8_K, to Q8_0, or to the weights' own float type."""
        if format.has_super_blocks or format.block[1] == SUPER_BLOCK:
            return as_arithmetic("int8:g256:scale=float32")
        return as_arithmetic("int8:g32" if format.is_scaled else format)

    def flaw(self, family: list[ParameterRef]) -> str | None:
        (ref,) = family
        if not isinstance(weight := ref.parameter, Tensor):
            return None
        is_exact = storage_of(weight).transform is None
        if is_exact and weight.format.is_scaled and not self.holds(weight.format, input_width(ref)):
            is_exact = blocks.write(take_apart(matrix_of(ref))) is not None
        return None if is_exact else describe_storage(weight)

    def settle(self, weights: list[ParameterRef]) -> None:
        """Rounds scales to GGUF's float16, where one tiny scale had widened a whole tensor's."""
        for ref in weights:
            weight = scaled_weight(ref)
            if weight is not None and not self.holds(weight.format, input_width(ref)):
                matrix = matrix_of(ref)
                if weight.format.offset or weight.format.block[1] != 32:  # It was a K-quant.
                    matrix = quantize(exact_values(matrix), "int8:g32")
                fields = take_apart(matrix)
                if np.abs(fields.scale).max() > np.finfo(np.float16).max:
                    raise InputError(f"{ref.name} is too large for GGUF's float16 scales")
                format = Format(fields.format, scale_dtype="float16")
                narrow = replace(fields, format=format, scale=fields.scale.astype(np.float16))
                set_matrix(ref, assemble(narrow, (*matrix.shape,)))


def _naming(writer: Writer, projector: str) -> Writer:
    """Adds the digest by which a language file knows its own projector."""
    return replace(writer, entries=writer.entries | entries_for({digests.PROJECTOR: projector}))


def _values_of(path: Path) -> dict[str, Any]:
    with suppress(OSError, InputError):
        return GgufFile(path).values
    return {}


def leave_out(model: Any, held: Container[str], cause: str) -> None:
    """Takes from a model the carried tensors that the file will not hold, and names them."""
    carried = carried_of(model)
    if lost := [name for name in carried if name not in held]:
        warnings.warn(
            f"{cause} these tensors, so the GGUF file leaves them out: {abridged(lost)}",
            stacklevel=1,
        )
        set_carried(model, {name: values for name, values in carried.items() if name in held})
