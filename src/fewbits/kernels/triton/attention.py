"""Kernels that append single tokens to a paged KV cache, and attend over it.

Each token has a row in `tables`: its number of keys, the index of its first page, and then for each
page the addresses of its codes and of its scales. Both are [parts, layers, heads, tokens, bytes].
`C` is the cache's `Layout`, which ops/triton_attention.py builds.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import gather_codes, narrow, values_of, widen
from fewbits.kernels.triton.unpacking import load_values

_KEYS = tl.constexpr(32)  # in a block, which never crosses a page


@triton.jit
def _page(table: tl.tensor, token: tl.tensor, WHICH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Points to the codes (0) or the scales (1) of the page that holds a token."""
    address = tl.load(table + 2 + 2 * (token // C.page - tl.load(table + 1)) + WHICH)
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
    tables: tl.tensor,
    table_width: tl.tensor,
    slot: tl.tensor,
    C: tl.constexpr,
    WHICH: tl.constexpr,
    BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Copies codes (0) or scales (1), as [parts, tokens, heads, BYTES], to each token's place."""
    part, row, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    table, at = tables + row * table_width, tl.arange(0, WIDTH)
    token = tl.load(table) - 1
    source = new + ((part * tl.num_programs(1) + row) * C.heads + head) * BYTES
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
    values = load_values(rows, code_table, 0, DIMS, BYTES, CODES, WIDTH, BYTES % 4 == 0)
    if C.scale_bytes > 0:
        groups = (tl.arange(0, 1 if C.group == DIMS else WIDTH) // C.group)[None, :]
        scales = _page(table, first, 1, C) + places * C.scale_bytes
        codes = gather_codes(scales, groups, groups * C.group < DIMS, SCALES.bits)
        values *= values_of(codes, None, SCALES)
    return values


@triton.jit(do_not_specialize=["slot", "window", "first_key"])
def attend(
    queries: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    code_table: tl.tensor,
    means: tl.tensor,
    log_sums: tl.tensor,
    slot: tl.tensor,
    window: tl.tensor,
    first_key: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    PRECISION: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Attends with the GROUP query heads of one key head, over every SPLITS-th block of keys.

    It writes the weighted mean of those values, and the logarithm of their weights' sum.
    """
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    table = tables + row * table_width
    end = tl.load(table).to(tl.int32)
    begin = tl.maximum(first_key, end - window)
    among, dims = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    heads, mask = (row * C.heads + head) * GROUP + among, (among < GROUP) & (dims < C.dims)
    scaled = tl.load(queries + heads * C.dims + dims, mask, 0.0) * scale
    largest = tl.full((HEIGHT, 1), -float("inf"), tl.float32)
    total, sums = tl.zeros((HEIGHT, 1), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    first = (begin // _KEYS + split) * _KEYS
    while first < end:
        tokens = first + tl.arange(0, _KEYS)
        held = tl.minimum(tl.maximum(tokens, begin), end - 1)  # The rest of a page may hold NaN.
        keys = _decoded(table, first, _place(0, slot, head, held[:, None], C), code_table, C, WIDTH)
        places = _place(C.parts - 1, slot, head, held[:, None], C)
        values = _decoded(table, first, places, code_table, C, WIDTH)
        scores = tl.dot(scaled, tl.trans(keys), input_precision=PRECISION)
        if SOFT_CAP is not None:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
        scores = tl.where((tokens == held)[None, :], scores, -float("inf"))
        now = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - now), tl.exp(largest - now)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(weights, values, sums * decay, input_precision=PRECISION)
        largest = now
        first += SPLITS * _KEYS
    total = tl.where(total == 0, 1.0, total)
    tl.store(means + (heads * SPLITS + split) * C.dims + dims, sums / total, mask)
    tl.store(log_sums + heads * SPLITS + split, largest + tl.log(total), among < GROUP)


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
    """Joins what `attend` wrote for one token and query head. A sink takes some of the weight."""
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
