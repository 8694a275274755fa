"""How a model's tensors become GGUF's: their names, the order of their rows, and their values.

A rearrangement is a function of a config and an array [..., rows, columns], in which a vector has
one column. It is only ever run on indices, so the one function serves both writing and reading.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fewbits.contents.fields import Array
from fewbits.errors import InputError
from fewbits.gguf.model.settings import head_size

Rearrange = Callable[[Any, Array], Array]


class Change(NamedTuple):
    """A change of each value, as functions of a config and the values."""

    write: Callable[[Any, Array], Array]
    read: Callable[[Any, Array], Array]


def unchanged(config: Any, x: Array) -> Array:
    return x


@dataclass(frozen=True)
class Rule:
    """Says what becomes of one tensor, or of a module's weight and bias."""

    pieces: dict[str, Rearrange]  # by GGUF's names, in which * stands for the layer's number
    change: Change | None = None
    is_float32: bool = False  # whether llama.cpp needs a matrix in float32
    is_turned: bool = False  # whether a piece is transposed, so that single elements move
    # From a config, the model's column that each of the file's is, or None if they are alike.
    columns: Callable[[Any], Array | None] = lambda config: None
    older: dict[str, Rearrange] | None = None  # the pieces that older files have instead


def to(name: str, rearrange: Rearrange = unchanged, change: Change | None = None) -> Rule:
    return Rule({name: rearrange}, change)


def float32(name: str, rearrange: Rearrange = unchanged) -> Rule:
    return Rule({name: rearrange}, is_float32=True)


def gate_and_up(name: str, are_interleaved: bool = False) -> Rule:
    """Splits rows between two tensors. `name` has {} in place of "gate" and "up"."""

    def half(index: int) -> Rearrange:
        if are_interleaved:
            return lambda config, x: x[..., index::2, :]
        return lambda config, x: np.split(x, 2, -2)[index]

    return Rule({name.format("gate"): half(0), name.format("up"): half(1)})


# Gemma's and Qwen3-Next's norms multiply by one more than their weights.
PLUS_ONE = Change(lambda config, x: x + 1, lambda config, x: x - 1)
# A recurrent layer's decay, which transformers holds as a logarithm.
DECAY = Change(lambda config, x: -np.exp(x), lambda config, x: np.log(-x))


def _t5_scale(config: Any) -> float:
    is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    return float(config.d_model**-0.5) if is_scaled else 1.0


# llama.cpp leaves out the scaling of T5's last hidden state, so the norm before it takes that on.
T5_SCALE = Change(lambda c, x: x * _t5_scale(c), lambda c, x: x / _t5_scale(c))


def _swapped(x: Array, *sizes: int) -> Array:
    """Splits the rows into axes of these sizes, and swaps the first two of the last three."""
    return x.reshape(*sizes, x.shape[-1]).swapaxes(-4, -3).reshape(x.shape)


def pair_neighbours(config: Any, x: Array) -> Array:
    """Orders a head for a RoPE that rotates adjacent rows, where transformers pairs its halves."""
    if (size := head_size(config)) % 2:
        raise InputError(f"heads of {size} cannot be rotated in pairs")
    return _swapped(x, -1, 2, size // 2, 1)


def gather_qkv(config: Any, x: Array) -> Array:
    """Puts all queries first, where GPT-NeoX has each head's query, key and value together."""
    return _swapped(x, config.num_attention_heads, 3, -1)


def used_positions(config: Any, x: Array) -> Array:
    """Drops the position embeddings past the file's context, which an embedder's limit may cut."""
    return x[: config.max_position_embeddings]


def skip_padding(config: Any, x: Array) -> Array:
    """Drops the position embeddings that RoBERTa keeps before its first position."""
    return used_positions(config, x)[config.pad_token_id + 1 :]


def latent_keys(config: Any, x: Array) -> Array:
    heads = x.reshape(config.num_attention_heads, -1, x.shape[-1])
    return heads[:, : config.qk_nope_head_dim].swapaxes(1, 2)


def latent_values(config: Any, x: Array) -> Array:
    return x.reshape(config.num_attention_heads, -1, x.shape[-1])[:, config.qk_nope_head_dim :]


def _qkvz(config: Any, x: Array) -> list[Array]:
    """Separates the queries, keys, values and gates that Qwen3-Next has together for each head."""
    heads, key = x.reshape(config.linear_num_key_heads, -1, x.shape[-1]), config.linear_key_head_dim
    cuts = key, 2 * key, key + heads.shape[1] // 2
    return [part.reshape(-1, x.shape[-1]) for part in np.split(heads, cuts, 1)]


def linear_qkv(config: Any, x: Array) -> Array:
    return np.vstack(_qkvz(config, x)[:3])


def linear_gate(config: Any, x: Array) -> Array:
    return _qkvz(config, x)[3]


def cycle_heads(config: Any, x: Array) -> Array:
    """Orders value heads to cycle through the key heads, where Qwen3.5 groups them by key head."""
    keys = config.linear_num_key_heads
    return _swapped(x, keys, config.linear_num_value_heads // keys, -1)


def cycle_last_heads(config: Any, x: Array) -> Array:
    """Does the same to the rows that follow the queries and keys."""
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return np.vstack([x[:start], cycle_heads(config, x[start:])])


def cycled_columns(config: Any) -> Array | None:
    """Returns the columns of the layer that takes those value heads, in their new order."""
    if (heads := config.linear_num_value_heads) == config.linear_num_key_heads:
        return None
    return cycle_heads(config, np.arange(heads * config.linear_value_head_dim)[:, None])[:, 0]


def as_column(config: Any, x: Array) -> Array:
    return x[:, None]


def by_group(field: str) -> Rearrange:
    """Gives a vector a row for each of the groups that this field of the config counts."""
    return lambda config, x: x.reshape(getattr(config, field), -1, 1)
