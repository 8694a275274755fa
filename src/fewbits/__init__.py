"""Low-precision tensors for PyTorch: make a model smaller and faster, and see what was lost."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from fewbits.evaluation import report as _report
from fewbits.numeric import choices as _choices
from fewbits.numeric.choices import packed, tiled
from fewbits.numeric.dtypes import (
    DType,
    bfloat16,
    codebook_dtype,
    float4_e2m1fn,
    float6_e2m3fn,
    float6_e3m2fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    float_dtype,
    int2,
    int3,
    int4,
    int5,
    int6,
    int7,
    int8,
    int16,
    int32,
    int64,
    iq4,
    nf4,
    tf32,
    uint2,
    uint3,
    uint4,
    uint5,
    uint6,
    uint7,
    uint8,
)  # fmt: skip
from fewbits.numeric.dtypes import boolean as _boolean
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.numeric.promotion import promote_types, result_type
from fewbits.numeric.recipes import Recipe
from fewbits.utils.versions import RELEASE as _RELEASE

if _typing.TYPE_CHECKING:
    from fewbits import training as training
    from fewbits.algorithms.methods import quantize
    from fewbits.checkpoints.native import load_tensors, save_tensors
    from fewbits.evaluation.loss import evaluate
    from fewbits.inference.engine import Engine
    from fewbits.inference.generate import generate
    from fewbits.inference.kv_cache import KVCache
    from fewbits.models.load import load_model
    from fewbits.models.save import save_model
    from fewbits.tensors.core.casting import cast
    from fewbits.tensors.core.tensor import Tensor
    from fewbits.tensors.products.matmul import linear, matmul
    from fewbits.workflows.quantize_model import quantize_model

__version__ = _RELEASE

bool = _boolean  # It is not in __all__, where it would hide Python's own.

__all__ = [
    "DType", "Engine", "Format", "KVCache", "Recipe", "Tensor", "as_dtype", "bfloat16", "cast",
    "codebook_dtype", "evaluate", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "float16", "float32", "float64", "float_dtype", "generate", "int2", "int3", "int4", "int5",
    "int6", "int7", "int8", "int16", "int32", "int64", "iq4", "linear", "load_model",
    "load_tensors", "matmul", "nf4", "packed", "promote_types", "quantize", "quantize_model",
    "result_type", "save_model", "save_tensors", "tf32", "tiled", "uint2", "uint3", "uint4",
    "uint5", "uint6", "uint7", "uint8",
]  # fmt: skip

# These need torch, which takes seconds to import, so they load on first use.
_LAZY = {
    "Tensor": "tensors.core.tensor",
    "_rebuild_tensor": "tensors.core.serialization",
    "cast": "tensors.core.casting",
    "linear": "tensors.products.matmul",
    "matmul": "tensors.products.matmul",
    "quantize": "algorithms.methods",
    "load_tensors": "checkpoints.native",
    "save_tensors": "checkpoints.native",
    "quantize_model": "workflows.quantize_model",
    "generate": "inference.generate",
    "Engine": "inference.engine",
    "KVCache": "inference.kv_cache",
    "evaluate": "evaluation.loss",
    "load_model": "models.load",
    "save_model": "models.save",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "training":
            return _importlib.import_module("fewbits.training")
        if name not in _LAZY:
            raise AttributeError(f"module 'fewbits' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"fewbits.{_LAZY[name]}"), name)
        return value


def _convert(
    cls: type, function: object, types: object, args: _typing.Any = (), kwargs: _typing.Any = None
) -> object:
    from fewbits.tensors.core.casting import convert

    return convert(function, args, kwargs or {})


# torch hands any call to an argument that has this hook, which is how `x.to(dtype)` reaches us.
DType.__torch_function__ = classmethod(_convert)  # type: ignore[attr-defined]


def __dir__() -> list[str]:
    return sorted([*__all__, "bool", "training"])


# The layouts and reports that 0.1.0 pickled name these modules.
_sys.modules.update({"fewbits.numeric.layouts": _choices, "fewbits.models.report": _report})
if "torch" in _sys.modules:  # This lets torch.load(weights_only=True) read our tensors.
    _importlib.import_module("fewbits.tensors")
