"""Runs steps in torch. It is how the engine runs on a GPU, and the oracle of the core's steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fewbits.inference.block_scan import BLOCK, scan_block, updated
from fewbits.runtime.batch import Batch
from fewbits.runtime.pages import PAGE
from fewbits.runtime.runner import pieces
from fewbits.runtime.steps import (
    Activation,
    Attend,
    Buffer,
    Convolve,
    Dense,
    Elementwise,
    Experts,
    Host,
    Lookup,
    Norm,
    Operand,
    PlaceImages,
    Project,
    ProjectHeads,
    Routing,
    Scan,
    Step,
    Weight,
)

Function = Callable[[torch.Tensor], torch.Tensor]
# Decode rows are padded to blocks of one size, so that the batch cannot change a kernel. A CPU
# would pay for each row of padding, and so takes them one by one.
_GPU_DECODE_ROWS = 16
_ACTIVATIONS: dict[Activation, Function] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "relu_squared": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


class Interpreter(NamedTuple):
    """One of torch's devices, with the dtype of the activations."""

    device: torch.device
    dtype: torch.dtype

    def compile(self, steps: Iterable[Step], given: Sequence[Buffer]) -> "_Program":
        return _Program(self, [*steps], given)

    def empty(self, shape: tuple[int, ...], dtype: str | None = None) -> torch.Tensor:
        kind = getattr(torch, dtype) if dtype else self.dtype
        return torch.empty(shape, dtype=kind, device=self.device)

    def page(self, format: Any, codes: torch.Tensor, scales: torch.Tensor) -> Any:
        return format.codec, (codes, scales)

    def numpy(self, values: torch.Tensor) -> Any:
        return values.float().cpu().numpy()


class _Program(NamedTuple):
    interpreter: Interpreter
    steps: list[Step]
    given: Sequence[Buffer]

    @torch.no_grad()
    def run(self, arrays: Sequence[torch.Tensor], batch: Batch) -> None:
        current = _Pass(self.interpreter, dict(zip(self.given, arrays, strict=True)), batch)
        for step in self.steps:
            getattr(current, type(step).__name__.lower())(step)


