"""The one tensor class of every format."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch._tensor_str import _tensor_str

from fewbits.errors import InputTypeError
from fewbits.kernels.base.tracing import is_traced
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import choices
from fewbits.numeric.arithmetic import PLAIN, Arithmetic
from fewbits.numeric.choices import StorageLayout
from fewbits.numeric.dtypes import DType, IntDType
from fewbits.numeric.formats import Format
from fewbits.tensors.core import views
from fewbits.tensors.core.devices import as_device
from fewbits.tensors.core.encoding import encode_nearest, reencode
from fewbits.tensors.core.gradients import straight_through
from fewbits.tensors.core.views import Stored, View

without_override = torch._C.DisableTorchFunctionSubclass

# torch functions that are answered before they reach the dispatcher, which costs tens of
# microseconds. A shortcut returns NotImplemented to leave a call to torch.
SHORTCUTS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Cell:
    """The storage that a tensor shares with its views: a write, or a new layout, reaches all."""

    __slots__ = ("encoded",)
    is_own = True  # False where another frees and refills the bytes, so that no copy may be kept

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded


class Tensor(torch.Tensor):
    """A torch tensor whose elements are bit-packed. `cast` and `quantize` make one."""

    _cell: Cell
    _view: View
    _dtype: torch.dtype  # `dtype`, without a trip through __torch_function__
    _arithmetic: Arithmetic  # how torch's own linear and matmul multiply by this tensor

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        raise InputTypeError("make a fewbits.Tensor with fewbits.cast or fewbits.quantize")

    @property
    def format(self) -> Format:
        return self._cell.encoded.format

    @property
    def storage_dtype(self) -> DType:
        return self.format.dtype

    @property
    def storage_layout(self) -> StorageLayout:
        return choices.packed if self._cell.encoded.tiled_for is None else choices.tiled

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes held, scales included. A view counts its share of them."""
        encoded = self._cell.encoded
        return -(
            -encoded.nbytes * self.numel() // max(1, encoded.blocks.rows * encoded.blocks.cols)
        )

    def codes(self) -> torch.Tensor:
        """One code for each element: an integer's value, a codebook's index, a float's bits."""
        encoded, view = views.narrowed(self._cell.encoded, self._view)
        return view.apply(encoded.in_own_order(encoded.unpacked("codes"))).contiguous()

    @property
    def scale(self) -> torch.Tensor | None:
        """Float32, one for each group; or for each element, where groups are cut or scattered."""
        return self._per_group(Encoded.scales) if self.format.is_scaled else None

    @property
    def zero_point(self) -> torch.Tensor | None:
        """In the shape of `scale`."""
        if not self.format.asymmetric:
            return None
        return self._per_group(lambda encoded: encoded.unpacked("zero_point"))

    @property
    def offset(self) -> torch.Tensor | None:
        """In the shape of `scale`: what a format with `offset` adds to its scaled codes."""
        return self._per_group(Encoded.offsets) if self.format.offset else None

    def _per_group(self, read: Callable[[Encoded], torch.Tensor]) -> torch.Tensor:
        if (found := self._standalone()) and found[0].order is None:
            encoded, transposed = found
            values = read(encoded).reshape(encoded.blocks.scale_shape)
            return values.mT if transposed and values.ndim else values
        encoded, view = views.narrowed(self._cell.encoded, self._view)
        blocks = encoded.blocks
        return view.apply(encoded.in_own_order(blocks.by_column(blocks.spread(read(encoded)))))

    def dequantize(self) -> torch.Tensor:
        """The values as a plain tensor of this one's `dtype`."""
        if torch.is_grad_enabled() and self.requires_grad:
            return _Decode.apply(self)  # type: ignore[no-any-return, no-untyped-call]
        return self._decode().contiguous()

    def _decode(self) -> torch.Tensor:
        return Stored(self._cell.encoded, self._view, self._dtype).values()

    def _standalone(self) -> tuple[Encoded, bool] | None:
        """Storage of just this view's values, and whether this tensor is its transpose."""
        encoded, view = self._cell.encoded, self._view
        if view.is_all_of(encoded):
            return encoded, False
        flipped = view.transposed()
        if flipped.is_all_of(encoded):
            return encoded, True
        if upright := views.standalone(encoded, view):
            return upright, False
        transposed = views.standalone(encoded, flipped)
        return (transposed, True) if transposed else None

    def _own_storage(self) -> tuple[Encoded, View] | None:
        """As `_standalone`, with the view of that storage that this tensor is."""
        if self._view.folds(self._cell.encoded):
            return self._cell.encoded, self._view
        found = self._standalone()
        return found and (found[0], whole_view(*found))

    def _like(
        self, encoded: Encoded, view: View | None = None, dtype: torch.dtype | None = None
    ) -> "Tensor":
        return wrap(Cell(encoded), dtype or self._dtype, view, self._arithmetic)

    def _decode_storage(self) -> torch.Tensor:
        """All that this tensor is a view of."""
        encoded = self._cell.encoded
        return Stored(encoded, View.contiguous(encoded.shape), self._dtype).values()

    def _assign_storage(self, values: torch.Tensor) -> None:
        """Groups that differ from `_decode_storage` are quantized again, by `nearest`."""
        old = self._cell.encoded
        if is_traced(old.codes):
            raise RuntimeError("torch.compile cannot write to a fewbits tensor; make a new one")
        before = old.decode()
        after = values.to(torch.promote_types(values.dtype, torch.float32))
        if old.format.is_scaled and self._dtype.itemsize == 2:
            # Rounding to the tensor's dtype is no change.
            is_same = values == views.narrow_decoded(before, self._dtype, old.format)
            after = before.where(is_same, after)
        self._cell.encoded = reencode(old, before, after)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As torch's `to`, and also to a fewbits dtype or a storage layout."""
        given = *args, *kwargs.values()
        if len(given) == 1 and isinstance(given[0], StorageLayout):
            return self._in_layout(given[0])
        device = kwargs.get("device", args[0] if args else None)
        if isinstance(device, str | torch.device):
            as_device(device)
        # torch would see no change in `.to(torch.float32)`, but an unscaled tensor converts.
        if not self.format.is_scaled and any(
            isinstance(a, torch.dtype | torch.Tensor) for a in given
        ):
            return self.dequantize().to(*args, **kwargs)
        return super().to(*args, **kwargs)

    def _in_layout(self, layout: StorageLayout) -> torch.Tensor:
        encoded = self._cell.encoded
        moved = encoded.tiled() if layout is choices.tiled else encoded.packed()
        if moved is encoded:
            return self
        return straight_through(
            self, lambda _: wrap(Cell(moved), self._dtype, self._view, self._arithmetic)
        )

    def cuda(self, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        as_device(f"cuda:{device or 0}" if isinstance(device, int | None) else device)
        return super().cuda(device, *args, **kwargs)

    def float(self, memory_format: Any = torch.preserve_format) -> torch.Tensor:
        return self.to(torch.float32, memory_format=memory_format)

    def char(self, memory_format: Any = torch.preserve_format) -> torch.Tensor:
        return self.to(torch.int8, memory_format=memory_format)

    def byte(self, memory_format: Any = torch.preserve_format) -> torch.Tensor:
        return self.to(torch.uint8, memory_format=memory_format)

    def type(self, dtype: Any = None, non_blocking: bool = False) -> Any:
        return (
            self.to(dtype) if isinstance(dtype, torch.dtype) else super().type(dtype, non_blocking)
        )

    def share_memory_(self) -> Self:
        """Other processes can then read these bytes. A write stays in the process that makes it."""
        self._cell.encoded = self._cell.encoded.map(lambda part: part.clone().share_memory_())
        return self

    def is_shared(self) -> bool:
        return bool(self._codes.is_shared())

    def _has_no_memory(self, *args: object, **kwargs: object) -> Any:
        raise BufferError(
            "a fewbits tensor has no plain memory to work on; call dequantize() first"
        )

    __dlpack__ = apply_ = map_ = map2_ = _has_no_memory

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # torch's own setter would swap the sizes and strides but keep the old storage.
        if not isinstance(value, Tensor):
            old, view = self._cell.encoded, self._view
            if view.folds(old) and value.ndim > 2:
                encoded, view = (
                    encode_nearest(value.flatten(1), self.format),
                    View.contiguous(tuple(value.shape)),
                )
            else:
                transposed = not view.is_all_of(old) and value.ndim == len(old.shape) > 1
                encoded = encode_nearest(value.mT if transposed else value, self.format)
                view = whole_view(encoded, transposed)
            are_floats = value.is_floating_point() and self._dtype.is_floating_point
            value = self._like(encoded, view, value.dtype if are_floats else self._dtype)
        with without_override():
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._cell, self._view, self._dtype = value._cell, value._view, value._dtype

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        """A copy: in the storage dtype if unscaled and NumPy or ml_dtypes has it, else decoded."""
        import ml_dtypes  # which is slow to import

        values = self.detach().cpu() if force else self
        values = values.dequantize()
        name = str(values.dtype).removeprefix("torch.")
        array = (values.float() if name == "bfloat16" else values).numpy()
        for wanted in [name] if self.format.is_scaled else [self.storage_dtype.name, name]:
            if dtype := getattr(ml_dtypes, wanted, None) or getattr(np, wanted, None):
                return array.astype(dtype, copy=False)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(self.numpy(), dtype=dtype)

    def __array_wrap__(self, array: Any, *args: object) -> Any:
        return array

    def tolist(self) -> Any:
        return self._decode().tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        prefix = "fewbits.Tensor("
        with without_override():
            has_values = not self.is_meta and not is_traced(self._codes)
            shown = _tensor_str(self._decode(), len(prefix)) if has_values else "..."
            facts = [shown, f"format={str(self.format)!r}"]
            if not has_values or self.numel() == 0:
                facts.append(f"size={tuple(self.shape)}")
            if self.format.is_scaled and self._dtype != torch.float32:
                facts.append(f"dtype={self._dtype}")
            if not self.is_cpu:
                facts.append(f"device='{self.device}'")
        facts += [f"{k}={v!r}" for k, v in self._arithmetic.names.items()]
        return f"{prefix}{', '.join(facts)})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 else repr(self)

    def _attributes(self) -> dict[str, Any]:
        """What others have set on this tensor, such as the mark of a Parameter."""
        return {k: v for k, v in self.__dict__.items() if k not in Tensor.__annotations__}

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        with torch.no_grad():
            duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        duplicate.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return duplicate

    def __reduce_ex__(self, protocol: object) -> Any:
        from fewbits.tensors.core.serialization import pickled  # which needs this class

        return pickled(self, protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        encoded = self._cell.encoded
        # Without a shape of its own here, the tensor's may vary in a compiled graph.
        shape = None if self._view.is_all_of(encoded) else encoded.shape
        context = encoded.format, shape, encoded.tiled_for, self._view.offset
        return [f"_{name}" for name in encoded.parts], (*context, self._dtype, self._arithmetic)

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, torch.Tensor], context: Any, size: Any, stride: Any
    ) -> "Tensor":
        format, shape, tiled_for, offset, dtype, arithmetic = context
        held = {name[1:]: part for name, part in inner.items()}
        encoded = Encoded(
            format, tuple(size) if shape is None else shape, tiled_for=tiled_for, **held
        )
        return wrap(Cell(encoded), dtype, View(tuple(size), tuple(stride), offset), arithmetic)

    def _stable_hash_for_caching(self) -> str:
        parts = [(name, part.shape) for name, part in self._cell.encoded.parts.items()]
        return repr((self._view, self.requires_grad, self.device, parts, self.__tensor_flatten__()))

    _codes = property(lambda self: self._cell.encoded.codes)
    _scale = property(lambda self: self._cell.encoded.scale)
    _zero_point = property(lambda self: self._cell.encoded.zero_point)
    _offset = property(lambda self: self._cell.encoded.offset)
    _order = property(lambda self: self._cell.encoded.order)
    _outer_scale = property(lambda self: self._cell.encoded.outer_scale)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1 and any(issubclass(kind, DType) for kind in types):
            return NotImplemented  # which leaves the call to the dtype
        with without_override():
            if kwargs and kwargs.get("out") is not None:
                from fewbits.tensors.torch_ops.composites import with_out  # which needs this class

                return with_out(func, args, kwargs)
            shortcut = SHORTCUTS.get(func)
            result = shortcut(*args, **kwargs or {}) if shortcut else NotImplemented
            return func(*args, **kwargs or {}) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from fewbits.tensors.torch_ops.dispatch import dispatch  # which needs this class

        with without_override():
            return dispatch(func, args, kwargs or {})


