"""Measuring what a model lost."""

import copy
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits.errors import InputError
from fewbits.evaluation.report import Report
from fewbits.evaluation.teacher_outputs import Reference
from fewbits.execution.batches import (
    as_batches,
    check_inputs,
    inference,
    kept_positions,
    main_output,
    run,
    token_ids,
)
from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext, Track, digest, untracked
from fewbits.modules.parameters import parameter_refs
from fewbits.tensors.core.tensor import Tensor

_POSITIONS_AT_ONCE = 32  # keeps the softmax over a large vocabulary in the cache
_ROWS_AT_ONCE = 4096


class Scores(NamedTuple):
    """Float64, with an entry for each position. Outputs that are not logits have the first two."""

    error: torch.Tensor  # squared
    size: torch.Tensor  # of the reference's output, squared
    kl: torch.Tensor
    choice: torch.Tensor
    chance: torch.Tensor  # of that choice
    reference_choice: torch.Tensor
    reference_chance: torch.Tensor
    loss: torch.Tensor  # at the next token; NaN where there is none
    reference_loss: torch.Tensor

    def report(self) -> Report:
        count, error = len(self.error), _relative(self.error.sum(), self.size.sum())
        if self.kl.isnan().any():
            return Report(tokens=count, output_error=error)

        def perplexity(losses: torch.Tensor) -> float | None:
            return None if losses.isnan().all() else float(losses.nanmean().exp())

        return Report(
            kl=max(0.0, float(self.kl.mean())),
            kl_standard_error=float(self.kl.std() / math.sqrt(count)) if count > 1 else math.inf,
            top1=float((self.choice == self.reference_choice).double().mean()),
            perplexity=perplexity(self.loss),
            reference_perplexity=perplexity(self.reference_loss),
            tokens=count,
            output_error=error,
        )


def evaluate(
    model: nn.Module,
    reference: nn.Module,
    inputs: object = None,
    *,
    context: int = 512,
    track: Track = untracked,
    distributed: bool = True,
) -> Report:
    """Compares the outputs of `model`, through its own kernels, with a float32 `reference`'s.

    Keys and values pass through the model's KV cache, so its loss counts too.

    inputs: one sequence of token ids, which is cut into windows of `context`; a matrix with a
        window in each row; a mapping such as a tokenizer returns, whose padding is left out;
        floats, for a model that takes them; or a list of any of these. None compares the weights.
    distributed: where torch.distributed is set up, all ranks make this call and share the inputs.
    """
    if context < 1:
        raise InputError(f"context must be at least 1, not {context}")
    if inputs is None:
        return weight_report(model, FloatModel(reference))
    batches = as_batches(inputs, context)
    check_inputs(reference, batches)
    run_context = RunContext(track, Ranks.current() if distributed else Ranks())
    run_context.ranks.require_same(lambda: digest(*batches), "inputs")
    return (
        LossEvaluator(FloatModel(_in_float32(reference)), batches, run_context)
        .score(model)
        .report()
    )


class LossEvaluator:
    """Scores models against one original. A `folder` saves running that anew for each."""

    def __init__(
        self,
        original: FloatModel,
        batches: list[object],
        run_context: RunContext,
        folder: Path | None = None,
    ) -> None:
        self._worker = run_context
        self._reference = Reference(original, run_context.ranks.share(batches), folder)

    def score(self, model: nn.Module) -> Scores:
        settings = getattr(getattr(model, "config", None), "quantization_config", None)
        has_cache = getattr(settings, "recipe", {}).get("kv_cache", "none") != "none"
        options, scores = {"use_cache": True} if has_cache else {}, []
        config = getattr(model, "config", None)
        is_next_token = config is None or (
            getattr(model, "can_generate", bool)() and not config.is_encoder_decoder
        )
        expected = iter(self._reference)
        for batch in self._worker.track(self._reference.batches, "Evaluating"):
            wanted = next(expected)
            with inference(model):
                scores.append(_score(run(model, batch, **options), wanted, batch, is_next_token))
            del wanted
        scores = self._worker.ranks.join(scores)
        if not sum(score.shape[1] for score in scores):
            raise InputError("there are no inputs to evaluate on")
        return Scores(*torch.cat(scores, 1))


