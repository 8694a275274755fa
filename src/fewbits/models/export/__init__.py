"""The kinds of file that a model can be saved as: what each can hold, and writing it."""

from fewbits.models.export.compressed_tensors import CompressedTensors
from fewbits.models.export.floats import Float
from fewbits.models.export.gguf import Gguf
from fewbits.models.export.target import Target

TARGETS = {kind.name: kind() for kind in (Target, Gguf, CompressedTensors, Float)}
