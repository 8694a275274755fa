"""Listing a GGUF file's tensors as those of the transformers model that its config describes."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fewbits.checkpoints.assembly import assemble, to_numpy
from fewbits.contents.fields import Array, Fields
from fewbits.contents.listing import Fetch, Listed, Listing, require_enough, wrong_shape
from fewbits.errors import InputError
from fewbits.gguf.file import blocks, embedding
from fewbits.gguf.file.reader import GgufFile
from fewbits.gguf.model import predictors, rope
from fewbits.gguf.model.architecture import HEAD, Architecture, Piece, Placement, placements
from fewbits.gguf.model.config import entry_of_file
from fewbits.gguf.model.rules import Rule
from fewbits.gguf.model.settings import Metadata
from fewbits.gguf.model.towers import tower_placements
from fewbits.modules.meta_model import skeleton
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.prediction_heads import LAYOUTS, expert_names, head_skeleton, head_tensors
from fewbits.numeric.arithmetic import int8_table
from fewbits.numeric.dtypes import CodebookDType, IntDType
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import multiply_out

# llama.cpp's converter may store these tensors as one, with the rows of each in turn.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class _Stored(NamedTuple):
    """Where the file keeps one piece of a tensor."""

    listed: Listed
    fetch: Callable[[], Array]  # returns its values, or its rows of blocks

    def fields(self) -> Fields:
        assert self.listed.read is not None
        return self.listed.read(lambda _: self.fetch())

    def values(self) -> Array:
        return to_numpy(assemble(self.fields()).float() + 0) if self.listed.read else self.fetch()


def transformers_listing(file: GgufFile, config: Any) -> tuple[Listing, Fetch]:
    """Lists the file's tensors with transformers' names, and reads them in its arrangement."""
    architecture, model = entry_of_file(Metadata(file))[1], skeleton(config)
    require_enough(model, file.listing, file.path)
    every = placements(model, architecture)[0]
    every += _predictors(file, config.get_text_config(), architecture)
    every += tower_placements(model) if file.projector else []
    placed = {each.ref.name: each for each in reversed(every)}
    own = {name for name, _ in model.named_parameters()}
    stored = {
        each.name: _Stored(each, partial(file.fetch, each.name)) for each in file.listing.tensors
    }
    _separate(stored, every)
    if file.projector:
        _mend_projector(stored, config.vision_config, file.projector)
    tensors, plain = [], {}
    for name, placement in reversed(placed.items()):
        pieces = placement.pieces()
        if placement.rule.older and pieces[0].name not in stored:
            placement = replace(placement, rule=Rule(placement.rule.older))
            pieces = placement.pieces()
        found = [_take(stored, piece, architecture) for piece in pieces]
        if placement.ref.kind == "experts" and name not in own:
            for expert, each in _one_by_one(placement.ref, found):
                tensors.append(expert)
                plain[expert.name] = each.values
            continue
        first, shape = found[0].listed, tuple(placement.ref.parameter.shape)
        plain[name] = partial(_plain, placement, pieces, found)
        is_packed = placement.ref.role and any(each.listed.read for each in found)
        is_alike = all(each.listed.storage == first.storage for each in found)
        storage = first.storage if is_alike and not first.read else "float32"
        read = partial(_packed, placement, pieces, found) if is_packed else None
        size = sum(each.listed.bytes for each in found)
        tensors.append(Listed(name, shape, first.storage if read else storage, size, read=read))
    # A tensor that several blocks share, or a head that repeats the embeddings, is read once.
    spare = {*rope.TENSORS, *(name for each in every for name in each.names)}
    spare |= {HEAD, *embedding.TENSORS} if embedding.is_embedder(file) else set()
    for name in stored:
        if name not in spare and not (architecture.unused and re.search(architecture.unused, name)):
            raise InputError(f"a {config.model_type} model has no place for {name}")
    return Listing("gguf", tensors), lambda name: plain[name]()


def _mend_projector(stored: dict[str, _Stored], config: Any, projector: GgufFile) -> None:
    """Drops an audio tower, and swaps the names that older converters gave an MLP's layers."""
    if audio := [name for name in projector.shapes if name.startswith(("a.", "mm.a."))]:
        warnings.warn(f"fewbits leaves out the audio tower of {projector.path.name}", stacklevel=1)
    for name in audio:
        del stored[name]
    width = projector.shapes.get("v.blk.0.ffn_down.weight", (0,))[-1]
    if width == config.hidden_size != config.intermediate_size:
        for up in [name for name in projector.shapes if re.match(r"v\.blk\.\d+\.ffn_up\.", name)]:
            if (down := up.replace("_up.", "_down.")) in stored:
                stored[up], stored[down] = stored[down], stored[up]


