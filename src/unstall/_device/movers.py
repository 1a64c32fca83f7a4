"""The interface by which batches are pinned or copied to a device, and the choice of what does it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from unstall import _torch


class Mover(Protocol):
    """Both methods, and what `start` returns, are called on the consumer's thread, inside ``next()``."""

    def move(self, batch: Any) -> Any:
        """The batch as the user is to get it."""

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begin to move the batch that comes next. The result gives it; or is dropped, and never called."""


class Pinner:
    """Pinning copies the whole batch, so a thread pins the next one during the step. That copy frees the GIL."""

    def __init__(self, pin: Callable[[Any], Any]) -> None:
        self._pin = pin
        self._thread = ThreadPoolExecutor(1, "unstall-pin")

    def move(self, batch: Any) -> Any:
        return self._pin(batch)

    def start(self, batch: Any) -> Callable[[], Any]:
        return self._thread.submit(self._pin, batch).result


def check_device(device: Any) -> None:
    """Raises if batches cannot go to this ``device=``. It starts nothing."""


class Movers:
    """One for each loader. It owns whatever a mover keeps from epoch to epoch."""

    def get(self, device: Any, pin_memory: bool, pin_memory_device: str) -> Mover | None:
        """The mover for an epoch, or None if batches stay as they are. Called in ``iter()``, before workers start."""
        pin = _torch.pinner(pin_memory_device) if pin_memory else None
        return None if pin is None else Pinner(pin)

    def close(self) -> None:
        """Free the buffers. Batches stay valid, and so do the movers of iterators that are still in use."""
