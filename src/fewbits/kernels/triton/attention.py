"""Kernels that append tokens to a paged KV cache, and attend over it.

`pages` has the addresses of each page's codes and of its scales. Both are [parts, layers, heads,
tokens, bytes]. Each new token has three numbers in `tokens`: its position, the position of the last
key that it sees, and the index in `pages` that its sequence's page 0 would have. `C` is the cache's
`Layout`, which ops/triton_attention.py builds.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import dot, gather_codes, load_floats, narrow, values_of, widen
from fewbits.kernels.triton.launch import await_inputs
from fewbits.kernels.triton.unpacking import load_values

_KEYS = tl.constexpr(32)  # in a block, which never crosses a page
_LOWEST = tl.constexpr(-1e30)  # It is finite, so that a block of hidden keys changes nothing.


@triton.jit
def _page(table: tl.tensor, token: tl.tensor, WHICH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Points to the codes (0) or the scales (1) of the page that holds a token."""
    address = tl.load(table + 2 * (token // C.page) + WHICH)
    return tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16)


@triton.jit
def _place(
    part: tl.tensor, slot: tl.tensor, head: tl.tensor, tokens: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Returns the index of some tokens' rows within their page."""
    return ((part * C.layers + slot) * C.heads + head) * C.page + tokens % C.page


@triton.jit(do_not_specialize=["slot"])
def append(
    new: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    slot: tl.tensor,
    C: tl.constexpr,
    WHICH: tl.constexpr,
    BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Copies codes (0) or scales (1), as [parts, tokens, heads, BYTES], to each token's place."""
    await_inputs()
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token, table = tl.load(tokens + 3 * row), pages + 2 * tl.load(tokens + 3 * row + 2)
    at = tl.arange(0, WIDTH)
    source = new + ((part * tl.num_programs(0) + row) * C.heads + head) * BYTES
    to = _page(table, token, WHICH, C) + _place(part, slot, head, token, C) * BYTES
    tl.store(to + at, tl.load(source + at, at < BYTES), at < BYTES)


@triton.jit
def _decoded(
    table: tl.tensor,
    first: tl.tensor,
    places: tl.tensor,
    code_table: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Decodes rows of the page that holds the token `first`."""
    CODES: tl.constexpr = C.codes
    SCALES: tl.constexpr = C.scales
    BYTES: tl.constexpr = C.code_bytes
    DIMS: tl.constexpr = C.dims
    rows = _page(table, first, 0, C) + places * BYTES
    values = load_values(rows, code_table, 0, DIMS, BYTES, CODES, WIDTH, 8, BYTES)
    if C.scale_bytes > 0:
        groups = (tl.arange(0, 1 if C.group == DIMS else WIDTH) // C.group)[None, :]
        scales = _page(table, first, 1, C) + places * C.scale_bytes
        codes = gather_codes(scales, groups, groups * C.group < DIMS, SCALES.bits)
        values *= values_of(codes, None, SCALES)
    return values


@triton.jit(do_not_specialize=["slot", "window", "first_key"])
def attend(
    queries: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    code_table: tl.tensor,
    sinks: tl.tensor,
    means: tl.tensor,
    log_sums: tl.tensor,
    slot: tl.tensor,
    window: tl.tensor,
    first_key: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Attends with the GROUP query heads of one key head, over every SPLITS-th block of keys.

    A program takes one token. With `tiles`, it takes a run of one sequence's tokens, which a first
    row and a count describe. It writes the weighted mean of the values, and if `log_sums` is given,
    the logarithm of the weights' sum. A sink takes some of the weight, and adds no value.
    """
    await_inputs()
    row, head, split, count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2), 1
    if tiles is not None:
        row, count = tl.load(tiles + 2 * row), tl.load(tiles + 2 * row + 1)
    table = pages + 2 * tl.load(tokens + 3 * row + 2)
    among, dims = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    rows, is_real = row + tl.minimum(among // GROUP, count - 1), among < count * GROUP
    earliest = tl.maximum(first_key, tl.load(tokens + 3 * rows).to(tl.int32) + 1 - window)
    latest = tl.load(tokens + 3 * rows + 1).to(tl.int32)
    begin = tl.maximum(first_key, tl.load(tokens + 3 * row).to(tl.int32) + 1 - window)
    end = tl.load(tokens + 3 * (row + count - 1) + 1).to(tl.int32) + 1
    own_heads, mask = head * GROUP + among % GROUP, is_real & (dims < C.dims)
    heads = rows * (C.heads * GROUP) + own_heads
    asked = load_floats(queries + heads * C.dims + dims, mask)
    largest = tl.full((HEIGHT, 1), _LOWEST, tl.float32)
    total, sums = tl.zeros((HEIGHT, 1), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    first = (begin // _KEYS + split) * _KEYS
    while first < end:
        at = first + tl.arange(0, _KEYS)
        held = tl.minimum(tl.maximum(at, begin), end - 1)  # The rest of a page may hold NaN.
        keys = _decoded(table, first, _place(0, slot, head, held[:, None], C), code_table, C, WIDTH)
        places = _place(C.parts - 1, slot, head, held[:, None], C)
        values = _decoded(table, first, places, code_table, C, WIDTH)
        scores = scale * dot(asked, tl.trans(narrow(keys, asked.dtype)), None, "tf32x3")
        if SOFT_CAP is not None:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
        is_seen = (at[None, :] >= earliest) & (at[None, :] <= latest)
        scores = tl.where(is_seen, scores, -float("inf"))
        now = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - now), tl.exp(largest - now)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        operands = narrow(weights, asked.dtype), narrow(values, asked.dtype)
        sums, largest = dot(operands[0], operands[1], sums * decay, "tf32x3"), now
        first += SPLITS * _KEYS
    if sinks is not None:
        total += tl.exp(widen(tl.load(sinks + own_heads)) - largest)
    total = tl.where(total == 0, 1.0, total)
    address = means + (heads * SPLITS + split) * C.dims + dims
    tl.store(address, narrow(sums / total, means.dtype.element_ty), mask)
    if log_sums is not None:
        tl.store(log_sums + heads * SPLITS + split, largest + tl.log(total), is_real)


@triton.jit
def join_splits(
    means: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    DIMS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Joins what `attend` wrote for one token and query head, and adds any sink."""
    await_inputs()
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    splits, dims = head * SPLITS + tl.arange(0, SPLITS)[:, None], tl.arange(0, WIDTH)
    logs = tl.load(log_sums + splits)
    largest = tl.max(logs)
    weights = tl.exp(logs - largest)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp(widen(tl.load(sinks + tl.program_id(1))) - largest)
    sums = tl.sum(weights * tl.load(means + splits * DIMS + dims, dims[None, :] < DIMS, 0.0), 0)
    tl.store(out + head * DIMS + dims, narrow(sums / total, out.dtype.element_ty), dims < DIMS)
