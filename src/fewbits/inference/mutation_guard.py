"""Noticing, in a fraction of a millisecond, that a model is no longer as it was."""

from operator import is_
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import fingerprint

_SETTINGS = "scaling", "sliding_window", "use_rope", "variance_epsilon", "attention_dropout"


class MutationGuard:
    """Remembers the submodules, parameters and stored bytes of some modules."""

    def __init__(self, roots: list[nn.Module]) -> None:
        self._modules = [module for root in roots for module in root.modules()]
        self._hooks = [h for m in self._modules for h in (m._forward_hooks, m._forward_pre_hooks)]
        self._hooks += [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
        self.parameters = [p for root in roots for p in root.parameters()]
        self._packed = [p for p in self.parameters if isinstance(p, Tensor)]
        self._plain = [p for p in self.parameters if not isinstance(p, Tensor)]
        self._sized = [module._modules for module in roots]
        entries: list[tuple[Any, str]] = []
        for module in self._modules:
            entries += [
                (vars(module), key) for key in ("forward", *vars(module).keys() & _SETTINGS)
            ]
            entries += [
                (held, key) for held in (module._modules, module._parameters) for key in held
            ]
        self._tables, self._keys = zip(*entries, strict=True)
        self._objects, self._numbers = self._look()

    def _look(self) -> tuple[list[object], list[int]]:
        # All loops run in C.
        objects = [
            *map(dict.get, self._tables, self._keys),
            *fingerprint(self._packed),
        ]
        return objects, [*map(torch.Tensor.data_ptr, self._plain), *map(len, self._sized)]

    def sees_a_change(self) -> bool:
        if not all(type(weight) is Tensor for weight in self._packed):  # unpacked to be trained
            return True
        objects, numbers = self._look()
        return numbers != self._numbers or not all(map(is_, objects, self._objects))

    def sees_hooks(self) -> bool:
        """transformers leaves its own in place, idle, after returning hidden states once."""
        if not any(self._hooks):
            return False
        origins = (
            getattr(hook, "__module__", "") for hooks in self._hooks for hook in hooks.values()
        )
        return any(not str(origin).startswith("transformers.utils.") for origin in origins)
