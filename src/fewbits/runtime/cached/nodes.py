"""Turns a compiled model into JSON and arrays, and back. Only the types in a table are ever made.

A node is a list: the name of its type, and then its items. An item is a scalar, or a list that
holds the index of an earlier node. Equal nodes are stored once, and so is a tied weight.
"""

from collections.abc import Callable, Hashable
from dataclasses import fields
from typing import Any

import numpy as np

from fewbits.kernels import _core
from fewbits.kernels.cache_rows import CacheRows
from fewbits.kernels.native import TiledMatrix, Tiles
from fewbits.numeric import dtypes
from fewbits.numeric.formats import as_format
from fewbits.runtime import graph, prediction, requests, steps
from fewbits.runtime.cached import model
from fewbits.runtime.cached.model import NotCacheableError
from fewbits.runtime.steps import Array, Weight

Node = list[Any]
_ALIGNMENT = 64  # a cache line
_DTYPES = dtypes.IntDType, dtypes.FloatDType, dtypes.CodebookDType, dtypes.TrellisDType
_TUPLES = {
    kind
    for module in (graph, model, prediction, requests, steps)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, tuple)
} | {Tiles}


class Flattened:
    """A value's nodes, of which the last is the value itself, and its arrays by their offsets."""

    def __init__(self, value: object) -> None:
        self.nodes: list[Node] = []
        self.arrays: dict[int, Array] = {}
        self.nbytes = 0
        self._indices: dict[str, int] = {}
        self._offsets: dict[Hashable, int] = {}
        self._kinds: dict[Hashable, int] = {}
        self._item(value)

    def _item(self, value: Any) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        name, items = self._parts(value)
        node = [name, *map(self._item, items)]
        if (index := self._indices.setdefault(repr(node), len(self.nodes))) == len(self.nodes):
            self.nodes.append(node)
        return [index]

    def _parts(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        if isinstance(value, Weight):
            number = self._kinds.setdefault(value.kind, len(self._kinds))
            return kind.__name__, value._replace(kind=number)
        if isinstance(value, CacheRows):
            return "CacheRows", (_name_of(value), value.dims)
        if isinstance(value, TiledMatrix):
            return kind.__name__, [value.tiles]
        if isinstance(value, dtypes.Specials):
            return kind.__name__, [value.name]
        if kind in _DTYPES:
            return kind.__name__, [getattr(value, field.name) for field in fields(value)]
        if kind in _TUPLES or kind in (list, set):
            return kind.__name__, value
        if isinstance(value, tuple):  # Any other only names something, and equals a plain one.
            return "tuple", value
        if kind is dict:
            return "dict", value.items()
        if hasattr(value, "__dlpack__"):
            array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
            return "array", (self._offset(array), array.dtype.name, *array.shape)
        raise NotCacheableError(f"a {kind.__name__} is not plain data")

    def _offset(self, array: Array) -> int:
        identity = array.ctypes.data, array.dtype, array.shape, array.strides
        if identity not in self._offsets:
            self._offsets[identity], self.arrays[self.nbytes] = self.nbytes, array
            self.nbytes += array.nbytes + -array.nbytes % _ALIGNMENT or _ALIGNMENT
        return self._offsets[identity]


def _name_of(rows: CacheRows) -> str:
    try:
        if as_format(name := str(rows.format)) == rows.format:
            return name
    except ValueError:
        pass
    raise NotCacheableError("the format of its KV cache has no name")


def restored(nodes: list[Node], data: Any, kernels: _core.Kernels) -> Any:
    """Returns the value of the last node. Its arrays are views of the buffer `data`."""
    makers: dict[str, Callable[..., object]] = {x.__name__: x for x in (*_TUPLES, *_DTYPES)}
    makers |= {
        "CacheRows": lambda format, dims: CacheRows(as_format(format), dims),
        "TiledMatrix": lambda tiles: TiledMatrix(kernels, tiles),
        "Specials": lambda name: dtypes.Specials[name],
        "list": lambda *items: [*items],
        "set": lambda *items: {*items},
        "tuple": lambda *items: items,
        "dict": lambda *pairs: dict(pairs),
        "array": lambda offset, dtype, *shape: np.ndarray(shape, dtype, data, offset),
    }
    values: list[object] = []
    for name, *items in nodes:
        values.append(makers[name](*[values[x[0]] if type(x) is list else x for x in items]))
    return values[-1]
