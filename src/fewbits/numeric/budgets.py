"""Limits on a quantized model's size or loss, and sizes as people write them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from fewbits.errors import InputError
from fewbits.numeric.file_types import FILE_TYPES, file_type_named

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    """The limit that mixed precision has to meet.

    At most one of the limits is set. With none, the limit is the size that the recipe would give.
    """

    bytes: int | None = None  # the total size of the weight files
    bits: float | None = None  # the same size, in bits for each parameter
    max_kl: float | None = None  # the KL divergence from the original model, in nats
    file_type: str | None = None  # llama.cpp's, such as Q4_K_M, whose size is the limit
    is_default: bool = False  # whether the user named no budget
    name: str = field(default="", compare=False)  # of a size, as the name of a file can hold it


def as_budget(size: str | None, bits: float | None, max_kl: float | None) -> Budget | None:
    """Returns the budget that the command line's options set, or None if they set none."""
    options = {"--size": size, "--bits": bits, "--max-kl": max_kl}
    given = {name: value for name, value in options.items() if value is not None}
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} each set the budget; give only one")
    for name, value in given.items():
        if not isinstance(value, str) and not 0 < value < math.inf:
            raise InputError(f"{name} must be a number above 0, not {value:g}")
    if size is not None and (file_type := file_type_named(size)):
        return Budget(file_type=file_type, name=file_type)
    if size is not None:
        return Budget(parse_size(size), name="".join(size.split()).upper().replace("I", "i"))
    return Budget(None, bits, max_kl) if given else None


def as_budgets(sizes: Sequence[str], bits: float | None, max_kl: float | None) -> list[Budget]:
    """Does what `as_budget` does, where each of `sizes` may list several between commas."""
    each: list[str | None] = [size for listed in sizes for size in listed.split(",")]
    budgets = [*filter(None, (as_budget(size, bits, max_kl) for size in each or [None]))]
    for index, budget in enumerate(budgets):
        if budget in budgets[:index]:
            raise InputError(f"--size has {budget.name} twice; give each size once")
    return budgets


def parse_size(text: str) -> int:
    """Returns a size in bytes: 90MB is 90 million, and 90MiB is 90 times 2^20."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InputError(
            f"{text!r} is not a size; write it as 90MB, 1.5GB, a count of bytes, or one of "
            f"llama.cpp's file types: {', '.join(FILE_TYPES)}"
        )
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    if (size := Decimal(match[1]) * (1024 if match[3] else 1000) ** power) >= 2**63:
        raise InputError(f"{text:.40} is more bytes than any machine can address")
    return int(size)


def format_size(count: int, round_up: bool = False) -> str:
    """Formats `count` bytes in decimal units. With `round_up`, the text never understates it."""
    units = (10**9, "GB", 2), (10**6, "MB", 1)
    unit, name, digits = next((each for each in units if count >= each[0]), (1000, "kB", 1))
    if round_up:
        count += -count % (unit // 10**digits)
    return f"{count / unit:.{digits}f} {name}"
