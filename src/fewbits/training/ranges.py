"""Measures whether the activations and gradients of a training run fit a format's range."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from fewbits.compat.torch_pytree import tree_leaves
from fewbits.compat.torch_training import is_container
from fewbits.errors import InputError, InputTypeError
from fewbits.numeric.arithmetic import as_compute
from fewbits.numeric.formats import Format, as_format, unscaled
from fewbits.numeric.names import PRESETS, as_dtype
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.products.operands import entering_values

_ROLES = "activations", "gradients", "weight gradients"
_UNSAFE_LOSS = 0.01  # the fraction of a tensor's norm that underflow may take
_SEVERITY = attrgetter("overflow", "lost", "largest")
_WORST_SHOWN = 5  # the layers that are printed for each role, so that a report fits a screen


@dataclass(frozen=True)
class Range:
    """How one layer's values fit one format. Fractions are taken over the nonzero values."""

    layer: str
    role: str
    format: str
    underflow: float  # the fraction that becomes zero
    overflow: float  # the fraction that is out of range, or was not finite to begin with
    lost: float  # the norm of the values that underflow, divided by the norm of all values
    largest: float


class RangeReport:
    """The result of `range_report`. Printing it shows whether each format is safe.

    `rows` has a `Range` for each layer, role and format.
    """

    def __init__(self, formats: list[Format], loss_scale: float) -> None:
        self._formats, self._loss_scale = formats, loss_scale
        self._sums: dict[tuple[str, str], torch.Tensor] = {}
        self._largest: dict[tuple[str, str], torch.Tensor] = {}

    def _record(self, layer: str, role: str, x: torch.Tensor | None) -> None:
        """Adds a tensor's counts and sums of squares to those of its layer and role."""
        if x is None or not x.numel():
            return
        x = x.detach().to_dense().float()
        if role != "activations":
            x = x * self._loss_scale
        is_finite, is_nonzero = x.isfinite(), x != 0
        size = x.abs().where(is_finite, 0)
        largest, sums = size.max(), []
        unit = largest.clamp(min=torch.finfo().tiny)  # dividing by it keeps squares finite
        squares = (size / unit).square_()
        for format in self._formats:
            rounded = entering_values(x.where(is_finite, 0), format)
            is_lost = is_nonzero & is_finite & (rounded == 0)
            is_over = ~is_finite
            if not format.is_scaled:
                is_over |= size >= _overflow_threshold(format)
            counts = torch.stack([each.sum() for each in (is_nonzero, is_lost, is_over)]).cpu()
            parts = torch.stack([squares.sum(), squares.where(is_lost, 0).sum()]).cpu()
            sums.append(torch.cat([counts.double(), parts.double() * float(unit) ** 2]))
        key = layer, role
        self._sums[key] = self._sums.get(key, 0) + torch.stack(sums)
        self._largest[key] = torch.maximum(self._largest.get(key, largest), largest)

    @property
    def rows(self) -> list[Range]:
        rows = []
        for key in sorted(self._sums, key=lambda key: _ROLES.index(key[1])):
            largest = float(self._largest[key])
            for format, sums in zip(self._formats, self._sums[key].tolist(), strict=True):
                count, underflows, overflows, squares, lost_squares = sums
                fractions = underflows / (count or 1), overflows / (count or 1)
                lost = math.sqrt(lost_squares / (squares or 1))
                rows.append(Range(*key, str(format), *fractions, lost, largest))
        return rows

    def is_safe(self, format: object) -> bool:
        """Tells whether nothing overflows, and underflow takes under 1% of each layer's norm."""
        rows = [row for row in self.rows if row.format == str(_read_format(format))]
        if not rows:
            raise InputError(f"nothing has been recorded for {format}")
        return not any(map(_is_unsafe, rows))

    def __repr__(self) -> str:
        if not self._sums:
            return "Nothing is recorded: run the model inside the `with` block."
        return "\n\n".join(map(self._describe, self._formats))

    def _describe(self, format: Format) -> str:
        rows = [row for row in self.rows if row.format == str(format)]
        unsafe = [row for row in rows if _is_unsafe(row)]
        verdict = f"not safe in {len({row.layer for row in unsafe})} layers" if unsafe else "safe"
        lines = [f"{format}: {verdict}."]
        largest = max((row.largest for row in rows if row.role != "activations"), default=0)
        if largest and not format.is_scaled and any(r.role != "activations" for r in unsafe):
            headroom = _overflow_threshold(format) / largest
            power = math.ceil(math.log2(headroom * self._loss_scale)) - 1
            lines[0] += f" Its gradients would bear a loss scale of up to 2^{power}."
        lines.append(f"  {'Role':<17}Overflow  Underflow  Norm lost   Largest  Layer")
        for role in _ROLES:
            ranked = sorted((r for r in rows if r.role == role), key=_SEVERITY, reverse=True)
            worst = [row for row in ranked if _is_unsafe(row)][:_WORST_SHOWN]
            for row in worst or ranked[:1]:
                shares = f"{row.overflow:>8.3%}  {row.underflow:>9.3%}  {row.lost:>9.3%}"
                lines.append(f"  {role:<17}{shares}  {row.largest:>8.3g}  {row.layer!a}")
        return "\n".join(lines)


