"""The interface by which batches are pinned or copied to a device, and the choice of what does it."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch

from unstall import _torch
from unstall._config.devices import check_device, parse_device
from unstall._transport.device import cuda, openmp
from unstall._transport.device.nested import map_tensors
from unstall._transport.device.objects import move_object
from unstall._transport.device.uploads import Uploader

# How many batches may be started ahead: one is copied to the device during the step, while the next is staged.
TRANSFERS_AHEAD = 2


class Transfer(Protocol):
    """Pins batches or moves them to a device. `Transfers.get` makes one for each epoch, whose iterator holds it.

    Both methods, and the function that `start` returns, are called on the consumer's thread, inside ``next()``.
    """

    def move(self, batch: Any) -> Any:
        """Return the batch as the user is to get it."""

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begin to move a batch that is not yet due.

        Returns a function that finishes the move and gives the batch. It may be dropped without being called.
        """


class PlainTransfer:
    """The `Transfer` to any device but CUDA: it calls each tensor's and each object's own ``to``, at delivery."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def move(self, batch: Any) -> Any:
        device = self._device
        return map_tensors(
            batch,
            on_tensor=lambda tensor: tensor.to(device),
            on_movable=lambda value: move_object(value, device),
        )

    def start(self, batch: Any) -> Callable[[], Any]:
        return functools.partial(self.move, batch)


class PinTransfer:
    """The `Transfer` for ``pin_memory=True``.

    Pinning copies the whole batch, so a thread pins the next one during the step. That copy releases the GIL.
    """

    def __init__(self, pin: Callable[[Any], Any]) -> None:
        self._pin = pin
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="unstall-pin")

    def move(self, batch: Any) -> Any:
        with openmp.one_thread():
            return self._pin(batch)

    def start(self, batch: Any) -> Callable[[], Any]:
        return self._thread.submit(self._move_on_thread, batch, _current_accelerator_index()).result

    def _move_on_thread(self, batch: Any, device_index: int | None) -> Any:
        # Select the consumer's device, or pinning would make a context on the first one.
        if device_index is not None:
            torch.accelerator.set_device_index(device_index)
        return self.move(batch)


def _current_accelerator_index() -> int | None:
    """This starts the accelerator, so it must not be called before the workers have been forked."""
    if not torch.accelerator.is_available():
        return None
    return torch.accelerator.current_device_index()


class CudaTransfer:
    """The `Transfer` to a CUDA device, which leaves the work to the loader's `Uploader`.

    It first touches CUDA at the first batch: on the consumer's thread, and after the workers have been forked.
    """

    def __init__(self, device: torch.device, uploader: Uploader) -> None:
        self._device = device
        self._uploader = uploader
        self._link: cuda.GpuLink | None = None

    def move(self, batch: Any) -> Any:
        finish = self._uploader.start(self._get_link(), batch, ahead=False)
        return finish()

    def start(self, batch: Any) -> Callable[[], Any]:
        return self._uploader.start(self._get_link(), batch, ahead=True)

    def _get_link(self) -> cuda.GpuLink:
        if self._link is None:
            self._link = cuda.link_to(self._device)
        return self._link


class Transfers:
    """Makes the `Transfer` for each epoch, and owns the pinned buffers that those share.

    Each loader has one for its whole life, as does each wrapper that ``unstall.prefetch`` returns.
    """

    def __init__(self) -> None:
        self._uploader = Uploader()
        self._checked_device: torch.device | None = None

    def get(self, device: Any, pin_memory: bool, pin_memory_device: str) -> Transfer | None:
        """Choose the transfer for these arguments of a loader. Returns None if batches stay as they are.

        It is called in ``iter()``, before the workers start.
        """
        plain = None
        if device is not None:
            target = self._parse_and_check(device)
            if target.type == "cuda":
                return CudaTransfer(target, self._uploader)
            plain = PlainTransfer(target)
            if target.type != "cpu":
                return plain
        if not pin_memory:
            return plain
        pin = _torch.pinner(pin_memory_device)
        if pin is None:
            return plain
        if plain is None:
            return PinTransfer(pin)
        return PinTransfer(lambda batch: pin(plain.move(batch)))

    def close(self) -> None:
        """Free the buffers. Batches stay valid, and so do the transfers of iterators that are still in use."""
        self._uploader.close()

    def _parse_and_check(self, device: Any) -> torch.device:
        target = parse_device(device)
        if target != self._checked_device:  # a loader's attribute can be assigned between epochs
            check_device(device)
            self._checked_device = target
        return target
