"""Runs the experts of a model outside the table in one call, where transformers loops over them."""

from contextlib import suppress
from typing import Any

import torch

from fewbits.compat.model_internals import has_gated_experts
from fewbits.inference.fusion.layer_runs import is_readable
from fewbits.inference.fusion.mixtures import given_routing
from fewbits.inference.fusion.mutation_guard import MutationGuard
from fewbits.inference.fusion.reader import NotCoveredError, Reader, Storage, Watched
from fewbits.inference.kv_cache import is_tracing
from fewbits.inference.packed_attention import core_of
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.cpu import CpuBackend
from fewbits.modules.replacements import Forward
from fewbits.runtime.batch import Batch, Span
from fewbits.runtime.program import Program
from fewbits.runtime.store import MOST_ROWS


class FusedExperts(Forward):
    """Replaces the `forward` of transformers' experts, which gets the routing already made."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._guard: MutationGuard | None = None
        self._built_for: tuple[Any, ...] = ()
        self._program: Program | None = None

    def __getstate__(self) -> tuple[Any]:
        return (self.module,)

    def __setstate__(self, state: tuple[Any]) -> None:
        FusedExperts.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_plain = not (kwargs or torch.is_grad_enabled() or is_tracing())
        if not (is_plain and len(args) == 3 and is_readable(args[0]) and is_readable(args[2])):
            return self.own(*args, **kwargs)
        x, chosen, weights = args
        count = self.module.down_proj.shape[0]
        if not (program := self._current(min(count, chosen.shape[-1]))):
            return self.own(*args)
        # The index after the last expert's stands for none.
        scores = weights.new_zeros(len(x), count + 1).scatter_add_(1, chosen, weights)[:, :count]
        arrays = [each.contiguous().numpy() for each in (x, scores, x.new_empty(x.shape))]
        for start in range(0, len(x), MOST_ROWS):
            rows = [each[start : start + MOST_ROWS] for each in arrays]
            program.run(rows, Batch([Span(len(rows[0]), len(rows[0]) == 1, 0, 0)], [], {}, {}))
        return torch.from_numpy(arrays[2])

    def _current(self, top_k: int) -> Program | None:
        module, backend = self.module, cpu_backend()
        built_for = backend, top_k, (is_autocast := torch.is_autocast_enabled("cpu"))
        if not self._guard or built_for != self._built_for or self._guard.sees_a_change():
            self._program, watched = None, Watched()
            if isinstance(backend, CpuBackend) and has_gated_experts(module) and not is_autocast:
                with suppress(NotCoveredError):
                    reader = Reader(module, Storage(), 0, False, watched)
                    step = given_routing(reader, module, top_k)
                    self._program = core_of(backend).compile([step], step[:3])
            self._guard, self._built_for = MutationGuard(module, module.config, watched), built_for
        return self._program
