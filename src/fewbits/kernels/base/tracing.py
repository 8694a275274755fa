"""Working under torch.compile, which runs our code on tensors that have no values.

Decoding is traced as plain torch. What needs values, or the C++ core, becomes one graph node.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

from fewbits.errors import InputError
from fewbits.numeric.dtypes import BoolDType, CodebookDType, FloatDType, IntDType
from fewbits.numeric.formats import Format

_P = ParamSpec("_P")
_R = TypeVar("_R")
_TENSOR, _SIZE = "<tensor>", "<size>"  # stand for the arguments that a graph computes

# By a node's description: its function, the maker of empty results, and its arguments' structure.
_NODES: dict[str, tuple[Callable[..., Any], Callable[..., Any], Any, list[Any]]] = {}

for _constant in BoolDType, CodebookDType, FloatDType, IntDType, Format:
    pytree.register_constant(_constant)


def is_traced(tensor: torch.Tensor) -> bool:
    return type(tensor) is not torch.Tensor and bool(is_fake(tensor))


def traceable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Lets torch.compile run a public function instead of reading its bytecode."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_dynamo_compiling():
            return torch._dynamo.nonstrict_trace(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def one_node(
    empty_result: Callable[..., Any],
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """For a function without gradients, whose results are new and contiguous.

    `empty_result` takes the same arguments, and makes results of the right shapes and types.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None:
                first = pytree.tree_leaves(args[0])
                if not any(isinstance(t, torch.Tensor) and is_traced(t) for t in first):
                    return function(*args, **kwargs)
            result: _R = _record(function, empty_result, args)
            return result

        return call

    return decorate


def _record(function: Callable[..., Any], empty_result: Callable[..., Any], args: Any) -> Any:
    leaves, structure = pytree.tree_flatten(args)
    kinds = (torch.Tensor, _TENSOR), (torch.SymInt, _SIZE)
    constants = [next((mark for kind, mark in kinds if isinstance(x, kind)), x) for x in leaves]
    description = " ".join(f"{function.__qualname__} {structure} {constants}".split())
    _NODES[description] = function, empty_result, structure, constants
    tensors = [x.detach() for x in leaves if isinstance(x, torch.Tensor)]
    sizes = [x for x in leaves if isinstance(x, torch.SymInt)]
    outputs = iter(torch.ops.fewbits.node(tensors, sizes, description))
    return pytree.tree_map_only(torch.Tensor, lambda _: next(outputs), empty_result(*args))


def _replay(is_real: bool) -> Callable[..., list[torch.Tensor]]:
    def run(tensors: list[torch.Tensor], sizes: list[int], description: str) -> list[torch.Tensor]:
        function, empty_result, structure, constants = _NODES[description]
        given: dict[str, Any] = {_TENSOR: iter(tensors), _SIZE: iter(sizes)}
        leaves = [next(given[x]) if isinstance(x, str) and x in given else x for x in constants]
        arguments = pytree.tree_unflatten(leaves, structure)
        result = (function if is_real else empty_result)(*arguments)
        if is_real:
            _require_same_structure(result, empty_result(*arguments))
        return [x.contiguous() for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]

    return run


def _require_same_structure(result: Any, promised: Any) -> None:
    if getattr(result, "format", None) != getattr(promised, "format", None):
        raise InputError(
            f"these values need {result.format}, but a compiled graph cannot change from "
            f"{promised.format}; ask for that format"
        )


torch.library.define("fewbits::node", "(Tensor[] tensors, SymInt[] sizes, str name) -> Tensor[]")
torch.library.impl("fewbits::node", "default", _replay(is_real=True))
torch.library.register_fake("fewbits::node", _replay(is_real=False))
