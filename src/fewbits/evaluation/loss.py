"""Measuring a quantized model against the original: KL divergence, perplexity and error."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits.errors import InputError
from fewbits.evaluation.pooling import transformer_of
from fewbits.evaluation.report import Report
from fewbits.evaluation.tasks import Embedding, Ranking, task_of
from fewbits.evaluation.teacher_outputs import TeacherOutputs
from fewbits.execution.batches import (
    as_batches,
    check_inputs,
    inference,
    main_output,
    run,
    token_ids,
)
from fewbits.execution.coverage import WeightRecorder, outermost, unused
from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.multimodal import compared_positions, has_images, image_vectors
from fewbits.execution.run_context import RunContext, Track, digest, untracked
from fewbits.kernels.base.linear_algebra import FasterLinears
from fewbits.modules.parameters import parameter_refs
from fewbits.tensors.core.inputs import as_plain
from fewbits.tensors.core.tensor import Tensor

# Outputs wider than this are scored a few positions at a time, to keep the softmax in the cache.
_WIDE_OUTPUT, _WIDE_POSITIONS_AT_ONCE = 1024, 32
# Other outputs, and weights, are compared this many rows at a time, to bound their float32 copies.
_ROWS_AT_ONCE = 4096
_VECTORS = 9  # the fields of `Scores` that come from comparing a position's outputs


class Scores(NamedTuple):
    """Float64 vectors with an entry for each position that was compared, and other figures.

    If the outputs are not logits, all but `error` and `norm` are NaN.
    """

    error: torch.Tensor  # the squared norm of the difference between the outputs
    norm: torch.Tensor  # the squared norm of the reference's output
    kl: torch.Tensor
    top1: torch.Tensor  # the index of the largest logit
    top1_probability: torch.Tensor
    reference_top1: torch.Tensor
    reference_top1_probability: torch.Tensor
    nll: torch.Tensor  # the next token's negative log-likelihood, or NaN if there is no next token
    reference_nll: torch.Tensor
    has_image: torch.Tensor  # 1 if the position's batch has images, and else 0
    figures: Mapping[str, Any]  # the fields of `Report` that are no averages over positions

    def report(self) -> Report:
        """Returns the averages over the positions. Those of text leave images out, if they can."""
        seen = self.has_image.bool()
        if not seen.any() or self.kl.isnan().any():
            return self._averages(slice(None))
        of_images = self._averages(seen)
        return replace(
            of_images if seen.all() else self._averages(~seen),
            image_kl=of_images.kl,
            image_kl_standard_error=of_images.kl_standard_error,
            image_top1=of_images.top1,
            image_tokens=of_images.tokens,
        )

    def _averages(self, at: torch.Tensor | slice) -> Report:
        kl, error = self.kl[at], _relative_error(self.error[at].sum(), self.norm[at].sum())
        count = len(kl)
        if kl.isnan().any():
            return Report(tokens=count, output_error=error, **self.figures)

        def perplexity(nll: torch.Tensor) -> float | None:
            return None if nll.isnan().all() else float(nll.nanmean().exp())

        return Report(
            kl=max(0.0, float(kl.mean())),
            kl_standard_error=float(kl.std() / math.sqrt(count)) if count > 1 else math.inf,
            top1=float((self.top1 == self.reference_top1)[at].double().mean()),
            perplexity=perplexity(self.nll[at]),
            reference_perplexity=perplexity(self.reference_nll[at]),
            tokens=count,
            output_error=error,
            **self.figures,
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

    Keys and values pass through the model's KV cache, so its loss counts too. An embedder is
    compared by the vectors of its whole pipeline, and a reranker by its scores and their order.
    Inputs with images get figures of their own, which leave out the images' placeholder tokens.

    Args:
        inputs: What both models run on. One sequence of token ids is cut into windows of `context`,
            and a matrix has a window in each row. A tokenizer's or a processor's mapping works too,
            and its padding is left out. So do floats, for a model that takes them, and a list of
            any of these. None compares the weights.
        distributed: If torch.distributed is set up, all ranks make this call and share the inputs.
    """
    if context < 1:
        raise InputError(f"context must be at least 1, not {context}")
    if inputs is None:
        return weight_report(model, FloatModel(reference))
    batches = as_batches(inputs, context)
    check_inputs(reference, batches)
    run_context = RunContext(track, Ranks.current() if distributed else Ranks())
    run_context.ranks.require_same(lambda: digest(*batches), "inputs")
    if isinstance(task := task_of(reference), Embedding):
        reference = transformer_of(reference)
    original = FloatModel(_in_float32(reference))
    return LossEvaluator(original, batches, run_context, None, task).score(model).report()


