"""Naming a device, with a clear error where it is missing."""

from typing import Any

import torch


class MissingDeviceError(RuntimeError, ValueError):
    """torch raises RuntimeError for this, and to the command it is a bad argument."""


def as_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"unknown device {name!r}; try cpu, cuda or cuda:0") from None
    if device.type in ("cpu", "meta"):
        return device
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and module.is_available() else 0
    if (device.index or 0) >= count:
        found = f"{count} {device.type} devices" if count else f"no {device.type} device"
        raise MissingDeviceError(f"{device} is not available: torch finds {found} here; use cpu")
    return device
