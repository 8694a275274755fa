"""An embedding model's description in a GGUF file."""

from fewbits.checkpoints.gguf.file import GgufFile
from fewbits.checkpoints.pipeline import Pipeline

_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}


def read(file: GgufFile) -> Pipeline | None:
    """Returns the description that a file's keys give, or None if it is not an embedder's."""
    kind = file.values.get(f"{file.values.get('general.architecture')}.pooling_type")
    return Pipeline((_POOLING[kind],)) if kind in _POOLING else None
