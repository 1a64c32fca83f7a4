"""One copy of an iterable dataset, with what its passes share."""

from collections.abc import Callable
from typing import Any

from unstall import _torch
from unstall._config.settings import StreamOptions
from unstall._inspect.fingerprint import scan_contents
from unstall._util.budget import SnapshotSchedule, TimeBudget
from unstall._worker.generator_saver import GeneratorSaver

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
        self.has_had_pass = False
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
