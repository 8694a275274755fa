"""The kernel that moves bits, against NumPy's moves of single bits."""

import numpy as np
import pytest

from fewbits.contents.bits import move_bits


@pytest.mark.parametrize("records", [1, 17, 64, 9001])
@pytest.mark.parametrize(("words", "word_bytes", "size"), [(1, 1, 1), (31, 1, 31), (9, 4, 47)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_any_moves(records, words, word_bytes, size, is_transposed):
    random = np.random.default_rng(records + size)
    source = random.integers(0, 256, (records, words * word_bytes), np.uint8)
    flip, bits = random.integers(0, 256, size, np.uint8), np.unpackbits(source, 1, None, "little")
    wanted, moves = np.zeros((records, 8 * size), np.uint8), []
    for width in random.integers(1, min(20, 8 * size), size):
        start, to = (random.integers(x.shape[1] - width + 1) for x in (bits, wanted))
        wanted[:, to : to + width] |= bits[:, start : start + width]
        moves.append([start, to, width])
    stored = source.view(f"u{word_bytes}")
    moved = move_bits(np.asfortranarray(stored) if is_transposed else stored, [moves], flip)
    assert np.array_equal(moved, np.packbits(wanted, 1, "little") ^ flip)


@pytest.mark.parametrize("move", [[-1, 0, 1], [0, -1, 1], [0, 0, -1], [13, 0, 4], [0, 5, 4]])
def test_a_move_that_leaves_its_record_is_refused(move):
    with pytest.raises(ValueError, match="leaves its record"):
        move_bits(np.zeros((3, 2), np.uint8), [[move]], np.zeros(1, np.uint8))
