"""Turns what a worker wrote into the user's batch, pinned or on a device if asked for."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from unstall import _torch
from unstall._executor.scheduling.records import Outcome, Uncollated
from unstall._transport.arena import Slot
from unstall._transport.device.transfer import TRANSFERS_AHEAD, Transfer
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._worker.collation.stacking import Stacker
from unstall._worker.fetching import fetch


class Delivery:
    def __init__(self, transfer: Transfer | None) -> None:
        self.moves = transfer is not None
        self._transfer = transfer
        self._ahead: dict[int, tuple[EncodedBatch, Callable[[], Any]]] = {}  # by the id of the parcel

    def open(self, outcome: Outcome, slot: Slot) -> Any:
        if not isinstance(outcome, EncodedBatch | Uncollated):
            assert outcome is not None
            raise outcome.rebuild() if isinstance(outcome, Failure) else outcome
        if self._transfer is None:
            return _unpack(outcome, slot)
        if (begun := self._ahead.pop(id(outcome), None)) is not None:
            return begun[1]()
        return self._transfer.move(_unpack(outcome, slot))

    def prepare(self, upcoming: Iterable[Any]) -> None:
        """Begin to move the batches that come next, each of which has an `outcome` and a `slot`."""
        assert self._transfer is not None
        for batch in itertools.islice(upcoming, TRANSFERS_AHEAD):
            if not isinstance(encoded := batch.outcome, EncodedBatch):
                return
            if id(encoded) not in self._ahead and len(self._ahead) < TRANSFERS_AHEAD:
                with contextlib.suppress(Exception):  # `open` will raise it at its turn
                    self._ahead[id(encoded)] = encoded, self._transfer.start(_unpack(encoded, batch.slot))

    def reset(self) -> None:
        self._ahead.clear()


def _unpack(outcome: EncodedBatch | Uncollated, slot: Slot) -> Any:
    if isinstance(outcome, Uncollated):
        samples = [one.open(at.address, at.locate) for one, at in zip(outcome.samples, outcome.slots, strict=True)]
        return fetch.in_main_process(fetch.collate, _collate, samples, outcome.keys)
    batch = outcome.open(slot.address, slot.fetch)
    slot.unopened = max(0, slot.unopened - 1)
    return batch


def _collate(samples: list[Any]) -> Any:
    return _torch.collate_with(Stacker().stack, samples)
