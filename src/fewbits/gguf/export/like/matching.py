"""Matches one tensor of a GGUF file to a model's parameters, and proves the match by value."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fewbits.contents.listing import Listed
from fewbits.errors import InputError
from fewbits.execution.float_model import FloatModel
from fewbits.gguf.export.like.pieces import Candidates, Piece, Run, View, layer_of, viewed
from fewbits.gguf.export.like.rows import Found, RowFinder, are_near, nearest, probes_of
from fewbits.gguf.export.like.tolerance import Tolerance, squares
from fewbits.gguf.export.tensors import joined
from fewbits.gguf.file import blocks
from fewbits.gguf.file.reader import GgufFile
from fewbits.tensors.core.weights import exact_values

_OFFSETS = 0.0, 1.0  # Gemma and others store a norm's weight less one.
_RELATED = 0.8  # the cosine above which a row is taken for a changed copy of another
_SHORTEST_ROW = 16  # Shorter rows resemble one another by chance.
_SMALL = 1 << 18  # the most elements that are matched in any order
_UNKNOWN = "no parameter has its values"
_SCALED = "it is scaled differently from the model's"


class Unmatched(NamedTuple):
    reason: str
    related: tuple[str, ...] = ()  # the parameters that it seems to be made of
    differs: bool = False  # whether it shows that the file is of another model


class Matcher:
    """Holds one tensor of the file, and at most one layer of the model, in float32."""

    def __init__(self, original: FloatModel, file: GgufFile) -> None:
        self.candidates = Candidates(original.model, file)
        self._original, self._file, self._finder = original, file, RowFinder()
        self._layer: int | None = None
        self._held: dict[str, tuple[torch.Tensor, Tolerance]] = {}
        self._matched: dict[str, list[Run]] = {}

    def turn_to(self, layer: int | None) -> None:
        """Frees the values of any other layer."""
        if layer != self._layer:
            self._layer, self._held = layer, {}

    def read(self, piece: Piece, view: View) -> torch.Tensor:
        return viewed(self.candidates.refs[piece.name], self._load(piece.name)[0], piece, view)

    def _load(self, name: str) -> tuple[torch.Tensor, Tolerance]:
        if name not in self._held:
            weight = self._original.weight(self.candidates.refs[name])
            self._held[name] = exact_values(weight).float(), Tolerance.of_weight(weight)
        return self._held[name]

    def _tolerance(self, tensor: Listed, pieces: list[Piece]) -> Tolerance:
        ours = max((self._load(piece.name)[1] for piece in pieces), key=lambda t: t.relative)
        return Tolerance.of_type(self._file.kinds[tensor.name]) + ours

    def match(self, tensor: Listed) -> list[Run] | Unmatched:
        """Returns a run for the tensor, or for each expert in it. A bias must follow its weight."""
        self.turn_to(layer := layer_of(tensor.name))
        stored, kind = self._file.fetch(tensor.name), self._file.kinds[tensor.name]
        if kind in blocks.PLAIN and "float" not in blocks.PLAIN[kind]:
            return Unmatched("it holds integers")
        is_stack = (
            len(tensor.shape) == 3 and "exps" in tensor.name and self.candidates.pieces(layer, 0)
        )
        runs = []
        for expert, part in enumerate(stored) if is_stack else [(None, stored)]:
            try:
                theirs = torch.from_numpy(blocks.as_floats(part, kind))
            except NotImplementedError:
                return Unmatched(f"the gguf package cannot decode {kind.name}")
            if not torch.stack(theirs.aminmax()).isfinite().all():
                raise InputError(
                    f"{tensor.name} of {self._file.path} holds NaN or infinity; download it again"
                )
            if isinstance(found := self._match_part(tensor, theirs, expert), Unmatched):
                return found
            runs.append(found)
        self._matched[tensor.name] = runs
        return runs

    def _match_part(
        self, tensor: Listed, theirs: torch.Tensor, expert: int | None
    ) -> Run | Unmatched:
        pieces = self.candidates.pieces(self._layer, expert)
        is_matrix = sum(size > 1 for size in theirs.shape) > 1
        named, failed = self.candidates.named.get(tensor.name, []), torch.arange(0)
        if is_matrix:
            rows = theirs.flatten(0, -2)
            found = self._by_rows(tensor, rows, pieces, "rows")
            if isinstance(found, Run):
                return found
            if found.is_ambiguous:
                return Unmatched("its type is too coarse to tell its rows apart", (*named,))
            failed = found.failed
        # A match of single elements cannot be packed, so it is the last to try for whole blocks.
        has_blocks = is_matrix and theirs.shape[-1] % 32 == 0
        if has_blocks and (run := self._by_columns(tensor, theirs, pieces)):
            return run
        if expert is None and (run := self._by_elements(tensor, theirs.reshape(-1, 1))):
            return run
        if not is_matrix:
            return self._as_bias(tensor, theirs) or self._explain_vector(tensor, theirs.flatten())
        if not has_blocks and (run := self._by_columns(tensor, theirs, pieces)):
            return run
        return self._explain_matrix(tensor, rows, failed, pieces)

    def _by_columns(self, tensor: Listed, theirs: torch.Tensor, pieces: list[Piece]) -> Run | None:
        columns = theirs.mT.flatten(0, -2)
        for view in "transposed", "columns":
            if isinstance(found := self._by_rows(tensor, columns, pieces, view), Run):
                return found
        return None

    def _fitting(self, pieces: list[Piece], view: View, cols: int) -> list[Piece]:
        return [piece for piece in pieces if self.candidates.shape(piece, view)[1] == cols]

    def _by_rows(
        self, tensor: Listed, theirs: torch.Tensor, pieces: list[Piece], view: View
    ) -> Run | Found:
        """Looks among the pieces of its name, then those that have some of its rows, then all."""
        pieces, probes = self._fitting(pieces, view, theirs.shape[1]), probes_of(theirs)
        named = [p for p in pieces if p.name in self.candidates.named.get(tensor.name, ())]
        found, tried = Found(None, torch.arange(0)), [list[Piece]()]

        def pools() -> Iterator[list[Piece]]:
            yield named
            yield self._holding(tensor, theirs[probes], pieces, view)
            if len(tried) > 1:
                yield pieces

        for pool in pools():
            if pool in tried:
                continue
            tried.append(pool)
            matrices = [self.read(piece, view) for piece in pool]
            found = self._finder.find(
                theirs, joined(matrices), probes, self._tolerance(tensor, pool)
            )
            if found.order is not None:
                return _trimmed(pool, [*map(len, matrices)], found.order, view)
            if not len(found.failed):  # Its rows are all there, so more pieces would not help.
                break
        return found

    def _holding(
        self, tensor: Listed, sample: torch.Tensor, pieces: list[Piece], view: View
    ) -> list[Piece]:
        """Returns the pieces that have the sample's rows, or none if a row is in none of them."""
        if not pieces or not len(sample):
            return pieces
        distances = []
        for piece in pieces:
            matrix = self.read(piece, view)
            ours = matrix[nearest(sample, matrix)[0]]
            is_near = are_near(sample, ours, self._tolerance(tensor, [piece]))
            distances.append(squares(sample - ours).where(is_near, torch.inf))
        least, homes = torch.stack(distances).min(0)
        return [pieces[i] for i in homes.unique().tolist()] if least.isfinite().all() else []

    def _of_size(self, names: list[str], size: int) -> list[Piece]:
        refs = self.candidates.refs
        return [Piece(name) for name in names if refs[name].parameter.numel() == size]

    def _by_elements(self, tensor: Listed, theirs: torch.Tensor) -> Run | None:
        """Matches a small float tensor, which may be reshaped, reordered or offset."""
        if self._file.kinds[tensor.name] not in blocks.PLAIN:
            return None
        pieces = self._of_size(self.candidates.named.get(tensor.name, []), len(theirs))
        # A constant could equal another parameter by chance, and so hide that its own differs.
        if not pieces or theirs.min() < theirs.max():
            pieces += self._of_size(self.candidates.layers.get(self._layer, []), len(theirs))
        for is_sorted in False, True:
            for piece in dict.fromkeys(pieces):
                ours, tolerance = self.read(piece, "elements"), self._tolerance(tensor, [piece])
                order = torch.arange(len(ours))
                if is_sorted:
                    # Sorting makes any two tensors look alike, unless they must be equal.
                    if tolerance.relative or len(ours) > _SMALL:
                        continue
                    order[theirs[:, 0].argsort(stable=True)] = ours[:, 0].argsort(stable=True)
                    ours = ours[order]
                for offset in _OFFSETS:
                    if tolerance.holds(theirs.T, ours.T, offset).all():
                        return Run((piece,), order, "elements", offset)
        return None

    def _as_bias(self, tensor: Listed, theirs: torch.Tensor) -> Run | None:
        """Matches a bias that was split or joined as the rows of its weight were."""
        runs = self._matched.get(tensor.name.removesuffix("bias") + "weight", [])
        if len(runs) != 1 or runs[0].view != "rows" or len(runs[0].order) != theirs.numel():
            return None
        pieces = []
        for piece in runs[0].pieces:
            name = piece.name.removesuffix("weight") + "bias"
            if name not in self.candidates.refs:
                return None
            pieces += self._of_size([name], self.candidates.shape(piece, "rows")[0])
        if len(pieces) != len(runs[0].pieces):
            return None
        run = Run((*pieces,), runs[0].order, "elements")
        ours = run.arrange([self.read(piece, "elements") for piece in pieces])
        return run if self._tolerance(tensor, pieces).fits(theirs.reshape(1, -1), ours.T) else None

    def _explain_vector(self, tensor: Listed, theirs: torch.Tensor) -> Unmatched:
        for piece in self._of_size(self.candidates.named.get(tensor.name, []), len(theirs)):
            for offset in _OFFSETS:
                ours = self.read(piece, "elements")[:, 0] + offset
                is_resized = not math.isclose(theirs.norm(), ours.norm(), rel_tol=0.02)
                if is_resized and _is_multiple(theirs[None], ours[None], Tolerance(2**-9), 1):
                    return Unmatched(_SCALED, (piece.name,))
                if (error := float((theirs - ours).norm() / ours.norm())) < 0.5:
                    return _differs(piece.name, error)
        return Unmatched(_UNKNOWN)

    def _explain_matrix(
        self, tensor: Listed, theirs: torch.Tensor, failed: torch.Tensor, pieces: list[Piece]
    ) -> Unmatched:
        """Tells a converter's change of scale, and a matrix that is new, from further training."""
        named, probes = self.candidates.named.get(tensor.name, []), probes_of(theirs)
        pieces = self._fitting(pieces, "rows", theirs.shape[1])
        if not pieces or not len(probes) or theirs.shape[1] < _SHORTEST_ROW:
            return Unmatched(_UNKNOWN, (*named,))
        sample = theirs[torch.cat([probes, failed])]
        matrices = [self.read(piece, "rows") for piece in pieces]
        best = [(sample @ m.T / (squares(m).sqrt() + 1e-30)).max(1) for m in matrices]
        lengths, homes = torch.stack([each.values for each in best]).max(0)
        is_related = (lengths > _RELATED * squares(sample).sqrt())[: len(probes)]
        if is_related.float().mean() < 0.5:
            return Unmatched(_UNKNOWN, (*named,))
        ours = torch.stack([matrices[h][best[h].indices[i]] for i, h in enumerate(homes.tolist())])
        # The product with a factor is rounded too, as a float's elements are not.
        tolerance = self._tolerance(tensor, pieces) + Tolerance(2**-8)
        is_changed = not tolerance.fits(sample, ours)
        if is_changed and any(_is_multiple(sample, ours, tolerance, axis) for axis in (0, 1)):
            return Unmatched(_SCALED, tuple(pieces[home].name for home in homes.unique().tolist()))
        error = float((sample - ours).norm() / ours.norm())
        return _differs(pieces[homes[: len(probes)].mode().values].name, error)


def _differs(name: str, error: float) -> Unmatched:
    return Unmatched(f"differs from {name} by about {100 * error:.2g}%", (name,), differs=True)


def _is_multiple(theirs: torch.Tensor, ours: torch.Tensor, tolerance: Tolerance, axis: int) -> bool:
    """Tells whether theirs is ours times a factor that is constant along this axis."""
    factors = (theirs * ours).sum(axis, True) / ours.square().sum(axis, True).clamp(min=1e-30)
    return tolerance.fits(theirs, ours * factors)


def _trimmed(pieces: list[Piece], sizes: list[int], order: torch.Tensor, view: View) -> Run:
    """Returns the run without the pieces that give it no row."""
    homes = torch.arange(len(pieces)).repeat_interleave(torch.tensor(sizes))
    used = homes[order[order >= 0]].unique()
    if len(used) in (0, len(pieces)):
        return Run((*pieces,), order, view)
    places = torch.isin(homes, used).cumsum(0) - 1
    return Run(tuple(pieces[i] for i in used.tolist()), places[order].where(order >= 0, -1), view)
