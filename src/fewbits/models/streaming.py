"""An original that stays in its safetensors files, but for one block at a time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from fewbits.checkpoints.native import open_checkpoint
from fewbits.kernels.memory import release_spare
from fewbits.models.folders import checked_files
from fewbits.models.original import Original
from fewbits.models.skeletons import Loader, without_weights
from fewbits.structure.slots import Slot, slots


class StreamedOriginal(Original):
    """What lies outside the blocks, such as the embeddings, stays in memory; so do vectors."""

    is_streamed = True

    def __init__(self, source: str, config: Any, device: torch.device) -> None:
        self._files = checked_files(source, config)
        super().__init__(without_weights(source, config))
        self._source, self._device, self._held = source, device, None
        self._loader = Loader(self.model)
        self._keys = self._keys_by_block()
        self._load(None)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.slots = slots(self.model)

    @property
    def device(self) -> torch.device:
        return self._device

    def _group(self, slot: Slot) -> int | None:
        return self.block_of(slot) if slot.parameter.ndim > 1 else None

    def _keys_by_block(self) -> dict[int | None, list[str]]:
        groups = {place.name: self._group(slot) for slot in self.slots for place in slot.places}
        keys = defaultdict(list)
        with open_checkpoint(self._files) as checkpoint:
            for key, destination in self._loader.destinations(checkpoint.names).items():
                keys[groups.get(destination.name)].append(key)
        return keys

    def _load(self, group: int | None) -> None:
        with open_checkpoint(self._files) as checkpoint:
            stored = {key: checkpoint.read(key) for key in self._keys[group]}
        self._loader.load(stored, self._device)
        for slot in self.slots:
            if self._group(slot) == group:
                held = (getattr(place.module, place.attribute) for place in slot.places)
                values = next((tensor for tensor in held if not tensor.is_meta), None)
                if values is None:
                    raise ValueError(f"{self._source} lacks its tensor {slot.name}")
                slot.set(values.detach())

    def hold(self, block: int | None) -> None:
        if block == self._held:
            return
        for slot in self.slots:
            if self._held is not None and self._group(slot) == self._held:
                slot.set(slot.parameter.detach())
        self._held = block  # type: ignore[assignment]
        release_spare()
        if block is not None:
            self._load(block)

    @contextmanager
    def running(self) -> Iterator[None]:
        def enter(index: int, *_: object) -> None:
            self.hold(index)

        with super().running(), ExitStack() as hooks:
            hooks.callback(self.hold, None)
            for index, block in enumerate(self.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(enter, index)))
            yield
