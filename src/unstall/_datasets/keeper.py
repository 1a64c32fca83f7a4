"""Keeps a cache's store true to its dataset.

A process that finds its dataset changed takes a new store, and leaves the old one to those that still have the old
dataset. Workers do not check: the main process does it for them, just before it forks or pickles.
"""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from unstall._datasets.changes import DatasetMonitor
from unstall._datasets.samples import sample_id_of
from unstall._datasets.store import Store
from unstall._errors import name_index
from unstall._inspect.kinds import NotInspected
from unstall._util.lengths import length_or_zero

_keepers: "weakref.WeakSet[Keeper]" = weakref.WeakSet()


class Keeper(NotInspected):
    """Serves a dataset's samples from a store, and replaces the store when the dataset changes.

    A ``CachedDataset`` and its shallow copies own it, until they are given another dataset.

    Stored format: users' pickles hold this class's path, and its state as the tuple of the dataset and the store.
    """

    def __init__(self, dataset: Any, store: Store) -> None:
        self._dataset = dataset
        self._store = store
        self._is_bypassed = False
        self._lock = threading.RLock()  # guards the monitor, and the replacing of the store
        self._monitor: DatasetMonitor | None = None
        _keepers.add(self)

    def __getstate__(self) -> tuple[Any, Store]:
        self._before_sharing()
        return self._dataset, self._store

    def __setstate__(self, state: tuple[Any, Store]) -> None:
        Keeper.__init__(self, *state)
        if self._store.is_open or self._store.uses_disk:  # it may hold samples already
            self.start_monitoring()

    def start_monitoring(self) -> DatasetMonitor:
        """Take the dataset, as it is at this moment, for the one that the samples come from."""
        self._monitor = DatasetMonitor(self._dataset, self._store.length)
        return self._monitor

    def fetch(self, index: Any) -> Any:
        """A new copy of the sample, which is loaded only if the store lacks it."""
        sample_id = sample_id_of(index, self._store.length)
        if sample_id is None:
            self._store.warn_uncached(f"{name_index(index)} is not a plain number, a string or a tuple of them")
        if sample_id is None or self._is_bypassed:
            return self._dataset[index]
        if get_worker_info() is not None:
            return self._store.fetch(self._dataset, index, sample_id, contextlib.nullcontext)

        sample_number = sample_id.digest if sample_id.position is None else sample_id.position
        with self._lock:
            monitor = self._monitor or self.start_monitoring()
            if monitor.is_due_at_read(sample_number):
                self._check()
        return self._store.fetch(self._dataset, index, sample_id, self._learning_from_load)

    def for_new_dataset(self, dataset: Any) -> "Keeper":
        """A keeper for another dataset, with an empty store that has the same options."""
        return Keeper(dataset, self._store.empty_copy(length_or_zero(dataset)))

    @contextlib.contextmanager
    def _learning_from_load(self) -> Iterator[None]:
        """Surrounds each load in the main process, so that the monitor can learn from some what loading changes."""
        with self._lock:
            monitor = self._monitor or self.start_monitoring()
            should_learn = monitor.should_learn_from_load()
            if should_learn:
                self._check()  # or an earlier change of the user's would be taken for the load's
                monitor.learning_loads += 1
        try:
            yield
        finally:
            if should_learn:
                with self._lock:
                    monitor.learning_loads -= 1
                    monitor.learn(self._dataset)

    def _before_sharing(self) -> None:
        """Before a fork or a pickle: check the dataset, and open the store's memory so that both sides share it."""
        with self._lock:
            if get_worker_info() is not None:
                return
            try:
                monitor = self._monitor or self.start_monitoring()
                if monitor.is_due_at_worker_start():
                    self._check()
            finally:
                self._store.memory()

    def _check(self) -> None:
        """Drop the samples if the dataset has changed."""
        with self._lock:
            # During a load that will be learnt from, a change may be that load's own.
            if self._monitor is None or self._monitor.learning_loads:
                return
            changed_fields = self._monitor.check(self._dataset)
            if changed_fields:
                self._drop_samples(changed_fields[0])

    def _drop_samples(self, changed_field: str) -> None:
        old_store = self._store
        self._store = old_store.empty_copy(length_or_zero(self._dataset))
        message = f"unstall.cache has dropped its samples, since {changed_field} has changed."
        if old_store.uses_disk:
            message += " It no longer uses its directory, whose key names the dataset as it was."
        if old_store.uses_disk or old_store.has_samples:
            warnings.warn(f"{message} What changes between epochs belongs in transform=.", stacklevel=2)


@contextlib.contextmanager
def harmless_changes() -> Iterator[None]:
    """Lets caches keep their samples through the changes made within it, which must alter no sample."""
    monitored = [keeper for keeper in _keepers if keeper._monitor is not None]
    with contextlib.ExitStack() as on_exit:
        for keeper in monitored:
            on_exit.enter_context(keeper._lock)
            keeper._check()  # earlier changes still count
            assert keeper._monitor is not None
            on_exit.callback(keeper._monitor.check, keeper._dataset)  # its result is dropped
        yield


def bypass_caches() -> None:
    """Make every existing cache call its dataset directly, for the rest of this process's life."""
    for keeper in _keepers:
        keeper._is_bypassed = True


def _before_fork() -> None:
    # The stack runs every callback, even if one keeper's warning is raised as an error.
    with contextlib.ExitStack() as callbacks:
        for keeper in list(_keepers):
            callbacks.callback(keeper._before_sharing)


def _after_fork_in_child() -> None:
    """The other threads are gone, so forget the locks that they held and the loads that they had begun."""
    for keeper in _keepers:
        keeper._lock = threading.RLock()
        if keeper._monitor is not None:
            keeper._monitor.learning_loads = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
