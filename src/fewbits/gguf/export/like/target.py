"""Exporting any architecture to GGUF, with the metadata of another GGUF of the same model."""

import warnings
from functools import cache, partial
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type

from fewbits.checkpoints.assembly import take_apart
from fewbits.checkpoints.embedding import read_pipeline
from fewbits.checkpoints.outputs import require_unread
from fewbits.checkpoints.sources import Source, open_gguf, whole_gguf
from fewbits.contents.fields import Array, numpy_dtype
from fewbits.errors import InputError
from fewbits.evaluation.report import abridged
from fewbits.execution.batches import longest_context
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.gguf.export.formats import GgufFormats, LanguageFile, leave_out
from fewbits.gguf.export.like.pieces import Piece, View, rebuild, stored_refs, viewed
from fewbits.gguf.export.like.plan import ABSENT, UNPACKED, Plan, check_shapes, make_plan
from fewbits.gguf.export.projector import checked_projector
from fewbits.gguf.export.tensors import blocks_of, expected_type, joined
from fewbits.gguf.file import blocks
from fewbits.gguf.file.embedding import own_values
from fewbits.gguf.file.header import entries_for
from fewbits.gguf.file.outline import OutlinedTensor
from fewbits.gguf.file.writer import FILE_TYPE, VERSION, Writer
from fewbits.gguf.model import embedding
from fewbits.gguf.model.architecture import matrix_of
from fewbits.gguf.model.generation_config import missing_ends
from fewbits.models.export.target import Output, Rearranged
from fewbits.modules.carried import carried_of
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.budgets import format_size
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import exact_values

# Keys that start so tell how the other file was made.
_OUTDATED = "quantize.", "general.quantized_by", "fewbits.", FILE_TYPE, *VERSION


