"""Lengthens the KV cache of llama.cpp or of its fork, through the state that each saves."""

import struct
from typing import Any

import numpy as np


def repeat_cache(peer: Any, kept: int, length: int) -> None:
    """Fills the cache with `length` tokens, which repeat the keys and values of its first `kept`.

    A state is some words, the number of cells, the cells, some words on the layers, each layer's
    keys, and each layer's values. `peer.STATE_WORDS` has the sizes of all but the tensors.
    """
    peer.truncate_cache(kept)
    state, (before, cell, layers) = peer.state(), peer.STATE_WORDS
    words, at = np.frombuffer(state, np.int32, len(state) // 4), before + 1 + cell * kept
    assert words[before] == kept
    cells = np.tile(words[at - cell : at], (length, 1))
    cells[:, 0] = range(length)
    pieces = [words[:before], np.int32(length), cells, words[at : at + layers]]
    (is_transposed, count), at = words[at : at + 2], 4 * (at + layers)
    for index in range(2 * count):
        if is_transposed and index >= count:
            _, size, rows = struct.unpack_from("3i", state, at)
        else:
            (_, size), rows = struct.unpack_from("<iq", state, at), 1
        tensor = np.frombuffer(state, np.uint8, rows * kept * size, at + 12).reshape(rows, -1)
        pieces += state[at : at + 12], np.tile(tensor, length // kept)
        at += 12 + tensor.size
    peer.restore(b"".join([*pieces, state[at:]]), length)
