"""Keeps a cache's store true to its dataset.

A process that finds its dataset changed takes a new store, and leaves the old one to those that still have the old
dataset. Workers do not look: the trainer does it for them, just before it forks or pickles.
"""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from unstall._datasets.changes import Changes
from unstall._datasets.samples import name_of
from unstall._datasets.store import Store
from unstall._errors import name_index
from unstall._inspect.kinds import NotInspected
from unstall._util.lengths import length_or_zero

_keepers: "weakref.WeakSet[Keeper]" = weakref.WeakSet()


class Keeper(NotInspected):
    def __init__(self, dataset: Any, store: Store) -> None:
        self.dataset, self._store = dataset, store
        self.is_bypassed = False
        self._lock = threading.RLock()
        self._changes: Changes | None = None
        _keepers.add(self)

    def __getstate__(self) -> tuple[Any, Store]:
        self.before_sharing()
        return self.dataset, self._store

    def __setstate__(self, state: tuple[Any, Store]) -> None:
        Keeper.__init__(self, *state)
        if self._store.is_open or self._store.uses_disk:  # it may hold samples already
            self.begin()

    def begin(self) -> Changes:
        """Take the dataset, as it is now, for the one that the samples are of."""
        self._changes = Changes(self.dataset, self._store.length)
        return self._changes

    def fetch(self, index: Any) -> Any:
        name = name_of(index, self._store.length)
        if name is None:
            self._store.warn(f"{name_index(index)} is not a plain number, a string or a tuple of them")
        if name is None or self.is_bypassed:
            return self.dataset[index]
        if get_worker_info() is not None:
            return self._store.fetch(self.dataset, index, name, contextlib.nullcontext)
        with self._lock:
            if (self._changes or self.begin()).is_due_at_read(name.digest if name.number is None else name.number):
                self.check()
        return self._store.fetch(self.dataset, index, name, self._loading)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        with self._lock:
            changes = self._changes or self.begin()
            if is_probe := changes.wants_probe():
                self.check()
                changes.probes += 1
        try:
            yield
        finally:
            if is_probe:
                with self._lock:
                    changes.probes -= 1
                    changes.learn(self.dataset)

    def before_sharing(self) -> None:
        with self._lock:
            if get_worker_info() is None:
                try:
                    if (self._changes or self.begin()).is_due_at_start():
                        self.check()
                finally:
                    self._store.memory()

    def check(self) -> None:
        with self._lock:
            if self._changes is not None and not self._changes.probes and (changed := self._changes.look(self.dataset)):
                self._drop(changed[0])

    def successor(self, dataset: Any) -> "Keeper":
        """An empty one, for another dataset."""
        return Keeper(dataset, self._store.successor(length_or_zero(dataset)))

    def _drop(self, field: str) -> None:
        old = self._store
        self._store = old.successor(length_or_zero(self.dataset))
        text = f"unstall.cache has dropped its samples, since {field} has changed."
        if old.uses_disk:
            text += " It no longer uses its directory, whose key names the dataset as it was."
        if old.uses_disk or old.has_samples:
            warnings.warn(f"{text} What changes between epochs belongs in transform=.", stacklevel=2)


@contextlib.contextmanager
def harmless_changes() -> Iterator[None]:
    """For changes to datasets that leave their samples as they are."""
    keepers = [keeper for keeper in _keepers if keeper._changes is not None]
    with contextlib.ExitStack() as undo:
        for keeper in keepers:
            undo.enter_context(keeper._lock)
            keeper.check()
            assert keeper._changes is not None
            undo.callback(keeper._changes.look, keeper.dataset)
        yield


def bypass_caches() -> None:
    """For the rest of this process's life."""
    for keeper in _keepers:
        keeper.is_bypassed = True


def _before_fork() -> None:
    with contextlib.ExitStack() as each:  # one's warning, raised as an error, must not keep the others from looking
        for keeper in list(_keepers):
            each.callback(keeper.before_sharing)


def _in_child() -> None:
    for keeper in _keepers:
        keeper._lock = threading.RLock()
        if keeper._changes is not None:
            keeper._changes.probes = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
