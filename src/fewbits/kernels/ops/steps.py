"""The steps of a fused forward pass, as plain values. csrc/steps.h defines what each computes."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch

from fewbits.kernels.ops.linear import Int8Options
from fewbits.kernels.storage.encoded import Encoded

LONGEST_HEAD = 512  # The core refuses heads with more dimensions.
HEAD_STEP = 16  # Heads and the cache's groups must be whole vectors on every instruction set.
Activation = Literal[
    "none", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu_squared", "sigmoid"
]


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
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    epsilon: float
    offset: float = 0


class Linear(NamedTuple):
    """A linear layer whose weight is tiled, or a stack of such layers."""

    weight: Encoded
    bias: torch.Tensor | None
    int8_options: Int8Options | None  # None for float32 compute
    outputs: int
    inputs: int


class Target(NamedTuple):
    """Where a product y goes: out = f(y), out += scale * y, or out = f(out) * y."""

    linear: Linear
    column: int = 0
    epilogue: Literal["store", "add", "gate"] = "store"
    activation: Activation = "none"
    scale: float = 1


class Project(NamedTuple):
    """Linear layers that all read one buffer, after an optional norm."""

    source: Buffer
    norm: Norm | None
    output: Buffer
    targets: tuple[Target, ...]


class Dense(NamedTuple):
    """A narrow linear layer whose weight is plain float32."""

    source: Buffer
    output: Buffer
    weight: torch.Tensor
    bias: torch.Tensor | None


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
    learned_scale: torch.Tensor | None = None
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
    values: Operand | None
    output: Buffer | None
    layer: Hashable = 0  # names a cache layer
    context: Hashable = 0  # names a `Context`
    scale: float = 1
    norms: tuple[Norm | None, Norm | None, Norm | None] = None, None, None
    is_rotary: bool = False
    is_causal: bool = False
    window: int | None = None
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None


class Routing(NamedTuple):
    """How a token's experts and their weights follow from the router's logits."""

    top_k: int
    scores: Literal["softmax", "sigmoid", "given"]
    normalizes: bool
    choice_bias: torch.Tensor | None
    groups: int
    top_groups: int
    scale: float
    expert_scales: torch.Tensor | None


class Experts(NamedTuple):
    """Routes each token, and sums the results of its experts."""

    source: Buffer
    logits: Buffer
    output: Buffer
    routing: Routing
    gate_up: Linear
    down: Linear
    activation: Activation
    limit: float
    alpha: float
    adds: bool


Step = Project | Dense | Elementwise | Attend | Experts


class Rotary(NamedTuple):
    """Cosines and sines, as [sequences or 1, tokens, at least `pairs`]."""

    cos: torch.Tensor
    sin: torch.Tensor
    pairs: int


class Context(NamedTuple):
    """What attention needs to know about the tokens of one pass. An axis of size 1 is broadcast.

    The last column of the mask and of the bias belongs to each sequence's last key.
    """

    lengths: list[int]  # the keys of each sequence, the new ones included
    mask: torch.Tensor | None = None  # booleans, [sequences, tokens, keys]
    is_mask_complete: bool = False  # whether it replaces the causal mask and the window
    bias: torch.Tensor | None = None  # [sequences, heads, tokens, keys]
    rotary: Rotary | None = None

    def of_sequences(self, chosen: slice) -> "Context":
        def cut(x: torch.Tensor) -> torch.Tensor:
            return x if len(x) == 1 else x[chosen]

        mask, bias = (None if x is None else cut(x) for x in (self.mask, self.bias))
        rotary = self.rotary and Rotary(
            cut(self.rotary.cos), cut(self.rotary.sin), self.rotary.pairs
        )
        return Context(self.lengths[chosen], mask, self.is_mask_complete, bias, rotary)
