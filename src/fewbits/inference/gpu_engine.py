"""Runs steps on an NVIDIA GPU: decode rows take kernels of their own, in a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from fewbits.compat.torch_gpu import free_matmul_workspaces
from fewbits.inference.interpreter import Interpreter, Pass, activated
from fewbits.kernels.ops.triton_attention import LONGEST_HEAD, PagedLayer
from fewbits.kernels.ops.triton_linear import FEW_ROWS
from fewbits.runtime.batch import Batch
from fewbits.runtime.steps import (
    Attend,
    Buffer,
    Dense,
    Elementwise,
    Experts,
    Linear,
    Lookup,
    PlaceImages,
    Project,
    Step,
)
from fewbits.tensors.products.linear import by_experts, has_gpu_kernel

_MOST_RECORDED_ROWS = 32  # Each number of rows has its own graph and buffers.
_FEWEST_PAGES = 128  # Tables are padded to a power of two of pages, so that a graph lasts long.
# A call costs Python as long as this many products cost the kernel that takes rows one by one.
_PRODUCTS_OF_A_CALL = 3e8
_LOCK = threading.Lock()  # Graphs have fixed buffers, and torch records them all on one stream.


class GpuInterpreter(Interpreter):
    def compile(self, steps: Iterable[Step], given: Sequence[Buffer]) -> "_Program":
        return _Program(self, [*map(self._on_device, steps)], given)

    def _on_device(self, step: Step) -> Step:
        """Moves a table that was computed from the config, as a graph cannot copy from the host."""
        if isinstance(step, Lookup) and isinstance(step.table, torch.Tensor):
            return step._replace(table=step.table.to(self.device))
        return step


class _Program:
    """Records each shape of pass that has only decode rows. Other passes use the same kernels."""

    def __init__(self, on: Interpreter, steps: list[Step], given: Sequence[Buffer]) -> None:
        self._on, self._steps, self._given = on, steps, given
        self._recorded: dict[tuple[int, int], tuple[Pass, list[Callable[[], None]]]] = {}
        self._pool: Any = None

    @torch.inference_mode()
    def run(self, arrays: Sequence[torch.Tensor], batch: Batch) -> None:
        given = dict(zip(self._given, arrays, strict=True))
        is_decode = all(span.is_decode for span in batch.spans) and not batch.images
        if not is_decode or len(batch.tokens) > _MOST_RECORDED_ROWS:
            _Pass(self._on, given, batch).run(self._steps)
            return
        with _LOCK:
            if (key := (len(batch.tokens), _padded_pages(batch))) in self._recorded:
                current, calls = self._recorded[key]
                current.start_again(given, batch)
                for call in calls:
                    call()
            else:
                # This run compiles the kernels and allocates the buffers. Recording runs nothing.
                current = _Pass(self._on, {name: x.clone() for name, x in given.items()}, batch)
                current.run(self._steps)
                runs = groupby(self._steps, _is_recordable)
                calls = [self._call(partial(current.run, [*run]), can) for can, run in runs]
                self._recorded[key] = current, calls
            current.finish(given)

    def _call(self, work: Callable[[], None], is_recordable: bool) -> Callable[[], None]:
        if not is_recordable or self._on.device.type != "cuda":
            return work
        with torch.cuda.device(self._on.device):
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            with torch.cuda.stream(stream), _apart_from_other_graphs():
                # This makes tensors for the random generator, which the user's own graphs share.
                with torch.inference_mode(False):
                    graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        self._pool = graph.pool()
        return graph.replay


@contextmanager
def _apart_from_other_graphs() -> Iterator[None]:
    """Gives a recording its own cuBLAS workspace, and lets no dead graph be freed during it."""
    was_collecting = gc.isenabled()
    gc.disable()
    free_matmul_workspaces()
    try:
        yield
    finally:
        free_matmul_workspaces()
        if was_collecting:
            gc.enable()


def _has_kernel(*linears: Linear) -> bool:
    return all(has_gpu_kernel(linear.weight.tensor) for linear in linears)


def _is_recordable(step: Step) -> bool:
    """Tells whether a step of decode rows launches the same kernels in every pass."""
    match step:
        case Project():
            return _has_kernel(*(target.linear for target in step.targets))
        case Experts():
            return _has_kernel(step.gate_up, step.down)
        case Attend():
            return step.heads.dims <= LONGEST_HEAD
    return isinstance(step, Dense | Elementwise | Lookup | PlaceImages)


def _padded_pages(batch: Batch) -> int:
    most = max((len(pages) for _, pages in batch.tables), default=0)
    return max(_FEWEST_PAGES, 1 << (most - 1).bit_length())


def _page_tables(index: int, context: object, batch: Batch) -> Any:
    """Returns the decode rows' tables of one kind of page, as the attention kernels read them."""
    spans = [span for span in batch.spans if span.is_decode]
    tables = np.zeros((sum(span.tokens for span in spans), 2 + 2 * _padded_pages(batch)), np.int64)
    row = 0
    for span, length in zip(spans, batch.contexts[context].lengths, strict=False):
        first, pages = batch.tables[span.first_table + index]
        own = tables[row : (row := row + span.tokens)]
        own[:, 0], own[:, 1] = range(length - span.tokens + 1, length + 1), first or 0
        own[:, 2 : 2 + 2 * len(pages)] = [x.data_ptr() for _, arrays in pages for x in arrays]
    return tables


class _Pass(Pass):
    def _decode_products(self, x: torch.Tensor, weight: Any, bias: Any) -> list[torch.Tensor]:
        if not has_gpu_kernel(weight):
            return super()._decode_products(x, weight, bias)
        return [F.linear(rows, weight, bias) for rows in x.split(FEW_ROWS)]

    def _attend(self, step: Attend, queries: Any, new: Any, first_row: int) -> None:
        if step.heads.dims <= LONGEST_HEAD and (first_row := self._decode_rows):
            index, slot = self._batch.places[step.layer]
            codec, (codes, _) = self._batch.tables[index][1][0]
            tables = self._input(_page_tables, index, step.context)
            layer = PagedLayer(codec, tuple(codes.shape[:4]), slot, tables)
            if new is not None:
                layer.append(new[:, :first_row])
            if queries is not None and step.output is not None:
                options = step.scale, step.window, step.first_key, step.soft_cap, step.sinks
                layer.attend(queries[:first_row], self._rows(step.output)[:first_row], *options)
        super()._attend(step, queries, new, first_row)

    def _expert_rows(self, step: Experts) -> list[slice]:
        decode = [slice(0, self._decode_rows)] * bool(self._decode_rows)
        return decode + self._prompts() if _is_recordable(step) else super()._expert_rows(step)

    def _sum_experts(
        self, step: Experts, rows: slice, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        stack = step.gate_up.weight.tensor
        products_a_call = chosen.numel() * stack.numel() / len(stack) ** 2
        is_long = rows.stop > self._decode_rows and products_a_call > _PRODUCTS_OF_A_CALL
        if is_long or not _is_recordable(step):
            return super()._sum_experts(step, rows, chosen, weights)
        x = self._rows(step.source)[rows, None].expand(*chosen.shape, -1).flatten(0, 1)
        both = by_experts(x, stack, step.gate_up.bias, chosen.flatten())
        inner = activated(step, both)
        results = by_experts(inner, step.down.weight.tensor, step.down.bias, chosen.flatten())
        return (results.view(*chosen.shape, -1) * weights[..., None]).sum(1)
