"""Layers whose weight is computed from other tensors: parametrized, pruned or normalized ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.utils import parametrize

from fewbits.compat.introspection import parameter_table
from fewbits.compat.torch_training import (
    Convolution,
    forget_weight_hook,
    forget_weight_norm_loading,
    weight_hooks,
)
from fewbits.modules.parameters import is_transformers_model
from fewbits.numeric.recipes import Recipe, format_for

_LAYERS = nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, Convolution


@contextmanager
def with_plain_weights(
    model: nn.Module, is_wanted: Callable[[str, nn.Module], bool], lasts: bool
) -> Iterator[None]:
    """Gives the wanted layers their computed weights as ordinary parameters.

    They are put back if the block fails, and also at its end unless the change `lasts`.
    """
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, _LAYERS) or type(module).__name__.endswith("Conv1D")
        if (parametrize.is_parametrized(module) or weight_hooks(module)) and is_wanted(name, module)
    }
    with ExitStack() as undo:
        for name in layers.keys() - _built_so(model) if layers else ():
            module = layers[name]
            undo.callback(_restore, module, type(module), dict(vars(module)))
            _make_plain(module)
        yield
        if lasts:
            undo.pop_all()


def packs_layer(recipe: Recipe, name: str, module: nn.Module) -> bool:
    return format_for(recipe, [name], isinstance(module, nn.Embedding)) is not None


def _built_so(model: nn.Module) -> set[str]:
    """Names the layers that transformers itself parametrizes, and so must find in a saved model."""
    if not is_transformers_model(model):
        return set()
    from fewbits.modules.meta_model import skeleton_like  # This imports transformers.

    built = skeleton_like(model).named_modules()
    return {name for name, module in built if parametrize.is_parametrized(module)}


def _restore(module: nn.Module, kind: type, attributes: dict[str, object]) -> None:
    module.__class__ = kind
    vars(module).clear()
    vars(module).update(attributes)


@torch.no_grad()
def _make_plain(module: nn.Module) -> None:
    """torch's own functions would overwrite the source tensors, which other layers may share."""
    vars(module).update(
        {k: x.copy() for k, x in vars(module).items() if isinstance(x, dict | list)}
    )
    values, is_trained = {}, any(each.requires_grad for each in module.parameters())
    if parametrize.is_parametrized(module):
        values = {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        forget_weight_norm_loading(module)
    for name, hook in weight_hooks(module).items():
        hook(module, ())  # The weight may be out of date since the last call.
        values[name] = vars(module).pop(name)
        forget_weight_hook(module, name, hook)
    for name, value in values.items():
        parameter_table(module)[name] = nn.Parameter(value.detach(), is_trained)
