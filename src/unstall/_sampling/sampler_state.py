"""Saves and loads the ``state_dict`` of a sampler, of a batch sampler, or of their iterators."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from unstall._config.settings import Settings
from unstall._rng.generators import untouched
from unstall._sampling import samplers
from unstall._sampling.position import SamplerSnapshot
from unstall._sampling.reader import SamplerReader
from unstall._util import typed_json
from unstall._util.budget import SnapshotSchedule
from unstall._util.own_state import has_state, load_between_passes, load_state, save_state, state_or_none


def stateful_layer(settings: Settings) -> Any | None:
    """Return the outermost layer of the loader's sampler that has a state. It is that layer's job to save the rest."""
    if settings.iterable or settings.resume == "never":
        return None
    return next(filter(has_state, samplers.layers(settings.index_sampler)), None)


def restore_between_passes(settings: Settings, state: str | None) -> None:
    """Put the sampler back as it was before a pass. Its epoch, and all generators, stay as they are now."""
    layer = stateful_layer(settings)
    if state is None or layer is None:
        return
    epochs = samplers.epochs_of(settings.index_sampler)
    with untouched(samplers.generators_of(settings)):
        load_between_passes(layer, state)
    samplers.restore_epochs(settings.index_sampler, epochs)


class SamplerRecorder:
    """Opens the sampler for one pass, and now and then takes its state. A cursor owns it.

    Snapshots are taken of the sampler that gives the batches, or of the one inside torch's ``BatchSampler``. Another
    batch sampler may hold indices back, so the state of a sampler inside it counts only between passes.
    """

    def __init__(self, settings: Settings, schedule: SnapshotSchedule, retries_if_empty: bool = False) -> None:
        """With `retries_if_empty`, the sampler has been given a state that may stand at the end of the last pass."""
        self.has_state = False  # known once the sampler has been opened
        self._settings = settings
        self._schedule = schedule
        self._retries_if_empty = retries_if_empty
        self._to_load: SamplerSnapshot | None = None
        self._snapshots: deque[SamplerSnapshot] = deque()
        self._sampler: Any = None
        self._iterator: Any = None

    def go_on_from(self, snapshot: SamplerSnapshot) -> None:
        """Have `open` begin at a snapshot."""
        self._to_load = snapshot
        self._snapshots.append(snapshot)

    def open(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """Stands for ``iter(sampler)``."""
        snapshot = self._to_load
        if snapshot is not None and snapshot.sampler is not None:
            load_state(sampler, snapshot.sampler)
        iterator = iter(sampler)
        if snapshot is not None and snapshot.iterator is not None:
            load_state(iterator, snapshot.iterator)
        elif snapshot is not None and snapshot.sampler is not None:
            has_rewound = iterator is sampler and state_or_none(sampler) != snapshot.sampler
            if has_rewound:
                load_state(sampler, snapshot.sampler)
        self._sampler = sampler
        self._iterator = iterator
        settings = self._settings
        # Replacements for bad samples come from earlier batches, which only a replay from the start gives again.
        takes_snapshots = settings.resume == "state" and settings.on_error == "raise"
        self.has_state = takes_snapshots and (has_state(sampler) or has_state(iterator))
        return self._with_retry(iterator) if self._retries_if_empty else iterator

    def _with_retry(self, iterator: Iterator[Any]) -> Iterator[Any]:
        try:
            first = next(iterator)
        except StopIteration:
            iterator = self._iterator = iter(self._sampler)
        else:
            yield first
        with contextlib.suppress(StopIteration):
            while True:  # a `for` would call iter() again, which rewinds some iterators
                yield next(iterator)

    def after_read(self, reader: SamplerReader, first_undelivered: int) -> None:
        """Take a snapshot if one is due, and drop those that no saved state can need any more."""
        if reader.has_peeked or not self._schedule.is_due(reader.count):
            return
        start = perf_counter()
        max_bytes = self._schedule.max_bytes
        try:
            iterator_has_state = self._iterator is not self._sampler and has_state(self._iterator)
            snapshot = SamplerSnapshot(
                read=reader.count,
                sampler=save_state(self._sampler, max_bytes) if has_state(self._sampler) else None,
                iterator=save_state(self._iterator, max_bytes) if iterator_has_state else None,
                reader=typed_json.write(reader.progress()),
            )
        except Exception:  # the pass can still be replayed from its start, and that is checked
            return
        finally:
            self._schedule.budget.charge(perf_counter() - start)
        self._snapshots.append(snapshot)
        while len(self._snapshots) > 1 and self._snapshots[1].read < first_undelivered - 1:
            self._snapshots.popleft()

    def snapshot_for(self, first_undelivered: int, read: int) -> SamplerSnapshot | None:
        """Return the latest snapshot that leaves the undelivered batches to be read again, and at least one batch.

        That batch shows whether the sampler has gone back to the right place.
        """
        limit = min(first_undelivered, read - 1)
        return next((snapshot for snapshot in reversed(self._snapshots) if snapshot.read <= limit), None)
