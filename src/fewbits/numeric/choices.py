"""Settings that take one of a few values: method, effort, storage layout and optimizer state."""

import enum
from typing import NamedTuple

from fewbits.errors import InputError, UserError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType
from fewbits.numeric.names import as_dtype

DRAFT_NAMES = "auto", "lookup", "mtp", "none"
METHODS = "nearest", "search", "gptq", "autoround"
# These need calibration data. The second leaves the weights outside the blocks to the first.
FEEDBACK_METHODS = "gptq", "autoround"
HEAD_TOKENS = 8192  # what GPTQ takes for those weights
STEP_TOKENS, LEAST_LEARNING_STEPS = 512, 64  # of gradient descent
_STATE_DTYPES = dtypes.float32, dtypes.bfloat16, dtypes.float8_e4m3fn, dtypes.int8


def as_method(name: str) -> str:
    """Returns the canonical name of a quantization method, or raises if there is no such method."""
    method = str(name).strip().lower()
    if method not in METHODS:
        raise InputError(
            f"unknown method {name!r}; choose {', '.join(METHODS[:-1])} or {METHODS[-1]}"
        )
    return method


class Effort(NamedTuple):
    """The settings that an effort chooses, where no option sets them."""

    method: str  # for a model that has calibration data or can write some
    tokens: tuple[int, int]  # what GPTQ rounds on: of a file, and of text that the model writes
    weighed_tokens: int  # what the backward pass takes of those, to find the sensitivities
    distills: bool  # If so, a language model without trellis codes also learns its codes.
    distillation_tokens: int  # all the tokens that are needed, if there is distillation

    @property
    def paired_tokens(self) -> int:
        """The most tokens that GPTQ runs through both the original and the quantized layers."""
        return self.tokens[1]


# The scale search gains nothing from more tokens than these: of a file, and of self-calibration.
SEARCH_TOKENS = 4096, 1024
EFFORTS = {
    "quick": Effort("search", (4096, 2048), 2048, False, 8192),
    "normal": Effort("gptq", (16384, 8192), 2048, False, 32768),
    "best": Effort("gptq", (32768, 32768), 8192, True, 65536),
}


def as_effort(name: str) -> Effort:
    if (effort := EFFORTS.get(name.strip().lower())) is None:
        raise InputError(f"unknown effort {name!r}; choose {', '.join(EFFORTS)}")
    return effort


class StorageLayout(enum.Enum):
    """The order of a tensor's codes in memory. Its values never depend on the layout."""

    packed = "packed"  # portable: what is saved, and what crosses devices
    tiled = "tiled"  # the order that this machine's kernel wants

    def __repr__(self) -> str:
        return f"fewbits.{self.name}"

    def __str__(self) -> str:
        return self.name


packed = StorageLayout.packed
tiled = StorageLayout.tiled


def as_state(state: object) -> DType:
    """Returns the dtype that `state` names, or raises if optimizer state cannot be stored in it."""
    try:
        dtype = as_dtype(state)
    except UserError:
        dtype = None
    if dtype is None or dtype not in _STATE_DTYPES:
        raise InputError(f"the optimizer's state is float32, bf16, fp8 or int8, not {state!r}")
    return dtype
