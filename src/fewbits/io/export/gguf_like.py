"""Exporting any architecture to GGUF, with the metadata of another GGUF of the same model."""

import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType

from fewbits.checkpoints.assembly import take_apart
from fewbits.checkpoints.fields import Array, numpy_dtype
from fewbits.checkpoints.gguf import blocks, rewrite
from fewbits.checkpoints.gguf.file import GgufFile
from fewbits.checkpoints.gguf.outline import Outline, OutlinedTensor
from fewbits.checkpoints.outputs import recipe_file, require_replaceable, require_unread
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.io.export.gguf_formats import GgufFormats
from fewbits.io.export.target import Obstacle, Output, scaled_weight
from fewbits.io.like.pieces import Piece, View, joined, rebuild, stored_refs, viewed
from fewbits.io.like.plan import ABSENT, Plan, check_shapes, make_plan
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.budgets import format_size
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import exact_values
from fewbits.utils.files import staged

Type = GGMLQuantizationType
_MOST_NAMES = 4  # in one warning


class GgufLike(GgufFormats):
    """Writes the file `like` again, with our tensors in place of those that they match.

    `outline` and `write` need `check_weights` to have been called.
    """

    joiner = "the file of --like"

    def __init__(self, like: Path) -> None:
        self._file, self._plan = GgufFile(like), Plan()
        self._shapes = {tensor.name: tensor.shape for tensor in self._file.listing.tensors}

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        check_shapes(skeleton, self._file)

    def check_weights(self, original: FloatModel, run_context: RunContext) -> None:
        self._plan = make_plan(original, self._file, run_context)
        self.kept, like = self._plan.kept, self._file.path.name
        for reason, is_lossy in dict.fromkeys((each.reason, each.lossy) for each in self.kept):
            alike = [each for each in self.kept if (each.reason, each.lossy) == (reason, is_lossy)]
            names = _some([f"{each.name} ({each.type})" for each in alike])
            size = format_size(sum(each.bytes for each in alike))
            loss = f". What {like} lost there is in no figure of fewbits'" if is_lossy else ""
            warnings.warn(f"kept from {like}, {size}: {names}: {reason}{loss}", stacklevel=1)
        if absent := [name for name, reason in self._plan.obstacles.items() if reason == ABSENT]:
            warnings.warn(
                f"not written, as nothing in {like} matches: {_some(absent)}", stacklevel=1
            )

    def obstacles(self, skeleton: Any) -> dict[str, Obstacle]:
        reasons = self._plan.obstacles
        return {name: Obstacle(why, covers_embeddings=True) for name, why in reasons.items()}

    def family(self, ref: ParameterRef) -> str:
        return self._plan.families.get(ref.name, ref.name)

    def flaw(self, family: list[ParameterRef]) -> str | None:
        for ref in family:
            if flaw := super().flaw([ref]):
                return flaw
        is_mixed = (
            len(family) > 1
            and len({_blocks_of(ref)[0] for ref in family if scaled_weight(ref) is not None}) > 1
        )
        return "it shares a tensor with weights of another type" if is_mixed else None

    def outline(self, skeleton: Any, tokenizer: Any) -> Outline:
        """Describes the file. A tensor that joins several parameters names the first."""
        assert self._plan.runs
        tensors = []
        for name, shape in self._shapes.items():
            if name in self._plan.runs and name not in self._plan.float_types:
                tensors.append(
                    OutlinedTensor(name, shape, Type.F16, self._plan.parameters(name)[0])
                )
            else:
                kind = self._plan.float_types.get(name, self._file.kind(name))
                tensors.append(OutlinedTensor(name, shape, kind, None))
        values = {key: value for key, value in self._file.values.items() if rewrite.is_copied(key)}
        return Outline(values, tensors, rewrite.header_bytes(self._file))

    def write(self, model: Any, output: Output) -> None:
        assert self._plan.runs
        require_replaceable(output.path, self.name)
        require_unread(output.path, self._file.path)
        with staged(output.path, output.overwrite) as temporary:
            rewrite.rewrite(self._file, temporary, partial(self._data, stored_refs(model)))
        if output.recipe is not None:
            output.recipe.save(recipe_file(output.path), overwrite=output.overwrite)

    def _data(self, refs: dict[str, ParameterRef], name: str) -> tuple[Type, Array]:
        """Returns the type and the data of one of the file's tensors."""
        if (runs := self._plan.runs.get(name)) is None:
            return self._file.kind(name), self._file.fetch(name)
        names = self._plan.parameters(name)
        if any(scaled_weight(refs[each]) is not None for each in names):
            assert name not in self._plan.float_types
            packed = {each: _blocks_of(refs[each]) for each in names}
            (kind,) = {kind for kind, _ in packed.values()}
            # Every type decodes a block of zero bytes as zeros, which is how rows are padded.
            parts = [
                run.arrange([packed[piece.name][1][piece.expert or 0] for piece in run.pieces])
                for run in runs
            ]
            return kind, joined(parts).numpy()
        values_of = cache(lambda each: exact_values(refs[each].parameter).float())

        def read(piece: Piece, view: View) -> torch.Tensor:
            return viewed(refs[piece.name], values_of(piece.name), piece, view)

        values = rebuild(runs, self._shapes[name], read).numpy()
        if (fixed := self._plan.float_types.get(name)) is None:
            return blocks.write_floats(values)
        return fixed, values.astype(numpy_dtype(blocks.PLAIN[fixed]), copy=False)


def _blocks_of(ref: ParameterRef) -> tuple[Type, torch.Tensor]:
    """Returns a packed weight's type, and its blocks as [experts or 1, rows, bytes]."""
    matrix = ref.as_matrix(ref.parameter.detach())
    assert isinstance(matrix, Tensor)
    written = blocks.write(take_apart(matrix))
    assert written is not None
    kind, rows = written
    return kind, torch.from_numpy(rows).reshape(ref.parts, -1, rows.shape[-1])


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
