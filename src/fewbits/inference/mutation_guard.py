"""Detects, in a fraction of a millisecond, that a model's modules or weights have been replaced.

The fused forward pass holds pointers to a model's weights, and must be rebuilt when one changes.
torch does not announce such changes, so the guard compares a snapshot before every call.
"""

from operator import is_
from typing import Any

import torch
from torch import nn

from fewbits.compat.model_internals import (
    global_hook_tables,
    hook_tables,
    is_output_recorder,
    parameter_table,
    submodule_table,
)
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import fingerprint

# The attributes of transformers' modules that are copied into a fused program.
_SETTINGS = "scaling", "sliding_window", "use_rope", "variance_epsilon", "attention_dropout"


class MutationGuard:
    """Remembers the submodules, parameters and stored bytes of some modules."""

    def __init__(self, roots: list[nn.Module]) -> None:
        modules = [module for root in roots for module in root.modules()]
        self._hooks = [table for module in modules for table in hook_tables(module)]
        self._hooks += global_hook_tables()
        self.parameters = [p for root in roots for p in root.parameters()]
        self._packed = [p for p in self.parameters if isinstance(p, Tensor)]
        self._plain = [p for p in self.parameters if not isinstance(p, Tensor)]
        self._children = [submodule_table(root) for root in roots]
        entries: list[tuple[dict[str, Any], str]] = []
        for module in modules:
            attributes = vars(module)
            entries += [(attributes, key) for key in ("forward", *attributes.keys() & _SETTINGS)]
            for table in submodule_table(module), parameter_table(module):
                entries += [(table, key) for key in table]
        self._tables, self._keys = zip(*entries, strict=True)
        self._objects, self._numbers = self._snapshot()

    def _snapshot(self) -> tuple[list[object], list[int]]:
        """Returns objects to compare by identity, and numbers to compare by value."""
        # This runs for every token, so each loop is a `map`, which runs in C.
        objects = [*map(dict.get, self._tables, self._keys), *fingerprint(self._packed)]
        return objects, [*map(torch.Tensor.data_ptr, self._plain), *map(len, self._children)]

    def sees_a_change(self) -> bool:
        # A packed weight becomes a plain one in place when it is unfrozen for training.
        if not all(type(weight) is Tensor for weight in self._packed):
            return True
        objects, numbers = self._snapshot()
        return numbers != self._numbers or not all(map(is_, objects, self._objects))

    def sees_hooks(self) -> bool:
        """Tells whether a forward hook would be skipped if the modules were not called."""
        if not any(self._hooks):
            return False
        return not all(is_output_recorder(hook) for table in self._hooks for hook in table.values())
