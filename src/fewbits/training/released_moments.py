"""Resumes from the 8-bit moments that fewbits 0.2 saved.

They have the same tensors as today's. But the mean and the root each have a plain E8M0 scale for a
block, and the root has the same kind of code as the mean.
"""

import torch

from fewbits.kernels.base import adamw
from fewbits.kernels.base.interface import AdamStep
from fewbits.numeric import dtypes

_LEAST_SCALE = 127 - 44  # Every byte that today's mean has for a scale is below this.
_ELEMENTS_AT_ONCE = 1 << 20  # The step in plain torch makes many temporary copies.


def is_released(mean_scale: torch.Tensor) -> bool:
    return bool((mean_scale >= _LEAST_SCALE).any())


def take_step(step: AdamStep) -> None:
    """Takes a step from the moments' exact values, and stores them in today's codes."""
    rows, cols = step.parameters.shape
    height = max(1, _ELEMENTS_AT_ONCE // cols)
    tensors = {name: x for name, x in step._asdict().items() if isinstance(x, torch.Tensor)}
    for first in range(0, rows, height):
        part = step._replace(
            **{name: x[first : first + height] for name, x in tensors.items()},  # type: ignore[arg-type]
            first_index=step.first_index + first * cols,
        )
        mean = _decode(part, part.mean, part.mean_scale, adamw.mean_top(step.moments))
        root_top = 16 if step.moments == dtypes.int8 else 8
        root = _decode(part, part.square, part.square_scale, root_top)
        adamw.take_step(part, mean, root * root)


def _decode(
    step: AdamStep, codes: torch.Tensor, scale: torch.Tensor | None, top: int
) -> torch.Tensor:
    assert scale is not None
    exponents = adamw.per_element(scale, codes) - 127 - top
    return adamw.decode_codes(step.moments, codes).ldexp(exponents)
