"""The second file of a vision-language model, which holds its tower and its connector."""

import warnings
from pathlib import Path
from typing import Any

from fewbits.checkpoints.embedding import pipeline_of
from fewbits.checkpoints.images import load_image_processor
from fewbits.checkpoints.sources import is_gguf, local_folder, origin_of
from fewbits.contents.provenance import Provenance
from fewbits.errors import InputError
from fewbits.gguf.export.tensors import data_of, obstacle_of, outlined
from fewbits.gguf.file.header import entries_for
from fewbits.gguf.file.outline import Outline
from fewbits.gguf.file.projector import FAMILIES, image_keys, tokens_of, type_of
from fewbits.gguf.file.provenance import with_provenance
from fewbits.gguf.file.writer import VERSION, Writer
from fewbits.gguf.model.architecture import matrix_of
from fewbits.gguf.model.towers import TOWER_OF, tower_metadata, tower_placements


class Projector:
    """What the file holds. The constructor raises with the reason why the model gets none."""

    def __init__(self, model: Any) -> None:
        self._config, origin = model.config, origin_of(model)
        if self._config.model_type not in TOWER_OF:
            raise InputError(f"fewbits writes the towers of {', '.join(TOWER_OF)}")
        if not model.can_generate() or pipeline_of(model):
            raise InputError("fewbits writes no tower for an embedding model")
        if not (is_gguf(origin) or local_folder(origin)):
            raise InputError("the model has no image processor")
        values = tower_metadata(self._config)
        keys, self._ignored = image_keys(values, load_image_processor(origin).to_dict())
        self._values, self._placed = values | keys | VERSION, tower_placements(model)
        self._tensors = [x for each in self._placed for x in outlined(each, self._config.dtype)]
        self.names = {each.ref.name for each in self._placed}  # the model's tensors that it holds

    def check(self, tokenizer: Any) -> None:
        """Raises if llama.cpp would mark an image otherwise, and warns of what it ignores."""
        vocabulary = tokenizer.get_vocab() if tokenizer else {}
        tokens = tokens_of(self._values, sorted(vocabulary, key=vocabulary.__getitem__))
        for name in (*FAMILIES[type_of(self._values)].marks, "image_token"):
            index = vocabulary[token := tokens[name]]
            if getattr(self._config, f"{name}_id", index) != index:
                raise InputError(
                    f"GGUF needs the {name} of {self._config.model_type} to be {token}; choose "
                    "another kind of file"
                )
        if self._ignored:
            warnings.warn(
                f"llama.cpp prepares images without this model's {', '.join(self._ignored)}",
                stacklevel=1,
            )

    def obstacles(self) -> dict[str, str]:
        """Returns the reason for each weight that stays a float."""
        reasons = {
            each.ref.name: obstacle_of(each)
            or ("their rows are not whole blocks of 32" if each.shape[-1] % 32 else None)
            for each in self._placed
            if each.ref.role
        }
        return {name: why for name, why in reasons.items() if why}

    def outline(self) -> Outline:
        return Outline(self._values, self._tensors, self._writer(None).header_size)

    def write(self, path: Path, provenance: Provenance | None) -> str:
        """Writes the file, and returns the digest of its tensors."""
        data = (x for each in self._placed for x in data_of(each, [matrix_of(each.ref)]))
        return self._writer(provenance).write(path, data, b"")

    def _writer(self, provenance: Provenance | None) -> Writer:
        entries = with_provenance(entries_for(self._values), provenance)
        return Writer(entries, {each.name: each.shape for each in self._tensors})


def projector_of(model: Any) -> tuple[Projector | None, str | None]:
    """Returns a model's projector, or else the reason why its tower gets none, if it has one."""
    if getattr(model.config, "vision_config", None) is None:
        return None, None
    try:
        return Projector(model), None
    except InputError as error:
        return None, str(error)


def checked_projector(skeleton: Any, tokenizer: Any) -> tuple[Projector | None, str | None]:
    projector, cause = projector_of(skeleton)
    if projector:
        projector.check(tokenizer)
    return projector, cause