def _is_unsafe(row: Range) -> bool:
    return row.overflow > 0 or row.lost >= _UNSAFE_LOSS


def _overflow_threshold(format: Format) -> float:
    """Returns the smallest magnitude that rounds to beyond the format's largest value."""
    dtype: Any = format.dtype
    halfway = dtype.max + dtype.spacing(dtype.max) / 2
    # A tie rounds to the even code, so it overflows only if the largest code is odd.
    return float(halfway if dtype.max_code % 2 else halfway * (1 + 2**-23))


def _read_format(given: object) -> Format:
    """Parses a format. Unlike elsewhere, a bare dtype means that it has no scaling."""
    text = str(given).strip().lower()
    has_scaling = isinstance(given, Format) or ":" in text or text in PRESETS
    format = as_compute(as_format(given) if has_scaling else unscaled(as_dtype(given)))
    assert format is not None
    return format


@contextmanager
def range_report(
    model: nn.Module, *formats: object, loss_scale: float = 1.0
) -> Iterator[RangeReport]:
    """Records each layer's activations and gradients, and how much of them each format would lose.

    Args:
        *formats: The formats to judge. The default is fp16, e4m3, e5m2 and e4m3:channel. A bare
            dtype is unscaled here.
        loss_scale: Judges gradients as if the loss were multiplied by this.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if not 0 < loss_scale < math.inf:
        raise InputError(f"loss_scale must be positive and finite, not {loss_scale}")
    chosen = map(_read_format, formats or ("fp16", "e4m3", "e5m2", "e4m3:channel"))
    report = RangeReport([*dict.fromkeys(chosen)], loss_scale)
    watched = set()

    def observe(name: str, module: nn.Module, inputs: object, outputs: object) -> None:
        for x in _float_tensors((inputs, outputs)):
            report._record(name, "activations", x)
        for x in _float_tensors(outputs):
            if x.requires_grad:
                x.register_hook(partial(report._record, name, "gradients"))
        for weight in _float_tensors([*module.parameters(recurse=False)]):
            if weight.requires_grad and weight not in watched:
                watched.add(weight)
                record = partial(report._record, name, "weight gradients")
                hooks.enter_context(weight.register_hook(record))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not is_container(module):
                hook = partial(observe, name or type(module).__name__)
                hooks.enter_context(module.register_forward_hook(hook))
        yield report


def _float_tensors(values: object) -> list[torch.Tensor]:
    """Returns the unquantized floating-point tensors in a nested container."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return [x for x in tensors if x.is_floating_point() and not isinstance(x, Tensor)]
