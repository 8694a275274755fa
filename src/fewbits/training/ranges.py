"""Whether a run's activations and gradients fit a dtype's range."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fewbits.errors import InputError
from fewbits.numeric.arithmetic import as_compute
from fewbits.numeric.formats import PRESETS, Format, as_format, unscaled
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.products.operands import entering_values

_ROLES = "activations", "gradients", "weight gradients"
_HARMFUL_LOSS = 0.01
_WORST_SHOWN = 5


@dataclass(frozen=True)
class Range:
    """Shares are of the values that are not zero."""

    layer: str
    role: str
    format: str
    underflow: float  # the share that becomes zero
    overflow: float  # the share that is past the range, or was not finite to begin with
    lost: float  # the norm of what underflows, over the norm of all
    largest: float


class RangeReport:
    """`rows` has a `Range` for each layer, role and format. Printed, it gives a verdict on each."""

    def __init__(self, formats: list[Format], loss_scale: float) -> None:
        self._formats, self._loss_scale = formats, loss_scale
        self._sums: dict[tuple[str, str], torch.Tensor] = {}
        self._largest: dict[tuple[str, str], torch.Tensor] = {}

    def _note(self, layer: str, role: str, x: torch.Tensor | None) -> None:
        if x is None or not x.numel():
            return
        x = x.detach().to_dense().float() * (1 if role == "activations" else self._loss_scale)
        is_finite, is_set = x.isfinite(), x != 0
        size = x.abs().where(is_finite, 0)
        largest, sums = size.max(), []
        unit = largest.clamp(min=torch.finfo().tiny)  # under which no square overflows
        squares = (size / unit).square_()
        for format in self._formats:
            is_lost = is_set & is_finite & (entering_values(x.where(is_finite, 0), format) == 0)
            is_over = ~is_finite if format.is_scaled else ~is_finite | (size >= _limit(format))
            counts = torch.stack([each.sum() for each in (is_set, is_lost, is_over)]).cpu()
            parts = torch.stack([squares.sum(), squares.where(is_lost, 0).sum()]).cpu()
            sums.append(torch.cat([counts.double(), parts.double() * float(unit) ** 2]))
        key = layer, role
        self._sums[key] = self._sums.get(key, 0) + torch.stack(sums)
        self._largest[key] = torch.maximum(self._largest.get(key, largest), largest)

    @property
    def rows(self) -> list[Range]:
        return [
            Range(*key, str(format), lost / (count or 1), over / (count or 1),
                  math.sqrt(lost_squares / (squares or 1)), float(self._largest[key]))
            for key, sums in sorted(self._sums.items(), key=lambda item: _ROLES.index(item[0][1]))
            for format, (count, lost, over, squares, lost_squares)
            in zip(self._formats, sums.tolist(), strict=True)
        ]  # fmt: skip

    def is_safe(self, format: object) -> bool:
        """Whether nothing overflows, and underflow takes under 1% of the norm in every layer."""
        rows = [row for row in self.rows if row.format == str(_as_range(format))]
        if not rows:
            raise InputError(f"nothing has been recorded for {format}")
        return not any(map(_is_harmed, rows))

    def __repr__(self) -> str:
        if not self._sums:
            return "Nothing is recorded: run the model inside the `with` block."
        return "\n\n".join(map(self._describe, self._formats))

    def _describe(self, format: Format) -> str:
        rows = [row for row in self.rows if row.format == str(format)]
        harmed = [row for row in rows if _is_harmed(row)]
        verdict = f"not safe in {len({row.layer for row in harmed})} layers" if harmed else "safe"
        lines = [f"{format}: {verdict}."]
        largest = max((row.largest for row in rows if row.role != "activations"), default=0)
        if largest and not format.is_scaled and any(r.role != "activations" for r in harmed):
            power = math.ceil(math.log2(_limit(format) / largest * self._loss_scale)) - 1
            lines[0] += f" Its gradients would bear a loss scale of up to 2^{power}."
        lines.append(f"  {'Role':<17}Overflow  Underflow  Norm lost   Largest  Layer")
        for role in _ROLES:
            own = sorted((r for r in rows if r.role == role), key=_harm, reverse=True)
            for row in [r for r in own if _is_harmed(r)][:_WORST_SHOWN] or own[:1]:
                shares = f"{row.overflow:>8.3%}  {row.underflow:>9.3%}  {row.lost:>9.3%}"
                lines.append(f"  {role:<17}{shares}  {row.largest:>8.3g}  {row.layer!a}")
        return "\n".join(lines)


def _harm(row: Range) -> tuple[float, float, float]:
    return row.overflow, row.lost, row.largest


def _is_harmed(row: Range) -> bool:
    return row.overflow > 0 or row.lost >= _HARMFUL_LOSS


def _limit(format: Format) -> float:
    """The least magnitude that rounds past the range."""
    dtype: Any = format.dtype
    halfway = dtype.max + dtype.spacing(dtype.max) / 2
    return float(halfway if dtype.max_code % 2 else halfway * (1 + 2**-23))


def _as_range(given: object) -> Format:
    text = str(given).strip().lower()
    has_scaling = isinstance(given, Format) or ":" in text or text in PRESETS
    format = as_compute(as_format(given) if has_scaling else unscaled(as_dtype(given)))
    assert format is not None
    return format


@contextmanager
def range_report(
    model: nn.Module, *formats: object, loss_scale: float = 1.0
) -> Iterator[RangeReport]:
    """Records what passes through each layer meanwhile, and how much of it each format would lose.

    formats: a bare dtype is unscaled here. By default fp16, e4m3, e5m2 and e4m3:channel.
    loss_scale: judges gradients as if the loss were multiplied by this.
    """
    if not 0 < loss_scale < math.inf:
        raise InputError(f"loss_scale must be positive and finite, not {loss_scale}")
    chosen = map(_as_range, formats or ("fp16", "e4m3", "e5m2", "e4m3:channel"))
    report, watched = RangeReport([*dict.fromkeys(chosen)], loss_scale), set()

    def observe(name: str, module: nn.Module, inputs: object, outputs: object) -> None:
        for x in _floats((inputs, outputs)):
            report._note(name, "activations", x)
        for x in _floats(outputs):
            if x.requires_grad:
                x.register_hook(partial(report._note, name, "gradients"))
        for weight in _floats([*module.parameters(recurse=False)]):
            if weight.requires_grad and weight not in watched:
                watched.add(weight)
                note = partial(report._note, name, "weight gradients")
                hooks.enter_context(weight.register_hook(note))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if module._parameters or not module._modules:
                hook = partial(observe, name or type(module).__name__)
                hooks.enter_context(module.register_forward_hook(hook))
        yield report


def _floats(values: object) -> list[torch.Tensor]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return [x for x in tensors if x.is_floating_point() and not isinstance(x, Tensor)]
