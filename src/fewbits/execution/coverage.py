"""Finding the weights that some inputs never run, such as a vision tower's on text."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fewbits.execution.batches import run, token_ids
from fewbits.execution.float_model import FloatModel
from fewbits.modules.parameters import ParameterRef

_PROBE_TOKENS = 16
_DETACH = torch.Tensor.detach
_EXPERT_NUMBER = re.compile(r"(?<=expert)(s\.|_)\d+")


class WeightRecorder(TorchFunctionMode):
    """Records the weights that enter an operator while it is active.

    Hooks would miss the weights that a model reads without calling their modules.
    """

    def __init__(self, original: FloatModel) -> None:
        super().__init__()
        self._refs = original.parameter_refs
        self._by_id: dict[int, ParameterRef] = {}
        self.used: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Reading a dtype is no use of a weight, nor is `state_dict`, which streaming calls.
        if (isinstance(result, torch.Tensor) or type(result) is tuple) and func is not _DETACH:
            for given in *args, *(kwargs or {}).values():
                for value in given if type(given) in (list, tuple) else [given]:
                    if isinstance(value, nn.Parameter):
                        self._record(value)
        return result

    def _record(self, parameter: nn.Parameter) -> None:
        ref = self._by_id.get(id(parameter))
        if ref is None or ref.current is not parameter:  # Streaming replaces parameters.
            self._by_id = {id(each.current): each for each in self._refs}
        if ref := self._by_id.get(id(parameter)):
            self.used.add(ref.name)


def unused(refs: Iterable[ParameterRef], used: Collection[str]) -> list[ParameterRef]:
    """Returns the weights that are not among `used`. One expert of a layer stands for all.

    If nothing was recorded, the model runs outside torch's operators, and none is returned.
    """
    kinds = {_EXPERT_NUMBER.sub("", name) for name in used}
    return [r for r in refs if kinds and r.role and _EXPERT_NUMBER.sub("", r.name) not in kinds]


def never_run(original: FloatModel, *inputs: list[object]) -> list[ParameterRef]:
    """Returns the weights that one or another of these lists of batches does not run.

    One batch stands for all that have the same arguments. An empty list is passed over.
    """
    recorded: dict[object, set[str]] = {}
    missed: set[ParameterRef] = set()
    for batches in filter(None, inputs):
        by_kind = {_arguments(batch): batch for batch in reversed(batches)}
        for kind in by_kind.keys() - recorded.keys():
            batch = by_kind[kind]
            if (ids := token_ids(batch)) is not None and ids is batch:
                batch = ids[:1, :_PROBE_TOKENS]
            with original.running(), WeightRecorder(original) as recorder:
                run(original.model, batch)
            recorded[kind] = recorder.used
        used = {name for kind in by_kind for name in recorded[kind]}
        missed.update(unused(original.parameter_refs, used))
    return [ref for ref in original.parameter_refs if ref in missed]


def _arguments(batch: object) -> frozenset[str]:
    return frozenset(batch if isinstance(batch, Mapping) else ())


def outermost(chosen: Collection[ParameterRef], every: Iterable[ParameterRef]) -> list[str]:
    """Returns the names of the largest modules in which all weights are among the `chosen`."""
    names = {ref.name for ref in chosen}
    mixed = {
        path
        for ref in every
        if ref.role and ref.name not in names
        for place in ref.places
        for path in _paths(place.name)
    }
    found = (next(p for p in _paths(ref.name) if p not in mixed) for ref in chosen)
    return [*dict.fromkeys(found)]


def _paths(name: str) -> list[str]:
    """Returns the names of a parameter's modules from the outermost, and then its own."""
    return [*accumulate(name.split("."), "{}.{}".format)]
