"""Measuring what a model lost."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fewbits.models.batches import as_batches
from fewbits.models.calibration import Track, inference, run, untracked
from fewbits.tensors.tensor import Tensor

_POSITIONS_AT_ONCE = 32  # keeps the softmax over a large vocabulary in the cache
# The KL below which each reading holds.
_READINGS = (
    (0.005, "Next to nothing was lost"),
    (0.05, "A little was lost: wording will drift, answers will seldom change"),
    (0.25, "The loss is noticeable: expect other wording and some worse answers"),
    (1.0, "Much was lost: expect clearly worse answers"),
    (math.inf, "The model is badly damaged"),
)


@dataclass(frozen=True)
class Report:
    """How a model's predictions differ from a reference's."""

    kl: float  # the mean over positions of KL(reference ‖ model), in nats
    kl_standard_error: float  # taking positions as independent
    top1: float  # the share of positions where both rank the same token first
    perplexity: float | None  # None where the inputs are not token ids for a language model
    reference_perplexity: float | None
    tokens: int

    @property
    def reading(self) -> str:
        """The figures in plain words."""
        verdict = next(text for limit, text in _READINGS if self.kl < limit)
        changed = round(100 * (1 - self.top1))
        return f"{verdict}. The likeliest token differs at {changed} of 100 positions."

    def _rows(self) -> list[tuple[str, str]]:
        rows = [("KL", f"{self.kl:.4f} ± {self.kl_standard_error:.4f} nats")]
        if self.perplexity is not None:
            rows.append(("Perplexity", f"{self.reference_perplexity:.2f} → {self.perplexity:.2f}"))
        return [*rows, ("Top-1 agreement", f"{self.top1:.1%}"), ("Tokens", f"{self.tokens:,}")]

    def __str__(self) -> str:
        return "\n".join([*(f"{name:<17}{value}" for name, value in self._rows()), self.reading])

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in self._rows())
        return f"<table>{rows}</table><p>{self.reading}</p>"


def evaluate(
    model: nn.Module,
    reference: nn.Module,
    inputs: object,
    *,
    context: int = 512,
    track: Track = untracked,
) -> Report:
    """Compares the logits of `model`, through its own kernels, with a float32 `reference`'s.

    Keys and values pass through the model's KV cache, so its loss counts too.

    inputs: one sequence of token ids, which is cut into windows of `context`; a matrix with a
        window in each row; a mapping such as a tokenizer returns, whose padding is left out;
        floats, for a model that takes them; or a list of any of these.
    """
    if context < 1:
        raise ValueError(f"context must be at least 1, not {context}")
    batches = as_batches(inputs, context)
    for batch in batches:
        _check_ids(reference, _token_ids(batch))
    reference = _in_float32(reference)
    scores = []
    with inference(model, reference):
        for batch in track(batches, "Evaluating"):
            scores.append(_score(_logits(model, batch), _logits(reference, batch), batch))
    if not sum(score.shape[1] for score in scores):
        raise ValueError("there are no inputs to evaluate on")
    kl, agrees, loss, reference_loss, has_label = torch.cat(scores, 1)

    def perplexity(losses: torch.Tensor) -> float | None:
        return float(losses[has_label > 0].mean().exp()) if has_label.any() else None

    return Report(
        kl=max(0.0, float(kl.mean())),
        kl_standard_error=float(kl.std() / math.sqrt(len(kl))) if len(kl) > 1 else math.inf,
        top1=float(agrees.mean()),
        perplexity=perplexity(loss),
        reference_perplexity=perplexity(reference_loss),
        tokens=len(kl),
    )


def _in_float32(model: nn.Module) -> nn.Module:
    narrow = torch.float16, torch.bfloat16
    if all(isinstance(p, Tensor) or p.dtype not in narrow for p in model.parameters()):
        return model
    return copy.deepcopy(model).to(torch.float32)


def _token_ids(batch: object) -> torch.Tensor | None:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else batch
    return ids if isinstance(ids, torch.Tensor) and not ids.is_floating_point() else None


def _check_ids(model: nn.Module, ids: torch.Tensor | None) -> None:
    config = getattr(model, "config", None)
    if ids is None or not ids.numel():
        return
    size = getattr(config, "vocab_size", None)
    if size and (ids.min() < 0 or ids.max() >= size):
        raise ValueError(f"token ids must be from 0 to {size - 1}; is this the model's tokenizer?")
    longest = getattr(config, "max_position_embeddings", None)
    if longest and ids.shape[-1] > longest:
        raise ValueError(f"this model takes {longest} tokens at once, not {ids.shape[-1]}")


def _logits(model: nn.Module, batch: object) -> torch.Tensor:
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    has_cache = getattr(settings, "recipe", {}).get("kv_cache", "none") != "none"
    output: Any = run(model, batch, use_cache=True) if has_cache else run(model, batch)
    logits = output if isinstance(output, torch.Tensor) else getattr(output, "logits", None)
    if logits is None:
        raise TypeError(f"{type(model).__name__} returns no logits; evaluate a model with a head")
    return logits


def _score(logits: torch.Tensor, reference: torch.Tensor, batch: object) -> torch.Tensor:
    """For each position: KL, agreement, each model's loss, and whether there is a next token."""
    if logits.shape != reference.shape:
        raise ValueError(
            f"the models' logits have shapes {list(logits.shape)} and {list(reference.shape)}"
        )
    shape, device, ids = logits.shape[:-1], logits.device, _token_ids(batch)
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    kept = torch.ones(shape, dtype=torch.bool, device=device)
    if mask is not None and mask.shape == shape:
        kept = mask.to(device).bool()
    labels, has_label = torch.zeros_like(kept, dtype=torch.long), torch.zeros_like(kept)
    if ids is not None and ids.shape == shape and ids.max() < logits.shape[-1]:
        labels[..., :-1] = ids[..., 1:]
        has_label[..., :-1] = kept[..., 1:]

    columns = []
    flat = logits.reshape(-1, logits.shape[-1]), reference.reshape(-1, logits.shape[-1]).to(device)
    for positions in kept.flatten().nonzero()[:, 0].split(_POSITIONS_AT_ONCE):
        q, p = (each[positions].float().log_softmax(-1) for each in flat)
        kl = (p.exp() * (p - q).masked_fill_(p == -math.inf, 0)).sum(-1)
        if not kl.isfinite().all():
            culprit = "reference" if p.isnan().any() else "model"
            raise ValueError(f"the {culprit} gives logits that are not finite")
        label = labels.flatten()[positions, None]
        losses = (-each.gather(1, label)[:, 0] for each in (q, p))
        rows = kl, q.argmax(-1) == p.argmax(-1), *losses, has_label.flatten()[positions]
        columns.append(torch.stack([row.cpu().double() for row in rows]))
    return torch.cat(columns, 1)