def gives_probabilities(model: Any) -> bool:
    """Tells whether a softmax of the model's logits means anything, as far as its config says."""
    config = getattr(model, "config", None)
    if not type(model).__name__.endswith("Classification") or config is None:
        return True
    kind = getattr(config, "problem_type", None)
    return kind in (None, "single_label_classification") and getattr(config, "num_labels", 2) > 1


class LossEvaluator:
    """Compares models with one original on the same batches.

    With a `folder`, the original's hidden states are cached there, so its layers run only once.
    """

    def __init__(
        self,
        original: FloatModel,
        batches: list[object],
        run_context: RunContext,
        folder: Path | None = None,
        task: Embedding | Ranking | None = None,
    ) -> None:
        self._original, self._run_context, self._task = original, run_context, task or Ranking()
        shard = run_context.ranks.shard
        self._reference = TeacherOutputs(original, shard(batches), folder)
        self._sentences = TeacherOutputs(original, shard(self._task.sentences), None)
        self._recorder = WeightRecorder(original)

    def score(self, model: Any) -> Scores:
        """Runs `model` on every batch, through its quantized KV cache if it has one."""
        config, own_task = getattr(model, "config", None), self._task
        if isinstance(own_task, Embedding):
            own_task, model = own_task.of(model), transformer_of(model)

        def read(output: Any, expected: Any, batch: object) -> list[tuple[torch.Tensor, ...]]:
            ours, theirs = own_task.read(output, batch), self._task.read(expected, batch)
            return [*zip(ours, theirs, strict=False)]

        is_scored = isinstance(own_task, Embedding) or bool(own_task.encoder.token_ids)
        has_cache = config is not None and _has_narrow_cache(model, is_scored)
        options = {"use_cache": True} if has_cache else {}
        generates = hasattr(model, "can_generate") and model.can_generate()
        predicts_next = config is None or (generates and not config.is_encoder_decoder)
        has_kl = gives_probabilities(model)
        reference_outputs, scores, results = iter(self._reference), [], []
        towers = []  # the squared error and the squared norm of each batch's image vectors
        for batch in self._run_context.track(self._reference.batches, "Evaluating"):
            # A small original keeps torch's own products, and so differs in no bit from a copy.
            with FasterLinears() if self._original.is_streamed else nullcontext(), self._recorder:
                expected = next(reference_outputs)
            with inference(model), image_vectors(model, batch) as vectors:
                output = run(model, batch, **options)
                scores.append(_score(model, output, expected, batch, predicts_next, has_kl))
            for ours, theirs in zip(vectors, self._reference.image_vectors[id(batch)], strict=True):
                towers.append([float(x.square().sum()) for x in (ours - theirs, theirs)])
            results.append(read(output, expected, batch))
            del output, expected  # Logits are large, so free these before the next are computed.
        scores = self._run_context.ranks.unshard(scores)
        if not sum(score.shape[1] for score in scores):
            raise InputError("there are no inputs to evaluate on")
        short = []
        for batch, expected in zip(self._sentences.batches, self._sentences, strict=True):
            with inference(model):
                short.append(read(run(model, batch), expected, batch))
        rows = (chain(*self._run_context.ranks.unshard(each)) for each in (results, short))
        stacked = [tuple(map(torch.stack, zip(*each, strict=True))) for each in rows]
        figures = self._task.figures([*filter(None, stacked)]) if any(stacked) else {}
        if towers := [*chain(*self._run_context.ranks.all_gather(towers))]:
            figures["tower_error"] = _relative_error(*map(sum, zip(*towers, strict=True)))
        return Scores._make([*torch.cat(scores, 1), figures | self._coverage(model)])

    def _coverage(self, model: nn.Module) -> dict[str, Any]:
        """Returns the share of the packed weights that the inputs ran, and where the rest are."""
        packed = {ref.name for ref in parameter_refs(model) if isinstance(ref.parameter, Tensor)}
        refs = [ref for ref in self._original.parameter_refs if ref.name in packed]
        used = set(chain(*self._run_context.ranks.all_gather(self._recorder.used)))
        missed = unused(refs, used)
        unrun, total = (sum(ref.parameter.numel() for ref in each) for each in (missed, refs))
        return {"coverage": 1 - unrun / (total or 1), "unmeasured": tuple(outermost(missed, refs))}


def weight_errors(model: nn.Module, original: FloatModel) -> dict[str, tuple[float, float]]:
    """Returns each packed weight's squared error and its original's squared norm, by name."""
    weights = {ref.name: ref.parameter.detach() for ref in parameter_refs(model)}
    errors = {}
    for ref in original.parameter_refs:
        if isinstance(weight := weights.pop(ref.name, None), Tensor):
            exact = original.weight(ref)
            if weight.shape != exact.shape:
                raise InputError(f"{ref.name} has another shape in the reference")
            pieces = zip(*(torch.split(w, _ROWS_AT_ONCE) for w in (weight, exact)), strict=True)
            deltas = (as_plain(a).float() - as_plain(b).float().to(a.device) for a, b in pieces)
            error = sum(float(delta.square().sum()) for delta in deltas)
            errors[ref.name] = error, float(as_plain(exact).float().norm()) ** 2
    if weights:
        raise InputError(f"the reference has no {next(iter(weights))}; is it the same model?")
    return errors


