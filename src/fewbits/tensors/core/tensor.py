"""The one tensor class of every format.

The methods that need other modules are added by them, through `add_methods`: pickling by
`serialization`, `from_codes` by `assembly`, and torch's hooks by `torch_ops`. Importing
`fewbits.tensors` loads them all.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch

from fewbits.compat import torch_tensors
from fewbits.compat.torch_tensors import without_override as without_override
from fewbits.errors import InputError, InputTypeError
from fewbits.kernels.base.tracing import is_traced
from fewbits.kernels.storage.encoded import Encoded
from fewbits.kernels.storage.numpy_types import numpy_dtype
from fewbits.numeric import choices
from fewbits.numeric.arithmetic import PLAIN, Arithmetic
from fewbits.numeric.choices import StorageLayout
from fewbits.numeric.dtypes import DType, IntDType
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import PART_NAMES
from fewbits.tensors.core import views, writes
from fewbits.tensors.core.devices import as_device
from fewbits.tensors.core.encoding import encode_nearest, reencode
from fewbits.tensors.core.gradients import straight_through
from fewbits.tensors.core.transformed import outside_transforms
from fewbits.tensors.core.views import Stored, View

# These torch functions are answered before they reach the dispatcher, which costs tens of
# microseconds. A shortcut returns NotImplemented to leave a call to torch.
SHORTCUTS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Cell:
    """Holds the storage that a tensor shares with its views, so that all of them see a write."""

    __slots__ = ("encoded",)
    # This is False where FSDP2 frees and refills the bytes, so that no tiled copy may be kept.
    is_own = True
    is_sharded = False  # FSDP2 has sized its buffers for the format, which must therefore stay.

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded


class Tensor(torch.Tensor):
    """A torch tensor whose elements are bit-packed. `cast` and `quantize` make one."""

    _cell: Cell
    _view: View
    _dtype: torch.dtype  # `dtype`, without a trip through __torch_function__
    _arithmetic: Arithmetic  # how torch's own linear and matmul multiply by this tensor
    _codes: torch.Tensor  # the packed codes of the whole storage
    _from_codes: ClassVar[Callable[..., "Tensor"]]
    # It has no annotation, so that it is among the `_attributes` that copies and pickles keep.
    _comes_from_weight = False

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        raise InputTypeError(
            "make a fewbits.Tensor with fewbits.cast, fewbits.quantize or Tensor.from_codes"
        )

    @staticmethod
    def from_codes(
        codes: object,
        format: object,
        scale: object = None,
        zero_point: object = None,
        *,
        offset: object = None,
        axis: int | Sequence[int] = -1,
    ) -> "Tensor":
        """Makes the tensor whose `codes()`, `scale`, `zero_point` and `offset` these are.

        Nothing is rounded. Scales that `format` cannot hold stay float32, as `.format` says.

        Args:
            axis: What the groups run along, as in `quantize`.
        """
        return Tensor._from_codes(codes, format, scale, zero_point, offset, axis)

    @property
    def format(self) -> Format:
        """The storage dtype with its scaling."""
        return self._cell.encoded.format

    @property
    def storage_dtype(self) -> DType:
        """The dtype of the stored codes."""
        return self.format.dtype

    @property
    def storage_layout(self) -> StorageLayout:
        """`packed`, which is portable, or `tiled`, which this machine's kernel reads."""
        return choices.packed if self._cell.encoded.tiled_for is None else choices.tiled

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes held, scales included. A view counts its share of them."""
        encoded = self._cell.encoded
        stored_elements = max(1, encoded.blocks.rows * encoded.blocks.cols)
        return -(-encoded.nbytes * self.numel() // stored_elements)

    @property
    def _is_weight(self) -> bool:
        """Whether it is a model's weight, or a view or copy of one. Those take writes in full."""
        is_parameter = torch_tensors.PARAMETER_MARK in self.__dict__
        return self._comes_from_weight or (is_parameter and self.format.is_scaled)

    def codes(self) -> torch.Tensor:
        """Returns each element's code: an integer's value, a codebook's index or a float's bits."""
        encoded, view = views.narrowed(self._cell.encoded, self._view)
        return view.apply(encoded.undo_order(encoded.unpacked("codes"))).contiguous()

    @property
    def scale(self) -> torch.Tensor | None:
        """Each group's scale in float32, or each element's if groups are cut or reordered."""
        return self._per_group(Encoded.scales) if self.format.is_scaled else None

    @property
    def zero_point(self) -> torch.Tensor | None:
        """The zero points of an asymmetric format, in the shape of `scale`."""
        if not self.format.asymmetric:
            return None
        return self._per_group(lambda encoded: encoded.unpacked("zero_point"))

    @property
    def offset(self) -> torch.Tensor | None:
        """What a format with `offset` adds to its scaled codes, in the shape of `scale`."""
        return self._per_group(Encoded.offsets) if self.format.offset else None

    def _per_group(self, read: Callable[[Encoded], torch.Tensor]) -> torch.Tensor:
        """Arranges the per-block values that `read` gives in the shape of `scale`."""
        if self._view.folds(encoded := self._cell.encoded) and encoded.order is None:
            return self._view.arranged(read(encoded).reshape(encoded.blocks.scale_shape), encoded)
        if (found := self._standalone()) and found[0].order is None:
            encoded, transposed = found
            values = read(encoded).reshape(encoded.blocks.scale_shape)
            return values.mT if transposed and values.ndim else values
        encoded, view = views.narrowed(self._cell.encoded, self._view)
        blocks = encoded.blocks
        per_element = blocks.by_column(blocks.spread(read(encoded)))
        return view.apply(encoded.undo_order(per_element))

    def dequantize(self) -> torch.Tensor:
        """Returns the values as a plain tensor of this one's `dtype`."""
        if torch_tensors.in_transform():
            return outside_transforms(lambda: (self._decode().contiguous(),))[0]
        if torch.is_grad_enabled() and self.requires_grad:
            layout = torch.contiguous_format
            return straight_through(self, lambda _: self._decode().clone(memory_format=layout))
        return self._decode().contiguous()

    def _decode(self) -> torch.Tensor:
        return Stored(self._cell.encoded, self._view, self._dtype).values()

    def _standalone(self) -> tuple[Encoded, bool] | None:
        """Returns storage of just this tensor's values, and whether the tensor is its transpose.

        Returns None for a view that cuts through groups.
        """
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
        """Returns storage of just this tensor's values and the tensor's view of it, or None."""
        if self._view.folds(self._cell.encoded):
            return self._cell.encoded, self._view
        found = self._standalone()
        return found and (found[0], whole_view(*found))

    def _like(
        self, encoded: Encoded, view: View | None = None, dtype: torch.dtype | None = None
    ) -> "Tensor":
        """Wraps other storage with this tensor's arithmetic and, by default, its dtype."""
        return self._over(Cell(encoded), view, dtype)

    def _over(self, cell: Cell, view: View | None, dtype: torch.dtype | None = None) -> "Tensor":
        """Does the same for storage that other tensors may share."""
        tensor = wrap(cell, dtype or self._dtype, view, self._arithmetic)
        if self._is_weight:
            tensor._comes_from_weight = True
        return tensor

    def _decode_storage(self) -> torch.Tensor:
        return views.narrow_decoded(self._cell.encoded.decode(), self._dtype, self.format)

    def _written(self, values: torch.Tensor, is_update: bool) -> Encoded:
        """Returns storage for new values of all elements. Unchanged groups are not rounded again.

        `is_update` says that the values are the old ones plus a change, as after `add_`.
        """
        old = self._cell.encoded
        if is_traced(old.codes):
            raise RuntimeError("torch.compile cannot write to a fewbits tensor; make a new one")
        before = old.decode()
        after = values.to(torch.promote_types(values.dtype, torch.float32))
        if old.format.is_scaled and self._dtype.itemsize == 2:
            # A value that was only rounded to the tensor's dtype does not count as changed.
            is_same = values == views.narrow_decoded(before, self._dtype, old.format)
            after = before.where(is_same, after)
        if self._is_weight:
            return writes.in_full(old.format, values, lambda: reencode(old, before, after), old)
        new = reencode(old, before, after)
        if is_update and old.format.is_scaled:
            writes.require_kept(old, new, values)
        return new

    def _announce(self, new: Format) -> None:
        """Warns before a weight changes to another kind of format, and raises if it cannot."""
        if not self._is_weight or writes.are_alike(self.format, new):
            return
        if self._cell.is_sharded:
            raise InputError(
                f"a sharded weight in {self.format} cannot hold these values, which need {new}; "
                "change it before sharding"
            )
        writes.warn_of_change(self.format, new)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Works as torch's `to` does, and also takes a fewbits dtype or a storage layout."""
        given = *args, *kwargs.values()
        if len(given) == 1 and isinstance(given[0], StorageLayout):
            return self._in_layout(given[0])
        device = kwargs.get("device", args[0] if args else None)
        if isinstance(device, str | torch.device):
            as_device(device)
        # torch would see no change in `.to(torch.float32)`, but an unscaled tensor converts.
        names_dtype = any(isinstance(each, torch.dtype | torch.Tensor) for each in given)
        if names_dtype and not self.format.is_scaled:
            return self.dequantize().to(*args, **kwargs)
        return super().to(*args, **kwargs)

    def _in_layout(self, layout: StorageLayout) -> torch.Tensor:
        encoded = self._cell.encoded
        moved = encoded.tiled() if layout is choices.tiled else encoded.packed()
        if moved is encoded:
            return self
        return straight_through(self, lambda _: self._like(moved, self._view))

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
        if isinstance(dtype, torch.dtype):
            return self.to(dtype)
        return super().type(dtype, non_blocking)

    def share_memory_(self) -> Self:
        """Lets other processes read the bytes. A write stays in the process that makes it."""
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
            value = self._quantize_alike(value)
            self._announce(value.format)
        with without_override():
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._cell, self._view, self._dtype = value._cell, value._view, value._dtype

    def _quantize_alike(self, values: torch.Tensor) -> "Tensor":
        """Stores plain values in this tensor's format, with groups along the same axis."""
        old = self._cell.encoded
        is_folded = self._view.folds(old) and values.ndim > 2
        is_transposed = not self._view.is_all_of(old) and values.ndim == len(old.shape) > 1
        view, matrix = None, values.mT if is_transposed else values
        if is_folded and values.shape == self.shape:
            view, matrix = self._view, values.new_empty(old.shape)
            view.apply(matrix).copy_(values.detach())
        elif is_folded:
            view, matrix = View.contiguous(tuple(values.shape)), values.flatten(1)
        encode = partial(encode_nearest, matrix, self.format)
        if self._is_weight and values.is_floating_point():
            kept = old if (old.shape, old.codes.device) == (matrix.shape, matrix.device) else None
            encoded = writes.in_full(self.format, matrix.detach(), encode, kept)
        else:
            encoded = encode()
        view = view or whole_view(encoded, is_transposed)
        are_floats = values.is_floating_point() and self._dtype.is_floating_point
        return self._like(encoded, view, values.dtype if are_floats else self._dtype)

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        """Returns a copy, in an unscaled tensor's storage dtype if NumPy or ml_dtypes has that."""
        values = (self.detach().cpu() if force else self).dequantize()
        decoded = str(values.dtype).removeprefix("torch.")
        wanted = decoded if self.format.is_scaled else self.storage_dtype.name
        array = (values.float() if decoded == "bfloat16" else values).numpy()
        return array.astype(numpy_dtype(wanted, fallback=decoded), copy=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(self.numpy(), dtype=dtype)

    def tolist(self) -> Any:
        return self._decode().tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        prefix = "fewbits.Tensor("
        with without_override():
            has_values = not self.is_meta and not is_traced(self._codes)
            facts = ["...", f"format={str(self.format)!r}"]
            if has_values:
                facts[0] = torch_tensors.format_values(self._decode(), len(prefix))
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
        """Returns the attributes that others have set, such as the mark of a Parameter."""
        return {k: v for k, v in self.__dict__.items() if k not in Tensor.__annotations__}

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        with torch.no_grad():
            duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        duplicate.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return duplicate

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        encoded = self._cell.encoded
        # Leaving the shape out of the context lets it vary between calls of a compiled graph.
        shape = None if self._view.is_all_of(encoded) else encoded.shape
        context = encoded.format, shape, encoded.tiled_for, self._view.offset
        return [f"_{name}" for name in encoded.parts], (*context, self._dtype, self._arithmetic)

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, torch.Tensor], context: Any, size: Any, stride: Any
    ) -> "Tensor":
        format, shape, tiled_for, offset, dtype, arithmetic = context
        parts = {name.removeprefix("_"): part for name, part in inner.items()}
        shape = tuple(size) if shape is None else shape
        encoded = Encoded(format, shape, parts=parts, tiled_for=tiled_for)
        return wrap(Cell(encoded), dtype, View(tuple(size), tuple(stride), offset), arithmetic)


