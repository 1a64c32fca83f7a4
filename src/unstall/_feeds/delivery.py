"""Turns what a worker wrote into the user's batch, pinned if asked for."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from unstall import _fetch, _torch
from unstall._errors import Failure
from unstall._schedule.records import Loose, Outcome
from unstall._transport.arena import Slot
from unstall._transport.parcel import Parcel
from unstall._worker.stacking import Stacker


class Delivery:
    """Pinning copies the whole batch, so a thread pins the next one during the step. That copy frees the GIL."""

    def __init__(self, pin: Callable[[Any], Any] | None) -> None:
        self.pins = pin is not None
        self._pin = pin
        self._thread = ThreadPoolExecutor(1, "unstall-pin") if pin else None
        self._ahead: tuple[Parcel, Future[Any]] | None = None

    def open(self, outcome: Outcome, slot: Slot) -> Any:
        if not isinstance(outcome, Parcel | Loose):
            assert outcome is not None
            raise outcome.rebuild() if isinstance(outcome, Failure) else outcome
        if self._pin is None:
            return _unpack(outcome, slot)
        if self._ahead is not None and self._ahead[0] is outcome:
            pinned, self._ahead = self._ahead[1], None
            return pinned.result()
        return self._pin(_unpack(outcome, slot))

    def prepare(self, outcome: Outcome, slot: Slot) -> None:
        """Begin to pin the batch that comes next."""
        if self._thread is not None and self._pin is not None and self._ahead is None and isinstance(outcome, Parcel):
            try:
                batch = _unpack(outcome, slot)
            except Exception:  # `open` will raise it at its turn
                return
            self._ahead = outcome, self._thread.submit(self._pin, batch)

    def reset(self) -> None:
        self._ahead = None


def _unpack(outcome: Parcel | Loose, slot: Slot) -> Any:
    if isinstance(outcome, Loose):
        samples = [one.open(at.address, at.locate) for one, at in zip(outcome.samples, outcome.slots, strict=True)]
        return _fetch.in_trainer(_fetch.collate, _collate, samples, outcome.keys)
    batch = outcome.open(slot.address, slot.fetch)
    slot.unopened = max(0, slot.unopened - 1)
    return batch


def _collate(samples: list[Any]) -> Any:
    return _torch.collate_with(Stacker().stack, samples)
