"""Implements `cast`, which rounds values once to a dtype, with no scale."""

from typing import Any

import torch

from fewbits.errors import InputError, InputTypeError
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.exact import as_float64
from fewbits.kernels.base.interface import Expressed, Rounding
from fewbits.kernels.base.noise import new_seed
from fewbits.kernels.base.packing import reinterpret
from fewbits.kernels.base.synchronization import all_true
from fewbits.kernels.base.torch_types import FLOATS, TORCH_DTYPES
from fewbits.kernels.base.tracing import GeneratorKey, opaque_node, traceable
from fewbits.kernels.ops import wide
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import unscaled
from fewbits.numeric.names import as_dtype
from fewbits.numeric.rounding import as_rounding_mode, saturates_by_default
from fewbits.tensors.core.devices import as_device
from fewbits.tensors.core.encoding import as_matrix, inexpressible
from fewbits.tensors.core.gradients import straight_through
from fewbits.tensors.core.inputs import as_plain, as_tensor
from fewbits.tensors.core.scale_gradients import is_clipped
from fewbits.tensors.core.tensor import Cell, Tensor, stored, without_override, wrap
from fewbits.tensors.core.transformed import (
    Transformed,
    has_derivative,
    is_transformed,
    outside_transforms,
)
from fewbits.tensors.core.views import Stored


@traceable
def cast(
    x: object,
    dtype: object,
    rounding: str = "nearest_even",
    saturate: bool | None = None,
    generator: torch.Generator | None = None,
    *,
    mask_clipped: bool = False,
) -> torch.Tensor:
    """Rounds each value once to `dtype`. The result is plain if torch computes in that dtype.

    Gradients pass straight through. Integers that need one are always packed, with a `dtype` of
    float32.

    Args:
        rounding: One of nearest_even, nearest_away, toward_zero, up, down, stochastic and to_odd.
        saturate: Whether a value past the range becomes the largest finite one. By default it does,
            unless the dtype has an infinity. Without saturation it becomes infinity, or NaN if the
            dtype has no infinity. If the dtype has neither, it is an error.
        generator: The random generator for stochastic rounding. The default is torch's global one.
        mask_clipped: Whether a value past the range gets no gradient.
    """
    target, mode = as_dtype(dtype), as_rounding_mode(rounding)
    if isinstance(target, dtypes.TrellisDType):
        raise InputError(f"{target} has scales, and rounds whole rows; use quantize, not cast")
    if saturate not in (None, True, False):
        raise InputTypeError(f"saturate is True, False or None, not {saturate!r}")
    saturate = saturates_by_default(target) if saturate is None else bool(saturate)
    source, seed = as_tensor(x, torch.float64), seed_for(mode, generator)
    if mask_clipped:
        source = as_plain(source)
        source = source.where(~is_clipped(source.detach(), target, mode), source.detach())
    if in_transform := is_transformed(source):
        source = as_plain(source)
    # Autograd follows only floats, so integers that need a gradient must stand for floats.
    as_floats = not target.is_floating_point and has_derivative(source)
    if as_floats and (target.bits > 16 or target == dtypes.boolean):
        raise InputError(
            f"a result in {target} cannot carry a gradient; call detach() first, or float() to "
            "compute with the gradient"
        )

    def rounded(source: torch.Tensor, seed: torch.Tensor | None = seed) -> torch.Tensor:
        result = _cast(stored(source), target, mode, saturate, seed, as_floats)
        if not isinstance(result, Encoded):
            return result
        return wrap(Cell(result), torch.float32 if as_floats else None)

    if not in_transform:
        with without_override():
            return straight_through(source, rounded)
    (values,) = outside_transforms(
        lambda *inputs: (as_plain(rounded(*inputs)),), source, seed, is_elementwise=seed is None
    )
    are_floats = source.is_floating_point() and values.is_floating_point()
    out = straight_through(source, lambda _: values) if are_floats else values
    is_plain = target in TORCH_DTYPES and not as_floats
    return out if is_plain else Transformed.of(out, unscaled(target))


def seed_for(mode: str, generator: Any) -> torch.Tensor | None:
    """Draws a seed if the rounding is stochastic. It is a tensor, so that a graph can hold it."""
    if mode != "stochastic":
        return None
    if isinstance(generator, GeneratorKey):  # The global draw keeps two calls from being merged.
        return _drawn(new_seed(), int(generator.key))
    if not isinstance(generator, torch.Generator | None):
        raise InputTypeError(f"generator is a torch.Generator, not {type(generator).__name__}")
    return new_seed(generator)


