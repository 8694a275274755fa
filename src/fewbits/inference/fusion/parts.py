"""Stand-ins that each run one module, such as an MLP, in one call into the core."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewbits.kernels.cpu import CpuBackend
from fewbits.kernels.ops.fused import Program
from fewbits.kernels.ops.steps import Buffer, Experts, Step

ROWS_AT_ONCE = 512  # Prefill runs in chunks of this many tokens, which bounds its memory.
Noise = Callable[..., torch.Tensor]  # makes random values of a shape


def is_readable(x: Any) -> bool:
    """Tells whether the core can read these activations, and no gradient has to pass them."""
    if type(x) is not torch.Tensor or x.dtype is not torch.float32 or not x.is_cpu:
        return False
    return not (x.requires_grad and torch.is_grad_enabled()) and x.numel() > 0


class FusedPart:
    """Stands in for a module that maps each row of one tensor to a row of another."""

    def __init__(
        self,
        module: Any,
        backend: CpuBackend,
        steps: Sequence[Step],
        x: Buffer,
        result: Buffer,
        returns: Callable[[torch.Tensor], Any] | None = None,
    ) -> None:
        self.module, self._returns = module, returns
        self._inputs, self._outputs = x.width, result.width
        self._run = Program(backend, steps, [x, result]).run_rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not is_readable(x := args[0]):
            return self.module(*args, **kwargs)
        *shape, width = x.shape or (0,)
        if width != self._inputs:
            return self.module(x)
        result, rows = x.new_empty((*shape, self._outputs)), x.numel() // width
        if rows <= ROWS_AT_ONCE:
            self._run(rows, x, result)
        else:
            chunks = (each.flatten(0, -2).split(ROWS_AT_ONCE) for each in (x, result))
            for chunk, out in zip(*chunks, strict=True):
                self._run(len(chunk), chunk, out)
        return self._returns(result) if self._returns else result

    def sample(self, noise: Noise) -> tuple[torch.Tensor, ...]:
        """Returns random arguments for the module."""
        return (noise(1, 5, self._inputs),)


class FusedExperts(FusedPart):
    """Stands in for transformers' experts, which are called with the routing already made."""

    def __init__(self, module: Any, backend: CpuBackend, step: Experts) -> None:
        self.module, self._backend, self._step = module, backend, step
        self._programs: dict[int, Program] = {}  # by the number of experts that a token takes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step = self._step
        if len(args) != 3 or kwargs or not (is_readable(args[0]) and is_readable(args[2])):
            return self.module(*args, **kwargs)
        x, chosen, weights = args
        count, top_k = step.logits.width, min(chosen.shape[-1], step.logits.width)
        if top_k not in self._programs:
            routed = step._replace(routing=step.routing._replace(top_k=top_k))
            self._programs[top_k] = Program(
                self._backend, [routed], [step.source, step.logits, step.output]
            )
        # The index after the last expert's stands for none.
        scores = weights.new_zeros(len(x), count + 1).scatter_add_(1, chosen, weights)[:, :count]
        result = x.new_empty(x.shape)
        self._programs[top_k].run(1, len(x), [x, scores, result])
        return result

    def sample(self, noise: Noise) -> tuple[torch.Tensor, ...]:
        scores = noise(5, self._step.logits.width)
        weights, chosen = scores.topk(min(2, scores.shape[1]))
        return noise(5, self._step.source.width), chosen, weights
