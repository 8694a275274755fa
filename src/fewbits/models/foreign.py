"""Building a model that another program quantized, without changing its codes and scales."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from fewbits.algorithms.methods import quantize
from fewbits.checkpoints.assembly import assemble, to_numpy
from fewbits.checkpoints.sources import Source
from fewbits.compat.transformers_converters import Concatenate, MergeModulelist
from fewbits.contents.fields import Fields
from fewbits.contents.listing import Listed, wrong_shape
from fewbits.errors import InputError
from fewbits.kernels.base.memory import release_free_memory
from fewbits.models.carrying import Read
from fewbits.models.hf_quantizer import IMPORTED, attach
from fewbits.models.placing import Destination, Placer
from fewbits.models.stored import Stored
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.recipes import Recipe, summarize
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight

_CPU = torch.device("cpu")


def assembled(source: Source, config: Any, stored: Stored, rounds_inputs: bool) -> Any:
    """Builds the model on the CPU.

    rounds_inputs: Also quantizes the activations, where the checkpoint says how.
    """
    tensors = {tensor.name: tensor for tensor in stored.listing.tensors}
    placer, keys = Placer(source, config, tensors, _CPU), defaultdict(list)
    for key, destination in placer.destinations.items():
        keys[destination.names[0]].append(key)

    supplied = []
    for ref in parameter_refs(placer.model):
        if not (found := next((keys[p.name] for p in ref.places if p.name in keys), None)):
            continue
        pieces = {tensors[key]: placer.destinations[key] for key in found}
        try:
            weight = _packed(ref, pieces, stored.read)
        except InputError as error:
            raise InputError(f"{found[0]}: {error}") from None
        if weight is not None:
            compute = tensors[found[0]].activations if rounds_inputs else None
            ref.set(as_weight(weight, torch.float32, as_arithmetic(compute)))
            release_free_memory(weight.nbytes)
            for place in ref.places:
                supplied.append(place.name)
                keys.pop(place.name, None)
    model = placer.finish({key: stored.read(key) for key in chain(*keys.values())}, supplied)
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, Tensor) and not parameter.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity")
    attach(model, _recipe(model), IMPORTED)
    return model


def _packed(ref: ParameterRef, pieces: dict[Listed, Destination], read: Read) -> Tensor | None:
    """Assembles a packed weight from its stored pieces, or returns None for a plain tensor."""
    first, destination = next(iter(pieces.items()))
    if not any(piece.read for piece in pieces):
        if "float" not in first.storage or "float8" in first.storage:
            if ref.parameter.is_floating_point():
                raise InputError(f"it is {first.storage}, with no scales that fewbits knows of")
            return None
        is_narrow = first.storage in ("float16", "bfloat16") and not destination.converter
        if not (is_narrow and ref.role and ref.kind in ("matrix", "experts")):
            return None
        if first.shape != ref.parameter.shape:
            raise wrong_shape("it", first.shape, ref.parameter.shape)
        matrix = quantize(ref.as_matrix(read(first.name)), first.storage)
    else:
        fields = _stacked(pieces, read) if destination.converter else _fields(first, read)
        wanted = (ref.as_matrix(ref.parameter) if ref.role else ref.parameter).shape
        if not ref.role or fields.codes.shape != (wanted[:-1].numel(), wanted[-1]):
            raise wrong_shape("it", fields.codes.shape, wanted)
        matrix = assemble(fields, tuple(wanted))
    weight = ref.from_matrix(matrix)
    assert isinstance(weight, Tensor)
    return weight


def _fields(tensor: Listed, read: Read) -> Fields:
    if tensor.read is None:
        raise InputError(f"transformers joins it with {tensor.name}, which is not quantized")
    return tensor.read(lambda name: to_numpy(read(name)))


def _stacked(pieces: dict[Listed, Destination], read: Read) -> Fields:
    """Stacks experts that are stored one by one into the single tensor that transformers holds."""
    converter = next(iter(pieces.values())).converter
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    stack = [(MergeModulelist, 0), (Concatenate, 1)]
    if steps not in (stack, stack[:1]):
        raise InputError("transformers rearranges it in a way that fewbits cannot do to codes")

    def place(piece: Listed) -> tuple[list[int], int]:
        numbers = [*map(int, re.findall(r"\.(\d+)\.", piece.name))]
        return numbers, converter.source_patterns.index(pieces[piece].pattern)

    every = [_fields(piece, read).by_rows() for piece in sorted(pieces, key=place)]
    if len({(each.format, each.codes.shape) for each in every}) > 1:
        raise InputError("its experts are not all stored alike")
    if any(each.order is not None for each in every):
        raise InputError("experts are held as one tensor, so each cannot have its own column order")
    parts: Any = {name: np.vstack([x.arrays[name] for x in every]) for name in every[0].arrays}
    return replace(every[0], **parts)


def _recipe(model: Any) -> Recipe:
    """Returns a recipe that describes the formats which the model was loaded with."""
    chosen = [ref for ref in parameter_refs(model) if ref.role]
    weights = [ref.parameter for ref in chosen if isinstance(ref.parameter, Tensor)]
    computes = Counter(arithmetic_of(weight).compute for weight in weights).most_common(1)
    formats = [(s.names[0], str(s.role), getattr(s.parameter, "format", None)) for s in chosen]
    compute = computes[0][0] if computes else None
    return summarize(Recipe(None, None, compute, activations="float32"), formats)