def _predictors(file: GgufFile, config: Any, architecture: Architecture) -> list[Placement]:
    """Returns the places of the prediction heads. A file may count some that it leaves out."""
    metadata = Metadata(file)
    count = metadata.get(predictors.COUNT, int, 0) if config.model_type in LAYOUTS else 0
    placed = (
        (tensor, predictors.place(tensor, config, architecture, index))
        for index in range(count)
        if f"blk.{config.num_hidden_layers + index}.nextn.eh_proj.weight" in metadata.shapes
        for tensor in head_tensors(head_skeleton(config), config, index)
    )
    return [x for tensor, x in placed if x.names[0] in metadata.shapes or not tensor.is_optional]


def _one_by_one(ref: ParameterRef, found: list[_Stored]) -> Iterator[tuple[Listed, _Stored]]:
    """Yields the matrices of a prediction head's experts, as checkpoints store them."""
    experts = len(ref.parameter)
    for name, (index, whole) in zip(expert_names(ref), product(range(experts), found), strict=True):
        shape, size = whole.listed.shape[-2:], whole.listed.bytes // experts
        one = whole._replace(fetch=partial(_rows, whole, index, 0))
        read = partial(_fields, one) if whole.listed.read else None
        yield Listed(name, shape, whole.listed.storage, size, read=read), one


def _fields(stored: _Stored, _: Fetch) -> Fields:
    return stored.fields()


def _take(stored: dict[str, _Stored], piece: Piece, architecture: Architecture) -> _Stored:
    """Removes a piece from those that the file has, and checks that it can be read."""
    if piece.name not in stored:
        if not (architecture.optional and re.search(architecture.optional, piece.name)):
            raise InputError(f"it lacks its tensor {piece.name}")
        if piece.name == "cls.weight":
            warnings.warn("this file has no pooler, so pooler_output is zero", stacklevel=1)
        zeros = partial(np.zeros, piece.shape, np.float32)
        return _Stored(Listed(piece.name, piece.shape, "float32", 0), zeros)
    listed = stored[piece.name].listed
    if listed.refusal:
        raise InputError(f"{piece.name} {listed.refusal}")
    if not listed.read and "float" not in listed.storage:
        raise InputError(f"{piece.name} is {listed.storage}, with no scales that fewbits knows of")
    if _padded(listed.shape) != _padded(piece.shape):
        raise wrong_shape(piece.name, listed.shape, piece.shape)
    return stored.pop(piece.name)


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the four sizes that llama.cpp compares."""
    return (1,) * (4 - len(shape)) + shape


def _separate(stored: dict[str, _Stored], placed: list[Placement]) -> None:
    """Replaces each tensor that joins several of those wanted with its parts."""
    shapes = {piece.name: piece.shape for each in placed for piece in each.pieces()}
    for name in [name for name in stored if name not in shapes]:
        match = re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", name)
        if not match or match[2] not in _JOINED:
            continue
        parts = [f"{match[1]}.{part}.{match[3]}" for part in _JOINED[match[2]]]
        if any(part in stored or part not in shapes for part in parts):
            continue
        whole, start = stored.pop(name), 0
        axis = max(len(shapes[parts[0]]) - 2, 0)
        shape = [*shapes[parts[0]]]
        shape[axis] = sum(shapes[part][axis] for part in parts)
        if whole.listed.shape != tuple(shape):
            raise wrong_shape(name, whole.listed.shape, shape)
        for part in parts:
            rows = range(start, start := start + shapes[part][axis])
            size = whole.listed.bytes * len(rows) // shape[axis]
            listed = replace(whole.listed, shape=shapes[part], bytes=size)
            stored[part] = _Stored(listed, partial(_rows, whole, rows, axis))


def _rows(whole: _Stored, rows: range | int, axis: int) -> Array:
    return whole.fetch().take(rows, axis)


def _gathered(placement: Placement, pieces: list[Piece], arrays: Sequence[Array]) -> Array:
    """Puts each piece's rows, or its elements, where the model has them. It returns a matrix."""
    parts = [x.reshape(len(piece.sources), -1) for piece, x in zip(pieces, arrays, strict=True)]
    if len(parts) == 1 and (np.diff(pieces[0].sources) == 1).all():
        whole = parts[0]
    else:
        is_alike = all(part.dtype == parts[0].dtype for part in parts)
        dtype = parts[0].dtype if is_alike else np.float32
        whole = np.empty((placement.units, parts[0].shape[1]), dtype)
        for piece, part in zip(pieces, parts, strict=True):
            whole[piece.sources] = part
    return whole.reshape(math.prod(placement.shape[:-1]), -1)


