"""Quantizes the activations that autograd saves for the backward pass."""

from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import torch

from fewbits.algorithms.methods import quantize
from fewbits.compat.introspection import version_of
from fewbits.compat.torch_training import comes_from_parameter, is_log_softmax_output, storage_key
from fewbits.errors import InputError
from fewbits.numeric.formats import Format
from fewbits.training.products import RoundGradient

_MIN_ELEMENTS = 256  # a smaller tensor saves too little memory to be worth quantizing
_SHORTEST_ROW = 16  # the scales of shorter rows would take back much of the saving

_Restore = Callable[[], torch.Tensor]  # gives a saved tensor's values back


def _kept(x: torch.Tensor) -> _Restore:
    x, version = x.detach(), version_of(x)

    def restore() -> torch.Tensor:
        if version_of(x) != version:  # torch skips this check under saved-tensor hooks
            raise RuntimeError(
                "a tensor that the backward pass needs has been modified by an inplace operation"
            )
        return x

    return restore


def _packed(x: torch.Tensor, format: Format, is_log: bool) -> _Restore:
    """Saves a tensor quantized, and log-probabilities as the probabilities that a gradient uses."""
    if is_log and format.is_scaled:  # a float32 scale keeps a probability near 1 exact
        format = Format(format, scale_dtype="float32", double_quant=False)
    packed, dtype = quantize(x.exp() if is_log else x, format), x.dtype

    def restore() -> torch.Tensor:
        values = packed.dequantize().to(dtype)
        return values.clamp_(min=0).log_() if is_log else values

    return restore


# A saved tensor, with the shape and strides that it is restored to if it was stored permuted.
_Saved = tuple[_Restore, tuple[torch.Size, tuple[int, ...]] | None]


class PackingSaved(torch.autograd.graph.saved_tensors_hooks):
    """Quantizes the activations that autograd saves inside the block.

    Parameters, small tensors and tensors that take no gradient keep their exact values.
    """

    def __init__(self, format: Format) -> None:
        super().__init__(self._pack, _unpack)
        self._format = format
        # Several operations often save one tensor, or views of it.
        self._known: WeakValueDictionary[object, _Restore] = WeakValueDictionary()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pack(self, x: torch.Tensor) -> _Saved:
        is_plain = type(x) is torch.Tensor and x.layout == torch.strided and x.is_floating_point()
        is_worthwhile = is_plain and x.numel() >= _MIN_ELEMENTS and 0 not in x.stride()
        if not is_worthwhile or comes_from_parameter(x, through=RoundGradient):
            return _kept(x), None
        # With the axes in memory order, all transposes of a tensor share one quantized copy.
        values = x.detach().permute(sorted(range(x.ndim), key=x.stride, reverse=True))
        if x.requires_grad and values.shape[-1] < _SHORTEST_ROW:
            return _kept(x), None
        is_dense = values.is_contiguous()
        extent = x.numel() if is_dense else (x.shape, x.stride())
        key = storage_key(x), x.storage_offset(), version_of(x), x.dtype, extent
        stored = self._known.get(key) or self._compress(x, values if is_dense else x.detach())
        if stored is None:
            return _kept(x), None
        self._known[key] = stored
        return stored, (x.shape, x.stride()) if is_dense else None

    def _compress(self, x: torch.Tensor, values: torch.Tensor) -> _Restore | None:
        """Returns a smaller form of the `values` of `x`, or None if they must be kept."""
        if x.grad_fn is None:  # Zeros and one other value, as in a dropout mask, become booleans.
            low, high = values.aminmax()
            is_nonzero, value = values != 0, high.where(low == 0, low)
            is_mask = (values == value).equal(is_nonzero)
            return partial(value.where, is_nonzero, 0) if is_mask else None
        try:
            return _packed(values, self._format, is_log_softmax_output(x))
        except InputError:  # a value is not finite, and has to reach the gradients as it is
            return None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _unpack(saved: _Saved) -> torch.Tensor:
    restore, view = saved
    return restore() if view is None else restore().contiguous().as_strided(*view)
