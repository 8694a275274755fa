"""Chooses the projector file that belongs to a language file, among those that lie beside it."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fewbits.errors import InputError
from fewbits.gguf.file import digests
from fewbits.gguf.file.projector import FAMILIES, tokens_of, type_of
from fewbits.gguf.file.reader import GgufFile
from fewbits.utils.schemas import checked


class Candidate(NamedTuple):
    open: Callable[[], GgufFile]
    is_meant: bool  # whether someone put it with this file: by its name, or in one repository


def paired(file: GgufFile, candidates: Iterable[Candidate], own_name: str) -> GgufFile:
    """Returns the file with its projector, if it has one, and with any doubt about that choice.

    Fine-tunes have their base model's shapes, so shapes alone never show that two files belong
    together. A digest does in our own files, and the model's name in the converter's.
    """
    if file.architecture == "clip" or file.values.get(f"{file.architecture}.pooling_type"):
        return file
    fallback, doubts = None, []
    for candidate in candidates:
        try:
            projector = candidate.open()
        except InputError:
            if candidate.is_meant:
                raise
            continue
        name = projector.path.name
        if misfit := _misfit(file, projector):
            doubts += [f"{name} is not used, since {misfit}"] * candidate.is_meant
        elif not (unlike := _difference(file, projector)):
            return file.with_projector(projector)
        elif candidate.is_meant or _name(file) == _name(projector) != "":
            doubt = f"{name} is used, but may be another model's, since {unlike}"
            fallback = fallback or file.with_projector(projector, doubt)
        else:
            doubts.append(f"{name} is not used, since {unlike}; to use it, name it {own_name}")
    if digests.PROJECTOR in file.values:
        doubts.append(f"{own_name}, which was written with it, is missing")
    if fallback or not doubts:
        return fallback or file
    return file.with_projector(None, f"{file.path.name} takes no images: {doubts[0]}")


def _misfit(file: GgufFile, projector: GgufFile) -> str | None:
    """Returns the reason why the two cannot run together, if there is one."""
    kind, prefix = type_of(projector.values), f"{file.architecture}."
    if kind not in FAMILIES:
        return f"its type is {kind:.60}, and fewbits reads {', '.join(FAMILIES)}"
    if file.architecture not in FAMILIES[kind].models:
        return f"a projector of the type {kind} does not suit {file.architecture}"
    width = file.values.get(f"{prefix}embedding_length")
    if (given := projector.values.get("clip.vision.projection_dim")) != width:
        return f"it gives vectors of {given!r:.20} values, and the model takes {width!r:.20}"
    levels = sum(bool(re.fullmatch(r"v\.deepstack\.\d+\.fc1\.weight", x)) for x in projector.shapes)
    if levels != file.values.get(f"{prefix}n_deepstack_layers", 0):
        return f"it gives vectors for {levels} further layers, which the model does not take"
    try:
        image_tokens(file.with_projector(projector))
    except InputError as error:
        return str(error)
    return None


def image_tokens(file: GgufFile) -> dict[str, str]:
    """Returns the tokens that the file's images need, by transformers' names for them."""
    if not file.projector:
        return {}
    key = "tokenizer.ggml.tokens"
    return tokens_of(file.projector.values, checked(file.values.get(key, []), list[str], key))


def _difference(file: GgufFile, projector: GgufFile) -> str | None:
    """Returns the reason to doubt that the two were made from one model, if there is one."""
    if digests.PROJECTOR in file.values:
        is_own = file.values[digests.PROJECTOR] == projector.values.get(digests.DATA)
        return None if is_own else f"{file.path.name} was written with another projector"
    if not (_name(file) and _name(projector)):
        return "the two files do not both name their model"
    ours, theirs = (each.values["general.name"] for each in (file, projector))
    return None if _name(file) == _name(projector) else f"it is of {theirs!r}, and not {ours!r}"


def _name(file: GgufFile) -> str:
    return re.sub(r"[\W_]", "", str(file.values.get("general.name", ""))).lower()
