"""Our own format: safetensors, with each packed tensor as plain parts that the metadata describes.

docs/saved-format.md specifies it.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fewbits.checkpoints.headers import descriptions_in, reading
from fewbits.checkpoints.integrity import UNSEALED, checking, seal
from fewbits.errors import InputError
from fewbits.tensors.core.inputs import as_tensor
from fewbits.tensors.core.serialization import describe, restore, version_of
from fewbits.tensors.core.tensor import Tensor
from fewbits.utils import limits
from fewbits.utils.files import staged
from fewbits.utils.versions import TENSORS_KEY, VERSION_KEY, part_name


def flatten(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Returns plain tensors, and the metadata from which `Checkpoint` rebuilds the packed ones."""
    plain: dict[str, torch.Tensor] = {}
    descriptions = {}
    for name, tensor in tensors.items():
        saved = describe(tensor) if isinstance(tensor, Tensor) else None
        if saved is None:
            plain[name] = tensor.dequantize() if isinstance(tensor, Tensor) else tensor
            continue
        descriptions[name], parts = saved
        for part, values in parts.items():
            key = part_name(name, part)
            if key != name and key in tensors:
                raise InputError(f"{key!r} is the name of a part of {name!r}; rename one of them")
            plain[key] = values
    listed = json.dumps(descriptions, separators=(",", ":"))
    version = max(map(version_of, descriptions.values()), default=1)
    return plain, {"format": "pt", VERSION_KEY: str(version), TENSORS_KEY: listed, **UNSEALED}


class Checkpoint:
    """Reads the tensors of one safetensors file, or of a model's shards."""

    def __init__(self, files: Sequence[Any], where: Path) -> None:
        self._where = where
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118
        limits.require_at_most(len(self._files), limits.TENSORS, "tensors")
        self.descriptions = descriptions_in(file.metadata() or {} for file in files)

    @property
    def part_names(self) -> set[str]:
        """The stored names that belong to another tensor, such as those of its scales."""
        listed = self.descriptions.items()
        every = {part_name(name, part) for name, entry in listed for part in entry["parts"]}
        return every - self.descriptions.keys()

    @property
    def names(self) -> list[str]:
        return sorted((self._files.keys() | self.descriptions.keys()) - self.part_names)

    def read(self, name: str) -> torch.Tensor:
        with reading(self._where):
            return self._packed(name) if name in self.descriptions else self._stored(name)

    def _packed(self, name: str) -> torch.Tensor:
        description = self.descriptions[name]
        try:
            parts = {part: self._stored(part_name(name, part)) for part in description["parts"]}
            return restore(description, parts)
        except InputError as error:
            raise InputError(f"tensor {name!r}: {error}") from None

    def _stored(self, key: str) -> torch.Tensor:
        if key not in self._files:
            raise InputError(f"{key!r} is missing")
        tensor: torch.Tensor = self._files[key].get_tensor(key)
        return tensor


@contextmanager
def open_checkpoint(paths: Sequence[Path]) -> Iterator[Checkpoint]:
    """Opens safetensors files unmapped, since a mapped weight would count twice once tiled."""
    where = paths[0] if len(paths) == 1 else paths[0].parent
    with ExitStack() as stack:
        with reading(where):
            files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in paths]
            checkpoint = Checkpoint(files, where)
        yield checkpoint


def save_tensors(
    mapping: Mapping[str, object], path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Writes plain and packed tensors to one safetensors file."""
    tensors = {name: _storable(value) for name, value in mapping.items()}
    plain, metadata = flatten(tensors)
    seen: set[int] = set()
    for name, tensor in plain.items():
        plain[name] = tensor = tensor.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory.
        if tensor.untyped_storage().data_ptr() in seen:
            plain[name] = tensor.clone()
        seen.add(tensor.untyped_storage().data_ptr())
    with staged(Path(path), overwrite) as temporary:
        try:
            save_file(plain, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        seal(temporary)


def _storable(value: object) -> torch.Tensor:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    tensor = value if isinstance(value, torch.Tensor) and is_dense else as_tensor(value)
    if tensor.is_meta:
        raise InputError("a tensor on the meta device has no values to save")
    return tensor


def load_tensors(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """Reads a safetensors file onto the CPU, with its packed tensors as they were saved.

    It raises if the file has changed since `save_tensors` wrote it.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"no such file: {path}")
    with checking([Path(path)]), open_checkpoint([Path(path)]) as checkpoint:
        return {name: checkpoint.read(name) for name in checkpoint.names}


def narrowest(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a float32 tensor in 16 bits if that loses nothing, and any other tensor as it is.

    Most models come in 16 bits, and widening them for the CPU must not grow the saved file.
    """
    if tensor.dtype == torch.float32:
        for dtype in torch.bfloat16, torch.float16:
            if (narrow := tensor.to(dtype)).float().equal(tensor):
                return narrow
    return tensor
