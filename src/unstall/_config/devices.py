"""Reads and checks the argument ``device=``."""

import numbers
from typing import Any

import torch


def check_device(device: Any) -> None:
    """Raise if batches cannot go to this ``device=``. It does not initialise the device."""
    target = parse_device(device)
    if target.type in ("cpu", "meta"):
        return
    # Unlike is_available(), CUDA's count leaves forked children able to use the GPU.
    backend = getattr(torch, target.type, None)
    count_devices = getattr(backend, "device_count", None)
    if count_devices is None:
        try:
            torch.empty(0, device=target)
        except Exception as error:  # each backend raises its own type
            raise RuntimeError(f"device={device!r} is not available: this torch has no such backend.") from error
        return
    count = count_devices()
    index = target.index or 0
    if index >= count:
        available = f"only {count}, numbered from 0" if count else "none"
        raise RuntimeError(
            f"device={device!r} is not available: of {target.type.upper()} devices, torch finds {available}. "
            "Name a device that exists, or leave device=None to keep batches on the CPU."
        )


def parse_device(device: Any) -> torch.device:
    """Turn a device, its name or an accelerator's index into a ``torch.device``, which need not exist."""
    if isinstance(device, bool) or not isinstance(device, torch.device | str | numbers.Integral):
        raise TypeError(f"device should be a torch.device, a string or an index, but got device={device!r}")
    try:
        if isinstance(device, torch.device | str):
            return torch.device(device)
        return torch.device(int(device))
    except RuntimeError as error:
        if isinstance(device, numbers.Integral) and int(device) >= 0:
            raise RuntimeError(f"device={device!r} is not available: torch finds no accelerator.") from error
        raise ValueError(f"device={device!r} names no device: {error}") from None
