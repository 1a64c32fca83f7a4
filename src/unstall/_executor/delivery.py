"""Turns what a worker wrote into the user's batch, pinned or on a device if asked for."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from unstall import _torch
from unstall._executor.scheduling.records import Loose, Outcome
from unstall._transport.arena import Slot
from unstall._transport.device.transfer import MOVED_AHEAD, Mover
from unstall._transport.encoding import Parcel
from unstall._transport.failure import Failure
from unstall._worker.collation.stacking import Stacker
from unstall._worker.fetching import fetch


class Delivery:
    def __init__(self, mover: Mover | None) -> None:
        self.moves = mover is not None
        self._mover = mover
        self._ahead: dict[int, tuple[Parcel, Callable[[], Any]]] = {}  # by the id of the parcel

    def open(self, outcome: Outcome, slot: Slot) -> Any:
        if not isinstance(outcome, Parcel | Loose):
            assert outcome is not None
            raise outcome.rebuild() if isinstance(outcome, Failure) else outcome
        if self._mover is None:
            return _unpack(outcome, slot)
        if (begun := self._ahead.pop(id(outcome), None)) is not None:
            return begun[1]()
        return self._mover.move(_unpack(outcome, slot))

    def prepare(self, upcoming: Iterable[Any]) -> None:
        """Begin to move the batches that come next, each of which has an `outcome` and a `slot`."""
        assert self._mover is not None
        for batch in itertools.islice(upcoming, MOVED_AHEAD):
            if not isinstance(parcel := batch.outcome, Parcel):
                return
            if id(parcel) not in self._ahead and len(self._ahead) < MOVED_AHEAD:
                with contextlib.suppress(Exception):  # `open` will raise it at its turn
                    self._ahead[id(parcel)] = parcel, self._mover.start(_unpack(parcel, batch.slot))

    def reset(self) -> None:
        self._ahead.clear()


def _unpack(outcome: Parcel | Loose, slot: Slot) -> Any:
    if isinstance(outcome, Loose):
        samples = [one.open(at.address, at.locate) for one, at in zip(outcome.samples, outcome.slots, strict=True)]
        return fetch.in_trainer(fetch.collate, _collate, samples, outcome.keys)
    batch = outcome.open(slot.address, slot.fetch)
    slot.unopened = max(0, slot.unopened - 1)
    return batch


def _collate(samples: list[Any]) -> Any:
    return _torch.collate_with(Stacker().stack, samples)
