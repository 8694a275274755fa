"""Loading a model that another program quantized, without changing its codes and scales."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewbits.algorithms.methods import quantize
from fewbits.checkpoints import headers, sources
from fewbits.checkpoints.assembly import assemble, to_numpy, to_torch
from fewbits.checkpoints.integrity import checking
from fewbits.checkpoints.native import open_checkpoint
from fewbits.compat.transformers_converters import Concatenate, MergeModulelist
from fewbits.contents.fields import Fields
from fewbits.contents.listing import Fetch, Listed, Listing, wrong_shape
from fewbits.errors import InputError
from fewbits.gguf.file.reader import GgufFile
from fewbits.gguf.model.reading import transformers_listing
from fewbits.kernels.base.memory import contiguous_allocations, release_free_memory
from fewbits.models.carrying import carry, check_listing
from fewbits.models.hf_quantizer import IMPORTED, attach
from fewbits.models.loader import Destination, Loader
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe, summarize
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight

_CPU = torch.device("cpu")
_PER_BLOCK = "scale", "zero_point", "offset", "super_scale", "super_offset"


@contextmanager
def _opened(source: sources.Source, config: Any) -> Iterator[tuple[Listing, Fetch]]:
    """Yields the checkpoint's listing, and a function that reads a stored tensor by name."""
    if sources.is_gguf(source):
        file = GgufFile(Path(source))
        file.verify()
        with headers.reading(source):
            yield transformers_listing(file, config)
        return
    paths = sources.weight_files(source)
    with checking(paths):
        listing = headers.list_files(paths, sources.quantization_of(source))
        with open_checkpoint(paths) as checkpoint:
            yield listing, lambda name: to_numpy(checkpoint.read(name))


def check(source: sources.Source, config: Any) -> Listing:
    """Returns the checkpoint's listing, or raises if its headers show that it cannot be loaded."""
    with _opened(source, config) as (listing, _):
        _checked(listing, source, config)
        return listing


def _checked(listing: Listing, source: sources.Source, config: Any) -> list[Listed]:
    """Returns the tensors to carry."""
    for tensor in listing.tensors:
        if tensor.refusal:
            raise InputError(f"{tensor.name} {tensor.refusal}")
    return check_listing(listing, config, source)


def load(source: sources.Source, config: Any, rounds_inputs: bool) -> tuple[Any, Listing]:
    """Loads the model on the CPU.

    rounds_inputs: Also quantizes the activations, where the checkpoint says how.
    """
    with _opened(source, config) as (listing, fetch), contiguous_allocations():
        carried = _checked(listing, source, config)
        tensors = {tensor.name: tensor for tensor in listing.tensors}
        loader, keys = Loader(source, config, tensors, _CPU), defaultdict(list)
        for key, destination in loader.destinations.items():
            keys[destination.names[0]].append(key)

        supplied = []
        for ref in parameter_refs(loader.model):
            if not (found := next((keys[p.name] for p in ref.places if p.name in keys), None)):
                continue
            pieces = {tensors[key]: loader.destinations[key] for key in found}
            try:
                weight = _packed(ref, pieces, fetch)
            except InputError as error:
                raise InputError(f"{found[0]}: {error}") from None
            if weight is not None:
                compute = tensors[found[0]].activations if rounds_inputs else None
                ref.set(as_weight(weight, torch.float32, as_arithmetic(compute)))
                release_free_memory(weight.nbytes)
                for place in ref.places:
                    supplied.append(place.name)
                    keys.pop(place.name, None)
        plain = {key: to_torch(fetch(key)) for each in keys.values() for key in each}
        model = loader.finish(plain, supplied)
        for name, parameter in model.named_parameters():
            if not isinstance(parameter, Tensor) and not parameter.isfinite().all():
                raise InputError(f"{name} holds NaN or infinity")
        carry(model, carried, lambda name: to_torch(fetch(name)), fetch)
    attach(model, _recipe(model), IMPORTED)
    return model, listing


def _packed(ref: ParameterRef, pieces: dict[Listed, Destination], fetch: Fetch) -> Tensor | None:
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
        matrix = quantize(ref.as_matrix(to_torch(fetch(first.name))), first.storage)
    else:
        fields = _stacked(pieces, fetch) if destination.converter else _read(first, fetch)
        wanted = (ref.as_matrix(ref.parameter) if ref.role else ref.parameter).shape
        if not ref.role or fields.codes.shape != (wanted[:-1].numel(), wanted[-1]):
            raise wrong_shape("it", fields.codes.shape, wanted)
        matrix = assemble(fields, tuple(wanted))
    weight = ref.from_matrix(matrix)
    assert isinstance(weight, Tensor)
    return weight


def _read(tensor: Listed, fetch: Fetch) -> Fields:
    if tensor.read is None:
        raise InputError(f"transformers joins it with {tensor.name}, which is not quantized")
    return tensor.read(fetch)


def _stacked(pieces: dict[Listed, Destination], fetch: Fetch) -> Fields:
    """Stacks experts that are stored one by one into the single tensor that transformers holds."""
    converter = next(iter(pieces.values())).converter
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    stack = [(MergeModulelist, 0), (Concatenate, 1)]
    if steps not in (stack, stack[:1]):
        raise InputError("transformers rearranges it in a way that fewbits cannot do to codes")

    def place(piece: Listed) -> tuple[list[int], int]:
        numbers = [*map(int, re.findall(r"\.(\d+)\.", piece.name))]
        return numbers, converter.source_patterns.index(pieces[piece].pattern)

    every = [_by_rows(_read(piece, fetch)) for piece in sorted(pieces, key=place)]
    if len({(each.format, each.codes.shape) for each in every}) > 1:
        raise InputError("its experts are not all stored alike")
    if any(each.order is not None for each in every):
        raise InputError("experts are held as one tensor, so each cannot have its own column order")
    names = (n for n in ("codes", *_PER_BLOCK) if vars(every[0])[n] is not None)
    return replace(every[0], **{n: np.vstack([vars(each)[n] for each in every]) for n in names})  # type: ignore[arg-type]


def _by_rows(fields: Fields) -> Fields:
    """Returns the same values with separate scales for each row, so that rows can be stacked."""
    format, rows = fields.format, len(fields.codes)
    height, group = format.block
    index = np.arange(rows) // (height or rows)
    if fields.outer_scale is not None:
        format = Format(format, scale_dtype="float32", double_quant=False)
        fields = replace(fields, scale=fields.scales(), outer_scale=None)
    spread = {n: part[index] for n in _PER_BLOCK if (part := vars(fields)[n]) is not None}
    format = replace(format, granularity=f"g{group}" if group else "channel")
    return replace(fields, format=format, **spread)


def _recipe(model: Any) -> Recipe:
    """Returns a recipe that describes the formats which the model was loaded with."""
    chosen = [ref for ref in parameter_refs(model) if ref.role]
    weights = [ref.parameter for ref in chosen if isinstance(ref.parameter, Tensor)]
    computes = Counter(arithmetic_of(weight).compute for weight in weights).most_common(1)
    formats = [(s.names[0], str(s.role), getattr(s.parameter, "format", None)) for s in chosen]
    compute = computes[0][0] if computes else None
    return summarize(Recipe(None, None, compute, activations="float32"), formats)
