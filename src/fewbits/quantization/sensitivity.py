"""How much each weight matters to the model's outputs, from one backward pass.

With labels drawn from the model's own predictions, a small change d to the weights adds to the KL
half the expected square of (gradient · d). For outputs that are not logits, random signs take the
labels' place, and the same square is the outputs' squared error. Only a sample of each gradient's
rows is kept.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fewbits.algorithms.feedback import HessianFactor
from fewbits.execution.batches import kept_positions, main_output, merged, run, text_config
from fewbits.execution.capture import input_rows
from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import Call
from fewbits.execution.run_context import RunContext, Tensors
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.modules.stand_ins import replaced_forward, standing_in
from fewbits.quantization.statistics import hessian, require_finite

_ROWS = 64  # of each weight, for each batch
_BATCH_TOKENS = 2048
_MOST_LOGITS = 1 << 27


class Sample(NamedTuple):
    """The loss that errors d in a weight cause is about the sum of (gradient · d[rows])²."""

    rows: torch.Tensor
    gradient: torch.Tensor


class _Tap(torch.autograd.Function):
    """Hands over a weight's gradient, without the graph holding on to the weight."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, weight: torch.Tensor, use: Any) -> torch.Tensor:
        ctx.use = use
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.use(gradient)
        return torch.zeros(()), None, None