def weight_report(model: nn.Module, original: FloatModel) -> Report:
    """Returns a report of the packed weights' relative error, which needs no inputs."""
    pairs = weight_errors(model, original).values()
    error, norm = sum(error for error, _ in pairs), sum(norm for _, norm in pairs)
    return Report(weight_error=_relative_error(error, norm))


def _relative_error(squared_error: Any, squared_norm: Any) -> float:
    if not squared_norm:
        return math.inf if squared_error else 0.0
    return math.sqrt(squared_error / squared_norm)


def _in_float32(model: nn.Module) -> nn.Module:
    """Returns `model`, or a float32 copy of it if it has 16-bit float parameters."""
    narrow = torch.float16, torch.bfloat16
    if all(isinstance(p, Tensor) or p.dtype not in narrow for p in model.parameters()):
        return model
    return copy.deepcopy(model).to(torch.float32)


def _has_narrow_cache(model: Any, is_scored: bool) -> bool:
    """An embedder or a reranker is run without a cache, unless its recipe names one."""
    from fewbits.inference.kv_cache import cache_format_of  # which loads transformers
    from fewbits.inference.runners import without_peft

    formats = cache_format_of(without_peft(model))
    return formats is not None and not (is_scored and formats.is_automatic)


def _score(
    model: Any, output: Any, expected: Any, batch: object, predicts_next: bool, has_kl: bool
) -> torch.Tensor:
    """Compares one batch's outputs, and returns the vectors of `Scores` as the rows of a matrix."""
    (values, are_logits), (reference, _) = main_output(output), main_output(expected)
    if values.shape != reference.shape:
        raise InputError(
            f"the models' outputs have shapes {list(values.shape)} and {list(reference.shape)}"
        )
    mask = compared_positions(model, values, batch)
    ids = token_ids(batch) if predicts_next else None
    labels = torch.full_like(mask, -1, dtype=torch.long)  # -1 marks a position with no next token.
    if ids is not None and ids.shape == mask.shape and ids.max() < values.shape[-1]:
        labels[..., :-1] = ids[..., 1:].to(mask.device).where(mask[..., 1:], -1)

    columns = [torch.empty(_VECTORS, 0, dtype=torch.float64)]
    flat = [each.reshape(mask.numel(), -1).to(values.device) for each in (values, reference)]
    step = _WIDE_POSITIONS_AT_ONCE if flat[0].shape[1] > _WIDE_OUTPUT else _ROWS_AT_ONCE
    for positions in mask.flatten().nonzero()[:, 0].split(step):
        ours, theirs = (each[positions].float() for each in flat)
        rows = [ours - theirs, theirs]
        if are_logits and theirs.min() == -math.inf:  # Tokens that are masked out do not count.
            rows = [row.masked_fill(theirs == -math.inf, 0) for row in rows]
        rows = [row.norm(dim=1).cpu().double().square() for row in rows]
        if not rows[0].isfinite().all():
            which = "model" if rows[1].isfinite().all() else "reference"
            raise InputError(f"the {which} gives outputs that are not finite")
        if are_logits and has_kl:
            rows += _compare_logits(ours, theirs, labels.flatten()[positions])
        rows += [torch.full_like(rows[0], math.nan)] * (_VECTORS - len(rows))
        columns.append(torch.stack([row.cpu().double() for row in rows]))
    return torch.nn.functional.pad(torch.cat(columns, 1), (0, 0, 0, 1), value=has_images(batch))


def _compare_logits(
    ours: torch.Tensor, theirs: torch.Tensor, labels: torch.Tensor
) -> list[torch.Tensor]:
    """Returns the vectors of `Scores` from `kl` on."""
    log_q, log_p = ours.log_softmax(-1), theirs.log_softmax(-1)
    rows = [(log_p.exp() * (log_p - log_q).masked_fill_(log_p == -math.inf, 0)).sum(-1)]
    for each in log_q, log_p:
        top1 = each.argmax(-1)
        rows += top1, each.gather(1, top1[:, None])[:, 0].exp()
    nlls = (-each.gather(1, labels.clamp(min=0)[:, None])[:, 0] for each in (log_q, log_p))
    return [*rows, *(nll.masked_fill(labels < 0, math.nan) for nll in nlls)]