def wrap(
    cell: Cell,
    dtype: torch.dtype | None = None,
    view: View | None = None,
    arithmetic: Arithmetic = PLAIN,
) -> Tensor:
    """A tensor over this storage. Without `dtype` it has the usual one of an unscaled tensor."""
    encoded = cell.encoded
    view = view or View.contiguous(encoded.shape)
    if dtype is None:
        element = encoded.format.dtype
        is_integer = isinstance(element, IntDType) and not encoded.format.is_scaled
        dtype = (torch.int8 if element.min < 0 else torch.uint8) if is_integer else torch.float32
    tensor: Tensor = torch.Tensor._make_wrapper_subclass(
        Tensor, *view, dtype=dtype, device=encoded.codes.device
    )
    # Native code that asks for the memory, as `to_dlpack` does, then gets an error and not null.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor._cell, tensor._view, tensor._dtype, tensor._arithmetic = cell, view, dtype, arithmetic
    return tensor


def whole_view(encoded: Encoded, transposed: bool) -> View:
    view = View.contiguous(encoded.shape)
    return view.transposed() if transposed else view


def stored(tensor: torch.Tensor) -> Stored | torch.Tensor:
    """What a tensor holds, without its gradient."""
    if isinstance(tensor, Tensor):
        return Stored(tensor._cell.encoded, tensor._view, tensor._dtype)
    return tensor.detach()


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> torch.Tensor:
        return tensor._decode().clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


Tensor.__module__ = "fewbits"
