"""The samples of one dataset in one state: where they are kept, and how one that is missing gets there."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import get_worker_info

from unstall._datasets.in_memory import FILE_LABEL, InMemory
from unstall._datasets.on_disk import OnDisk
from unstall._datasets.samples import SampleCodec, SampleId
from unstall._errors import UsageError, name_index
from unstall._inspect.draws import DrawDetector
from unstall._inspect.kinds import NotInspected
from unstall._system import free_bytes
from unstall._system.topology import local_ranks
from unstall._transport.files import HoldsFiles, SharedFile
from unstall._transport.rendezvous import agree_on_file

# With this share of the free memory each, a training and a validation cache leave half of it.
_DEFAULT_MEMORY_SHARE = 1 / 4
_MISSING = object()


class Store(HoldsFiles, NotInspected):
    """Serves samples from shared memory, or else from disk, or else from the dataset.

    A `Keeper` owns it until the dataset changes. Each worker has a copy, and they all share one memory.

    Stored format: users' pickles hold this class's path, and its arguments in this order.

    Args:
        length: The dataset's length, or 0 if it has none.
        max_bytes: The limit of the shared memory. None takes a share of what is free when the memory is opened.
        disk: The cache's directory, if it has one.
        token: What the copies that were pickled from one store have in common, so that they can find each other.
        memory: The shared memory, if the parent process passes it on.
        deterministic: Whether the user vouches that the dataset's random draws change nothing.
    """

    def __init__(
        self,
        length: int,
        max_bytes: int | None,
        disk: OnDisk | None,
        token: str | None = None,
        memory: InMemory | None = None,
        deterministic: bool = False,
    ) -> None:
        self.length = length
        self._max_bytes = max_bytes
        self._disk = disk
        self._deterministic = deterministic
        self._token = token or uuid.uuid4().hex
        # A dict, so that `setdefault` can settle a race between threads without a lock.
        self._opened: dict[str, InMemory] = {}
        if memory is not None:
            self._opened["memory"] = memory
        self._codec = SampleCodec()
        self._draw_detector: DrawDetector | None = None
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.length, self._max_bytes, self._disk, self._token, None, self._deterministic)

    def reduce_for_child(self) -> tuple[Any, ...]:
        """As ``__reduce__``, but with the shared memory."""
        return Store, (self.length, self._max_bytes, self._disk, self._token, self.memory(), self._deterministic)

    def empty_copy(self, length: int) -> "Store":
        """An empty store with the same options, and no directory."""
        return Store(length, self._max_bytes, disk=None, deterministic=self._deterministic)

    @property
    def uses_disk(self) -> bool:
        return self._disk is not None

    @property
    def is_open(self) -> bool:
        """Whether it has its shared memory yet."""
        return bool(self._opened)

    @property
    def has_samples(self) -> bool:
        """Whether there is any sample in memory."""
        return self.is_open and self.memory().used_bytes() > 0

    def memory(self) -> InMemory:
        """The shared memory. It is opened when it is first needed, and so on the machine where it is needed."""
        if not self._opened:
            file = self._open_file()
            max_bytes = self._max_bytes
            if max_bytes is None:
                max_bytes = int(_DEFAULT_MEMORY_SHARE * free_bytes() / local_ranks())
            self._opened.setdefault("memory", InMemory(self.length, max_bytes, file))
        return self._opened["memory"]

    def _open_file(self) -> SharedFile:
        if get_worker_info() is not None:  # workers that each unpickled a copy agree on one file
            candidate = SharedFile.create(f"{FILE_LABEL}-{self._token}")
            return agree_on_file(self._token, candidate, lambda _: True)
        file = SharedFile.create(FILE_LABEL)
        self._token = uuid.uuid4().hex  # this may be a copy, whose dataset has been changed
        return file

    def fetch(
        self, dataset: Any, index: Any, sample_id: SampleId, around_load: Callable[[], AbstractContextManager[None]]
    ) -> Any:
        """A new copy of the sample. If the dataset has to be called, that is done within `around_load`."""
        memory = self.memory()
        sample = self._decode(memory.get(sample_id))
        if sample is not _MISSING:
            return sample

        with memory.claim(sample_id):
            data_in_memory = memory.get(sample_id)  # another process may have loaded it while this one waited
            sample = self._decode(data_in_memory)
            if sample is not _MISSING:
                return sample
            data = None
            if self._disk is not None:
                data = self._disk.get(sample_id)
            sample = self._decode(data)
            if sample is _MISSING:
                with around_load():
                    sample, data = self._load(dataset, index)
                if data is not None and self._disk is not None:
                    self._disk.put(sample_id, data)
            if data is not None and data_in_memory is None:
                memory.put(sample_id, data)
        return sample

    def warn_uncached(self, reason: str) -> None:
        """Warn, once, that some samples cannot be kept."""
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"unstall.cache loads some samples anew each time: {reason}.", stacklevel=2)

    def _decode(self, data: bytes | None) -> Any:
        """The sample, or `_MISSING` if there are no bytes or this process cannot read them."""
        if data is not None:
            with contextlib.suppress(Exception):  # it uses a class that this process lacks
                return self._codec.decode(data)
        return _MISSING

    def _load(self, dataset: Any, index: Any) -> tuple[Any, bytes | None]:
        """The sample as a hit would give it, and its bytes; or the sample itself and None, if it cannot be pickled.

        Raises `UsageError` if the sample is random.
        """
        detector = self._draw_detector
        if detector is None or detector.pid != os.getpid():  # worker_init_fn may have stored new ones
            detector = DrawDetector(dataset)
            self._draw_detector = detector
        if self._deterministic:
            with detector.undoing_draws():  # or the transform's draws would depend on whether the sample was cached
                sample = dataset[index]
            may_be_random = False
        else:
            sample, generator_moved = _load_checking_draws(detector, dataset, index)
            may_be_random = detector.have_grown(dataset) or (generator_moved and detector.should_retry())

        try:
            data = self._codec.encode(sample)
            copy = self._codec.decode(data)
        except OSError:  # an image is read from its file only as it is encoded
            raise
        except Exception as error:
            self.warn_uncached(f"the sample at {name_index(index)} cannot be pickled ({error})")
            return sample, None

        if may_be_random:
            second_sample, generator_moved = _load_checking_draws(detector, dataset, index)
            if generator_moved and self._codec.encode(second_sample) != data:
                detector.has_drawn = True
                raise _random_dataset_error(index, "twice gave two different samples")
        return copy, data


def _load_checking_draws(detector: DrawDetector, dataset: Any, index: Any) -> tuple[Any, bool]:
    """The sample, and whether a generator moved that another thread may have drawn from.

    Raises `UsageError` if the draw was surely the dataset's, or if the dataset has been found to draw before.
    """
    draw_check = detector.begin_check()
    sample = dataset[index]
    moved_generator = draw_check.moved()
    if not moved_generator:
        return sample, False
    if detector.has_drawn or draw_check.was_alone():
        detector.has_drawn = True
        raise _random_dataset_error(index, f"drew random numbers from {moved_generator}")
    return sample, True


def _random_dataset_error(index: Any, evidence: str) -> UsageError:
    return UsageError(
        f"unstall.cache refuses this dataset, since loading {name_index(index)} {evidence}. Caching it would freeze "
        "the augmentation. Take the random steps out of the dataset, and pass them as cache(dataset, transform=...), "
        "which runs them afresh each time. If its draws change nothing, as in a pipeline of fixed albumentations "
        "steps, pass deterministic=True."
    )