class GgufLike(GgufFormats):
    """Writes the file `like` again, with our tensors in place of those that they match.

    `outline` and `write` need `check_weights` to have been called.
    """

    joiner = "the file of --like"

    def __init__(self, like: Source) -> None:
        self._like, self._file, self._plan = like, open_gguf(like), Plan()
        self._added: dict[str, Any] = {}  # the keys that the file lacks

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        check_shapes(skeleton, self._file)
        if cause := checked_projector(skeleton, tokenizer)[1]:
            warnings.warn(f"the vision tower is left out: {cause}", stacklevel=1)
        if _is_reranker(skeleton) and getattr(skeleton.config, "type_vocab_size", 1) > 1:
            raise InputError(
                "llama.cpp gives both texts of a pair the first token type, so this reranker's "
                "scores would be wrong; choose another kind of file"
            )
        if pipeline := skeleton.name_or_path and read_pipeline(skeleton.name_or_path):
            width = skeleton.config.get_text_config().hidden_size
            embedding.require_same(pipeline, self._file, width)
            context = longest_context(skeleton) or 1 << 31
            self._added = own_values(embedding.with_length(pipeline, tokenizer, context))
        elif tokenizer is not None and skeleton.can_generate():
            self._added = missing_ends(self._file.values, skeleton.generation_config, tokenizer)

    def check_weights(self, original: FloatModel, run_context: RunContext) -> None:
        self._file = whole_gguf(self._like)
        self._file.verify()
        self._plan = make_plan(original, self._file, run_context)
        self.kept, like = self._plan.kept, self._file.path.name
        for reason, is_lossy in dict.fromkeys((each.reason, each.lossy) for each in self.kept):
            alike = [each for each in self.kept if (each.reason, each.lossy) == (reason, is_lossy)]
            names = abridged([f"{each.name} ({each.type})" for each in alike])
            size = format_size(sum(each.bytes for each in alike))
            loss = f". What {like} lost there is in no figure of fewbits'" if is_lossy else ""
            warnings.warn(f"kept from {like}, {size}: {names}: {reason}{loss}", stacklevel=1)
        carried = carried_of(original.model)
        leave_out(original.model, self.carried_names(original.model), f"nothing in {like} matches")
        reasons = self.obstacles(original.model)
        absent = [x for x, why in reasons.items() if why.reason == ABSENT and x not in carried]
        if absent and _is_reranker(original.model):
            raise InputError(
                f"{self._file.path} lacks {absent[0]}, which this reranker's scores need"
            )
        if absent:
            warnings.warn(
                f"not written, as nothing in {like} matches: {abridged(absent)}", stacklevel=1
            )

    def language_obstacles(self, skeleton: Any) -> dict[str, str]:
        # These are known before the plan is, for the first check of a recipe.
        convolutions = (ref.name for ref in parameter_refs(skeleton) if ref.kind == "convolution")
        return dict.fromkeys(convolutions, UNPACKED) | self._plan.obstacles

    def carried_names(self, model: Any) -> dict[str, str]:
        carried, plan = carried_of(model), self._plan
        return {x: name for name in plan.runs for x in plan.parameters(name) if x in carried}

    def rearranged(self, skeleton: Any) -> dict[str, Rearranged]:
        return {
            name: Rearranged(
                partial(self._is_exact, name), order, blocks.SQUARES if order is None else None
            )
            for name, order in self._plan.rearranged.items()
            if name not in self._plan.obstacles
        }

    def _is_exact(self, parameter: str, matrix: Tensor) -> bool:
        names = (name for name in self._plan.runs if parameter in self._plan.parameters(name))
        return all(self._in_blocks(name, {parameter: matrix}) for name in names)

    def family(self, ref: ParameterRef) -> str:
        return self._plan.families.get(ref.name, ref.name)

    def flaw(self, family: list[ParameterRef]) -> str | None:
        for ref in family:
            if flaw := super().flaw([ref]):
                return flaw
        written = (blocks_of(matrix_of(ref)) for ref in family)
        is_mixed = len(family) > 1 and len({each[0] for each in written if each}) > 1
        return "it shares a tensor with weights of another type" if is_mixed else None

    def language_file(self, model: Any, tokenizer: Any) -> LanguageFile:
        """In its outline, a tensor that joins several parameters names the first."""
        assert self._plan.runs
        file, tensors, carried = self._file, [], carried_of(model)
        for name, shape in file.shapes.items():
            if name in self._plan.runs and name not in self._plan.float_types:
                first = self._plan.parameters(name)[0]
                kind = expected_type(carried[first]) if first in carried else Type.F16
                parameter = None if first in carried else first
            else:
                kind, parameter = self._plan.float_types.get(name, file.kinds[name]), None
            tensors.append(OutlinedTensor(name, shape, kind, parameter))
        copied = {k: x for k, x in file.entries.items() if not k.startswith(_OUTDATED)}
        own = entries_for(VERSION | {FILE_TYPE: 0} | self._added)  # The writer sets the file type.
        data = map(partial(self._data, stored_refs(model)), file.shapes)
        return LanguageFile(
            file.values, tensors, Writer(copied | own, file.shapes, file.alignment), data
        )

    def write(self, model: Any, output: Output) -> None:
        require_unread(output.path, self._file.path)
        super().write(model, output)

    def _in_blocks(self, name: str, matrices: dict[str, torch.Tensor]) -> tuple[Type, Array] | None:
        """Returns a tensor as blocks, or None if none hold exactly its parameters' values."""
        runs, first = self._plan.runs[name], next(iter(matrices.values()))
        is_float = name in self._plan.float_types
        if is_float or not (isinstance(first, Tensor) and first.format.is_scaled):
            return None
        if runs[0].view == "columns":
            return blocks_of(first, runs[0].order.numpy())
        if runs[0].view == "transposed":
            shape = self._file.shapes[name]

            def turn(x: Array) -> Array:
                return rebuild(runs, shape, lambda *_: torch.from_numpy(x)).numpy()

            return blocks.write(blocks.moved(take_apart(first), turn))
        written = {key: found for key, each in matrices.items() if (found := blocks_of(each))}
        if len(written) < len(matrices) or len(kinds := {x[0] for x in written.values()}) > 1:
            return None

        def rows_of(piece: Piece) -> torch.Tensor:
            stack = matrices[piece.name].shape[:-1]
            rows = torch.from_numpy(written[piece.name][1]).reshape(*stack, -1)
            return rows.flatten(0, -2) if piece.expert is None else rows[piece.expert]

        # Every type decodes a block of zero bytes as zeros, which is how rows are padded.
        parts = [run.arrange([*map(rows_of, run.pieces)]) for run in runs]
        return kinds.pop(), joined(parts).numpy()

    def _data(self, refs: dict[str, ParameterRef], name: str) -> tuple[Type, Array]:
        if (runs := self._plan.runs.get(name)) is None:
            return self._file.kinds[name], self._file.fetch(name)
        matrices = {each: matrix_of(refs[each]) for each in self._plan.parameters(name)}
        if packed := self._in_blocks(name, matrices):
            return packed
        values_of = cache(lambda each: exact_values(refs[each].parameter).float())

        def read(piece: Piece, view: View) -> torch.Tensor:
            return viewed(refs[piece.name], values_of(piece.name), piece, view)

        values = rebuild(runs, self._file.shapes[name], read).numpy()
        if (fixed := self._plan.float_types.get(name)) is None:
            return blocks.write_floats(values)
        return fixed, values.astype(numpy_dtype(blocks.PLAIN[fixed]), copy=False)


def _is_reranker(model: Any) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")
