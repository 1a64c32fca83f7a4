"""Turns what a worker wrote into the user's batch, pinned or on a device if asked for."""

import contextlib
from collections.abc import Callable
from typing import Any

from unstall import _fetch, _torch
from unstall._device.movers import Mover
from unstall._errors import Failure
from unstall._schedule.records import Loose, Outcome
from unstall._transport.arena import Slot
from unstall._transport.parcel import Parcel
from unstall._worker.stacking import Stacker


class Delivery:
    def __init__(self, mover: Mover | None) -> None:
        self.moves = mover is not None
        self._mover = mover
        self._ahead: tuple[Parcel, Callable[[], Any]] | None = None

    def open(self, outcome: Outcome, slot: Slot) -> Any:
        if not isinstance(outcome, Parcel | Loose):
            assert outcome is not None
            raise outcome.rebuild() if isinstance(outcome, Failure) else outcome
        if self._mover is None:
            return _unpack(outcome, slot)
        if self._ahead is not None and self._ahead[0] is outcome:
            finish, self._ahead = self._ahead[1], None
            return finish()
        return self._mover.move(_unpack(outcome, slot))

    def prepare(self, outcome: Outcome, slot: Slot) -> None:
        """Begin to move the batch that comes next."""
        if self._mover is not None and self._ahead is None and isinstance(outcome, Parcel):
            with contextlib.suppress(Exception):  # `open` will raise it at its turn
                self._ahead = outcome, self._mover.start(_unpack(outcome, slot))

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
