"""Support for torch.compile, which runs fewbits on fake tensors that have no values.

Dequantization is traced as plain torch. A function that needs values, or the C++ core, becomes one
opaque node of the graph.

Those functions are not `torch.library.custom_op`s, for two reasons. Its schemas cannot describe
their formats and nested tensors. And every eager call would go through the dispatcher, which costs
about 10 microseconds where `opaque_node` costs about 1.5. So they share one operator,
`fewbits::node`, which is called only from compiled graphs.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from fewbits.compat import torch_pytree as pytree
from fewbits.compat.torch_compile import in_fake_mode, is_fake, nonstrict_trace
from fewbits.errors import InputError
from fewbits.numeric.dtypes import BoolDType, CodebookDType, FloatDType, IntDType, TrellisDType
from fewbits.numeric.formats import Format

_P = ParamSpec("_P")
_R = TypeVar("_R")
_TENSOR, _SIZE = "<tensor>", "<size>"  # placeholders for the arguments that a graph computes
_NONE = "<none>"
_GENERATORS: dict[int, torch.Generator] = {}

# Maps a node's description to its function, its `empty_result`, and the structure and constant
# leaves of its arguments.
_NODES: dict[str, tuple[Callable[..., Any], Callable[..., Any], Any, list[Any]]] = {}

for _constant in BoolDType, CodebookDType, FloatDType, IntDType, TrellisDType, Format:
    pytree.register_constant(_constant)


def is_traced(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor is fake, as it is while torch.compile traces."""
    return type(tensor) is not torch.Tensor and bool(is_fake(tensor))


class GeneratorKey(NamedTuple):
    """Stands for a torch.Generator, which a graph cannot hold."""

    key: int

    @property
    def generator(self) -> torch.Generator:
        return _GENERATORS[self.key]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(generator: torch.Generator) -> None:
    _GENERATORS[id(generator)] = generator


def _as_traced(argument: object) -> object:
    """Replaces the arguments that Dynamo cannot pass on."""
    if isinstance(argument, torch.Generator):
        _remember(argument)
        return GeneratorKey(id(argument))
    return _NONE if argument is None else argument


def traceable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes torch.compile trace a public function by running it, not by reading its bytecode."""

    @wraps(function)
    def traced(*args: Any, **kwargs: Any) -> _R:
        def given(x: object) -> Any:
            return None if isinstance(x, str) and x == _NONE else x

        return function(*map(given, args), **{name: given(x) for name, x in kwargs.items()})

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_dynamo_compiling():
            given, named = map(_as_traced, args), {k: _as_traced(x) for k, x in kwargs.items()}
            return nonstrict_trace(traced)(*given, **named)
        return function(*args, **kwargs)

    return call


def opaque_node(
    empty_result: Callable[..., Any],
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Makes a function a single opaque node under torch.compile.

    The function must have no gradient, be called with positional arguments, and return new tensors.
    `empty_result` takes the same arguments, and returns contiguous results of the right shapes and
    dtypes.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if not in_fake_mode():
                first = pytree.tree_leaves(args[0])
                if not any(isinstance(t, torch.Tensor) and is_traced(t) for t in first):
                    return function(*args, **kwargs)
            result: _R = _record(function, empty_result, args)
            return result

        return call

    return decorate


def _record(function: Callable[..., Any], empty_result: Callable[..., Any], args: Any) -> Any:
    """Adds a call of `function` to the graph that is being traced."""
    leaves, structure = pytree.tree_flatten(args)
    constants = [_placeholder_or_constant(x) for x in leaves]
    description = " ".join(f"{function.__qualname__} {structure} {constants}".split())
    _NODES[description] = function, empty_result, structure, constants
    tensors = [x.detach() for x in leaves if isinstance(x, torch.Tensor)]
    sizes = [x for x in leaves if isinstance(x, torch.SymInt)]
    outputs = iter(torch.ops.fewbits.node(tensors, sizes, description))
    return pytree.tree_map_only(torch.Tensor, lambda _: next(outputs), empty_result(*args))


def _placeholder_or_constant(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return _TENSOR
    return _SIZE if isinstance(leaf, torch.SymInt) else leaf


def _replay(is_real: bool) -> Callable[..., list[torch.Tensor]]:
    """Returns the implementation of `fewbits::node` for real tensors, or for fake ones."""

    def run(tensors: list[torch.Tensor], sizes: list[int], description: str) -> list[torch.Tensor]:
        function, empty_result, structure, constants = _NODES[description]
        given: dict[str, Any] = {_TENSOR: iter(tensors), _SIZE: iter(sizes)}
        leaves = [next(given[x]) if isinstance(x, str) and x in given else x for x in constants]
        arguments = pytree.tree_unflatten(leaves, structure)
        result = (function if is_real else empty_result)(*arguments)
        if is_real:
            _require_same_format(result, empty_result(*arguments))
        return [x.contiguous() for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]

    return run


def _require_same_format(result: Any, promised: Any) -> None:
    if getattr(result, "format", None) != getattr(promised, "format", None):
        raise InputError(
            f"these values need {result.format}, but a compiled graph cannot change from "
            f"{promised.format}; ask for that format"
        )


torch.library.define("fewbits::node", "(Tensor[] tensors, SymInt[] sizes, str name) -> Tensor[]")
torch.library.impl("fewbits::node", "default", _replay(is_real=True))
torch.library.register_fake("fewbits::node", _replay(is_real=False))
