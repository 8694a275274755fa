"""The part of a parameter that this process updates, where FSDP2 has made it a DTensor."""

import math
import sys
from functools import partial
from typing import Any

import torch

from fewbits.kernels.base.adamw import has_rows, moment_layout
from fewbits.numeric.dtypes import DType


def _library() -> Any:
    """None unless a model uses it. It is slow to import."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor) is getattr(_library(), "DTensor", None)


def local(tensor: Any) -> torch.Tensor:
    held: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return held


def all_agree(holds_here: bool, tensors: list[Any]) -> bool:
    """Whether it holds on every rank that has a shard of these tensors."""
    for mesh in dict.fromkeys(t.device_mesh for t in tensors if is_sharded(t)):
        verdict = torch.tensor(int(holds_here), device=mesh.device_type)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(verdict, torch.distributed.ReduceOp.MIN, group)
        holds_here = bool(verdict)
    return holds_here


class Share:
    """Moments are laid out as in one process, so a checkpoint loads on any number of them.

    A shard that is made of whole blocks is updated alone. Any other parameter, such as a norm's,
    is gathered, and each rank keeps all its moments.
    """

    def __init__(self, parameter: Any, state: DType) -> None:
        self._parameter, self._state, self.first_index = parameter, state, 0
        self._is_split = self._is_gathered = False
        if not is_sharded(parameter):
            return
        mesh, shape = parameter.device_mesh, parameter.shape
        cuts = [(axis, p) for axis, p in enumerate(parameter.placements) if not p.is_replicate()]
        is_by_rows = len(cuts) == 1 and type(cuts[0][1]) is _library().Shard and cuts[0][1].dim == 0
        self._is_split = is_by_rows and (has_rows(shape) or state.bits > 8)
        self._is_gathered = not self._is_split
        if self._is_split:
            rows = -(-shape[0] // mesh.size(cuts[0][0]))
            self.first_index = mesh.get_local_rank(cuts[0][0]) * rows * math.prod(shape[1:])

    def new_moments(self) -> dict[str, torch.Tensor]:
        parameter = self._parameter
        zeros = partial(torch.zeros, device=parameter.device)
        if self._is_split:
            where = {"device_mesh": parameter.device_mesh, "placements": parameter.placements}
            zeros = partial(_library().zeros, **where)
        layout = moment_layout(self._state, parameter.shape)
        return {name: zeros(shape, dtype=dtype) for name, (shape, dtype) in layout.items()}

    def read(self, tensor: Any) -> torch.Tensor:
        values: torch.Tensor = tensor.full_tensor() if self._is_gathered else local(tensor)
        return values.detach().contiguous()

    def write(self, values: torch.Tensor) -> None:
        """Makes what `read` gave, since changed, the parameter's values."""
        parameter = self._parameter
        if self._is_gathered:
            where = parameter.device_mesh, parameter.placements
            values = local(_library().distribute_tensor(values, *where, src_data_rank=None))
        own = local(parameter)
        if values.data_ptr() != own.data_ptr():
            own.copy_(values)
        torch.autograd.graph.increment_version(parameter)
