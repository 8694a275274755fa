"""Runs steps on an NVIDIA GPU, and records the passes of decode as CUDA graphs."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch

from fewbits.compat.torch_gpu import free_matmul_workspaces
from fewbits.inference.gpu_steps import (
    DirectProject,
    GpuPass,
    is_invariant,
    is_recordable,
    padded_pages,
)
from fewbits.inference.interpreter import Interpreter, Pass
from fewbits.kernels.triton.launch import compile_together
from fewbits.numeric.parts import ceil_div
from fewbits.runtime.batch import Batch
from fewbits.runtime.steps import Attend, Buffer, Lookup, Project, Step

_MOST_RECORDED_ROWS = 32  # Each number of rows has its own graph and buffers.
_LOCK = threading.Lock()  # Graphs have fixed buffers, and torch records them all on one stream.


class GpuInterpreter(Interpreter):
    def compile(self, steps: Iterable[Step], given: Sequence[Buffer]) -> "_Program":
        return _Program(self, [*map(self._on_device, steps)], given)

    def alignment(self, steps: Sequence[Step]) -> int:
        is_free = all(is_invariant(step, self.dtype) for step in steps)
        return 1 if is_free else super().alignment(steps)

    def _on_device(self, step: Step) -> Step:
        if isinstance(step, Project) and is_invariant(step, self.dtype):
            return DirectProject(*step)
        # Such a table was computed from the config, and a graph cannot copy it from the host.
        if isinstance(step, Lookup) and isinstance(step.table, torch.Tensor):
            return step._replace(table=step.table.to(self.device))
        return step


class _Program:
    """Records each shape of pass that has only decode rows. Other passes use the same kernels."""

    def __init__(self, on: Interpreter, steps: list[Step], given: Sequence[Buffer]) -> None:
        self._on, self._steps, self._given = on, steps, given
        self._recorded: dict[tuple[int, int], tuple[Pass, list[Callable[[], None]]]] = {}
        self._pool: Any = None
        self._attends = any(isinstance(step, Attend) for step in steps)
        self._compiled: set[tuple[int, int]] = set()

    @torch.inference_mode()
    def run(self, arrays: Sequence[torch.Tensor], batch: Batch) -> None:
        given = dict(zip(self._given, arrays, strict=True))
        self._compile_products(batch)
        is_decode = all(span.is_decode for span in batch.spans) and not batch.images
        if not is_decode or len(batch.tokens) > _MOST_RECORDED_ROWS:
            GpuPass(self._on, given, batch).run(self._steps)
            return
        with _LOCK:
            if (key := (len(batch.tokens), self._attends * padded_pages(batch))) in self._recorded:
                current, calls = self._recorded[key]
                current.start_again(given, batch)
                for call in calls:
                    call()
            else:
                # This run compiles the kernels and allocates the buffers. Recording runs nothing.
                current = GpuPass(self._on, {name: x.clone() for name, x in given.items()}, batch)
                current.run(self._steps)
                runs = groupby(self._steps, is_recordable)
                calls = [self._call(partial(current.run, [*run]), can) for can, run in runs]
                self._recorded[key] = current, calls
            current.finish(given)

    def _compile_products(self, batch: Batch) -> None:
        """Compiles the products for a new size of pass. One by one, they can take a minute."""
        decode = sum(span.tokens for span in batch.spans if span.is_decode)
        # These two classes of height decide the tiles.
        key = ceil_div(decode, 8), ceil_div(len(batch.tokens) - decode, 128)
        if key not in self._compiled and self._on.device.type == "cuda":
            self._compiled.add(key)
            products: list[Step] = [x for x in self._steps if isinstance(x, DirectProject)]
            compile_together(partial(GpuPass(self._on, {}, batch).run, products))

    def _call(self, work: Callable[[], None], can_record: bool) -> Callable[[], None]:
        if not can_record or self._on.device.type != "cuda":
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
