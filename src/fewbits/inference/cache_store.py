"""Lets the engine generate into a user's `KVCache`."""

from collections.abc import Collection
from typing import Any, Self

import torch

from fewbits.inference.packed_layer import PackedLayer, attach
from fewbits.runtime.pages import Block, CachedSequence, PageTable
from fewbits.runtime.runner import GraphRunner
from fewbits.runtime.steps import Attend
from fewbits.runtime.store import Store

_CPU = torch.device("cpu")


class CacheStore(Store):
    """Holds one sequence, for which each of the cache's layers is a single page."""

    def __init__(self, runner: GraphRunner, layers: list[tuple[Attend, PackedLayer]]) -> None:
        super().__init__(runner)
        self._layers, self._restart = layers, runner.restart_length
        self.places = {step.layer: (index, 0) for index, (step, _) in enumerate(layers)}

    @classmethod
    def of(cls, runner: GraphRunner, cache: Any) -> Self | None:
        """Returns None unless the core can read and extend this cache."""
        steps: list[Any] = [x for x in runner.graph.body if isinstance(x, Attend) and x.keys]
        if runner.new_state() or not runner.is_on_core:
            return None
        layers = [(step, layer) for step in steps if (layer := attach(cache, step))]
        is_usable = len(layers) == len(steps) and len({layer.length for _, layer in layers}) == 1
        return cls(runner, layers) if is_usable else None

    def open(self, sequence: CachedSequence, most: int, ends: Collection[int] = ()) -> None:
        held = self._layers[0][1].length
        if held <= self._restart < sequence.prompt_length:
            held = 0
            for _, layer in self._layers:
                layer.reset()
        sequence.computed = held

    def reserve(self, sequence: CachedSequence, tokens: int) -> bool:
        pages = [table.pages[0].handle for table in sequence.tables]
        for step, layer in self._layers:
            layer.reserve((1, *step.heads[1:]), tokens, tokens, _CPU)
        if pages != (pages := [layer.native for _, layer in self._layers]):
            sequence.tables = [PageTable(None, [Block(self.usage, 0, page)]) for page in pages]
        self._written = sequence.computed + tokens
        return True

    def commit(self, sequence: CachedSequence, length: int) -> None:
        sequence.computed = length
        for _, layer in self._layers:
            layer.length = self._written
            if length < self._written:
                layer.crop(length - self._written)
