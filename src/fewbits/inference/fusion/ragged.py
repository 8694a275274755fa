"""Turns a batch that is padded on the right into ragged ones, which have no rows of padding."""

from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from fewbits.runtime.batch import Batch, Context, Span
from fewbits.runtime.steps import Array

# A caller that reads nothing at the padding sets this to each sequence's number of tokens. Fused
# layers then skip the padding, and give each sequence exactly the results that it has alone.
LENGTHS = ContextVar[list[int] | None]("lengths", default=None)


def ragged(whole: Batch, lengths: list[int], is_causal: bool) -> Iterator[tuple[Array, Batch]]:
    """Yields batches that cover the real tokens, each with a mask of its rows in the rectangle.

    The core takes a mask or a bias only for spans of one size, so a span that needs one goes alone.
    is_causal: Whether any layer would hide later keys if it got no mask.
    """

    def needs_no_mask(of: Context, row: int) -> bool:
        if of.mask is None or not of.is_mask_complete:
            return of.bias is None
        return of.bias is None and not is_causal and bool(_own(of.mask, row, lengths[row]).all())

    def part(rows: list[int], is_masked: bool) -> tuple[Array, Batch]:
        is_real = np.zeros((len(lengths), whole.spans[0].tokens), bool)
        for row in rows:
            is_real[row, : lengths[row]] = True
        sizes = [lengths[row] for row in rows]

        def real(x: Array) -> Array:
            return np.broadcast_to(x, is_real.shape + x.shape[2:])[is_real]

        def context(of: Context) -> Context:
            mask, bias = (
                _own(x, rows[0], sizes[0]) if is_masked and x is not None else None
                for x in (of.mask, of.bias)
            )
            rotary = of.rotary and (real(of.rotary[0]), real(of.rotary[1]), of.rotary[2])
            return Context(sizes, mask, of.is_mask_complete, bias, rotary)

        return is_real, whole._replace(
            spans=[Span(size, False, 0, slot) for slot, size in enumerate(sizes)],
            contexts={key: context(each) for key, each in whole.contexts.items()},
            positions=None if whole.positions is None else real(whole.positions),
            is_invariant=True,
        )

    together = []
    for row in range(len(lengths)):
        if all(needs_no_mask(each, row) for each in whole.contexts.values()):
            together.append(row)
        else:
            yield part([row], True)
    if together:
        yield part(together, False)


def _own(x: Array, row: int, length: int) -> Array:
    """Returns one sequence's part of a mask or a bias."""
    return (x if len(x) == 1 else x[row : row + 1])[..., :length, :length]
