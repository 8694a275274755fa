"""Building a model that another program quantized, without changing its codes and scales."""

import re
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from fewbits.checkpoints.assembly import assemble, fields_of, to_numpy
from fewbits.checkpoints.sources import Source
from fewbits.compat.transformers_converters import Concatenate, MergeModulelist
from fewbits.contents.fields import Fields
from fewbits.contents.listing import Listed, wrong_shape
from fewbits.errors import InputError
from fewbits.kernels.base.memory import release_free_memory
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.ops.linear import int8_options
from fewbits.models.carrying import Read
from fewbits.models.hf_quantizer import IMPORTED, attach
from fewbits.models.placing import Destination, Placer
from fewbits.models.stored import Stored
from fewbits.modules.meta_model import float32_names
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.modules.plan import activations_of, arithmetic_for
from fewbits.numeric.arithmetic import PLAIN, as_arithmetic
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe, summarize
from fewbits.quantization.apply import convert_buffers
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight, set_arithmetic, storage_of

_CPU = torch.device("cpu")
# Freed memory is given back after this many bytes of weights. Until then the next weight reuses it.
_RELEASE_AFTER = 1 << 28


class Rounding(NamedTuple):
    """How to choose what each layer's inputs are rounded to."""

    compute: object  # a recipe's, for the layers that do not follow the checkpoint
    device: torch.device
    # Where to follow a checkpoint that says how to quantize activations.
    follows: Literal["always", "if fast", "never"]

    def takes(self, stated: Format, weight: Tensor) -> bool:
        """Tells whether a weight's inputs are to be rounded to the format that is stated."""
        if self.follows != "if fast":
            return self.follows == "always"
        options = int8_options(weight.format, stated, storage_of(weight).blocks.cols)
        return self.device.type == "cpu" and options is not None


def assembled(source: Source, config: Any, stored: Stored, rounding: Rounding) -> Any:
    """Builds the model on the CPU."""
    tensors = {tensor.name: tensor for tensor in stored.listing.tensors}
    placer, keys = Placer(source, config, tensors, _CPU), defaultdict(list)
    for key, destination in placer.destinations.items():
        keys[destination.names[0]].append(key)

    supplied, freed = [], 0
    stated: dict[str, Format | None] = {}
    # Reading a weight briefly takes thrice its size, so the largest come while memory is free.
    for ref in sorted(parameter_refs(placer.model), key=lambda each: -each.parameter.numel()):
        if not (found := next((keys[p.name] for p in ref.places if p.name in keys), None)):
            continue
        pieces = {tensors[key]: placer.destinations[key] for key in found}
        try:
            weight = _packed(ref, pieces, stored.read)
        except InputError as error:
            raise InputError(f"{found[0]}: {error}") from None
        if weight is not None:
            ref.set(as_weight(weight, torch.float32, PLAIN))
            stated |= {place.name: tensors[found[0]].activations for place in ref.places}
            if (freed := freed + weight.nbytes) > _RELEASE_AFTER:
                release_free_memory()
                freed = 0
            for place in ref.places:
                supplied.append(place.name)
                keys.pop(place.name, None)
    model = placer.finish({key: stored.read(key) for key in chain(*keys.values())}, supplied)
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, Tensor) and not parameter.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity")
    release_free_memory()
    recipe = _settled(model, source, stated, rounding)
    if (dtype := TORCH_DTYPES[activations_of(recipe, rounding.device)]) != torch.float32:
        kept = float32_names(model, dtype)
        for ref in parameter_refs(model):
            if ref.name in kept or not (own := ref.parameter.detach()).is_floating_point():
                continue
            if isinstance(own, Tensor):  # `to` would unpack a float format that has no scales.
                ref.set(as_weight(own, dtype, arithmetic_of(own)))
            else:
                ref.set(own.to(dtype), ref.parameter.requires_grad)
        convert_buffers(model, dtype, kept)
    attach(model, recipe, IMPORTED, rounding.device)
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
        values = to_numpy(ref.as_matrix(read(first.name)))
        matrix = assemble(Fields.of_floats(values.reshape(-1, values.shape[-1])), values.shape)
    else:
        fields = _stacked(pieces, read) if destination.converter else fields_of(first, read)
        wanted = (ref.as_matrix(ref.parameter) if ref.role else ref.parameter).shape
        if not ref.role or fields.shape != (wanted[:-1].numel(), wanted[-1]):
            raise wrong_shape("it", fields.shape, wanted)
        matrix = assemble(fields, tuple(wanted))
    weight = ref.from_matrix(matrix)
    assert isinstance(weight, Tensor)
    return weight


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

    if plain := [piece.name for piece in pieces if piece.read is None]:
        raise InputError(f"transformers joins it with {plain[0]}, which is not quantized")
    every = [fields_of(piece, read).by_rows() for piece in sorted(pieces, key=place)]
    if len({(each.format, each.shape) for each in every}) > 1:
        raise InputError("its experts are not all stored alike")
    if any(each.order is not None for each in every):
        raise InputError("experts are held as one tensor, so each cannot have its own column order")
    parts: Any = {name: np.vstack([x.arrays[name] for x in every]) for name in every[0].arrays}
    return replace(every[0], **parts)


def _settled(
    model: Any, source: Source, stated: dict[str, Format | None], rounding: Rounding
) -> Recipe:
    """Gives each packed weight its arithmetic, and returns the recipe that describes the model."""
    chosen = [ref for ref in parameter_refs(model) if ref.role]
    formats = [(s.names[0], str(s.role), getattr(s.parameter, "format", None)) for s in chosen]
    activations = activations_of(Recipe(), rounding.device)
    recipe = summarize(Recipe(None, None, rounding.compute, activations=activations), formats)
    computes, unapplied = Counter[Format | None](), None
    for ref in chosen:
        if not isinstance(weight := ref.parameter, Tensor):
            continue
        arithmetic = arithmetic_for(ref, recipe, weight.format, rounding.device)
        if (own := stated.get(ref.name)) and rounding.takes(own, weight):
            arithmetic = as_arithmetic(own)
        elif own:
            unapplied = own
        set_arithmetic(weight, arithmetic)
        computes[arithmetic.compute] += 1
    if unapplied and rounding.follows != "never":
        warnings.warn(
            f"{source} is meant to quantize its activations too; "
            f"for that, set compute to {unapplied}",
            stacklevel=5,
        )
    return replace(recipe, compute=computes.most_common(1)[0][0] if computes else None)
