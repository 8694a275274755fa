"""The modules that released versions of fewbits named in pickles, and where their classes are now.

`torch.save(model)` records each class's module and name, so these paths have to stay importable.
"""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGES = "fewbits.models", "fewbits.structure"
_MODULES = {
    "fewbits.kernels.blocks": "fewbits.kernels.storage.blocks",
    "fewbits.kernels.cache": "fewbits.kernels.ops.cache",
    "fewbits.models.fusion": "fewbits.inference.fused_forward",
    "fewbits.models.kv_cache": "fewbits.inference.kv_cache",
    "fewbits.models.plugin": "fewbits.models.hf_quantizer",
    "fewbits.models.report": "fewbits.evaluation.report",
    "fewbits.numeric.layouts": "fewbits.numeric.choices",
    "fewbits.structure.slots": "fewbits.modules.parameters",
}
_RENAMED = {"Slot": "ParameterRef"}


def _moved(module: str, name: str) -> object:
    # Tools probe every module for names such as `__file__`, which must not import anything.
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(module), _RENAMED.get(name, name))


class _Finder:
    """Makes an empty module for each old path, which looks its names up in the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _MODULES and name not in _PACKAGES:
            return None
        return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _MODULES:
            vars(module)["__getattr__"] = partial(_moved, _MODULES[module.__name__])


def install() -> None:
    sys.meta_path.append(_Finder())
