"""Lets the optimizer update parameters that FSDP2 has sharded into DTensors."""

import math
import sys
from functools import partial
from typing import Any

import torch

from fewbits.compat.torch_training import local_shard
from fewbits.kernels.base.adamw import has_rows, moment_layout
from fewbits.numeric.dtypes import DType


def _dtensor_module() -> Any:
    """Returns torch's DTensor module, or None if nothing has imported it, which is slow."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor) is getattr(_dtensor_module(), "DTensor", None)


def local(tensor: Any) -> torch.Tensor:
    """Returns this rank's shard of a DTensor, or any other tensor as it is."""
    return local_shard(tensor) if is_sharded(tensor) else tensor


def true_on_all_ranks(condition: bool, tensors: list[Any]) -> bool:
    """Tells whether `condition` is true on every rank that has a shard of these tensors."""
    for mesh in dict.fromkeys(t.device_mesh for t in tensors if is_sharded(t)):
        verdict = torch.tensor(int(condition), device=mesh.device_type)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(verdict, torch.distributed.ReduceOp.MIN, group)
        condition = bool(verdict)
    return condition


class ParameterShard:
    """The part of a parameter that this rank updates, which is all of an unsharded parameter.

    Moments have the same layout as in a single process, so a checkpoint loads on any number of
    ranks. A shard that consists of whole blocks is updated on its own. Any other sharded parameter,
    such as a norm's weight, is gathered, and every rank keeps all of its moments.
    """

    def __init__(self, parameter: Any, state: DType) -> None:
        self._parameter, self._state = parameter, state
        self.first_index = 0  # the shard's offset in the whole parameter
        self._is_split = self._is_gathered = False
        if not is_sharded(parameter):
            return
        mesh, shape = parameter.device_mesh, parameter.shape
        splits = [(axis, p) for axis, p in enumerate(parameter.placements) if not p.is_replicate()]
        if len(splits) == 1:
            [(axis, placement)] = splits
            is_by_rows = type(placement) is _dtensor_module().Shard and placement.dim == 0
            self._is_split = is_by_rows and (has_rows(shape) or state.bits > 8)
        self._is_gathered = not self._is_split
        if self._is_split:
            rows = -(-shape[0] // mesh.size(axis))
            self.first_index = mesh.get_local_rank(axis) * rows * math.prod(shape[1:])

    def new_moments(self) -> dict[str, torch.Tensor]:
        """Returns zeroed moments, which are sharded like the parameter unless it is gathered."""
        parameter = self._parameter
        zeros = partial(torch.zeros, device=parameter.device)
        if self._is_split:
            where = {"device_mesh": parameter.device_mesh, "placements": parameter.placements}
            zeros = partial(_dtensor_module().zeros, **where)
        layout = moment_layout(self._state, parameter.shape)
        return {name: zeros(shape, dtype=dtype) for name, (shape, dtype) in layout.items()}

    def read(self, tensor: Any) -> torch.Tensor:
        """Returns this rank's part of the parameter or of its gradient, contiguous."""
        values: torch.Tensor = tensor.full_tensor() if self._is_gathered else local(tensor)
        return values.detach().contiguous()

    def write(self, values: torch.Tensor) -> None:
        """Writes the updated result of `read` back to the parameter."""
        parameter = self._parameter
        if self._is_gathered:
            where = parameter.device_mesh, parameter.placements
            values = local(_dtensor_module().distribute_tensor(values, *where, src_data_rank=None))
        own = local(parameter)
        if values.data_ptr() != own.data_ptr():
            own.copy_(values)
        torch.autograd.graph.increment_version(parameter)
