"""Gives gradients to the outputs of a fused call, by repeating it unfused in the backward pass.

Norms and biases require gradients by default, so a call outside `no_grad` does not show that any
will be asked for. This way, only a call that gets a backward pass pays for one.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import DynamicCache

from fewbits.compat.torch_pytree import tree_flatten, tree_unflatten
from fewbits.errors import InputError
from fewbits.inference.fusion.mutation_guard import MutationGuard
from fewbits.inference.kv_cache import CACHE_NAMES, Call, cache_in
from fewbits.modules.replacements import replaced_weight
from fewbits.tensors.core.tensor import without_override

Place = tuple[nn.Module, str, torch.Tensor]  # a parameter, with its module and its name there
Tensors = list[torch.Tensor]
_MARK = "fewbits_lacks_gradients"  # It is an attribute, so that a copy of the cache has it too.
_REMEDY = "call model.train() before the forward pass, which then runs unfused"


class _Replayed(torch.autograd.Function):
    """Makes outputs depend on some sources, from which `replay` computes them again."""

    @staticmethod
    def forward(
        ctx: Any, replay: Any, outputs: Tensors, frozen: Tensors, *sources: torch.Tensor
    ) -> Any:
        ctx.replay, ctx.count = replay, len(sources)
        ctx.save_for_backward(*sources, *frozen)  # torch then notices if one is changed in place.
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        is_differentiated_again = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # The gradients stop at these views, so a source's hooks and its own sources run once.
            views = [x.view_as(x) for x in ctx.saved_tensors[: ctx.count]]
            pairs = zip(ctx.replay(views), gradients, strict=True)
            used = [(x, g) for x, g in pairs if g is not None and x.requires_grad]
        found = torch.autograd.grad(
            [x for x, _ in used],
            views,
            [g for _, g in used],
            create_graph=is_differentiated_again,
            allow_unused=True,
        )
        return None, None, None, *found


def is_recorded(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def trainable_and_frozen(places: list[Place]) -> tuple[list[Place], Tensors]:
    with without_override():  # Otherwise each packed weight would be asked through Python.
        frozen = [x for *_, x in places if not x.requires_grad]
        return [place for place in places if place[2].requires_grad], frozen


def holds_tokens(cache: Any) -> bool:
    return cache is not None and bool(cache.get_seq_length())


def lacks_gradients(cache: Any) -> bool:
    """Tells whether a cache holds keys to which an unfused call would have attached gradients."""
    return getattr(cache, _MARK, False) and holds_tokens(cache)


def keep_gradients_in(cache: Any, config: Any) -> None:
    """Undoes fewbits' choice of format for an empty cache, so that training rounds no keys."""
    is_packed = any(getattr(x, "is_automatic", False) for x in getattr(cache, "layers", ()))
    if is_packed and not holds_tokens(cache):
        cache.layers = DynamicCache(config=config).layers


def _floats(output: Any) -> dict[Any, torch.Tensor]:
    fields = output.items() if isinstance(output, dict) else enumerate(output)
    return {k: x for k, x in fields if isinstance(x, torch.Tensor) and x.is_floating_point()}


def _attached(output: Any, replay: Any, sources: Tensors, frozen: Tensors) -> Any:
    floats = _floats(output)
    results = _Replayed.apply(replay, [*floats.values()], frozen, *sources)  # type: ignore[no-untyped-call]
    changed = output if isinstance(output, dict) else [*output]
    for key, x in zip(floats, results, strict=True):
        changed[key] = x
    return changed if isinstance(output, dict) else tuple(changed)


def refusing_gradients(output: Any, sources: Tensors) -> Any:
    """Makes the backward pass raise, for a call that read a cache which lacks gradients."""

    def refuse(_: object) -> NoReturn:
        raise InputError(f"gradients cannot reach a cache that a fused call filled; {_REMEDY}")

    return _attached(output, refuse, sources, [])


def unmark(cache: Any) -> None:
    """Notes that an empty cache is about to be filled in the ordinary way."""
    if getattr(cache, _MARK, False) and not holds_tokens(cache):
        delattr(cache, _MARK)


def with_replay(
    fused: Callable[[Call], Any],
    unfused: Callable[..., Any],
    inputs: Call,
    trainable: list[Place],
    frozen: Tensors,
    guard: MutationGuard,
) -> Any:
    """Returns the output of a fused call, whose cache is empty, with the gradients of `unfused`."""
    caches = {name: copy.deepcopy(x) for name, x in inputs.items() if name in CACHE_NAMES}
    leaves, structure = tree_flatten({k: x for k, x in inputs.items() if k not in caches})
    recorded = [index for index, x in enumerate(leaves) if is_recorded(x)]
    sources = [leaves[index] for index in recorded] + [x for *_, x in trainable]
    with torch.no_grad():
        output = fused(inputs)
    # The caller may write to its ids or its mask before the backward pass.
    kept = [x.clone() if isinstance(x, torch.Tensor) and not x.requires_grad else x for x in leaves]

    def replay(views: Tensors) -> Tensors:
        if guard.sees_a_new_structure():
            raise InputError(f"the model has changed since its fused forward pass; {_REMEDY}")
        given = dict(zip(recorded, views, strict=False))
        call = tree_unflatten([given.get(index, x) for index, x in enumerate(kept)], structure)
        with ExitStack() as stack:
            for (module, name, _), view in zip(trainable, views[len(recorded) :], strict=True):
                stack.enter_context(replaced_weight(module, name, view))
            return [*_floats(unfused(**call, **copy.deepcopy(caches))).values()]

    for each in cache_in(inputs), *(output.values() if isinstance(output, dict) else output):
        if hasattr(each, "get_seq_length"):
            setattr(each, _MARK, True)
    return _attached(output, replay, sources, frozen)
