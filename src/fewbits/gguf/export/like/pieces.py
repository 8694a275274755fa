"""The model's side of a match: its matrices, and how a file's tensor is put together from them."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import gguf
import torch

from fewbits.gguf.export.like.tolerance import gather
from fewbits.gguf.export.tensors import joined
from fewbits.gguf.file.reader import GgufFile
from fewbits.modules.carried import carried_of, carried_refs
from fewbits.modules.parameters import ParameterRef, saved_refs

# What the file's tensor is made of. Only "rows" can be packed, since blocks run along a row.
#   rows:       its rows are rows of ours
#   transposed: its columns are rows of ours
#   columns:    its columns are columns of ours
#   elements:   its elements are ours, whatever the shapes
View = Literal["rows", "transposed", "columns", "elements"]
_NUMBER = re.compile(r"(.*?)(?:^|\.)(\d+)\.")
_EXPERT = re.compile(r"experts?[._](\d+)\.")
_PREDICTOR = re.compile(r"(?:^|\.)mtp\.(?:layers\.(\d+)\.)?(.*)")


class Piece(NamedTuple):
    """A parameter, or one expert's matrix within it."""

    name: str
    expert: int | None = None  # its index in the parameter's first axis


class Run(NamedTuple):
    """Says how a file's tensor, or one expert's matrix in it, is made of ours."""

    pieces: tuple[Piece, ...]  # Their rows, one after another, are what `order` indexes.
    order: torch.Tensor  # -1 is a row of zeros
    view: View = "rows"
    offset: float = 0.0

    def arrange(self, matrices: list[torch.Tensor]) -> torch.Tensor:
        """Returns the file's rows, given each piece's rows as values or as blocks."""
        rows = gather(joined(matrices), self.order)
        return rows + self.offset if self.offset else rows


def viewed(ref: ParameterRef, values: torch.Tensor, piece: Piece, view: View) -> torch.Tensor:
    """Returns the matrix whose rows a run of this view picks from, given a parameter's values."""
    if view == "elements":
        return values.reshape(-1, 1)
    matrix = ref.as_matrix(values) if ref.role else values
    matrix = matrix.flatten(0, -2) if piece.expert is None else matrix[piece.expert]
    return matrix.T if view == "columns" else matrix


def rebuild(
    runs: list[Run], shape: tuple[int, ...], read: Callable[[Piece, View], torch.Tensor]
) -> torch.Tensor:
    """Returns our values for a file's tensor of this shape."""
    parts = []
    for run in runs:
        rows = run.arrange([read(piece, run.view) for piece in run.pieces])
        if run.view in ("transposed", "columns"):
            rows = rows.reshape(-1, shape[-1], shape[-2]).mT
        parts.append(rows.reshape(-1))
    return joined(parts).reshape(shape)


def stored_refs(model: Any) -> dict[str, ParameterRef]:
    """Returns a model's float parameters, saved buffers and carried tensors, by name."""
    refs = saved_refs(model) + carried_refs(model)
    return {ref.name: ref for ref in refs if ref.parameter.is_floating_point()}


def layer_of(name: str) -> int | None:
    """Returns the first number in a name, of ours or of GGUF's."""
    return int(found[2]) if (found := _NUMBER.match(name)) else None


def stack_of(name: str) -> str:
    """Returns what precedes the layer's number, which tells an encoder from a decoder."""
    return found[1] if (found := _NUMBER.match(name)) else ""


class Candidates:
    """Tells which of a model's parameters a file's tensor may be made of. It reads no values."""

    def __init__(self, model: Any, file: GgufFile) -> None:
        self.refs = stored_refs(model)
        self.layers: dict[int | None, list[str]] = defaultdict(list)
        self.named: dict[str, list[str]] = defaultdict(list)  # ours, by GGUF's names for them
        self._pieces: dict[tuple[int | None, int | None], list[Piece]] = defaultdict(list)
        self.carried = {*carried_of(model)}
        # llama.cpp counts prediction heads as further layers.
        self._layers = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
        # Nemotron's head is several layers, of which the first has this tensor.
        firsts = (_PREDICTOR.search(x) for x in self.carried if x.endswith(".eh_proj.weight"))
        self._starts = [int(found[1] or 0) for found in firsts if found]
        for name, ref in self.refs.items():
            self.layers[layer := layer_of(self._as_layer(name))].append(name)
            if ref.kind == "experts":
                for expert in range(len(ref.parameter)):
                    self._pieces[layer, expert].append(Piece(name, expert))
            elif ref.parameter.ndim > 1:
                own = _EXPERT.search(name)
                self._pieces[layer, int(own[1]) if own else None].append(Piece(name))
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        # The gguf package may be older than the file. Shapes and layers are then the only guides.
        if (kind := kinds.get(file.architecture)) is not None:
            layers = max(filter(None, self.layers), default=0) + 1
            self._add_names(gguf.get_tensor_name_map(kind, layers))

    def _as_layer(self, name: str) -> str:
        if name not in self.carried or not (found := _PREDICTOR.search(name)):
            return name
        index = int(found[1] or 0)
        if self._starts:
            index = sum(start <= index for start in self._starts) - 1
        return f"model.layers.{self._layers + index}.{found[2]}"

    def _add_names(self, names: gguf.TensorNameMap) -> None:
        for name, ref in self.refs.items():
            for place in ref.places:
                bare = self._as_layer(place.name).replace("language_model.", "")
                for spelling in bare, bare.partition(".")[2], f"model.{bare}":
                    if theirs := names.get_name(spelling, (".weight", ".bias")):
                        self.named[theirs].append(name)
                        break

    def pieces(self, layer: int | None, expert: int | None) -> list[Piece]:
        """Returns the matrices of one expert of a layer, or else those outside its experts."""
        return self._pieces.get((layer, expert), [])

    def shape(self, piece: Piece, view: View) -> torch.Size:
        ref = self.refs[piece.name]
        return viewed(ref, torch.empty(ref.parameter.shape, device="meta"), piece, view).shape