def _plain(placement: Placement, pieces: list[Piece], found: list[_Stored]) -> Array:
    """Returns a tensor's values in the shape that the model has them."""
    values = _gathered(placement, pieces, [each.values() for each in found])
    if (order := placement.columns) is not None:
        values = values[:, order.argsort()]
    if change := placement.rule.change:
        with np.errstate(all="ignore"):  # The loader refuses what is not finite.
            values = change.read(placement.config, values.astype(np.float32))
    if placement.is_transposed:
        return values.reshape(placement.shape).swapaxes(-1, -2)
    return values.reshape(placement.ref.parameter.shape)


def _packed(placement: Placement, pieces: list[Piece], found: list[_Stored], _: Fetch) -> Fields:
    """Returns a weight's exact values, in the narrowest format that holds all of its pieces."""
    first, order = found[0], placement.columns
    if order is not None:
        stored = first.fields()
        if not stored.format.is_scaled:
            return replace(stored, codes=stored.codes[:, order.argsort()])
        in_place = blocks.moved(stored, lambda x: x[:, order.argsort()])
        return in_place or replace(stored, order=order.astype(np.int32))
    if not placement.rule.is_turned and len({each.listed.storage for each in found}) == 1:
        rows = _gathered(placement, pieces, [each.fetch() for each in found])
        return first._replace(fetch=lambda: rows).fields()
    if all(each.listed.read for each in found):
        fields = _in_one_format(placement, pieces, [each.fields().unpacked() for each in found])
        if fields is not None:
            return fields
    names = " and ".join(re.sub(r"\d+", "*", piece.name) for piece in pieces)
    warnings.warn(
        f"no packed format holds {names} as transformers arranges them, so they take float32",
        stacklevel=1,
    )
    values = _gathered(placement, pieces, [each.values().astype(np.float32) for each in found])
    return Fields.of_floats(values)


def _in_one_format(placement: Placement, pieces: list[Piece], every: list[Fields]) -> Fields | None:
    """Joins pieces of different types as integers under float32 scales, if that is exact."""
    integers = [*filter(None, map(_as_integers, every))]
    if len(integers) < len(every):
        return None
    sizes = [each.format.block[1] or 1 for each in every]
    group = min(sizes)

    def by_group(arrays: list[Array]) -> Array | None:
        step = 1 if placement.rule.is_turned else group
        spread = [x.repeat(size // step, 1) for x, size in zip(arrays, sizes, strict=True)]
        whole = _gathered(placement, pieces, spread)
        firsts = whole[:, :: group // step]
        return firsts if np.array_equal(firsts.repeat(group // step, 1), whole) else None

    scale = by_group([x.scales() * each.step for x, each in zip(every, integers, strict=True)])
    offset = by_group([*map(_offsets, every)])
    if scale is None or offset is None:
        return None
    codes = _gathered(placement, pieces, [each.codes.astype(np.int8) for each in integers])
    low, high = min(each.low for each in integers), max(each.high for each in integers)
    dtype = IntDType(max(high, -low - 1).bit_length() + (low < 0), signed=low < 0)
    has_offset = any(each.format.offset for each in every)
    format = Format(dtype, f"g{group}", scale_dtype="float32", offset=has_offset)
    codes = codes if dtype.signed else codes.view(np.uint8)
    return Fields(format, codes, scale, offset=offset if has_offset else None)


class _Integers(NamedTuple):
    codes: Array
    step: float
    low: int
    high: int


def _as_integers(fields: Fields) -> _Integers | None:
    """Returns the codes' values as multiples of a step. GGUF's codebooks all fit int8 exactly."""
    dtype = fields.format.dtype
    if isinstance(dtype, CodebookDType):
        table, step = int8_table(dtype)
        return _Integers(np.array(table, np.int8)[fields.codes], step, min(table), max(table))
    if isinstance(dtype, IntDType):
        return _Integers(fields.codes, 1, int(dtype.min), int(dtype.max))
    return None


def _offsets(fields: Fields) -> Array:
    """Returns each group's offset in float32, with all levels multiplied out."""
    if fields.offset is None:
        return np.zeros(fields.scale.shape, np.float32)
    levels = [x.astype(np.float32) for x in (fields.offset, fields.super_offset) if x is not None]
    return multiply_out(fields.format, levels)
