"""Packing the activations that autograd keeps for the backward pass."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fewbits.algorithms.methods import quantize
from fewbits.errors import InputError
from fewbits.numeric.formats import Format

_FEWEST = 256  # elements that are worth packing
_SHORTEST_ROW = 16
_COPIES = "ToCopyBackward0", "RoundGradientBackward"


class _Kept:
    def __init__(self, x: torch.Tensor) -> None:
        self._x, self._version = x.detach(), x._version

    def values(self) -> torch.Tensor:
        if self._x._version != self._version:  # torch leaves this check to whoever saves
            raise RuntimeError(
                "a tensor that the backward pass needs has been modified by an inplace operation"
            )
        return self._x


class _Packed:
    """Log-probabilities are packed as probabilities, which is what their gradient takes."""

    def __init__(self, x: torch.Tensor, format: Format, is_log: bool) -> None:
        if is_log and format.is_scaled:  # a chance near 1 then stays exact
            format = Format(format, scale_dtype="float32", double_quant=False)
        self._packed = quantize(x.exp() if is_log else x, format)
        self._dtype, self._is_log = x.dtype, is_log

    def values(self) -> torch.Tensor:
        values = self._packed.dequantize().to(self._dtype)
        return values.clamp_(min=0).log_() if self._is_log else values


class _Mask:
    """Of zeros and one other value, as dropout keeps."""

    def __init__(self, is_set: torch.Tensor, value: torch.Tensor) -> None:
        self._is_set, self._value = is_set, value

    def values(self) -> torch.Tensor:
        return self._value.where(self._is_set, 0)


_Held = _Kept | _Packed | _Mask
_Saved = tuple[_Held, tuple[torch.Size, tuple[int, ...]] | None]


class PackingSaved(torch.autograd.graph.saved_tensors_hooks):
    """Parameters, small tensors and those that take no gradient stay as they are."""

    def __init__(self, format: Format) -> None:
        super().__init__(self._pack, _unpack)
        self._format = format
        # Several operations often save one tensor, or views of it.
        self._known: WeakValueDictionary[object, _Held] = WeakValueDictionary()

    def _pack(self, x: torch.Tensor) -> _Saved:
        is_plain = type(x) is torch.Tensor and x.layout == torch.strided and x.is_floating_point()
        if not is_plain or x.numel() < _FEWEST or 0 in x.stride() or _is_parameter(x):
            return _Kept(x), None
        values = x.detach().permute(sorted(range(x.ndim), key=x.stride, reverse=True))
        if x.requires_grad and values.shape[-1] < _SHORTEST_ROW:
            return _Kept(x), None
        is_dense = values.is_contiguous()
        extent = x.numel() if is_dense else (x.shape, x.stride())
        key = StorageWeakRef(x.untyped_storage()), x.storage_offset(), x._version, x.dtype, extent
        held = self._known.get(key) or self._smaller(values if is_dense else x.detach(), x.grad_fn)
        if held is None:
            return _Kept(x), None
        self._known[key] = held
        return held, (x.shape, x.stride()) if is_dense else None

    def _smaller(self, values: torch.Tensor, origin: Any) -> _Held | None:
        if origin is None:
            low, high = values.aminmax()
            is_set, value = values != 0, high.where(low == 0, low)
            return _Mask(is_set, value) if (values == value).equal(is_set) else None
        try:
            return _Packed(values, self._format, origin.name().startswith("LogSoftmax"))
        except InputError:  # not finite, which has to reach the gradients as it is
            return None


def _unpack(saved: Any) -> torch.Tensor:
    held, view = saved
    values: torch.Tensor = held.values()
    return values if view is None else values.contiguous().as_strided(*view)


def _is_parameter(x: torch.Tensor) -> bool:
    """Or a view or a cast of one."""
    base = x if x._base is None else x._base
    node: Any = base.grad_fn
    while node is not None and node.name() in _COPIES:
        node = node.next_functions[0][0]
    return isinstance(base, torch.nn.Parameter) or hasattr(node, "variable")
