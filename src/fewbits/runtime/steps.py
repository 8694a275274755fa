"""The steps of a forward pass, as plain data. csrc/steps.h defines what the core's compute."""

import math
from collections.abc import Hashable
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from fewbits.kernels import _core

Array = Any  # NumPy's, or any other that supports DLPack
HEAD_STEP = 16  # Heads and the cache's groups must be whole vectors on every instruction set.
Activation = Literal[
    "none", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu_squared", "sigmoid", "tanh"
]
Pairing = Literal["halves", "neighbours", "neighbours_to_halves"]  # of rotated dimensions


class Buffer(NamedTuple):
    """A row of float32 values for each token. Equal buffers are the same memory."""

    name: Hashable
    width: int


class Operand(NamedTuple):
    """Pieces of a buffer's row, such as heads. Piece i starts at `column + i * stride`."""

    buffer: Buffer
    column: int = 0
    stride: int = 0


class Norm(NamedTuple):
    """An RMS norm, or a layer norm if it is centered. It multiplies by `offset + weight`."""

    is_centered: bool
    weight: Array | None
    bias: Array | None
    epsilon: float
    offset: float = 0


class Weight(NamedTuple):
    """A packed matrix, or a stack of them."""

    tiled: _core.TiledWeight | None  # for the core
    kind: Hashable  # Weights of one kind can share the quantization of their input.
    tensor: Any  # for the interpreter, with its outputs before its inputs


class Linear(NamedTuple):
    """A linear layer whose weight is packed, or a stack of such layers."""

    weight: Weight
    bias: Array | None
    int8_options: tuple[int, bool, bool] | None  # csrc/core.h's ActivationScaling; None for floats
    outputs: int
    inputs: int


L = TypeVar("L", covariant=True)


class Target(NamedTuple, Generic[L]):
    """Where a product y goes: out = f(y), out += scale * y, or out = f(out) * y."""

    linear: L
    column: int = 0
    epilogue: Literal["store", "add", "gate"] = "store"
    activation: Activation = "none"
    scale: float = 1


class Project(NamedTuple):
    """Linear layers that all read one buffer, after an optional norm."""

    source: Buffer
    norm: Norm | None
    output: Buffer
    targets: tuple[Target[Linear], ...]


class ProjectHeads(NamedTuple):
    """Multiplies each of `heads` pieces of a row by its own matrix of a stack."""

    x: Operand
    out: Operand
    heads: int
    stack: Linear


class Dense(NamedTuple):
    """A linear layer whose weight is a plain array. Its result is multiplied by `scale`."""

    source: Buffer
    out: Operand
    weight: Array
    bias: Array | None
    scale: float = 1
    adds: bool = False


class Elementwise(NamedTuple):
    """out = scale * activation(norm(x)) * factor, for each of `pieces` pieces of `size` values."""

    x: Operand
    out: Operand
    size: int
    pieces: int = 1
    norm: Norm | None = None
    activation: Activation = "none"
    factor: Operand | None = None
    scale: float = 1
    learned_scale: Array | None = None
    adds: bool = False


class Heads(NamedTuple):
    """The numbers of query heads and of key-value heads, and the size of each."""

    queries: int
    keys: int
    dims: int


class Attend(NamedTuple):
    """Norms and rotates queries and keys, appends to a cache layer, and attends over it."""

    heads: Heads
    queries: Operand | None  # None only appends.
    keys: Operand | None  # None only attends.
    values: Operand | None  # None beside keys makes those the values too.
    output: Buffer | None
    layer: Hashable = 0  # names a cache layer
    context: Hashable = 0  # names a `Context`
    scale: float = 1
    norms: tuple[Norm | None, Norm | None, Norm | None] = None, None, None
    is_rotary: bool = False
    is_causal: bool = False
    window: int | None = None
    soft_cap: float | None = None
    sinks: Array | None = None
    pairing: Pairing = "halves"
    first_key: int = 0  # No query sees an earlier one.


class Convolve(NamedTuple):
    """A short causal convolution, whose weight is [channels, taps]."""

    x: Operand
    out: Operand
    layer: Hashable  # names a recurrent state
    weight: Array
    bias: Array | None
    activation: Activation

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.weight.shape[1], self.weight.shape[0]

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return (self.weight.shape[0],)


class Scan(NamedTuple):
    """Mamba-2's recurrence or, with strengths, the gated delta rule."""

    queries: Operand
    keys: Operand
    values: Operand
    time_steps: Operand
    strengths: Operand | None
    output: Buffer
    layer: Hashable
    heads: int
    key_heads: int
    key_dims: int
    value_dims: int
    log_rates: Array
    time_bias: Array
    skips: Array | None = None
    least_step: float = 0
    most_step: float = math.inf

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_dims, self.value_dims

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_dims + self.value_dims + 1


class Routing(NamedTuple):
    """How a token's experts and their weights follow from the router's logits."""

    top_k: int
    scores: Literal["softmax", "sigmoid", "given"]
    normalizes: bool
    choice_bias: Array | None
    groups: int
    top_groups: int
    scale: float
    expert_scales: Array | None


class Experts(NamedTuple):
    """Routes each token, and sums the results of its experts."""

    source: Buffer
    logits: Buffer
    output: Buffer
    routing: Routing
    gate_up: Linear  # It has no gates if it is only as wide as the inputs of `down`.
    down: Linear
    activation: Activation
    limit: float
    alpha: float
    adds: bool


class Lookup(NamedTuple):
    """Copies a row of a table for each token: that of its id, or of its position // `period`."""

    table: Weight | Array
    output: Buffer
    period: int | None = None


class PlaceImages(NamedTuple):
    """Writes the images' embeddings over their tokens' rows, or adds a later level to those."""

    output: Buffer
    level: int = 0


class Host(NamedTuple):
    """Runs a module that has no kernel, as `module(rows, positions, state)`.

    The rows are those of one sequence. They are its token ids if there is no source.
    """

    module: Any
    source: Buffer | None
    out: Operand
    size: int
    is_stateful: bool = False  # whether a token's result depends on the earlier tokens


Recurrent = Convolve | Scan
PythonStep = Lookup | PlaceImages | Host  # The core has no kernel for these.
Step = Project | ProjectHeads | Dense | Elementwise | Attend | Recurrent | Experts | PythonStep
