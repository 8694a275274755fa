"""Distillation: tuning scales, levels, norms and biases to match the original's outputs.

The codes stay as they are. Held-out batches are scored through the real kernels before the first
step and several times later. The best of those states is kept, and only if it is clearly better
than the first. The steps multiply in int8, which only adds a little noise to their gradients.
"""

import math
import random
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import torch
from torch.utils.checkpoint import checkpoint

from fewbits.algorithms.descent import Descent
from fewbits.algorithms.int8_products import Int8Linears, with_int8_linears
from fewbits.errors import InputError
from fewbits.evaluation.loss import LossEvaluator
from fewbits.evaluation.teacher_outputs import TeacherOutputs
from fewbits.execution.batches import (
    chunks,
    inference,
    joined,
    main_output,
    recording_gradients,
    run,
)
from fewbits.execution.float_model import FloatModel
from fewbits.execution.multimodal import compared_positions
from fewbits.execution.run_context import RunContext, Tensors
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.replacements import replaced_forward, replacing_weights
from fewbits.quantization.tunable import Levels, SeparableScales, step_tokens, tunable

_HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS = 8, 4096  # one batch in eight, up to so many tokens
_CHECKS, _MOST_SETBACKS = 4, 2  # Tuning stops once so many checks in a row have gained nothing.
# Adam's own noise must stay under the rounding's, so the learning rate is in proportion to that.
# The factor is empirical: three times as much gains nothing.
_RATE_PER_NOISE = 1.7e-3
_POSITIONS_AT_ONCE = 32  # This keeps the softmax of a large vocabulary in the cache.


