"""Adam, with the schedule that distillation and the learning of codes share."""

from collections.abc import Mapping

import torch

from fewbits.errors import InputError


class Descent:
    """Raises each learning rate over the first tenth of the steps, while it decays to zero.

    variables: The variables of each learning rate.
    failure: The message for gradients that are not finite.
    """

    def __init__(
        self, variables: Mapping[float, list[torch.Tensor]], steps: int, eps: float, failure: str
    ) -> None:
        groups = [{"params": each, "rate": rate} for rate, each in variables.items()]
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=eps)
        self._steps, self._done, self._failure = steps, 0, failure

    @property
    def decay(self) -> float:
        return 1 - self._done / self._steps

    def step(self) -> None:
        """Moves the variables by their gradients, and clears those."""
        warm_up = min(1, 10 * (self._done + 1) / self._steps)
        for group in self._adam.param_groups:
            if not all(each.grad is None or each.grad.isfinite().all() for each in group["params"]):
                raise InputError(self._failure)
            group["lr"] = group["rate"] * warm_up * self.decay
        self._adam.step()
        self._adam.zero_grad()
        self._done += 1
