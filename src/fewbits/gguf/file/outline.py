"""What a GGUF file will hold, which is known before any weight is read."""

from typing import Any, NamedTuple

from gguf import GGMLQuantizationType


class OutlinedTensor(NamedTuple):
    name: str  # GGUF's name
    shape: tuple[int, ...]  # in torch's order, so the last size is that of a row
    kind: GGMLQuantizationType  # its type unless it is quantized: F32, or 16 bits for most matrices
    parameter: str | None  # the model's parameter whose packed blocks it can hold, if there is one


class Outline(NamedTuple):
    """Describes a file in enough detail to tell its size under any choice of types."""

    values: dict[str, Any]  # the metadata, by GGUF's keys; the tokenizer's may be left out
    tensors: list[OutlinedTensor]
    header_bytes: int  # all that comes before the first tensor's data
    projector: "Outline | None" = None  # the file beside it that holds a vision tower
