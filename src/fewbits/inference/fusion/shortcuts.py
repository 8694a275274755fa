"""Speeds up the layers that transformers' own code has to run.

Most of a small model's decode step goes into Python's way to each packed weight. So that code runs
on shallow copies of its modules, whose linear layers, norms, MLPs and experts are each replaced by
one call into the core. A module is recognized by the names that its `forward` uses, so that one
with a clamp or a scale of its own is left alone. Its class is then checked on random inputs.
"""

import dis
import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fewbits.inference.fusion.mixtures import given_routing
from fewbits.inference.fusion.parts import FusedExperts, FusedPart
from fewbits.inference.fusion.reader import (
    STOCK_PACKAGES,
    NotCoveredError,
    Reader,
    Steps,
    may_be_copied,
)
from fewbits.inference.fusion.self_check import agree, noise_maker, plain_copy
from fewbits.inference.fusion.sublayers import Mlp, Sink, Source, copy, write
from fewbits.kernels.cpu import CpuBackend
from fewbits.kernels.ops.steps import Buffer
from fewbits.modules.stand_ins import with_attributes

_MLPS = [
    Mlp(""),
    Mlp("", None),
    Mlp("", None, "fc1", "fc2", "activation_fn"),
    Mlp("", None, "dense_h_to_4h", "dense_4h_to_h", "act"),
]
_RMS_NORM = {
    "dtype",
    "to",
    "torch",
    "float32",
    "pow",
    "mean",
    "rsqrt",
    "variance_epsilon",
    "weight",
}
_EXPERTS = {
    "torch", "nn", "functional", "zeros_like", "no_grad", "one_hot", "num_experts", "permute",
    "greater", "sum", "nonzero", "where", "linear", "gate_up_proj", "chunk", "act_fn", "down_proj",
    "index_add_", "to", "dtype",
}  # fmt: skip
_AGREEING: dict[tuple[object, ...], bool] = {}  # by the `forward` of a module and its descendants
Replacements = dict[str, Any]  # by a child's name: its stand-in, or the replacements within it


class Shortcuts:
    """The stand-ins for some modules' descendants."""

    def __init__(self, reader: Reader, backend: CpuBackend) -> None:
        self._reader, self._backend = reader, backend

    def within(self, module: nn.Module, known: Replacements | None = None) -> Replacements:
        """Returns what can be replaced in a module. It is empty if a copy would not do as well.

        known: the children whose stand-ins are made already.
        """
        kind: Any = type(module)
        is_stock = kind.__module__.startswith(STOCK_PACKAGES)
        if (
            not is_stock
            or _changes_itself(kind)
            or isinstance(module, nn.Sequential | nn.ModuleDict)
        ):
            return {}
        found = dict(known or {})
        for name, child in module.named_children():
            if stand_in := found.get(name) or self._stand_in(child):
                found[name] = stand_in
            elif may_be_copied(child) and (inner := self.within(child)):
                found[name] = inner
        return found

    def _stand_in(self, module: nn.Module) -> FusedPart | None:
        with suppress(NotCoveredError):
            if part := self._fused(module):
                is_known = type(module) in (nn.Linear, Conv1D, nn.LayerNorm)
                return part if is_known or self._agrees(module) else None
        return None

    def _fused(self, module: Any) -> FusedPart | None:
        reader, names = self._reader, _names_in(type(module).forward)
        reader.steps, mlp = Steps(), next((m for m in _MLPS if names == _names_of(m)), None)
        if type(module) in (nn.Linear, Conv1D):
            linear = reader.linear(module, "")
            x, result = Buffer("x", linear.inputs), Buffer("result", linear.outputs)
            write(reader, x, linear, Sink(result))
        elif type(module) is nn.LayerNorm or names == _RMS_NORM:
            norm = reader.norm(module, "")._replace(offset=0)
            if norm.weight is None or norm.weight.ndim != 1:
                return None
            x, result = Buffer("x", len(norm.weight)), Buffer("result", len(norm.weight))
            copy(reader, Source(x, norm), Sink(result))
        elif mlp:
            x = Buffer("x", reader.linear(module, mlp.up).inputs)
            result = Buffer("result", reader.linear(module, mlp.down).outputs)
            mlp.emit(reader, module, Source(x), Sink(result))
        elif names == _EXPERTS:
            reader.require_stock(module)
            return FusedExperts(module, self._backend, given_routing(reader, module))
        else:
            return None
        reader.require_stock(module)
        return FusedPart(module, self._backend, reader.steps.main, x, result)

    def _agrees(self, module: nn.Module) -> bool:
        key = tuple(type(each).forward for each in module.modules())
        if key not in _AGREEING:
            other = plain_copy(module, {})
            part = self._fused(other)
            assert part is not None
            inputs = part.sample(noise_maker())
            with torch.no_grad():
                _AGREEING[key] = agree(part(*inputs), other(*inputs))
        return _AGREEING[key]


def replaced(module: Any, replacements: Replacements) -> Any:
    """Returns a shallow copy of a module with these replacements. A `ModuleList` becomes a list."""
    children = {
        name: replaced(getattr(module, name), each) if type(each) is dict else each
        for name, each in replacements.items()
    }
    if isinstance(module, nn.ModuleList):
        return [children.get(str(index), child) for index, child in enumerate(module)]
    return with_attributes(module, children)


def _names_of(mlp: Mlp) -> set[str]:
    return {name for name in (mlp.gate, mlp.up, mlp.down, mlp.activation) if name}


@cache
def _names_in(forward: Any) -> frozenset[str]:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return frozenset(code.co_names if code else ())


@cache
def _changes_itself(kind: Any) -> bool:
    """Tells whether `forward`, or a method it calls, sets an attribute, which a copy loses."""
    seen, pending = set(), ["forward"]
    while pending:
        seen.add(name := pending.pop())
        method = inspect.unwrap(getattr(kind, name))
        # A name such as `to` is more likely a tensor's method than the module's.
        if not inspect.isfunction(method) or (hasattr(nn.Module, name) and name != "forward"):
            continue
        names = {*method.__code__.co_names}
        stores = any(each.opname == "STORE_ATTR" for each in dis.get_instructions(method))
        if stores or names & {"setattr", "register_buffer"}:
            return True
        pending += [n for n in names - seen if inspect.isfunction(getattr(kind, n, None))]
    return False
