"""NumPy's dtypes by name, including the narrow ones of ml_dtypes. This module loads no torch."""

from typing import Any

import numpy as np


def numpy_dtype(name: str, fallback: str | None = None) -> np.dtype[Any]:
    """Returns the dtype called `name`, or the one called `fallback` if there is no such dtype."""
    # The import can take a second, and `fewbits inspect` has no need of it.
    import ml_dtypes

    if fallback and not (hasattr(ml_dtypes, name) or hasattr(np, name)):
        name = fallback
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype
