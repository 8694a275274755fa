"""An original that stays in its safetensors files, but for one block at a time."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

from fewbits.checkpoints.native import open_checkpoint
from fewbits.kernels.memory import release_spare
from fewbits.models.folders import build, weight_files
from fewbits.models.original import Original
from fewbits.models.plan import Slot, slots


class StreamedOriginal(Original):
    """What lies outside the blocks, such as the embeddings, stays in memory; so do vectors.

    transformers' own loader reads each block, since it knows how stored tensors are renamed and
    fused.
    """

    is_streamed = True

    def __init__(self, source: str, config: Any, device: torch.device) -> None:
        super().__init__(_without_weights(source, config))
        self._source, self._device, self._held = source, device, None
        self._files: list[Path] = weight_files(source)
        if not self._files:
            raise ValueError(f"{source} has no safetensors to stream; pass --no-stream")
        self._conversions: list[Any] = get_model_conversion_mapping(self.model)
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
        renamings, converters = (
            [each for each in self._conversions if isinstance(each, kind)]
            for kind in (loading.WeightRenaming, loading.WeightConverter)
        )
        state, prefix = self.model.state_dict(), self.model.base_model_prefix
        keys = defaultdict(list)
        with open_checkpoint(self._files) as checkpoint:
            for key in checkpoint.names:
                name, _ = loading.rename_source_key(key, renamings, converters, prefix, state)  # type: ignore[arg-type]
                if name in state or key in state:
                    keys[groups.get(name if name in state else key)].append(key)
        return keys

    def _load(self, group: int | None) -> None:
        settings = LoadStateDictConfig(
            device_map={"": self._device}, dtype=torch.float32, weight_mapping=self._conversions
        )
        with open_checkpoint(self._files) as checkpoint:
            stored = {key: checkpoint.read(key) for key in self._keys[group]}
        with _no_progress_bars():
            report, _ = loading.convert_and_load_state_dict_in_model(self.model, stored, settings)
        for name, found, wanted in report.mismatched_keys:
            raise ValueError(f"{name} has shape {list(found)}, but the config says {list(wanted)}")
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


def _without_weights(source: str, config: Any) -> Any:
    """Its buffers are real, since computed ones, as rotary frequencies, are in no file."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    config = copy.deepcopy(config)
    config.dtype, config.name_or_path = torch.float32, source
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = build(config)
    if model.can_generate():
        with suppress(OSError):  # most models have this file, but none needs it
            model.generation_config = GenerationConfig.from_pretrained(source)
    return model.eval()


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    def hidden(make_bar: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return make_bar(*args, **kwargs | {"disable": True})

    hook = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
