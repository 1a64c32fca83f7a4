"""The interface by which batches are pinned or copied to a device, and the choice of what does it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch

from unstall import _torch
from unstall._config.devices import check_device, parse_device
from unstall._transport.device import cuda, openmp
from unstall._transport.device.plain import PlainTransfer
from unstall._transport.device.uploads import Uploader

# One batch is copied to the device during the step, while the one after it is staged.
TRANSFERS_AHEAD = 2


class Transfer(Protocol):
    """Both methods, and what `start` returns, are called on the consumer's thread, inside ``next()``."""

    def move(self, batch: Any) -> Any:
        """The batch as the user is to get it."""

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begin to move the batch that comes next. The result gives it; or is dropped, and never called."""


class PinTransfer:
    """Pinning copies the whole batch, so a thread pins the next one during the step. That copy frees the GIL."""

    def __init__(self, pin: Callable[[Any], Any]) -> None:
        self._pin = pin
        self._thread = ThreadPoolExecutor(1, "unstall-pin")

    def move(self, batch: Any) -> Any:
        with openmp.one_thread():
            return self._pin(batch)

    def start(self, batch: Any) -> Callable[[], Any]:
        return self._thread.submit(self._move_on_thread, batch, _current_accelerator_index()).result

    def _move_on_thread(self, batch: Any, index: int | None) -> Any:
        """With the consumer's device, or pinning would make a context on the first one."""
        if index is not None:
            torch.accelerator.set_device_index(index)
        return self.move(batch)


def _current_accelerator_index() -> int | None:
    """It starts the accelerator, so it must not be called before the workers have been forked."""
    return torch.accelerator.current_device_index() if torch.accelerator.is_available() else None


class CudaTransfer:
    """CUDA is first touched at the first batch: on the consumer's thread, and after the workers have been forked."""

    def __init__(self, device: torch.device, uploader: Uploader) -> None:
        self._device, self._uploader = device, uploader
        self._link: cuda.GpuLink | None = None

    def move(self, batch: Any) -> Any:
        return self._uploader.start(self._linked(), batch, ahead=False)()

    def start(self, batch: Any) -> Callable[[], Any]:
        return self._uploader.start(self._linked(), batch, ahead=True)

    def _linked(self) -> cuda.GpuLink:
        self._link = self._link or cuda.link_to(self._device)
        return self._link


class Transfers:
    """One for each loader. It owns whatever a mover keeps from epoch to epoch."""

    def __init__(self) -> None:
        self._uploader = Uploader()
        self._checked: torch.device | None = None

    def get(self, device: Any, pin_memory: bool, pin_memory_device: str) -> Transfer | None:
        """The mover for an epoch, or None if batches stay as they are. Called in ``iter()``, before workers start."""
        target = None if device is None else parse_device(device)
        if target is not None and target != self._checked:  # the attribute can be assigned between epochs
            check_device(device)
            self._checked = target
        if target is not None and target.type != "cpu":
            return CudaTransfer(target, self._uploader) if target.type == "cuda" else PlainTransfer(target)
        plain = None if target is None else PlainTransfer(target)
        pin = _torch.pinner(pin_memory_device) if pin_memory else None
        if pin is None:
            return plain
        return PinTransfer(pin if plain is None else lambda batch: pin(plain.move(batch)))

    def close(self) -> None:
        """Free the buffers. Batches stay valid, and so do the movers of iterators that are still in use."""
        self._uploader.close()
