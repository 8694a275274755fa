"""AdamW with low-precision moments."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from fewbits.errors import InputError
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.adamw import LEAST_ROOT, MOMENTS, NOISE_STEP, matrix_shape, moment_layout
from fewbits.kernels.base.interface import AdamRates, AdamStep
from fewbits.kernels.base.noise import WORD, mix
from fewbits.numeric.choices import as_state
from fewbits.numeric.dtypes import DType
from fewbits.tensors.core.tensor import Tensor
from fewbits.training import released_moments
from fewbits.training.sharding import ParameterShard, local, true_on_all_ranks


class AdamW(torch.optim.Optimizer):
    """Torch's AdamW with its moments stored as `state`: "float32", "bf16", "fp8" or "int8".

    Parameters are float32 or bfloat16. The latter are rounded stochastically, with no master copy.
    A step whose gradients are not all finite is skipped, with a warning.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        state: object = "int8",
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"state": as_state(state).name})
        self._note_released_moments()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_released_moments()

    def _note_released_moments(self) -> None:
        """Finds the moments that are in the codes of fewbits 0.2, so that no step has to look."""
        self._released = {
            parameter
            for parameter, moments in self.state.items()
            if MOMENTS[2] in moments and released_moments.is_released(local(moments[MOMENTS[2]]))
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # a group that fails a check must not stay
        _check_settings(group)
        for parameter in group["params"]:
            if parameter.requires_grad:
                _check_parameter(parameter)
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        updates = self._checked_updates()
        parameters = [parameter for parameter, *_ in updates]
        if not true_on_all_ranks(_gradients_in_range(parameters), parameters):
            message = "a gradient is NaN, infinite or too large to square, so this step is skipped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return loss
        for update in updates:
            self._apply(*update)
        return loss

    def _checked_updates(self) -> list[tuple[torch.Tensor, int, dict[str, Any], DType]]:
        """Returns `_apply`'s arguments for each parameter with a gradient, after checking all."""
        updates = []
        positions = itertools.count()
        for group in self.param_groups:
            state = as_state(group["state"])
            for parameter, position in zip(group["params"], positions, strict=False):
                if parameter.grad is None:
                    continue
                _check_parameter(parameter)
                if parameter.grad.layout != torch.strided:
                    raise InputError("AdamW takes no sparse gradients; leave sparse=True out")
                if moments := self.state.get(parameter):
                    _check_moments(moments, parameter, state)
                updates.append((parameter, position, group, state))
        return updates

    def _apply(self, parameter: Any, position: int, group: dict[str, Any], state: DType) -> None:
        """Updates a parameter, whose `position` is among the parameters of all groups."""
        moments = self.state[parameter]
        shard = ParameterShard(parameter, state)
        if not moments:
            moments.update(shard.new_moments(), step=torch.tensor(0))
        count = int(moments["step"].add_(1))
        # The noise depends only on the step and the position, so replicas and resumed runs agree.
        key = mix(mix(count & WORD) + position & WORD)
        phase = mix(position) + count * NOISE_STEP & WORD
        values = shard.read(parameter)
        gradient = shard.read(parameter.grad).to(values.dtype)
        if values.numel():
            shape = matrix_shape(values.shape)
            mean, square = (local(moments[name]).view(shape) for name in MOMENTS[:2])
            mean_scale, square_scale = (
                local(moments[name]) if name in moments else None for name in MOMENTS[2:]
            )
            step = AdamStep(
                values.view(shape), gradient.view(shape), state, mean, square, mean_scale,
                square_scale, _rates(group, count), shard.first_index, key, mix(key ^ WORD), phase,
            )  # fmt: skip
            if parameter in self._released and mean_scale is not None:
                released_moments.take_step(step)
                self._released.remove(parameter)
            else:
                backend_for(values).adamw(step)
        shard.write(values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads moments in the dtype that they were saved in, or as float32 from torch's AdamW."""
        groups = [{"state": "float32"} | group for group in state_dict["param_groups"]]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise InputError("the saved optimizer has other groups of parameters than this one")
        restored = {}
        for saved, own in zip(groups, self.param_groups, strict=True):
            _check_settings(saved)
            for key, parameter in zip(saved["params"], own["params"], strict=True):
                if moments := state_dict["state"].get(key):
                    restored[parameter] = _restored(moments, parameter, as_state(saved["state"]))
        # torch would convert every saved tensor to its parameter's dtype.
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(restored)
        self._note_released_moments()


def _rates(group: dict[str, Any], count: int) -> AdamRates:
    """Returns the coefficients of step number `count`, with Adam's bias correction."""
    rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    correction = math.sqrt(1 - beta2**count)
    return AdamRates(
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        decay=1 - rate * group["weight_decay"],
        step_size=rate / (1 - beta1**count),
        root_gain=1 / correction,
        epsilon=group["eps"],
        # Beside epsilon, so small a root changes a step by under 2%.
        least_root=max(group["eps"] * correction / 64, LEAST_ROOT),
    )


def _gradients_in_range(parameters: list[torch.Tensor]) -> bool:
    """Tells whether all gradients on this rank are finite, and small enough to square."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for parameter in parameters:
        if (gradient := local(parameter.grad)).numel():
            by_device.setdefault(gradient.device, []).append(gradient.to(parameter.dtype))
    return all(backend_for(each[0]).gradients_in_range(each) for each in by_device.values())


def _check_settings(group: dict[str, Any]) -> None:
    """Checks a group's settings, and replaces its `state` with the dtype's canonical name."""
    group["state"] = as_state(group["state"]).name
    for name in "lr", "eps", "weight_decay":
        if not 0 <= group[name] < math.inf:
            raise InputError(f"{name} must be finite and not negative, but is {group[name]}")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise InputError(f"betas are two numbers from 0 to under 1, not {group['betas']}")
    for name in "amsgrad", "maximize":
        if group.get(name):
            raise InputError(f"fewbits' AdamW has no {name}")


def _check_parameter(parameter: torch.Tensor) -> None:
    if isinstance(local(parameter), Tensor):
        raise InputError(
            "a packed weight cannot be trained; add adapters, or train the original under "
            "prepare(model, weights=...)"
        )
    if parameter.dtype not in (torch.float32, torch.bfloat16):
        raise InputError(
            f"AdamW trains float32 or bfloat16 parameters, not {parameter.dtype}; "
            "call model.float(), or prepare(model, compute='fp16') to multiply in float16"
        )


def _check_moments(moments: dict[str, Any], parameter: torch.Tensor, state: DType) -> None:
    layout = {
        name: (moments[name].shape, moments[name].dtype) for name in MOMENTS if name in moments
    }
    if layout != moment_layout(state, parameter.shape) or "step" not in moments:
        raise InputError(
            f"the moments of a parameter of shape {list(parameter.shape)} are not those of "
            f"state={state.name!r}; were they made for another model or state?"
        )


def _restored(saved: dict[str, Any], parameter: torch.Tensor, state: DType) -> dict[str, Any]:
    """Returns a checked copy of a parameter's saved moments, on the parameter's device."""

    def moved(part: torch.Tensor) -> torch.Tensor:
        dtype = torch.float32 if state.bits == 32 and part.is_floating_point() else part.dtype
        return part.to(parameter.device, dtype, copy=True, memory_format=torch.contiguous_format)

    moments = {name: moved(saved[name]) for name in MOMENTS if name in saved}
    _check_moments(saved | moments, parameter, state)
    return moments | {"step": torch.tensor(int(saved["step"]))}