@opaque_node(lambda unused, _: torch.empty_like(unused))
def _drawn(unused: torch.Tensor, key: int) -> torch.Tensor:
    return new_seed(GeneratorKey(key).generator).cpu()


def _empty_result(
    x: Stored | torch.Tensor, dtype: DType, *options: object
) -> Encoded | torch.Tensor:
    *_, stays_packed = options
    if dtype in TORCH_DTYPES and not stays_packed:
        return torch.empty(x.shape, dtype=TORCH_DTYPES[dtype], device=x.device)
    return Encoded.empty(unscaled(dtype), tuple(x.shape), x.device)


@opaque_node(_empty_result)
def _cast(
    x: Stored | torch.Tensor,
    dtype: DType,
    mode: str,
    saturate: bool,
    seed: torch.Tensor | None,
    stays_packed: bool,
) -> Encoded | torch.Tensor:
    rounding = Rounding(mode, saturate, 0 if seed is None else int(seed))
    if isinstance(x, torch.Tensor) and not stays_packed and wide.torch_agrees(x, dtype, rounding):
        return wide.converted(x, dtype)
    is_wide = wide.is_wide(dtype)
    result, expressed = (
        wide.cast_wide(_values(x), dtype, rounding) if is_wide else _encode(x, dtype, rounding)
    )
    if not all_true(expressed):
        raise inexpressible(_values(x), dtype)
    if is_wide:
        return result
    if dtype in TORCH_DTYPES and not stays_packed:
        return reinterpret(result, TORCH_DTYPES[dtype], tuple(x.shape))
    return Encoded(unscaled(dtype), tuple(x.shape), {"codes": result})


def _values(x: Stored | torch.Tensor) -> torch.Tensor:
    return x.values() if isinstance(x, Stored) else x


def _encode(
    x: Stored | torch.Tensor, dtype: DType, rounding: Rounding
) -> tuple[torch.Tensor, Expressed]:
    """Returns packed codes, and whether `dtype` could express every value.

    A narrow source is converted code to code, with no float copy between.
    """
    blocks = Blocks(unscaled(dtype), tuple(x.shape))
    if isinstance(x, Stored) and not x.encoded.format.is_scaled and x.view.is_all_of(x.encoded):
        codes, source = x.encoded.packed().codes, x.encoded.format.dtype
    elif (x := _values(x)).itemsize <= 2:
        codes = reinterpret(x, torch.uint8, (blocks.rows, blocks.cols * x.itemsize))
        source = dtypes.uint8 if x.dtype == torch.bool else as_dtype(x.dtype)
    else:
        values = x if x.is_signed() else as_float64(x)
        return backend_for(x).encode(as_matrix(values, blocks, values.dtype), dtype, None, rounding)
    backend = backend_for(codes)
    if dtype == dtypes.float32 and not rounding.saturate:
        return backend.decode(codes, blocks.cols, source, None), True
    return backend.convert(codes, blocks.cols, source, dtype, rounding)


def wrap_around(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    """Wraps integers around into the range of a narrow integer dtype, as overflow would."""
    return ((x.long() - int(dtype.min)) % (1 << dtype.bits) + int(dtype.min)).to(torch.int16)


def convert(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handles a torch call that was given a fewbits dtype. Only `x.to(dtype)` is allowed."""
    if function is torch.Tensor.to:
        return _to(*args, **kwargs)
    if (name := getattr(function, "__name__", "")) == "_parse_to":
        raise InputTypeError("a module cannot move to a fewbits dtype; use fewbits.quantize_model")
    raise InputTypeError(f"torch's {name} takes no fewbits dtype; use fewbits.cast on its result")


@traceable
def _to(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Implements `x.to(...)` where one argument is a fewbits dtype."""
    dtype = next(value for value in (*args, *kwargs.values()) if isinstance(value, DType))
    device = kwargs.get("device", args[0] if args and args[0] is not dtype else None)
    target = x.device if device is None else as_device(device)
    is_scaled = isinstance(x, Tensor) and x.format.is_scaled
    # `cast` gives a plain tensor for torch's dtypes, and a packed one for all others.
    has_right_class = isinstance(x, Tensor) != (dtype in TORCH_DTYPES)
    if is_scaled and TORCH_DTYPES.get(dtype) in FLOATS:
        result = x.to(TORCH_DTYPES[dtype])
    elif has_right_class and not is_scaled and as_dtype(x) == dtype and not kwargs.get("copy"):
        result = x
    else:
        result = cast(x, dtype)
    return result.to(target, non_blocking=kwargs.get("non_blocking", False))
