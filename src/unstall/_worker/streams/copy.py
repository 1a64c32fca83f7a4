"""One copy of an iterable dataset, with what its passes share."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from unstall import _torch
from unstall._config.settings import StreamOptions
from unstall._inspect.fingerprint import scan_contents
from unstall._rng.generators import restored_if_moved
from unstall._util.budget import SnapshotSchedule, TimeBudget
from unstall._worker.generator_saver import GeneratorSaver
from unstall._worker.streams.batches import StreamBatches
from unstall._worker.streams.carried import CarriedAttributes

_CHECK_SHARE = 0.005  # of the time


class StreamCopy:
    """A worker owns one for its life. So does a loader without workers, until its arguments change."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        options: StreamOptions,
        stored_generators: list[Any],
        *,
        in_worker: bool,
        lives_on: bool,
    ) -> None:
        """`lives_on` says that this copy also serves the next pass, as in a persistent worker."""
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.options = options
        self.in_worker = in_worker
        self.lives_on = lives_on
        self.passes = 0  # that it has begun, or been brought to the end of
        self.attributes = CarriedAttributes(dataset if lives_on and options.resume != "never" else None)
        self.may_stand_at_end = False  # it has been given a state from between passes, and no pass has begun since
        self.generators = GeneratorSaver(stored_generators, with_globals=True)
        self.snapshots = SnapshotSchedule(options.snapshot_every)
        self.check_budget = TimeBudget(_CHECK_SHARE)
        self._has_looked_for_them = _torch.is_default_collation(collate_fn)

    def add_late_generators(self) -> None:
        """Track the generators that ``collate_fn`` made in its first call, as transformers' masking one does."""
        if not self._has_looked_for_them:
            self._has_looked_for_them = True
            self.generators.add_late(scan_contents([self.collate_fn]).generators)

    def prepare_collation(self, batches: StreamBatches, items: list[Any]) -> None:
        """If a saved state is for a generator that ``collate_fn`` has yet to make, have it made by a call on a copy."""
        if self.generators.awaits_late_ones and not self._has_looked_for_them:
            with restored_if_moved(self.generators.all), contextlib.suppress(Exception):
                batches.collate(self.collate_fn, copy.deepcopy(items))
            self.add_late_generators()
