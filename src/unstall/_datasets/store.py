"""The samples of one dataset in one state: where they are kept, and how one that is missing gets there."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import get_worker_info

from unstall._datasets.in_memory import LABEL, InMemory
from unstall._datasets.on_disk import OnDisk
from unstall._datasets.samples import Codec, Name
from unstall._errors import UsageError, name_index
from unstall._inspect.draws import Generators
from unstall._inspect.kinds import NotInspected
from unstall._system import free_bytes
from unstall._system.topology import local_ranks
from unstall._transport.files import HoldsFiles, SharedFile
from unstall._transport.rendezvous import agree_on_file

# Of the free memory, by default: a training and a validation cache then leave half of it.
_SHARE = 1 / 4
_MISSING = object()


class Store(HoldsFiles, NotInspected):
    def __init__(
        self,
        length: int,
        max_bytes: int | None,
        disk: OnDisk | None,
        token: str | None = None,
        memory: InMemory | None = None,
        deterministic: bool = False,
    ) -> None:
        """`token` is what the copies that were pickled from one store have in common."""
        self.length, self.max_bytes, self._disk = length, max_bytes, disk
        self._deterministic = deterministic
        self._token = token or uuid.uuid4().hex
        self._opened = {} if memory is None else {"memory": memory}
        self._codec = Codec()
        self._generators: Generators | None = None
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.length, self.max_bytes, self._disk, self._token, None, self._deterministic)

    def reduce_for_child(self) -> tuple[Any, ...]:
        return Store, (self.length, self.max_bytes, self._disk, self._token, self.memory(), self._deterministic)

    def successor(self, length: int) -> "Store":
        """An empty store with the same options, and no directory."""
        return Store(length, self.max_bytes, None, deterministic=self._deterministic)

    @property
    def uses_disk(self) -> bool:
        return self._disk is not None

    @property
    def is_open(self) -> bool:
        return bool(self._opened)

    @property
    def has_samples(self) -> bool:
        return self.is_open and self.memory().used() > 0

    def memory(self) -> InMemory:
        """Made on the machine where it is first needed. Workers that each unpickled a copy agree on one."""
        if not self._opened:
            if get_worker_info() is None:
                file = SharedFile.create(LABEL)
                self._token = uuid.uuid4().hex  # a copy's dataset may have been changed
            else:
                file = agree_on_file(self._token, SharedFile.create(f"{LABEL}-{self._token}"), lambda _: True)
            max_bytes = int(_SHARE * free_bytes() / local_ranks()) if self.max_bytes is None else self.max_bytes
            self._opened.setdefault("memory", InMemory(self.length, max_bytes, file))  # one thread's wins
        return self._opened["memory"]

    def fetch(self, dataset: Any, index: Any, name: Name, loading: Callable[[], AbstractContextManager[None]]) -> Any:
        """A new copy of the sample. If the dataset has to be called, that is done within `loading`."""
        memory = self.memory()
        if (sample := self._decoded(memory.get(name))) is not _MISSING:
            return sample
        with memory.claim(name):
            held = memory.get(name)
            if (sample := self._decoded(held)) is not _MISSING:
                return sample
            data = None if self._disk is None else self._disk.get(name)
            if (sample := self._decoded(data)) is _MISSING:
                with loading():
                    sample, data = self._load(dataset, index)
                if data is not None and self._disk is not None:
                    self._disk.put(name, data)
            if data is not None and held is None:
                memory.put(name, data)
        return sample

    def _decoded(self, data: bytes | None) -> Any:
        if data is not None:
            with contextlib.suppress(Exception):  # it uses a class that this process lacks
                return self._codec.decode(data)
        return _MISSING

    def _load(self, dataset: Any, index: Any) -> tuple[Any, bytes | None]:
        """The sample as a hit would give it, and its bytes; or the sample itself and None, if it has no bytes."""
        generators = self._generators
        if generators is None or generators.pid != os.getpid():  # worker_init_fn may have stored new ones
            generators = self._generators = Generators(dataset)
        if self._deterministic:
            with generators.put_back():  # or the transform's draws would depend on whether the sample was cached
                sample = dataset[index]
            is_doubtful = False
        else:
            sample, moved = _watched_load(generators, dataset, index)
            is_doubtful = generators.have_grown(dataset) or (moved and generators.should_retry())
        try:
            data = self._codec.encode(sample)
            copy = self._codec.decode(data)
        except OSError:  # an image is read from its file only now
            raise
        except Exception as error:
            self.warn(f"the sample at {name_index(index)} cannot be pickled ({error})")
            return sample, None
        if is_doubtful:
            again, moved = _watched_load(generators, dataset, index)
            if moved and self._codec.encode(again) != data:
                generators.has_drawn = True
                raise _refusal(index, "twice gave two different samples")
        return copy, data

    def warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"unstall.cache loads some samples anew each time: {reason}.", stacklevel=2)


def _watched_load(generators: Generators, dataset: Any, index: Any) -> tuple[Any, bool]:
    """The sample, and whether a generator moved that another thread may have used."""
    watch = generators.watch()
    sample = dataset[index]
    moved = watch.moved()
    if moved and (generators.has_drawn or watch.was_alone()):
        generators.has_drawn = True
        raise _refusal(index, f"drew random numbers from {moved}")
    return sample, bool(moved)


def _refusal(index: Any, evidence: str) -> UsageError:
    return UsageError(
        f"unstall.cache refuses this dataset, since loading {name_index(index)} {evidence}. Caching it would freeze "
        "the augmentation. Take the random steps out of the dataset, and pass them as cache(dataset, transform=...), "
        "which runs them afresh each time. If its draws change nothing, as in a pipeline of fixed albumentations "
        "steps, pass deterministic=True."
    )
