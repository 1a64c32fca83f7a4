"""The plain copy: each tensor's and each object's own ``to``, at delivery."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from unstall._transport.device.nested import map_tensors
from unstall._transport.device.objects import move_object


class PlainTransfer:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def move(self, batch: Any) -> Any:
        device = self._device
        return map_tensors(batch, lambda tensor: tensor.to(device), lambda value: move_object(value, device))

    def start(self, batch: Any) -> Callable[[], Any]:
        return functools.partial(self.move, batch)
