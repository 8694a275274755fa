"""How much each weight matters to the model's outputs, from one backward pass.

If labels are drawn from the model's own predictions, the squared gradient of their cross-entropy
estimates the Fisher information: a small change d to the weights adds half the expected value of
(gradient · d)² to the KL. For outputs that are not logits, random signs are backpropagated instead,
and the same square estimates the outputs' squared error. Only a sample of each gradient's rows is
kept, since all of them would be as large as the model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from fewbits.algorithms.hessians import HessianFactor
from fewbits.algorithms.int8_products import with_int8_linears
from fewbits.algorithms.row_feedback import RowFeedback, output_hessian
from fewbits.algorithms.trellis_feedback import rotation_gains
from fewbits.execution.batches import (
    is_causal,
    main_output,
    recording_gradients,
    run,
    subsample,
    text_config,
)
from fewbits.execution.capture import before_each_call, input_rows
from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import Call
from fewbits.execution.multimodal import by_kind, compared_positions, has_images
from fewbits.execution.run_context import Tensors
from fewbits.kernels.base.memory import release_free_memory
from fewbits.modules.experts import one_expert_at_a_time, with_one_gradient
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.modules.replacements import replaced_forward, replacing_weights
from fewbits.quantization.statistics import Calibration, accumulate_hessian, require_finite

SENSITIVITY_IMAGES = 6  # The backward pass is costly, so it takes no more of them.
_HESSIAN_SAMPLES = 1024  # for the Hessian of a layer's outputs, from each batch
# The gradient rows kept of each weight, for each batch. Every candidate format is tried on them.
_SAMPLED_ROWS = 64
# A batch's few tokens show little of a wider Hessian, so only its diagonal blocks are factored.
_FACTORED_COLUMNS = 2048
# A batch has at most this many tokens, and this many logits, which take 512 MB in float32.
_BATCH_TOKENS = 2048
_MOST_LOGITS = 1 << 27
_LABELS_AT_ONCE = 64  # This bounds the cumulative sums over the vocabulary that drawing takes.


class Sample(NamedTuple):
    """Some rows of a weight's gradient, weighted so that they stand for all of its rows.

    An error d in the weight adds about the sum over i of (gradient[i] · d[rows[i]])² to the loss.
    If the columns are rotated, feedback cancels more, so term i is multiplied by `if_rotated[i]`.
    """

    rows: torch.Tensor
    gradient: torch.Tensor
    if_rotated: torch.Tensor


class _ObserveGradient(torch.autograd.Function):
    """Returns a weight unchanged, and passes its gradient to a callback in the backward pass.

    The only leaf is `anchor`, a scalar that all weights share. The graph therefore keeps no weight
    alive, which a streamed model relies on, and no gradient is accumulated.
    """

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, weight: torch.Tensor, observe: Any) -> torch.Tensor:
        ctx.observe = observe
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.observe(gradient)
        return torch.zeros(()), None, None


class Sensitivity(NamedTuple):
    """What the backward pass found, by weight name. A weight that it did not reach is left out."""

    samples: dict[str, Sample]
    row_feedback: dict[str, RowFeedback]  # for the weights that gain from it
    token_shares: Tensors  # for tables: each row's share of the sum of the gradient's row norms


def measure_sensitivity(calibration: Calibration, with_feedback: bool) -> Sensitivity:
    """Runs a backward pass over some of the calibration batches, unless that has been done.

    With `with_feedback`, the gradients are with respect to GPTQ's rounding errors, and so allow for
    the error that feedback cancels.
    """
    original, step = calibration.original, f"gradients-{with_feedback}"
    if step not in calibration.results:
        measure = partial(_measure, calibration, with_feedback)
        calibration.results[step] = calibration.run_context.run_step(step, measure)
    tensors, found = calibration.results[step], Sensitivity({}, {}, {})
    for name in (ref.name for ref in original.parameter_refs if f"{ref.name}.rows" in tensors):
        found.samples[name] = Sample(*(tensors[f"{name}.{key}"] for key in Sample._fields))
        if (norms := tensors.get(f"{name}.norms")) is not None:
            found.token_shares[name] = norms / norms.sum()
        if (gain := tensors.get(f"{name}.gain")) is not None:
            plan = (tensors[f"{name}.{key}"].to(original.device) for key in ("order", "shares"))
            found.row_feedback[name] = RowFeedback(next(plan), next(plan), float(gain))
    return found


def tokens_in_a_batch(model: Any) -> int:
    """Returns the most tokens that the backward pass takes at once."""
    vocabulary: int = getattr(text_config(model), "vocab_size", None) or 1
    return min(_BATCH_TOKENS, _MOST_LOGITS // vocabulary)


def _measure(calibration: Calibration, with_feedback: bool) -> Tensors:
    original, run_context = calibration.original, calibration.run_context
    text, images = by_kind(calibration.batches)
    chosen = subsample(text, calibration.effort.weighed_tokens, tokens_in_a_batch(original.model))
    chosen += images[:: 1 + (len(images) - 1) // SENSITIVITY_IMAGES or 1]
    shard = run_context.ranks.shard([*enumerate(chosen)])
    progress = iter(run_context.track([*range(len(shard) * len(original.blocks))], "Weighing"))
    results = [
        _GradientSampler(original, seed, with_feedback, progress).run(batch)
        for seed, batch in shard
    ]
    for _ in progress:  # This completes the progress bar.
        pass
    normalizers, samples, by_batch, norms = zip(*run_context.ranks.unshard(results), strict=True)
    # The loss is the mean of that on text and that on images, however few tokens the replies have.
    kinds, totals, tensors = [*map(has_images, chosen)], defaultdict[bool, float](float), {}
    for kind, normalizer in zip(kinds, normalizers, strict=True):
        totals[kind] += normalizer
    divisors = [(len(totals) * totals[kind]) ** 0.5 for kind in kinds]
    for ref in original.parameter_refs:
        name = ref.name
        each = [
            x._replace(gradient=x.gradient / divisor)
            for found, divisor in zip(samples, divisors, strict=True)
            for x in found.get(name, ())
        ]
        if not each:
            continue
        for key, parts in zip(Sample._fields, zip(*each, strict=True), strict=True):
            tensors[f"{name}.{key}"] = torch.cat(parts)
        if ref in original.tables:
            tensors[f"{name}.norms"] = torch.stack([x[name] for x in norms if name in x]).sum(0)
        hessians = [found[name] for found in by_batch if name in found]
        weight = ref.as_matrix(original.weight(ref)) if hessians else None
        if weight is not None and (plan := RowFeedback.of(torch.stack(hessians).sum(0), weight)):
            tensors[f"{name}.if_rotated"] *= plan.gain
            tensors[f"{name}.order"], tensors[f"{name}.shares"] = plan.rows, plan.shares
            tensors[f"{name}.gain"] = torch.tensor(plan.gain)
    return tensors


class _GradientSampler:
    """Runs one batch forward and backward, and samples the rows of each weight's gradient.

    Blocks use activation checkpointing, so only one block's weights and activations are in memory.
    """

    def __init__(
        self, original: FloatModel, seed: int, with_feedback: bool, progress: Iterator[object]
    ) -> None:
        self._original, self._with_feedback, self._progress = original, with_feedback, progress
        self._generator = torch.Generator().manual_seed(seed)
        self._anchor = torch.zeros((), requires_grad=True)
        self._samples: dict[str, list[Sample]] = {}
        self._hessians: Tensors = {}
        self._norms: Tensors = {}
        self._inputs: dict[str, torch.Tensor] = {}  # by place, until its gradient arrives
        self._cached_factors: tuple[torch.Tensor, list[HessianFactor]] | None = None
        self._in_backward = False

    def run(self, batch: object) -> tuple[float, dict[str, list[Sample]], Tensors, Tensors]:
        """Returns the squares' normalizer, samples, outputs' Hessians and tables' row norms."""
        original = self._original
        weights = [ref for ref in original.parameter_refs if ref.role]
        with ExitStack() as stack:
            stack.enter_context(original.running())
            stack.enter_context(one_expert_at_a_time(original.model))
            stack.enter_context(replacing_weights(weights, self._observed))
            stack.enter_context(recording_gradients())
            for index, block in enumerate(original.blocks):
                forward = partial(self._run_block, index, block.forward)
                checkpointed = partial(checkpoint, forward, use_reentrant=False, early_stop=False)
                stack.enter_context(replaced_forward(block, checkpointed))
            for ref in (ref for ref in weights if self._with_feedback and ref.kind == "matrix"):
                for place in ref.places:
                    if not isinstance(place.module, nn.Embedding):
                        stack.enter_context(before_each_call(ref, place, self._save_inputs))
            values, are_logits = main_output(with_int8_linears(run, original.model, batch))
            gradient, normalizer = self._output_gradient(values.detach(), are_logits, batch)
            self._in_backward = True
            if values.requires_grad:
                edge = get_gradient_edge(values)
                del values  # The logits are the largest tensor, and the backward pass needs none.
                torch.autograd.grad([edge], self._anchor, [gradient], allow_unused=True)
        return normalizer, self._samples, self._hessians, self._norms

    def _run_block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:
            next(self._progress, None)
        self._original.load_block(index)
        release_free_memory()  # Each block's kept input would otherwise pin the space around it.
        return with_int8_linears(forward, *args, **kwargs)

    def _output_gradient(
        self, values: torch.Tensor, are_logits: bool, batch: object
    ) -> tuple[torch.Tensor, float]:
        """Returns the random gradient to backpropagate from the outputs, and its normalizer.

        For logits, it is the gradient of the cross-entropy with labels drawn from them, and the
        normalizer gives the mean KL. Otherwise it is random signs, and the normalizer gives the
        relative squared error.
        """
        mask = compared_positions(self._original.model, values, batch)[..., None]
        if not are_logits:
            signs = torch.randint(2, values.shape, generator=self._generator) * 2.0 - 1
            return signs.to(values) * mask, float((values * mask).square().sum()) or 1.0
        if is_causal(self._original.model) and values.ndim == 3 and values.shape[1] > 1:
            # The first token's logits can be so sensitive that they would drown all the others.
            mask = mask.clone()
            mask[:, 0] = False
        probabilities = values.softmax(-1)
        for rows in probabilities.view(-1, probabilities.shape[-1]).split(_LABELS_AT_ONCE):
            draw = torch.rand(len(rows), 1, generator=self._generator).to(rows)
            labels = torch.searchsorted(rows.cumsum(1), draw).clamp(max=rows.shape[1] - 1)
            rows.scatter_add_(1, labels, -torch.ones_like(draw))
        return probabilities.mul_(mask), 2.0 * int(mask.sum())

    def _save_inputs(self, ref: ParameterRef, place: Place, call: Call) -> None:
        """Saves a layer's inputs for its Hessian: within a block, only once that is recomputed."""
        if self._in_backward or self._original.block_of(ref) is None:
            (self._inputs[place.name],) = input_rows(ref, place, call)

    def _observed(self, ref: ParameterRef, place: Place, weight: torch.Tensor) -> torch.Tensor:
        observe = partial(self._sample_rows, ref, place)
        observed: torch.Tensor = _ObserveGradient.apply(self._anchor, weight.detach(), observe)  # type: ignore[no-untyped-call]
        return with_one_gradient(observed) if ref.kind == "experts" else observed

    def _sample_rows(self, ref: ParameterRef, place: Place, gradient: torch.Tensor) -> None:
        gradient = ref.as_matrix(gradient).flatten(0, -2).float()
        squared_norms = gradient.norm(dim=1).cpu().double().square()
        require_finite(squared_norms, ref.name)
        inputs = self._inputs.pop(place.name, None)
        if not squared_norms.any():
            return
        if ref in self._original.tables:
            self._norms[ref.name] = self._norms.get(ref.name, 0) + squared_norms.sqrt().float()
        # Systematic sampling draws rows in proportion to their squared norms. Each is then
        # weighted by the inverse of its expected count, which keeps the estimate unbiased.
        shares = squared_norms / squared_norms.sum()
        offset = torch.rand((), generator=self._generator)
        points = (torch.arange(_SAMPLED_ROWS) + offset) / _SAMPLED_ROWS
        drawn = torch.searchsorted(shares.cumsum(0), points.double()).clamp(max=len(shares) - 1)
        rows, counts = drawn.unique(return_counts=True)
        weights = (counts / (_SAMPLED_ROWS * shares[rows])).nan_to_num(0, 0).sqrt()
        sampled = gradient[rows.to(gradient.device)] * weights[:, None].to(gradient)
        if_rotated = torch.ones(len(rows))
        if inputs is not None and (factors := self._hessian_factors(inputs)):
            weight = ref.as_matrix(self._original.weight(ref))
            pairs = zip(factors, sampled.tensor_split(len(factors), 1), strict=True)
            sampled = torch.cat([each.rounding_error_gradient(part) for each, part in pairs], 1)
            if_rotated = rotation_gains(weight, torch.cat([x.pivots for x in factors]), sampled)
            # A layer that widens its input is no part of attention, and gains nothing.
            if ref.role == "weights" and len(gradient) <= 2 * gradient.shape[1]:
                hessian = output_hessian(factors[0].whitened(gradient, _HESSIAN_SAMPLES))
                self._hessians |= {} if hessian is None else {ref.name: hessian.cpu()}
        sample = Sample(rows, sampled.cpu().bfloat16(), if_rotated.cpu())
        self._samples.setdefault(ref.name, []).append(sample)

    def _hessian_factors(self, inputs: torch.Tensor) -> list[HessianFactor]:
        """Returns a factor for each range of columns, or none if a range has only zeros."""
        if self._cached_factors:  # The last layer may have had the same inputs.
            last, factors = self._cached_factors
            if last.data_ptr() == inputs.data_ptr() and last.shape == inputs.shape:
                return factors
        parts = inputs.tensor_split(-(-inputs.shape[1] // _FACTORED_COLUMNS), 1)
        found = [HessianFactor.of(*accumulate_hessian([x], x, Ranks())) for x in parts]
        self._cached_factors = inputs, [*filter(None, found)] if all(found) else []
        return self._cached_factors[1]
