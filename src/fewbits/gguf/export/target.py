"""Exporting to GGUF, which llama.cpp and Ollama load."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from fewbits.checkpoints.companions import PROCESSOR, companion_files, is_among
from fewbits.checkpoints.embedding import pipeline_of
from fewbits.contents.fields import Array
from fewbits.contents.pipeline import Pipeline
from fewbits.errors import InputError
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.gguf.export.formats import GgufFormats, LanguageFile, leave_out
from fewbits.gguf.export.projector import checked_projector
from fewbits.gguf.export.tensors import data_of, expected_type, in_blocks, obstacle_of, outlined
from fewbits.gguf.file import blocks
from fewbits.gguf.file.header import entries_for
from fewbits.gguf.file.outline import OutlinedTensor
from fewbits.gguf.file.tokenizer import write as write_tokenizer
from fewbits.gguf.file.writer import VERSION, Writer
from fewbits.gguf.model import embedding, generation_config
from fewbits.gguf.model.architecture import Placement, matrix_of, placements, text_config
from fewbits.gguf.model.config import architecture_of_model, metadata_of
from fewbits.gguf.model.predictors import Predicting, predictors_of, with_predictors
from fewbits.models.export.target import Rearranged
from fewbits.modules.carried import carried_of
from fewbits.tensors.core.tensor import Tensor

_WITHOUT_PREFIX = "general.", "tokenizer.", "fewbits."


class _Contents:
    """What the file of a model holds. The constructor raises if llama.cpp could not run it."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._dtype, self._carried = model.config.dtype, carried_of(model)
        architecture, config = architecture_of_model(model), text_config(model)
        values = {"general.architecture": architecture.name} | metadata_of(model, architecture)
        self._placed, self.left_out = placements(model, architecture)
        heads = predictors_of(self._carried, config, architecture)
        self._predicting, values = [*chain(*heads)], with_predictors(values, len(heads))
        pipeline = pipeline_of(model) or (Pipeline() if architecture.head == "none" else None)
        if pipeline and config.is_encoder_decoder:
            raise InputError(f"fewbits writes no embedding model of {config.model_type} to GGUF")
        if pipeline:
            context = values["context_length"]
            pipeline = embedding.with_length(pipeline, tokenizer, context)
            values |= embedding.metadata_for(pipeline, architecture, config.hidden_size)
            shorter = copy.copy(config)  # A table of positions must be as long as the context.
            shorter.max_position_embeddings -= context - values["context_length"]
            self._placed = [replace(each, config=shorter) for each in self._placed]
        self._computed = {k: x for k, x in values.items() if isinstance(x, np.ndarray)}
        self.values = {
            key if key.startswith(_WITHOUT_PREFIX) else f"{architecture.name}.{key}": value
            for key, value in values.items()
            if key not in self._computed
        }
        if tokenizer is None:
            raise InputError("a GGUF file needs the model's tokenizer, and this model has none")
        lowers = bool(pipeline and pipeline.do_lower_case)
        self.values |= VERSION
        self.values |= write_tokenizer(tokenizer, architecture.name, config.vocab_size, lowers)
        self.lost: list[str] = []  # the generation settings that have no key
        if model.can_generate() and not pipeline:
            self.lost = generation_config.write(self.values, model.generation_config, tokenizer)

    def tensors(self) -> list[OutlinedTensor]:
        tensors = [OutlinedTensor(k, x.shape, Type.F32, None) for k, x in self._computed.items()]
        tensors += [x for each in self._placed for x in outlined(each, self._dtype)]
        for each, names in self._predicting:
            kinds = {expected_type(self._carried[name]) for name in names}
            is_broken = obstacle_of(each) and kinds.isdisjoint(blocks.PLAIN)
            kind = Type.F32 if each.is_float32 or is_broken or len(kinds) > 1 else kinds.pop()
            tensors += [OutlinedTensor(x.name, x.shape, kind, None) for x in each.pieces()]
        return tensors

    def data(self) -> Iterator[tuple[Type, Array]]:
        """Yields the type and the data of each of `tensors`."""
        yield from ((Type.F32, values) for values in self._computed.values())
        for each in self._placed:
            yield from data_of(each, [matrix_of(each.ref)])
        for each, names in self._predicting:
            yield from data_of(each, [self._carried[name] for name in names])


def _predicting(model: Any) -> list[Predicting]:
    heads = predictors_of(carried_of(model), text_config(model), architecture_of_model(model))
    return [*chain(*heads)]


def _is_exact(placement: Placement, matrix: Tensor) -> bool:
    return in_blocks(placement, [matrix]) is not None


class Gguf(GgufFormats):
    """GGUF whose metadata and tensor names come from the table of architectures."""

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # `write` gives these warnings.
            contents = _Contents(skeleton, tokenizer)
        projector, cause = checked_projector(skeleton, tokenizer)
        files = [] if projector else companion_files(skeleton.name_or_path)
        lost = [x for x in files if is_among(x, PROCESSOR) and x != "chat_template.json"]
        if lost := lost + contents.lost:
            warnings.warn(f"GGUF has no place for {', '.join(lost)}", stacklevel=1)
        held = projector.names if projector else set()
        if left_out := [ref.name for ref in contents.left_out if ref.name not in held]:
            names = dict.fromkeys(name.removeprefix("model.").split(".")[0] for name in left_out)
            architecture = architecture_of_model(skeleton)
            kept, rest = "text decoder", "vision tower"
            if architecture.head == "none":
                kept, rest = "encoder", "head"
            elif architecture.is_draft:
                rest = "centroids that narrow its head"
            elif projector:
                kept, rest = "text decoder and the vision tower", "rest"
            warnings.warn(
                f"the GGUF file holds the {kept} alone, and leaves out the {rest} "
                f"({', '.join(names)})" + (f": {cause}" if cause else ""),
                stacklevel=1,
            )

    def check_weights(self, original: FloatModel, run_context: RunContext) -> None:
        leave_out(original.model, self.carried_names(original.model), "llama.cpp has no place for")

    def carried_names(self, model: Any) -> dict[str, str]:
        return {name: each.names[0] for each, names in _predicting(model) for name in names}

    def rearranged(self, skeleton: Any) -> dict[str, Rearranged]:
        placed, _ = placements(skeleton, architecture_of_model(skeleton))
        found = {}
        for each, names in [*((x, [x.ref.name]) for x in placed), *_predicting(skeleton)]:
            if (order := each.columns) is not None:
                found[names[0]] = Rearranged(partial(_is_exact, each), torch.from_numpy(order))
            elif each.rule.is_turned and not obstacle_of(each):
                found[names[0]] = Rearranged(partial(_is_exact, each), format=blocks.SQUARES)
        return found

    def language_obstacles(self, skeleton: Any) -> dict[str, str]:
        placed, left_out = placements(skeleton, architecture_of_model(skeleton))
        reasons = {x.ref.name: why for x in placed if x.ref.role and (why := obstacle_of(x))}
        return reasons | {x.name: "the GGUF file leaves these out" for x in left_out if x.role}

    def language_file(self, model: Any, tokenizer: Any) -> LanguageFile:
        contents = _Contents(model, tokenizer)
        tensors = contents.tensors()
        writer = Writer(entries_for(contents.values), {x.name: x.shape for x in tensors})
        return LanguageFile(contents.values, tensors, writer, contents.data())
