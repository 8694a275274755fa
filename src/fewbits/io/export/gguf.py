"""Exporting to GGUF, which llama.cpp and Ollama load."""

import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import gguf as library
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from fewbits.checkpoints.assembly import take_apart
from fewbits.checkpoints.companions import PROCESSOR, companion_files, is_among
from fewbits.checkpoints.fields import Array
from fewbits.checkpoints.gguf import blocks
from fewbits.checkpoints.gguf.file import GgufFile
from fewbits.checkpoints.gguf.outline import Outline, OutlinedTensor
from fewbits.checkpoints.gguf.tokenizer import write as write_tokenizer
from fewbits.checkpoints.gguf.writer import add_values, header, write_tensors
from fewbits.checkpoints.outputs import recipe_file, require_replaceable
from fewbits.checkpoints.sources import is_gguf, located
from fewbits.errors import InputError
from fewbits.evaluation.pooling import pooling_of
from fewbits.io.export.gguf_formats import GgufFormats
from fewbits.io.export.target import Obstacle, Output
from fewbits.io.gguf import generation_config
from fewbits.io.gguf.architecture import Placement, placements, text_config
from fewbits.io.gguf.config import architecture_of_model, metadata_of
from fewbits.io.gguf.settings import Metadata
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import exact_values
from fewbits.utils.files import staged

_POOLING = {"mean": "MEAN", "cls": "CLS", "lasttoken": "LAST"}


class _Contents:
    """What the file of a model holds. The constructor raises if llama.cpp could not run it."""

    def __init__(self, model: Any) -> None:
        self._model, architecture = model, architecture_of_model(model)
        values = metadata_of(text_config(model), architecture)
        if architecture.head == "none":
            values["pooling_type"] = _pooling(model)
        self.computed = {k: x for k, x in values.items() if isinstance(x, np.ndarray)}
        self.values = {"general.architecture": architecture.name} | {
            key if key.startswith("tokenizer.") else f"{architecture.name}.{key}": value
            for key, value in values.items()
            if key not in self.computed
        }
        self.placed, self.left_out = placements(model, architecture)

    def tensors(self) -> list[OutlinedTensor]:
        tensors = [OutlinedTensor(k, x.shape, Type.F32, None) for k, x in self.computed.items()]
        dtype = self._model.config.dtype
        for each in self.placed:
            is_packable = each.ref.role and not _obstacle(each)
            kind = Type.BF16 if dtype == torch.bfloat16 else Type.F16
            if each.is_float32 or not (is_packable or dtype in (torch.bfloat16, torch.float16)):
                kind = Type.F32
            parameter = each.ref.name if is_packable else None
            tensors += [OutlinedTensor(x.name, x.shape, kind, parameter) for x in each.pieces()]
        return tensors

    def writer(self, tokenizer: Any) -> library.GGUFWriter:
        """Returns a writer that holds the metadata."""
        if tokenizer is None:
            raise InputError("a GGUF file needs the model's tokenizer, and this model has none")
        writer = library.GGUFWriter(None, self.values["general.architecture"])
        add_values(writer, {k: x for k, x in self.values.items() if k != "general.architecture"})
        writer.add_quantization_version(library.GGML_QUANT_VERSION)
        write_tokenizer(writer, tokenizer, text_config(self._model).vocab_size)
        if self._model.can_generate():
            generation_config.write(writer, self._model.generation_config, tokenizer)
        return writer


def _pooling(model: Any) -> int:
    if model.name_or_path and is_gguf(model.name_or_path):
        return int(Metadata(GgufFile(Path(model.name_or_path))).get("pooling_type", int, 0))
    modes = pooling_of(model)
    if len(modes) > 1 or modes[0] not in _POOLING:
        raise InputError(f"llama.cpp pools by {', '.join(_POOLING)}, not {' and '.join(modes)}")
    return int(library.PoolingType[_POOLING[modes[0]]])


def _obstacle(placement: Placement) -> str | None:
    if placement.is_float32:
        return "llama.cpp keeps these in float32"
    return "llama.cpp needs their columns in another order" if placement.moves_columns else None


def _data(placement: Placement) -> Iterator[tuple[Type, Array]]:
    """Yields the type and the data of each of a tensor's pieces."""
    ref = placement.ref
    matrix = placement.as_matrix(ref.parameter.detach())
    if isinstance(matrix, Tensor) and matrix.format.is_scaled and not _obstacle(placement):
        written = blocks.write(take_apart(matrix))
        assert written is not None  # `make_exact` and `fit_recipe` see to that.
        kind, data = written
    else:
        kind, data = Type.F32, placement.as_matrix(exact_values(ref.parameter)).float().numpy()
        if change := placement.rule.change:
            data = change.write(placement.config, data)
        if not placement.is_float32:
            kind, data = blocks.write_floats(np.ascontiguousarray(data))
    for piece in placement.pieces():
        yield kind, data.reshape(placement.units, -1)[piece.sources]


class Gguf(GgufFormats):
    """GGUF whose metadata and tensor names come from the table of architectures."""

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # `write` gives these warnings.
            contents = _Contents(skeleton)
            contents.writer(tokenizer)
        files = companion_files(located(skeleton.name_or_path))
        lost = [name for name in files if is_among(name, PROCESSOR)]
        if skeleton.can_generate():
            lost += generation_config.left_out(skeleton.generation_config, tokenizer)
        if lost:
            warnings.warn(f"GGUF has no place for {', '.join(lost)}", stacklevel=1)
        if contents.left_out:
            names = (ref.name.removeprefix("model.").split(".")[0] for ref in contents.left_out)
            is_encoder = not skeleton.can_generate()
            warnings.warn(
                f"the GGUF file holds the {'encoder' if is_encoder else 'text decoder'} alone, "
                f"and leaves out the {'head' if is_encoder else 'vision tower'} "
                f"({', '.join(dict.fromkeys(names))})",
                stacklevel=1,
            )

    def obstacles(self, skeleton: Any) -> dict[str, Obstacle]:
        placed, left_out = placements(skeleton, architecture_of_model(skeleton))
        reasons = {each.ref.name: _obstacle(each) for each in placed if each.ref.role}
        reasons |= {ref.name: "the GGUF file leaves these out" for ref in left_out if ref.role}
        return {name: Obstacle(why, covers_embeddings=True) for name, why in reasons.items() if why}

    def outline(self, skeleton: Any, tokenizer: Any) -> Outline:
        with warnings.catch_warnings(action="ignore"):
            contents = _Contents(skeleton)
            tensors, writer = contents.tensors(), contents.writer(tokenizer)
        shapes = {tensor.name: tensor.shape for tensor in tensors}
        return Outline(contents.values, tensors, len(header(writer, shapes, {})))

    def write(self, model: Any, output: Output) -> None:
        require_replaceable(output.path, self.name)
        contents = _Contents(model)
        shapes = {tensor.name: tensor.shape for tensor in contents.tensors()}
        start = len(header(contents.writer(output.tokenizer), shapes, {}))
        computed = ((Type.F32, values) for values in contents.computed.values())
        tensors = chain(computed, *map(_data, contents.placed))
        with staged(output.path, output.overwrite) as temporary:
            kinds = write_tensors(temporary, start, shapes, tensors)
            with temporary.open("r+b") as file:
                file.write(header(contents.writer(output.tokenizer), shapes, kinds))
        if output.recipe is not None:
            output.recipe.save(recipe_file(output.path), overwrite=output.overwrite)