@dataclass(frozen=True)
class DistillationData:
    """The batches to tune on, and those to stop on. Rounding must not have seen the latter."""

    training: list[object]
    held_out: list[object]

    @classmethod
    def of(cls, batches: list[object]) -> Self:
        if len(batches) < 2:
            raise InputError(
                "distillation holds some of the calibration data out, and so needs at least two "
                "windows or batches of it; give more"
            )
        shuffled = random.Random(0).sample(batches, len(batches))
        held_out = chunks(shuffled[: -(-len(batches) // _HELD_OUT_SHARE)], _MOST_HELD_OUT_TOKENS)[0]
        return cls(shuffled[len(held_out) :], held_out)


class Distilled(NamedTuple):
    """The loss on the held-out batches: the KL, or the relative error of other outputs."""

    before: float
    after: float


class _HeldOut(NamedTuple):
    loss: float
    noise: float  # a measure of the loss that grows in proportion to the rounding errors
    by_position: torch.Tensor

    def is_clearly_under(self, other: Self) -> bool:
        """Tells whether the gain over `other` is more than twice its standard error."""
        gains = other.by_position - self.by_position
        return len(gains) > 1 and bool(gains.mean() > 2 * gains.std() / len(gains) ** 0.5)


def distill(
    student: Any, original: FloatModel, data: DistillationData, run_context: RunContext
) -> Distilled:
    """Tunes `student` in place. Only the first rank does the work, and all get its result."""
    tuner, alone = _Tuner(FloatModel(student), original), RunContext(run_context.track)
    work = partial(run_context.ranks.run_on_first, partial(tuner.tune, data, alone))
    best = run_context.keyed_by(*data.training, *data.held_out).run_step("distillation", work)
    tuner.restore(best)
    return Distilled(*best["losses"].tolist())


class _Tuner:
    def __init__(self, student: FloatModel, original: FloatModel) -> None:
        self._student, self._original = student, original
        levels: Levels = {}
        found = {ref: tunable(ref, levels) for ref in student.parameter_refs}
        self._tunables = {ref: each for ref, each in found.items() if each}
        self._variables = {
            f"{ref.name}.{index}": variable
            for ref, each in self._tunables.items()
            for index, variable in enumerate(each.variables)
        }
        self._distinct = [*dict.fromkeys(self._variables.values())]  # Weights share their levels.

    def tune(self, data: DistillationData, run_context: RunContext) -> Tensors:
        """Returns the variables that do best on the held-out batches, and "losses"."""
        with TemporaryDirectory(prefix="fewbits-") as folder:
            evaluator = LossEvaluator(self._original, data.held_out, RunContext(), Path(folder))
            start = least = last = self._held_out(evaluator)
            best, setbacks = {}, 0
            can_gain = self._variables and start.loss
            batches = joined(data.training, step_tokens(self._original)) if can_gain else []
            for _ in self._steps(batches, _RATE_PER_NOISE * start.noise, run_context):
                now = self._held_out(evaluator)
                if now.loss < least.loss and now.is_clearly_under(start):
                    least, best = now, {k: v.detach().clone() for k, v in self._variables.items()}
                setbacks, last = (0 if now.loss < last.loss else setbacks + 1), now
                if setbacks == _MOST_SETBACKS:
                    break
        return best | {"losses": torch.tensor([start.loss, least.loss], dtype=torch.float64)}

    def restore(self, state: Tensors) -> None:
        """Gives the student the values of `state`. A variable that it lacks is zero."""
        with torch.no_grad():
            for name, variable in self._variables.items():
                variable.copy_(state[name]) if name in state else variable.zero_()
        self._store()

    def _store(self) -> None:
        for ref, each in self._tunables.items():
            ref.set(each.stored(), ref.parameter.requires_grad)

    def _held_out(self, evaluator: LossEvaluator) -> _HeldOut:
        self._store()
        scores = evaluator.score(self._student.model)
        report = scores.report()
        if report.kl is not None:
            kl = max(0.0, float(scores.kl.mean()))  # over text and images together
            return _HeldOut(kl, kl**0.5, scores.kl)
        return _HeldOut(report.output_error or 0.0, report.output_error or 0.0, scores.error)

    def _steps(self, batches: list[object], rate: float, run_context: RunContext) -> Iterator[None]:
        """Takes one of Adam's steps on each batch, and yields whenever a check is due."""
        if not (count := len(batches)):
            return
        outputs = iter(TeacherOutputs(self._original, batches, None))
        failure = "distillation met gradients that are not finite; try float32 activations"
        descent = Descent({rate: self._distinct}, count, 1e-12, failure)
        checks = {math.ceil(count * (i + 1) / _CHECKS) for i in range(_CHECKS)}
        for step, batch in enumerate(run_context.track(batches, "Distilling")):
            # A streamed original takes many batches through each block.
            with Int8Linears(keeps_weights=self._original.is_streamed):
                expected = main_output(next(outputs))[0]
            self._backward(batch, expected)
            descent.step()
            if step + 1 in checks:
                yield

    def _backward(self, batch: object, expected: torch.Tensor) -> None:
        model = self._student.model

        def differentiable(ref: ParameterRef, *_: object) -> torch.Tensor:
            return self._tunables[ref].differentiable()

        with ExitStack() as stack:
            stack.enter_context(inference(model))
            stack.enter_context(recording_gradients())
            stack.enter_context(one_expert_at_a_time(model))
            stack.enter_context(replacing_weights(self._tunables, differentiable))
            for ref, each in self._tunables.items():
                if isinstance(each, SeparableScales):
                    for module in {place.module for place in ref.places}:
                        forward = partial(each.forward, module, module.forward)
                        stack.enter_context(replaced_forward(module, forward))
            # With checkpoints, only one block's decoded weights and activations are in memory.
            for block in self._student.blocks if self._original.is_streamed else ():
                own = partial(with_int8_linears, block.forward)
                forward = partial(checkpoint, own, use_reentrant=False, early_stop=False)
                stack.enter_context(replaced_forward(block, forward))
            values, are_logits = main_output(with_int8_linears(run, model, batch))
            if values.requires_grad:
                gradient = _loss_gradient(values.detach(), expected, are_logits)
                gradient *= compared_positions(model, values, batch)[..., None]
                values.backward(gradient, inputs=self._distinct)


def _loss_gradient(values: torch.Tensor, expected: torch.Tensor, are_logits: bool) -> torch.Tensor:
    """Returns the gradient of the summed KL, or of half the squared error of other outputs."""
    gradient = torch.empty_like(values, memory_format=torch.contiguous_format)
    flat = (
        x.reshape(-1, values.shape[-1]).split(_POSITIONS_AT_ONCE)
        for x in (gradient, values, expected)
    )
    for out, ours, theirs in zip(*flat, strict=True):
        ours, theirs = ours.float(), theirs.to(values.device).float()
        out.copy_(ours.softmax(-1) - theirs.softmax(-1) if are_logits else ours - theirs)
    return gradient
