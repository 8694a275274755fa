"""Checks devices, with a clear error for one that is missing or does not match."""

from typing import Any

import torch

from fewbits.errors import InputError


class DeviceError(InputError, RuntimeError):
    """A device is not available. It is also a RuntimeError, which torch raises in that case."""


def as_device(name: Any) -> torch.device:
    """Returns the device of that name, and raises if this machine does not have it."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; try cpu, cuda or cuda:0") from None
    if device.type in ("cpu", "meta"):
        return device
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and module.is_available() else 0
    if (device.index or 0) >= count:
        found = f"{count} {device.type} devices" if count else f"no {device.type} device"
        raise DeviceError(f"{device} is not available: torch finds {found} here; use cpu")
    return device


def require_one_device(*operands: object) -> None:
    devices = {each.device for each in operands if isinstance(each, torch.Tensor)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise DeviceError(f"the operands are on {names}; move them to one")
