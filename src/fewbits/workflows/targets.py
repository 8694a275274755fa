"""The kinds of file that a model can be saved as.

To add one, subclass `Target`, list it here, and give it a default recipe in cli/options.py.
"""

from fewbits.gguf.export.target import Gguf
from fewbits.models.export.compressed_tensors import CompressedTensors
from fewbits.models.export.floats import Float
from fewbits.models.export.mlx import Mlx
from fewbits.models.export.target import Target

TARGETS = {kind.name: kind() for kind in (Target, Gguf, CompressedTensors, Mlx, Float)}


def target_for(kind: str, like: str | None) -> Target:
    """Returns the kind's target, or one that writes a GGUF with the metadata of the file `like`."""
    if like is None:
        return TARGETS[kind]
    from fewbits.gguf.export.like.target import GgufLike

    return GgufLike(like)
