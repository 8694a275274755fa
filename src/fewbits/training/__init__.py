"""Low-precision training, for an ordinary PyTorch loop or transformers' Trainer."""

from fewbits.training.optimizer import AdamW
from fewbits.training.precision import prepare
from fewbits.training.ranges import range_report

__all__ = ["AdamW", "prepare", "range_report"]


def __dir__() -> list[str]:
    return __all__
