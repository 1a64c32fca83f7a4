"""Turns what a worker wrote into the user's batch, pinned or on a device if that was asked for."""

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
    """Decodes finished batches, and starts to transfer the next few. Each executor that has workers owns one."""

    def __init__(self, transfer: Transfer | None, dataset: Any = None) -> None:
        """`dataset` serves only to name the samples of a batch that cannot be collated."""
        self._dataset = dataset
        self.has_transfer = transfer is not None
        self._transfer = transfer
        # By the id of an encoded batch: the batch, so that its id is not reused, and the call that ends its transfer.
        self._started: dict[int, tuple[EncodedBatch, Callable[[], Any]]] = {}

    def open(self, outcome: Outcome, slot: Slot) -> Any:
        """Return a finished batch as the user is to get it, or raise the exception that takes its place."""
        if not isinstance(outcome, EncodedBatch | Uncollated):
            assert outcome is not None
            if isinstance(outcome, Failure):
                raise outcome.rebuild()
            raise outcome
        if self._transfer is None:
            return _decode(outcome, slot, self._dataset)
        started = self._started.pop(id(outcome), None)
        if started is None:
            return self._transfer.move(_decode(outcome, slot, self._dataset))
        _, finish_transfer = started
        return finish_transfer()

    def start_transfers(self, upcoming: Iterable[Any]) -> None:
        """Start to transfer the next batches, as far as they are finished. Each has an `outcome` and a `slot`."""
        assert self._transfer is not None
        batches = list(itertools.islice(upcoming, TRANSFERS_AHEAD))
        for reloaded in self._started.keys() - {id(batch.outcome) for batch in batches}:
            del self._started[reloaded]
        for batch in batches:
            encoded = batch.outcome
            if not isinstance(encoded, EncodedBatch):
                return
            if id(encoded) not in self._started and len(self._started) < TRANSFERS_AHEAD:
                with contextlib.suppress(Exception):  # `open` will raise it at its turn
                    self._started[id(encoded)] = (
                        encoded,
                        self._transfer.start(_decode(encoded, batch.slot, self._dataset)),
                    )

    def reset(self) -> None:
        """Drop the transfers that have been started, because their batches may not be delivered."""
        self._started.clear()


def _decode(outcome: EncodedBatch | Uncollated, slot: Slot, dataset: Any) -> Any:
    if isinstance(outcome, Uncollated):
        samples = [
            sample.decode(sample_slot.address, sample_slot.locate)
            for sample, sample_slot in zip(outcome.samples, outcome.slots, strict=True)
        ]
        return fetch.in_main_process(fetch.collate, _default_collate, samples, outcome.keys, dataset)
    batch = outcome.decode(slot.address, slot.lend_or_locate)
    slot.undelivered = max(0, slot.undelivered - 1)
    return batch


def _default_collate(samples: list[Any]) -> Any:
    return _torch.collate_with(Stacker().stack, samples)
