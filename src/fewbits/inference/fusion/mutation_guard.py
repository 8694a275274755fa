"""Detects, in a fraction of a millisecond, that a body's modules, weights or config have changed.

Fused steps hold pointers to a model's weights, and must be rebuilt when one is replaced. torch does
not announce such changes, so the guard compares a snapshot before every call.
"""

from copy import deepcopy
from operator import is_
from typing import Any

import torch
from torch import nn

from fewbits.compat.introspection import parameter_table
from fewbits.compat.model_internals import buffer_table, hook_tables, submodule_table
from fewbits.inference.fusion.reader import Watched
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import fingerprint

_PLAIN_VALUES = bool, int, float, str, type(None), list, tuple, dict


class MutationGuard:
    """Remembers a body's submodules, hooks, parameters and stored bytes, and a config."""

    def __init__(self, body: Any, config: Any, watched: Watched) -> None:
        entries, self._functions = [*watched.attributes.values()], watched.functions
        self._results = [function() for function in self._functions]
        self._sized: list[dict[Any, Any]] = [vars(config)]
        tensors: list[torch.Tensor] = [*body.parameters()]
        for module in body.modules():
            tables = [submodule_table(module), parameter_table(module)]
            if module is not body:
                entries.append((vars(module), "forward"))
                self._sized += hook_tables(module)
            # A rotary embedding replaces its buffers as it runs, and steps hold none of those.
            if not hasattr(module, "rope_type"):
                tables.append(buffer_table(module))
                tensors += module.buffers(recurse=False)
            entries += [(table, key) for table in tables for key in table]
            if isinstance(module, nn.ModuleList):
                self._sized.append(submodule_table(module))
        self._tables, self._keys = zip(*entries, strict=True)
        self._packed = [each for each in tensors if isinstance(each, Tensor)]
        self._plain = [each for each in tensors if type(each) in (torch.Tensor, nn.Parameter)]
        self._objects, self._numbers = self._snapshot()
        self._stored = fingerprint(self._packed)
        self._config = vars(config)
        plain = {k: v for k, v in self._config.items() if isinstance(v, _PLAIN_VALUES)}
        plain.pop("quantization_config", None)
        self._names, self._values = [*plain], deepcopy([*plain.values()])

    def _snapshot(self) -> tuple[list[object], list[int]]:
        """Returns objects to compare by identity, and numbers to compare by value."""
        # This runs for every token, so each loop is a `map`, which runs in C.
        objects: list[object] = [*map(dict.get, self._tables, self._keys)]
        return objects, [*map(torch.Tensor.data_ptr, self._plain), *map(len, self._sized)]

    def sees_a_change(self) -> bool:
        if self.sees_a_new_structure():
            return True
        return not all(map(is_, fingerprint(self._packed), self._stored))

    def sees_a_new_structure(self) -> bool:
        """Ignores the packed weights' bytes, which their first product lays out anew."""
        # A packed weight becomes a plain one in place when it is unfrozen for training.
        if self._packed and {*map(type, self._packed)} != {Tensor}:
            return True
        objects, numbers = self._snapshot()
        if numbers != self._numbers or not all(map(is_, objects, self._objects)):
            return True
        if [function() for function in self._functions] != self._results:
            return True
        return [*map(self._config.get, self._names)] != self._values