def weight_errors(model: nn.Module, original: FloatModel) -> dict[str, tuple[float, float]]:
    """For each packed weight, its squared error and the original's squared size."""
    weights = {ref.name: ref.parameter.detach() for ref in parameter_refs(model)}
    errors = {}
    for ref in original.parameter_refs:
        if isinstance(weight := weights.pop(ref.name, None), Tensor):
            exact = original.weight(ref)
            if weight.shape != exact.shape:
                raise InputError(f"{ref.name} has another shape in the reference")
            pieces = zip(*(torch.split(w, _ROWS_AT_ONCE) for w in (weight, exact)), strict=True)
            error = sum(
                float((_plain(a) - _plain(b).to(a.device)).square().sum()) for a, b in pieces
            )
            errors[ref.name] = error, float(_plain(exact).norm()) ** 2
    if weights:
        raise InputError(f"the reference has no {next(iter(weights))}; is it the same model?")
    return errors


def weight_report(model: nn.Module, original: FloatModel) -> Report:
    errors = weight_errors(model, original).values()
    return Report(weight_error=_relative(*(sum(e[i] for e in errors) for i in (0, 1))))


def _plain(values: torch.Tensor) -> torch.Tensor:
    return (values.dequantize() if isinstance(values, Tensor) else values).float()


def _relative(error: Any, size: Any) -> float:
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def _in_float32(model: nn.Module) -> nn.Module:
    narrow = torch.float16, torch.bfloat16
    if all(isinstance(p, Tensor) or p.dtype not in narrow for p in model.parameters()):
        return model
    return copy.deepcopy(model).to(torch.float32)


def _score(output: Any, wanted: Any, batch: object, is_next_token: bool) -> torch.Tensor:
    """The fields of `Scores`, stacked."""
    (values, are_logits), (reference, _) = main_output(output), main_output(wanted)
    if values.shape != reference.shape:
        raise InputError(
            f"the models' outputs have shapes {list(values.shape)} and {list(reference.shape)}"
        )
    kept, ids = kept_positions(values, batch), token_ids(batch)
    labels = torch.full_like(kept, -1, dtype=torch.long)
    if (
        is_next_token
        and ids is not None
        and ids.shape == kept.shape
        and ids.max() < values.shape[-1]
    ):
        labels[..., :-1] = ids[..., 1:].to(kept.device).where(kept[..., 1:], -1)

    columns = [torch.empty(len(Scores._fields), 0, dtype=torch.float64)]
    flat = [each.reshape(kept.numel(), -1).to(values.device) for each in (values, reference)]
    step = _POSITIONS_AT_ONCE if flat[0].shape[1] > 1024 else _ROWS_AT_ONCE
    for positions in kept.flatten().nonzero()[:, 0].split(step):
        ours, theirs = (each[positions].float() for each in flat)
        if are_logits and theirs.min() == -math.inf:  # choices that are ruled out
            is_out = theirs == -math.inf
            rows = [(ours - theirs).masked_fill(is_out, 0), theirs.masked_fill(is_out, 0)]
        else:
            rows = [ours - theirs, theirs]
        rows = [row.norm(dim=1).cpu().double().square() for row in rows]
        if not rows[0].isfinite().all():
            culprit = "model" if rows[1].isfinite().all() else "reference"
            raise InputError(f"the {culprit} gives outputs that are not finite")
        if are_logits:
            rows += _compare_logits(ours, theirs, labels.flatten()[positions])
        rows += [torch.full_like(rows[0], math.nan)] * (len(Scores._fields) - len(rows))
        columns.append(torch.stack([row.cpu().double() for row in rows]))
    return torch.cat(columns, 1)


def _compare_logits(
    ours: torch.Tensor, theirs: torch.Tensor, labels: torch.Tensor
) -> list[torch.Tensor]:
    q, p = ours.log_softmax(-1), theirs.log_softmax(-1)
    rows = [(p.exp() * (p - q).masked_fill_(p == -math.inf, 0)).sum(-1)]
    for each in q, p:
        choice = each.argmax(-1)
        rows += choice, each.gather(1, choice[:, None])[:, 0].exp()
    losses = (-each.gather(1, labels.clamp(min=0)[:, None])[:, 0] for each in (q, p))
    return [*rows, *(loss.masked_fill(labels < 0, math.nan) for loss in losses)]