def add_methods(methods: Mapping[str, object]) -> None:
    """Sets attributes of `Tensor`, for the modules that import this one."""
    for name, method in methods.items():
        setattr(Tensor, name, method)


def _part_property(name: str) -> property:
    return property(lambda tensor: tensor._cell.encoded.parts.get(name))


def _cache_key(tensor: Tensor) -> str:
    """Returns everything about a tensor that a compiled graph depends on."""
    shapes = [(name, part.shape) for name, part in tensor._cell.encoded.parts.items()]
    flattened = tensor.__tensor_flatten__()
    return repr((tensor._view, tensor.requires_grad, tensor.device, shapes, flattened))


# torch.compile reads each part from the attribute that `__tensor_flatten__` names.
add_methods({f"_{name}": _part_property(name) for name in PART_NAMES})
add_methods({torch_tensors.CACHE_KEY_METHOD: _cache_key})


def wrap(
    cell: Cell,
    dtype: torch.dtype | None = None,
    view: View | None = None,
    arithmetic: Arithmetic = PLAIN,
) -> Tensor:
    """Makes a tensor over this storage. `dtype` defaults to int8 or uint8 for unscaled integers."""
    encoded = cell.encoded
    view = view or View.contiguous(encoded.shape)
    if dtype is None:
        element = encoded.format.dtype
        is_integer = isinstance(element, IntDType) and not encoded.format.is_scaled
        dtype = (torch.int8 if element.min < 0 else torch.uint8) if is_integer else torch.float32
    tensor: Tensor = torch_tensors.make_wrapper_subclass(
        Tensor, *view, dtype=dtype, device=encoded.codes.device
    )
    torch_tensors.forbid_data_pointer(tensor)
    tensor._cell, tensor._view, tensor._dtype, tensor._arithmetic = cell, view, dtype, arithmetic
    return tensor


def whole_view(encoded: Encoded, transposed: bool) -> View:
    view = View.contiguous(encoded.shape)
    return view.transposed() if transposed else view


def stored(tensor: torch.Tensor) -> Stored | torch.Tensor:
    """Returns what a tensor holds, detached from autograd."""
    if isinstance(tensor, Tensor):
        return Stored(tensor._cell.encoded, tensor._view, tensor._dtype)
    return tensor.detach()


Tensor.__module__ = "fewbits"