def measure_sensitivity(
    original: FloatModel,
    batches: list[object],
    tokens: int,
    with_feedback: bool,
    run_context: RunContext,
) -> dict[str, Sample]:
    """From about `tokens` of the batches. A weight that they do not reach is left out.

    with_feedback: d is each column's own rounding error under GPTQ, not the change it leads to.
    """
    vocabulary = getattr(text_config(original.model), "vocab_size", None) or 1
    chosen = merged(batches, min(_BATCH_TOKENS, _MOST_LOGITS // vocabulary), tokens)

    def measure() -> Tensors:
        mine, results = run_context.ranks.share([*enumerate(chosen)]), []
        ticks = iter(run_context.track([*range(len(mine) * len(original.blocks))], "Weighing"))
        for seed, batch in mine:
            results.append(_Probe(original, seed, with_feedback, ticks).run(batch))
        for _ in ticks:
            pass
        results = run_context.ranks.join(results)
        total, found = sum(size for size, _ in results), {}
        for name in dict.fromkeys(name for _, samples in results for name in samples):
            each = [sample for _, samples in results for sample in samples.get(name, ())]
            found[f"{name}.rows"] = torch.cat([sample.rows for sample in each])
            found[name] = torch.cat([sample.gradient for sample in each]) / total**0.5
        return found

    found = run_context.once(f"sensitivity-{tokens}-{with_feedback}", measure)
    names = (ref.name for ref in original.parameter_refs if ref.name in found)
    return {name: Sample(found[f"{name}.rows"], found[name]) for name in names}


class _Probe:
    """One batch's pass. Each block is run again on the way back, so only one is held at a time."""

    def __init__(
        self, original: FloatModel, seed: int, with_feedback: bool, ticks: Iterator[object]
    ) -> None:
        self._original, self._with_feedback, self._ticks = original, with_feedback, ticks
        self._generator = torch.Generator().manual_seed(seed)
        self._anchor = torch.zeros((), requires_grad=True)
        self._samples: dict[str, list[Sample]] = {}
        self._inputs: dict[str, torch.Tensor] = {}
        self._last: tuple[torch.Tensor, HessianFactor | None] | None = None
        self._is_going_back = False

    def run(self, batch: object) -> tuple[float, dict[str, list[Sample]]]:
        """What the squares are to be divided by, and the samples."""
        original = self._original
        chosen = [ref for ref in original.parameter_refs if ref.role]
        with ExitStack() as stack:
            stack.enter_context(original.running())
            stack.enter_context(one_expert_at_a_time(original.model))
            stack.enter_context(standing_in(chosen, self._tapped))
            stack.enter_context(torch.enable_grad())
            for index, block in enumerate(original.blocks):
                again = partial(checkpoint, partial(self._block, index, block.forward))
                options = {"use_reentrant": False, "early_stop": False}
                stack.enter_context(replaced_forward(block, partial(again, **options)))
            for ref in chosen if self._with_feedback else ():
                for place in ref.places:
                    if ref.kind == "matrix" and not isinstance(place.module, nn.Embedding):
                        hook = partial(self._note_inputs, ref, place)
                        stack.enter_context(
                            place.module.register_forward_pre_hook(hook, with_kwargs=True)
                        )
            values, are_logits = main_output(run(original.model, batch))
            direction, size = self._direction(values.detach(), are_logits, batch)
            self._is_going_back = True
            if values.requires_grad:
                torch.autograd.grad(values, self._anchor, direction, allow_unused=True)
        return size, self._samples

    def _block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_going_back:
            next(self._ticks, None)
        self._original.hold(index)
        return forward(*args, **kwargs)

    def _direction(
        self, values: torch.Tensor, are_logits: bool, batch: object
    ) -> tuple[torch.Tensor, float]:
        kept = kept_positions(values, batch)
        if not are_logits:
            signs = torch.randint(2, values.shape, generator=self._generator) * 2.0 - 1
            is_kept = kept[..., None]
            return signs.to(values) * is_kept, float((values * is_kept).square().sum()) or 1.0
        chances = values.softmax(-1)
        for rows in chances.view(-1, chances.shape[-1]).split(64):
            draw = torch.rand(len(rows), 1, generator=self._generator).to(rows)
            labels = torch.searchsorted(rows.cumsum(1), draw).clamp(max=rows.shape[1] - 1)
            rows.scatter_add_(1, labels, -torch.ones_like(draw))
        return chances.mul_(kept[..., None]), 2.0 * int(kept.sum())

    def _note_inputs(self, ref: ParameterRef, place: Place, _: object, *call: Any) -> None:
        if self._is_going_back or self._original.block_of(ref) is None:
            (self._inputs[place.name],) = input_rows(ref, place, Call(*call))

    def _tapped(self, ref: ParameterRef, place: Place, weight: torch.Tensor) -> torch.Tensor:
        use = partial(self._sample, ref, place)
        return _Tap.apply(self._anchor, weight.detach(), use)  # type: ignore[no-any-return, no-untyped-call]

    def _sample(self, ref: ParameterRef, place: Place, gradient: torch.Tensor) -> None:
        gradient = ref.as_matrix(gradient).flatten(0, -2).float()
        energy = gradient.norm(dim=1).cpu().double().square()
        require_finite(energy, ref.name)
        inputs = self._inputs.pop(place.name, None)
        if not energy.any():
            return
        # Rows are taken at even steps along their summed energy, and weighted to make up for that.
        shares = energy / energy.sum()
        steps = (torch.arange(_ROWS) + torch.rand((), generator=self._generator)) / _ROWS
        drawn = torch.searchsorted(shares.cumsum(0), steps.double()).clamp(max=len(shares) - 1)
        rows, counts = drawn.unique(return_counts=True)
        weights = (counts / (_ROWS * shares[rows])).nan_to_num(0, 0).sqrt()
        chosen = gradient[rows.to(gradient.device)] * weights[:, None].to(gradient)
        if inputs is not None and (hessian_factor := self._hessian_factor(inputs)):
            chosen = hessian_factor.by_rounding_error(chosen)
        self._samples.setdefault(ref.name, []).append(Sample(rows, chosen.cpu().bfloat16()))

    def _hessian_factor(self, inputs: torch.Tensor) -> HessianFactor | None:
        known = self._last
        if not known or (known[0].data_ptr(), known[0].shape) != (inputs.data_ptr(), inputs.shape):
            known = self._last = inputs, HessianFactor.of(*hessian([inputs], inputs, Ranks()))
        return known[1]
