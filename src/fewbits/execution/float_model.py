"""The model before it is quantized: in memory, or read from its files a block at a time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fewbits.errors import InputError
from fewbits.execution.batches import inference
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.tensors.core.tensor import Tensor


class FloatModel:
    """The original model, with all of its weights in memory.

    A streamed subclass loads one block at a time, so read weights through `weight`, and call the
    model only inside `running`.
    """

    is_streamed = False

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self.parameter_refs = parameter_refs(model)
        # By name, the weights whose groups are to run along this order of their columns.
        self.column_orders: dict[str, torch.Tensor] = {}

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The members of the outermost lists of modules, such as a transformer's layers."""
        return [*dict.fromkeys(_blocks(self.model))]

    @cached_property
    def _block_index(self) -> dict[nn.Module, int]:
        return {module: i for i, block in enumerate(self.blocks) for module in block.modules()}

    def block_of(self, ref: ParameterRef) -> int | None:
        """Returns the index of the block that has the parameter, or None unless exactly one has."""
        found = {self._block_index.get(place.module) for place in ref.places}
        return found.pop() if len(found) == 1 else None

    @cached_property
    def tables(self) -> set[ParameterRef]:
        """The weights that have a row for each token: the embeddings, and an untied head."""
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        heads = (x for x in self.parameter_refs if x.role and x.places[0].module is head)
        return {*heads, *(ref for ref in self.parameter_refs if ref.role == "embeddings")}

    @property
    def has_experts(self) -> bool:
        return any(ref.kind == "experts" for ref in self.parameter_refs)

    @property
    def device(self) -> torch.device:
        return self.parameter_refs[0].parameter.device

    def load_block(self, block: int | None) -> None:
        """Loads this block's weights if they are streamed. None frees the loaded block."""

    def weight(self, ref: ParameterRef) -> torch.Tensor:
        """Returns the parameter's values, after loading its block if need be."""
        if (block := self.block_of(ref)) is not None:
            self.load_block(block)
        return ref.current.detach()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Makes the model ready to be called, in eval mode and without gradients."""
        with inference(self.model):
            yield

    def copy(self) -> Any:
        """Returns a copy that shares the parameters: quantizing replaces but never changes them."""
        self.load_block(None)
        return copy.deepcopy(self.model, {id(p): p for p in self.model.parameters()})

    def check_values(self) -> None:
        """Raises if a parameter is already quantized, has no data, or is not finite."""
        for ref in self.parameter_refs:
            values = self.weight(ref)
            if isinstance(values, Tensor):
                raise InputError(
                    f"{ref.name} is already quantized, to {values.format}; "
                    "start from the original, or from a transformers model's dequantize()"
                )
            if values.is_meta:
                raise InputError(
                    f"{ref.name} is on the meta device; load the model's weights first"
                )
            has_floats = values.is_floating_point() and values.numel()
            if has_floats and not torch.stack(values.aminmax()).isfinite().all():
                raise InputError(f"{ref.name} holds NaN or infinity; the model is damaged")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child)
