"""Turns a model's tensors into the types and the data that a GGUF file stores."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from fewbits.checkpoints.assembly import take_apart
from fewbits.checkpoints.native import narrowest
from fewbits.contents.fields import Array
from fewbits.gguf.file import blocks
from fewbits.gguf.file.outline import OutlinedTensor
from fewbits.gguf.model.architecture import Placement
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import exact_values


def blocks_of(matrix: torch.Tensor, order: Array | None = None) -> tuple[Type, Array] | None:
    """Returns the type and the rows of blocks that hold exactly a matrix's values, if any do."""
    is_scaled = isinstance(matrix, Tensor) and matrix.format.is_scaled
    return blocks.write(take_apart(matrix), order) if is_scaled else None  # type: ignore[arg-type]


def expected_type(values: torch.Tensor) -> Type:
    """Returns the type that a carried matrix is written in, or else one that is no smaller."""
    if isinstance(values, Tensor) and values.format.is_scaled:
        return blocks.HELD.get(values.format, Type.F32)
    narrow = {torch.float16: Type.F16, torch.bfloat16: Type.BF16}
    return narrow.get(narrowest(exact_values(values)).dtype, Type.F32)


def joined(matrices: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(matrices) if len(matrices) > 1 else matrices[0]


def outlined(placement: Placement, dtype: torch.dtype | None) -> list[OutlinedTensor]:
    """Describes the pieces of a tensor of a model that was saved in this dtype."""
    is_packable = placement.ref.role and not obstacle_of(placement)
    kind = Type.BF16 if dtype == torch.bfloat16 else Type.F16
    if placement.is_float32 or not (is_packable or dtype in (torch.bfloat16, torch.float16)):
        kind = Type.F32
    parameter = placement.ref.name if is_packable else None
    return [OutlinedTensor(x.name, x.shape, kind, parameter) for x in placement.pieces()]


def obstacle_of(placement: Placement) -> str | None:
    if placement.is_float32:
        return "llama.cpp keeps these in float32"
    is_turned = placement.rule.is_turned
    if is_turned and any(size % 32 for each in placement.pieces() for size in each.shape[-2:]):
        return "llama.cpp transposes a part of them, which is not whole blocks"
    return None


def in_blocks(
    placement: Placement, matrices: list[torch.Tensor]
) -> list[tuple[Type, Array]] | None:
    """Returns each piece as blocks, or None if none hold exactly the matrices' values."""
    first = matrices[0]
    if obstacle_of(placement) or not (isinstance(first, Tensor) and first.format.is_scaled):
        return None
    if placement.rule.is_turned:
        moves = (partial(move, placement.config) for move in placement.rule.pieces.values())
        pieces = [blocks.write(blocks.moved(take_apart(first), move)) for move in moves]
        return [*filter(None, pieces)] if all(pieces) else None
    written = [*filter(None, (blocks_of(each, placement.columns) for each in matrices))]
    if len(written) < len(matrices) or len(kinds := {kind for kind, _ in written}) > 1:
        return None
    kind, rows = kinds.pop(), np.vstack([data for _, data in written])
    return [(kind, rows[piece.sources]) for piece in placement.pieces()]


def data_of(placement: Placement, matrices: list[torch.Tensor]) -> Iterator[tuple[Type, Array]]:
    """Yields the type and the data of each piece of the tensor that has these matrices' rows."""
    if packed := in_blocks(placement, matrices):
        yield from packed
        return
    kind, data = Type.F32, joined([exact_values(each).float() for each in matrices]).numpy()
    if (order := placement.columns) is not None:
        data = data[:, order]
    if change := placement.rule.change:
        data = change.write(placement.config, data)
    if not placement.is_float32:
        kind, data = blocks.write_floats(np.ascontiguousarray(data))
    for piece in placement.pieces():
        yield kind, data.reshape(placement.units, -1)[piece.sources]
