"""Streaming: reading a float model from its safetensors files one block at a time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from fewbits.checkpoints.native import open_checkpoint
from fewbits.execution.float_model import FloatModel
from fewbits.kernels.base.memory import release_free_memory
from fewbits.models.carrying import carry
from fewbits.models.placing import Placer
from fewbits.models.stored import opened
from fewbits.modules.parameters import parameter_refs


class StreamedFloatModel(FloatModel):
    """A float model that holds the matrices of only one block.

    Vectors, tied weights and everything outside the blocks stay in memory.
    """

    is_streamed = True

    def __init__(self, source: str, config: Any, device: torch.device) -> None:
        self._device = device
        self._held: int | None = None
        self._keys: dict[int | None, list[str]] = defaultdict(list)
        self._block_by_name: dict[str, int] = {}
        with opened(source, config) as stored:
            self._files, names = stored.paths, [tensor.name for tensor in stored.listing.tensors]
            self._placer = Placer(source, config, names, device)
            super().__init__(self._placer.model)
            self._divide_keys()
            self._placer.finish(self._read(None), self._block_by_name)
            carry(self.model, stored.carried, stored.read)
        self.parameter_refs = parameter_refs(self.model)

    @property
    def device(self) -> torch.device:
        return self._device

    def _divide_keys(self) -> None:
        """Finds the block that each stored tensor is read with, or None if it is read once."""
        ties = self.model.all_tied_weights_keys
        blocks = {
            ref.name: self.block_of(ref)
            for ref in self.parameter_refs
            if ref.parameter.ndim > 1 and len(ref.places) == 1
        } | dict.fromkeys([*ties, *ties.values()])
        for key, destination in self._placer.destinations.items():
            found = {blocks.get(name) for name in destination.names}
            block = found.pop() if len(found) == 1 else None
            self._keys[block].append(key)
            if block is not None:
                self._block_by_name |= dict.fromkeys(destination.names, block)

    def _read(self, block: int | None) -> dict[str, torch.Tensor]:
        with open_checkpoint(self._files) as checkpoint:
            return {key: checkpoint.read(key) for key in self._keys[block]}

    def load_block(self, block: int | None) -> None:
        if block == self._held:
            return
        for ref in self.parameter_refs:
            if self._held is not None and self._block_by_name.get(ref.name) == self._held:
                ref.set(ref.parameter.detach())
        self._held = block
        release_free_memory()
        if block is not None:
            self._placer.place(self._read(block))
            self.blocks[block].requires_grad_(False)

    @contextmanager
    def running(self) -> Iterator[None]:
        def enter(index: int, *_: object) -> None:
            self.load_block(index)

        with super().running(), ExitStack() as hooks:
            hooks.callback(self.load_block, None)
            for index, block in enumerate(self.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(enter, index)))
            yield
