"""An architecture in GGUF's terms, and the place that it gives each of a model's tensors."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from fewbits.contents.fields import Array
from fewbits.errors import InputError
from fewbits.gguf.model.rules import Rule, to
from fewbits.gguf.model.settings import Metadata, Setting
from fewbits.modules.parameters import ParameterRef, saved_refs

HEAD = "output.weight"
_LAYER = re.compile(r"\.(\d+)\.")


@dataclass(frozen=True)
class Architecture:
    """An entry of the table in `architectures.py`, or of that in `towers.py`."""

    name: str  # GGUF's
    settings: tuple[Setting, ...]  # Of two that write one key or read one field, the later wins.
    # By the name within the model's body, or beside it, in which * stands for the layer's number.
    # A string is GGUF's name for a tensor that is not changed.
    tensors: Mapping[str, str | Rule]
    # Whether llama.cpp takes a head beside the embeddings, always needs one, or never reads one.
    head: Literal["optional", "required", "tied", "none"] = "optional"
    # Tells whether a file of that name is read as this entry's model type. The first match wins.
    matches: Callable[[Metadata], bool] = lambda file: True
    optional: str | None = None  # a pattern for the tensors that are zero if a file lacks them
    unused: str | None = None  # a pattern for the tensors that a file may have to no effect
    model: str | None = None  # the class of a model that is not a causal language model
    projection: str | None = None  # the linear layer that llama.cpp applies to an embedding
    outer: tuple[Setting, ...] = ()  # the settings of a config that holds the text model's
    text: tuple[Setting, ...] = ()  # those that a tower needs of the text model's config
    is_draft: bool = False  # whether llama.cpp counts all of its layers as prediction heads


class Piece(NamedTuple):
    """One of GGUF's tensors, which holds all or a part of one of the model's."""

    name: str
    shape: tuple[int, ...]
    sources: Array  # for each of its rows or elements, the one of the model's that it holds


@dataclass(frozen=True)
class Placement:
    """One of the model's tensors, and what it becomes in the file."""

    ref: ParameterRef
    rule: Rule
    config: Any
    layer: str
    ending: str  # ".weight" or ".bias", if the rule is that of a module

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that rearrangements see: [..., rows, columns]."""
        shape = tuple(matrix_of(self.ref).shape) or (1,)
        return (*shape, 1) if self._is_vector else shape

    @property
    def is_transposed(self) -> bool:
        """Whether the model holds it as [inputs, outputs]."""
        return self.ref.kind not in (None, "convolution") and self.ref.is_transposed

    @property
    def _is_vector(self) -> bool:
        return self.ref.parameter.ndim <= 1 or self.ref.name.endswith("bias")

    @property
    def columns(self) -> Array | None:
        """The model's column that each of the file's is, or None if they are alike."""
        return None if self._is_vector else self.rule.columns(self.config)

    @property
    def names(self) -> list[str]:
        """GGUF's names for its pieces."""
        return [name.replace("*", self.layer) + self.ending for name in self.rule.pieces]

    @property
    def is_float32(self) -> bool:
        return self.rule.is_float32 or self._is_vector

    @property
    def units(self) -> int:
        """The number of things that move whole: its rows, or else its elements."""
        return math.prod(self.shape if self.rule.is_turned else self.shape[:-1])

    def pieces(self) -> list[Piece]:
        *outer, cols = self.shape
        indices, pieces = np.arange(self.units).reshape(*outer, -1), []
        for name, rearrange in zip(self.names, self.rule.pieces.values(), strict=True):
            index = rearrange(self.config, indices)
            shape = index.shape if self.rule.is_turned else (*index.shape[:-1], cols)
            pieces.append(Piece(name, shape[:-1] if self._is_vector else shape, index.reshape(-1)))
        return pieces


def matrix_of(ref: ParameterRef) -> Any:
    """Returns a tensor as it is stored, which for some layers' weights is their transpose."""
    return ref.as_matrix(ref.parameter.detach()) if ref.kind else ref.parameter.detach()


def text_config(model: Any) -> Any:
    return model.config if model.config.is_encoder_decoder else model.config.get_text_config()


def placements(
    model: Any, architecture: Architecture
) -> tuple[list[Placement], list[ParameterRef]]:
    """Returns the place of each tensor of a model's text body and head, and the other tensors."""
    config = text_config(model)
    body = model.base_model
    body = getattr(body, "language_model", getattr(body, "text_model", body))
    prefix = next(name for name, module in model.named_modules() if module is body)
    prefix += "." * bool(prefix)
    head = None if architecture.head == "none" else model.get_output_embeddings()
    placed, others = [], []
    for ref in saved_refs(model):
        is_head = head is not None and ref.parameter is head.weight
        inside = [p.name for p in ref.places if p.name.startswith(prefix) and p.module is not head]
        if not inside and not architecture.tensors.keys().isdisjoint([ref.name, *ref.names]):
            inside = [ref.name]
        if inside:
            placed.append(placement_of(ref, inside[0].removeprefix(prefix), architecture, config))
        elif not is_head:
            others.append(ref)
        elif architecture.head == "tied":
            raise InputError(
                f"llama.cpp runs {config.model_type} only with a head tied to its embeddings"
            )
        if is_head and (not inside or architecture.head == "required"):
            placed.append(Placement(ref, to(HEAD), config, "", ""))
    return placed, others


def placement_of(
    ref: ParameterRef, name: str, architecture: Architecture, config: Any
) -> Placement:
    """Returns the place of the tensor that has `name` within the model's body."""
    layer, pattern = _LAYER.search(name), _LAYER.sub(".*.", name, 1)
    module, _, attribute = pattern.rpartition(".")
    rule, ending = architecture.tensors.get(pattern), ""
    if rule is None and attribute in ("weight", "bias"):
        rule, ending = architecture.tensors.get(module), f".{attribute}"
    if rule is None:
        raise InputError(f"llama.cpp's {architecture.name} has no place for {ref.name}")
    rule = to(rule) if isinstance(rule, str) else rule
    return Placement(ref, rule, config, layer[1] if layer else "", ending)