class _Pass:
    """Has a method for each kind of step, with that kind's name."""

    def __init__(self, on: Interpreter, buffers: dict[Buffer, torch.Tensor], batch: Batch) -> None:
        self._on, self._buffers, self._batch = on, buffers, batch
        self._decode_rows = sum(span.tokens for span in batch.spans if span.is_decode)
        self._tables: dict[object, list[torch.Tensor]] = {}
        self._views: dict[object, torch.Tensor] = {}  # Every layer asks for the same ones.

    def _rows(self, buffer: Buffer) -> torch.Tensor:
        if buffer not in self._buffers:
            self._buffers[buffer] = self._on.empty((len(self._batch.tokens), buffer.width))
        return self._buffers[buffer]

    def _pieces(self, operand: Operand, count: int, size: int) -> torch.Tensor:
        """Returns a view, as [rows, pieces, size]."""
        if (key := (operand, count, size)) not in self._views:
            x = self._rows(operand.buffer)[:, operand.column :]
            self._views[key] = x.as_strided((len(x), count, size), (x.stride(0), operand.stride, 1))
        return self._views[key]

    def _product(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        if x.is_cpu and len(x) == 1:
            return F.linear(x, weight, bias)
        size = 1 if x.is_cpu else _GPU_DECODE_ROWS
        blocks = x[: self._decode_rows].split(size) if self._decode_rows else ()
        padded = [(F.pad(each, (0, 0, 0, size - len(each))), len(each)) for each in blocks]
        prompts = (
            x[rows] for _, rows in pieces(self._batch.spans) if rows.start >= self._decode_rows
        )
        parts = *padded, *((each, len(each)) for each in prompts)
        return torch.cat([F.linear(each, weight, bias)[:count] for each, count in parts])

    def lookup(self, step: Lookup) -> None:
        index = self._batch.positions // step.period if step.period else self._batch.tokens
        table = step.table.tensor if isinstance(step.table, Weight) else step.table
        self._rows(step.output).copy_(
            F.embedding(torch.as_tensor(index, device=table.device), table)
        )

    def placeimages(self, step: PlaceImages) -> None:
        out = self._rows(step.output)
        for rows, levels in self._batch.images:
            given = torch.as_tensor(levels[step.level]).to(out)
            out[rows] = out[rows] + given if step.level else given

    def host(self, step: Host) -> None:
        assert self._batch.run_host is not None
        x = self._rows(step.source) if step.source else self._batch.tokens
        self._batch.run_host(step, x, self._pieces(step.out, 1, step.size)[:, 0])

    def project(self, step: Project) -> None:
        x = _normed(self._rows(step.source), step.norm)
        for linear, column, epilogue, activation, scale in step.targets:
            y, f = self._product(x, linear.weight.tensor, linear.bias), _ACTIVATIONS[activation]
            out = self._rows(step.output)[:, column : column + linear.outputs]
            out.copy_(
                f(y)
                if epilogue == "store"
                else out + scale * y
                if epilogue == "add"
                else f(out) * y
            )

    def projectheads(self, step: ProjectHeads) -> None:
        x = self._pieces(step.x, step.heads, step.stack.inputs)
        out = self._pieces(step.out, step.heads, step.stack.outputs)
        for _, rows in pieces(self._batch.spans):
            out[rows] = torch.einsum("thi,hoi->tho", x[rows], step.stack.weight.tensor)

    def dense(self, step: Dense) -> None:
        y = self._product(self._rows(step.source).to(step.weight.dtype), step.weight, step.bias)
        _write(self._pieces(step.out, 1, y.shape[1]), y[:, None], step.scale, step.adds)

    def elementwise(self, step: Elementwise) -> None:
        x = self._pieces(step.x, step.pieces, min(step.size, step.x.buffer.width))
        y = _ACTIVATIONS[step.activation](_normed(x, step.norm))
        y = y * self._pieces(step.factor, step.pieces, step.size) if step.factor else y
        y = y if step.learned_scale is None else y * step.learned_scale
        _write(self._pieces(step.out, step.pieces, step.size), y, step.scale, step.adds)

    def _heads(self, step: Attend, which: int) -> torch.Tensor:
        """Returns the queries (0), keys (1) or values (2), normed and rotated."""
        operand: Any = (step.queries, step.keys, step.values)[which]
        count = step.heads.keys if which else step.heads.queries
        x = _normed(self._pieces(operand, count, step.heads.dims), step.norms[which]).float()
        rotary = self._batch.contexts[step.context].rotary
        if which == 2 or not (step.is_rotary and rotary):
            return x
        if step.context not in self._tables:
            self._tables[step.context] = [
                torch.as_tensor(each, device=x.device)[:, None] for each in rotary[:2]
            ]
        (cos, sin), pairs = self._tables[step.context], rotary[2]
        turning, rest = x.tensor_split([2 * pairs], -1)
        a, b = (
            turning.chunk(2, -1)
            if step.pairing == "halves"
            else (turning[..., i::2] for i in (0, 1))
        )
        axis = -1 if step.pairing == "neighbours" else -2
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([turned, rest], -1)

    def attend(self, step: Attend) -> None:
        batch, (index, slot) = self._batch, self._batch.places[step.layer]
        queries = self._heads(step, 0) * step.scale if step.queries else None
        appended = [self._heads(step, i) for i in range(1, 2 + bool(step.values)) if step.keys]
        new = torch.stack(appended) if appended else None
        later_keys = batch.contexts[step.context].later_keys
        for span, rows in pieces(batch.spans):
            first_page, pages = batch.tables[batch.spans[span].first_table + index]
            last_row = sum(each.tokens for each in batch.spans[: span + 1])
            end = batch.contexts[step.context].lengths[span] - (last_row - rows.stop)
            first = end - (rows.stop - rows.start)
            held = partial(_held, pages, first_page or 0, slot)
            if new is not None:
                for which, part in enumerate(pages[0][0].encode(new[:, rows].transpose(1, 2))):
                    places = held(which, first, end)
                    for to, values in zip(
                        places, part.split([x.shape[2] for x in places], 2), strict=True
                    ):
                        to.copy_(values)
            if queries is None or step.output is None:
                continue
            begin = max(0, first + 1 - step.window) if step.window else 0
            parts = pages[0][0].decode(*(torch.cat(held(which, begin, end), 2) for which in (0, 1)))
            keys = torch.arange(begin, end, device=queries.device)
            own = last = keys[first - begin :, None]
            if later_keys is not None:
                last = own + torch.as_tensor(later_keys[rows], device=own.device)[:, None]
            seen = (keys <= last) & (keys > own - (step.window or end)) & (keys >= step.first_key)
            out = self._rows(step.output)
            out[rows] = _attention(step, queries[rows], parts[0], parts[-1], seen).to(out.dtype)

    def _recurrences(self, layer: object) -> Iterator[tuple[slice, Any, Any, int, int]]:
        """Yields each span's rows, state and log, and the entries to replay and to commit."""
        end = 0
        for span, each in zip(self._batch.spans, self._batch.recurrences, strict=True):
            rows, committed = (
                slice(end, end := end + span.tokens),
                each.replayed + span.tokens - each.logged,
            )
            yield rows, each.states[layer], each.logs[layer], each.replayed, committed

    def convolve(self, step: Convolve) -> None:
        channels, taps = step.weight.shape
        x, out = (self._pieces(each, 1, channels)[:, 0] for each in (step.x, step.out))
        for rows, state, log, replayed, committed in self._recurrences(step.layer):
            inputs, count = torch.cat([state, log[:replayed], x[rows].float()]), len(x[rows])
            sums: Any = 0 if step.bias is None else step.bias
            for tap in range(taps):
                sums = sums + step.weight[:, tap] * inputs[replayed + 1 + tap :][:count]
            out[rows] = _ACTIVATIONS[step.activation](sums).to(out.dtype)
            state[:], later = inputs[committed : committed + taps], inputs[committed + taps :]
            log[: len(later)] = later

    def scan(self, step: Scan) -> None:
        operands = (
            *(self._pieces(each, step.key_heads, step.key_dims) for each in step[:2]),
            self._pieces(step.values, step.heads, step.value_dims),
            *(self._pieces(each, step.heads, 1) for each in step[3:5] if each),
        )
        out = self._rows(step.output).unflatten(1, (step.heads, -1))
        sizes = [step.key_dims, step.value_dims, 1]
        for rows, state, log, replayed, committed in self._recurrences(step.layer):
            now, done = state.clone(), 0
            while done < replayed + rows.stop - rows.start:
                row, count = rows.start + done - replayed, 1
                if done < replayed:
                    update = log[done, :, None].split(sizes, -1)
                else:
                    if row >= self._decode_rows:
                        count = max(1, min(BLOCK, committed - done))
                    block = (x[row : row + count].transpose(0, 1).float() for x in operands)
                    result, update = scan_block(step, now, *block)
                    out[row : row + count] = result.transpose(0, 1)
                now = updated(now, *update)
                if (done := done + count) == committed:
                    state[:] = now
                elif done > committed:
                    log[done - 1 - committed] = torch.cat(update, -1)[:, 0]

    def experts(self, step: Experts) -> None:
        x, out = self._rows(step.source), self._rows(step.output)
        chosen, weights = _route(step.routing, self._rows(step.logits).float())
        result, on_host = torch.zeros_like(out, dtype=torch.float32), chosen.cpu()

        def linear(stack: Any, expert: int, rows: torch.Tensor) -> torch.Tensor:
            bias = None if stack.bias is None else stack.bias[expert]
            return F.linear(rows, stack.weight.tensor[expert], bias)

        for _, piece in pieces(self._batch.spans):
            for expert in on_host[piece].unique().tolist():
                rows, ranks = (each.to(x.device) for each in torch.where(on_host[piece] == expert))
                both = linear(step.gate_up, expert, x[piece][rows])
                if step.limit:
                    gate = both[:, ::2].clamp(max=step.limit)
                    inner = (
                        gate
                        * (step.alpha * gate).sigmoid()
                        * (both[:, 1::2].clamp(-step.limit, step.limit) + 1)
                    )
                else:
                    gate, *values = both.split(step.down.inputs, -1)
                    inner = _ACTIVATIONS[step.activation](gate) * (values[0] if values else 1)
                weighed = linear(step.down, expert, inner) * weights[piece][rows, ranks, None]
                result[piece].index_add_(0, rows, weighed)
        out.copy_(out + result if step.adds else result)


def _write(out: torch.Tensor, y: torch.Tensor, scale: float, adds: bool) -> None:
    y = y if scale == 1 else scale * y
    out.add_(y) if adds else out.copy_(y)


def _normed(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    y = x.float() - x.float().mean(-1, keepdim=True) if norm.is_centered else x.float()
    y = y * y.square().mean(-1, keepdim=True).add_(norm.epsilon).rsqrt_()
    if norm.weight is not None:
        y *= norm.offset + norm.weight.float() if norm.offset else norm.weight
    return (y if norm.bias is None else y + norm.bias).to(x.dtype)


def _held(
    pages: Sequence[Any], first_page: int, slot: int, which: int, first: int, end: int
) -> list[torch.Tensor]:
    """Returns views of some tokens' codes (0) or scales (1), as [parts, heads, tokens, bytes]."""
    return [
        pages[page - first_page][1][which][
            :, slot, :, max(0, first - page * PAGE) : end - page * PAGE
        ]
        for page in range(first // PAGE, -(-end // PAGE))
    ]


def _attention(
    step: Attend,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    seen: torch.Tensor,
) -> torch.Tensor:
    """The queries are [tokens, heads, dims], and `seen` is [tokens, keys]."""
    tokens, count = len(queries), keys.shape[1]
    scores = torch.einsum("tkgd,knd->kgtn", queries.unflatten(1, (len(keys), -1)), keys)
    if step.soft_cap:
        scores = step.soft_cap * (scores / step.soft_cap).tanh()
    scores = scores.masked_fill(~seen, -torch.inf)
    if step.sinks is not None:
        sinks = step.sinks.float().view(len(keys), -1, 1, 1).expand(-1, -1, tokens, -1)
        scores = torch.cat([scores, sinks], -1)
    return torch.einsum("kgtn,knd->tkgd", scores.softmax(-1)[..., :count], values).flatten(1)


def _route(routing: Routing, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if routing.scores == "given":
        chosen = logits.abs().topk(routing.top_k).indices
        return chosen, logits.gather(1, chosen)
    scores = logits.softmax(-1) if routing.scores == "softmax" else logits.sigmoid()
    ranks = logits if routing.choice_bias is None else scores + routing.choice_bias
    if routing.top_groups < routing.groups:
        groups = ranks.unflatten(1, (routing.groups, -1))
        best = groups.topk(2).values.sum(-1).topk(routing.top_groups).indices
        barred = torch.full_like(groups[..., 0], -torch.inf).scatter(1, best, 0)
        ranks = (groups + barred[..., None]).flatten(1)
    chosen = ranks.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) if routing.normalizes else weights
    scales = 1 if routing.expert_scales is None else routing.expert_scales[chosen]
    return chosen, weights * routing.scale * scales
