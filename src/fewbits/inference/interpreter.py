"""Runs steps in torch, on any device. It is also the oracle of the core's steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fewbits.inference.block_scan import BLOCK, scan_block, updated
from fewbits.runtime.batch import Batch
from fewbits.runtime.pages import PAGE
from fewbits.runtime.runner import Program, pieces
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

    def compile(self, steps: Iterable[Step], given: Sequence[Buffer]) -> Program:
        return _Program(self, [*steps], given)

    def alignment(self, steps: Sequence[Step]) -> int:
        """Returns where these steps let a prompt be cut, as `Runner.alignment` defines it."""
        return 2 * PAGE

    def empty(self, shape: tuple[int, ...], dtype: str | None = None) -> torch.Tensor:
        kind = getattr(torch, dtype) if dtype else self.dtype
        return torch.empty(shape, dtype=kind, device=self.device)

    def page(self, format: Any, codes: torch.Tensor, scales: torch.Tensor) -> Any:
        return format, (codes, scales)

    def numpy(self, values: torch.Tensor) -> Any:
        return values.float().cpu().numpy()


class _Program(NamedTuple):
    interpreter: Interpreter
    steps: list[Step]
    given: Sequence[Buffer]

    @torch.no_grad()
    def run(self, arrays: Sequence[torch.Tensor], batch: Batch) -> None:
        Pass(self.interpreter, dict(zip(self.given, arrays, strict=True)), batch).run(self.steps)


class Pass:
    """Has a method for each kind of step, with that kind's name."""

    def __init__(self, on: Interpreter, buffers: dict[Buffer, torch.Tensor], batch: Batch) -> None:
        self._on, self._buffers, self._batch = on, buffers, batch
        self._decode_rows = sum(span.tokens for span in batch.spans if span.is_decode)
        # Every layer asks for the same inputs and views.
        self._inputs: dict[tuple[Any, ...], torch.Tensor] = {}
        self._views: dict[object, torch.Tensor] = {}

    def run(self, steps: list[Step]) -> None:
        for step in steps:
            getattr(self, type(step).__name__.lower())(step)

    def start_again(self, given: dict[Buffer, torch.Tensor], batch: Batch) -> None:
        """Takes another batch of as many decode rows into the same memory."""
        self._batch = batch
        for (read, *arguments), held in self._inputs.items():
            held.copy_(torch.as_tensor(read(*arguments, batch)), non_blocking=True)
        for buffer, x in given.items():
            self._buffers[buffer].copy_(x)

    def finish(self, given: dict[Buffer, torch.Tensor]) -> None:
        """Copies the results out, and lets go of the batch, which holds its sequences' pages."""
        del self._batch
        for buffer, x in given.items():
            x.copy_(self._buffers[buffer])

    def _input(self, read: Callable[..., Any], *arguments: Any) -> torch.Tensor:
        """Returns the array `read(*arguments, batch)` on the device."""
        if (key := (read, *arguments)) not in self._inputs:
            self._inputs[key] = torch.tensor(read(*arguments, self._batch), device=self._on.device)
        return self._inputs[key]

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

    def _prompts(self) -> list[slice]:
        return [rows for _, rows in pieces(self._batch.spans) if rows.start >= self._decode_rows]

    def _product(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        count = self._decode_rows
        parts = self._decode_products(x[:count], weight, bias) if count else []
        parts += [F.linear(x[rows], weight, bias) for rows in self._prompts()]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _decode_products(self, x: torch.Tensor, weight: Any, bias: Any) -> list[torch.Tensor]:
        size = 1 if x.is_cpu else _GPU_DECODE_ROWS
        return [
            F.linear(F.pad(rows, (0, 0, 0, size - len(rows))), weight, bias)[: len(rows)]
            for rows in x.split(size)
        ]

    def _normed(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        if norm is None:
            return x
        # These two take each row alone on a GPU too, where a sum's order depends on the rows.
        normalize: Callable[..., torch.Tensor] = F.layer_norm if norm.is_centered else F.rms_norm
        weight, shape = norm.weight, x.shape[-1:]
        if weight is None or norm.offset or (weight.shape, weight.dtype) != (shape, x.dtype):
            y = normalize(x.float(), shape, eps=norm.epsilon)
            y = y if weight is None else y * (norm.offset + weight.float())
        else:
            y = normalize(x, shape, weight, eps=norm.epsilon)
        return (y if norm.bias is None else y + norm.bias).to(x.dtype)

    def lookup(self, step: Lookup) -> None:
        table = step.table.tensor if isinstance(step.table, Weight) else step.table
        self._rows(step.output).copy_(F.embedding(self._input(_indices, step.period), table))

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
        x = self._normed(self._rows(step.source), step.norm)
        for linear, column, epilogue, activation, scale in step.targets:
            y, f = self._product(x, linear.weight.tensor, linear.bias), _ACTIVATIONS[activation]
            out = self._rows(step.output)[:, column : column + linear.outputs]
            if epilogue == "add":
                out.add_(y, alpha=scale)
            elif epilogue == "gate":
                torch.mul(f(out), y, out=out)
            else:
                out.copy_(f(y))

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
        y = _ACTIVATIONS[step.activation](self._normed(x, step.norm))
        y = y * self._pieces(step.factor, step.pieces, step.size) if step.factor else y
        y = y if step.learned_scale is None else y * step.learned_scale
        _write(self._pieces(step.out, step.pieces, step.size), y, step.scale, step.adds)

    def _heads(self, step: Attend, which: int) -> torch.Tensor:
        """Returns the queries (0), keys (1) or values (2), normed and rotated."""
        operand: Any = (step.queries, step.keys, step.values)[which]
        count = step.heads.keys if which else step.heads.queries
        x = self._normed(self._pieces(operand, count, step.heads.dims), step.norms[which])
        rotary = self._batch.contexts[step.context].rotary
        if which == 2 or not (step.is_rotary and rotary):
            return x.float()
        cos, sin = self._input(rotary_table, step.context)
        turning, rest = x.tensor_split([2 * rotary[2]], -1)
        is_halves = step.pairing == "halves"
        a, b = turning.chunk(2, -1) if is_halves else (turning[..., 0::2], turning[..., 1::2])
        axis = -1 if step.pairing == "neighbours" else -2
        pair = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
        turned = torch.stack(pair, axis).flatten(-2)
        return torch.cat([turned, rest], -1) if rest.numel() else turned

    def attend(self, step: Attend) -> None:
        queries = self._heads(step, 0) if step.queries else None
        appended = [self._heads(step, i) for i in range(1, 2 + bool(step.values)) if step.keys]
        new = torch.stack(appended) if appended else None
        batch, (index, slot) = self._batch, self._batch.places[step.layer]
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
                    sizes = [x.shape[2] for x in places]
                    for to, values in zip(places, part.split(sizes, 2), strict=True):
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
            rows = slice(end, end := end + span.tokens)
            committed = each.replayed + span.tokens - each.logged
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
        chosen, weights = _route(step.routing, self._rows(step.logits).float())
        for rows in self._expert_rows(step):
            result = self._sum_experts(step, rows, chosen[rows], weights[rows])
            _write(self._rows(step.output)[rows], result, 1, step.adds)

    def _expert_rows(self, step: Experts) -> list[slice]:
        """Returns the runs of rows that may go to the experts together."""
        return [rows for _, rows in pieces(self._batch.spans)]

    def _sum_experts(
        self, step: Experts, rows: slice, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        x, on_host = self._rows(step.source)[rows], chosen.cpu()
        result = weights.new_zeros(len(x), step.output.width)

        def linear(stack: Any, expert: int, x: torch.Tensor) -> torch.Tensor:
            bias = None if stack.bias is None else stack.bias[expert]
            return F.linear(x, stack.weight.tensor[expert], bias)

        for expert in on_host.unique().tolist():
            own, ranks = (each.to(x.device) for each in torch.where(on_host == expert))
            inner = activated(step, linear(step.gate_up, expert, x[own]))
            result.index_add_(0, own, linear(step.down, expert, inner) * weights[own, ranks, None])
        return result


def activated(step: Experts, both: torch.Tensor) -> torch.Tensor:
    """Returns the input of an expert's second product, from the result of its first."""
    if step.limit:
        gate, values = both[:, ::2].clamp(max=step.limit), both[:, 1::2]
        return gate * (step.alpha * gate).sigmoid() * (values.clamp(-step.limit, step.limit) + 1)
    gate, *others = both.split(step.down.inputs, -1)
    return _ACTIVATIONS[step.activation](gate) * (others[0] if others else 1)


def _indices(period: int | None, batch: Batch) -> Any:
    return batch.positions // period if period else batch.tokens


def rotary_table(context: object, batch: Batch) -> Any:
    rotary: Any = batch.contexts[context].rotary
    return np.stack(rotary[:2])[:, :, None]


def _write(out: torch.Tensor, y: torch.Tensor, scale: float, adds: bool) -> None:
    y = y if scale == 1 else scale * y
    out.add_(y) if adds else out.copy_(y)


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
    grouped = step.scale * queries.unflatten(1, (len(keys), -1))
    scores = torch.einsum("tkgd,knd->kgtn", grouped, keys)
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
