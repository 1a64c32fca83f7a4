"""Loads a few samples in a forked process, where whatever the dataset does to itself is thrown away.

``pack`` compares such trials, with and without its changes.
"""

import contextlib
import io
import os
import select
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash
from torch.utils.data import IterableDataset

from unstall import _torch
from unstall._datasets.encoding import Encoder
from unstall._datasets.keeper import bypass_caches
from unstall._inspect.fingerprint import fingerprint_worker
from unstall._util.lengths import length_or_zero
from unstall._worker.handles import unshare_file_offsets
from unstall._worker.seeding.seeder import seed_as_torch

_SAMPLES = 8
# An edit that the first load makes shows in the second.
_LOADS_PER_SAMPLE = 2
# Slower datasets are judged on the samples that they gave in this time.
_TIMEOUT_SECONDS = 5.0
_DIGEST_BYTES = 8
_STDERR_DESCRIPTOR = 2


def trial_digests(dataset: Any, prepare: Callable[[], None]) -> list[bytes]:
    """Fork, call `prepare` in the child, and load a few samples there, twice each. Returns a digest of each load.

    The list is shorter if the child is slow or dies, and empty where no trial can be made.
    """
    if not hasattr(os, "fork") or isinstance(dataset, IterableDataset):  # reading a stream may use it up
        return []
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0) as pipe, _restoring_file_offsets(dataset):
        try:
            child_pid = _fork()
            if child_pid == 0:
                _run_child(dataset, prepare, write_end)
        finally:
            os.close(write_end)
        try:
            return _read_digests(pipe)
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program may ignore SIGCHLD
                os.kill(child_pid, signal.SIGKILL)
                os.waitpid(child_pid, 0)


def digests_agree(first: list[bytes], second: list[bytes]) -> bool:
    """Whether two trials gave the same samples, as far as both got. False if either gave none."""
    common_length = min(len(first), len(second))
    return common_length > 0 and first[:common_length] == second[:common_length]


def _read_digests(pipe: io.FileIO) -> list[bytes]:
    """Read until the child has sent them all, has ended, or has run out of time."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    poller = select.poll()
    poller.register(pipe)
    digests: list[bytes] = []
    while len(digests) < _LOADS_PER_SAMPLE * _SAMPLES:
        seconds_left = max(0.0, deadline - time.monotonic())
        if not poller.poll(seconds_left * 1000):
            break
        digest = pipe.read(_DIGEST_BYTES)
        if not digest:
            break
        digests.append(digest)
    return digests


@contextlib.contextmanager
def _restoring_file_offsets(dataset: Any) -> Iterator[None]:
    """Put the offsets of the dataset's open files back afterwards.

    A child shares its offset in the files that it cannot open anew: writable ones and, off Linux, all.
    """
    with contextlib.ExitStack() as on_exit:
        for value in fingerprint_worker([dataset], 0.0, hashing=False).objects.values():
            if not issubclass(type(value), io.IOBase):
                continue
            with contextlib.suppress(OSError, ValueError):  # closed, or not a real file
                if value.readable() and value.fileno() > _STDERR_DESCRIPTOR:
                    offset = os.lseek(value.fileno(), 0, os.SEEK_CUR)
                    on_exit.callback(os.lseek, value.fileno(), offset, os.SEEK_SET)
        yield


def _fork() -> int:
    """Fork without Python's warning about other threads. A child that they leave stuck is killed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _run_child(dataset: Any, prepare: Callable[[], None], write_end: int) -> None:
    """Set the process up as a worker, send the digests, and exit. It never returns."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(_TIMEOUT_SECONDS) + 1)  # in case the parent is killed
        torch.set_num_threads(1)
        unshare_file_offsets()
        _torch.publish_worker_info(0, 1, 0, dataset)
        bypass_caches()
        prepare()
        seed_as_torch(0, 0)
        for index in _spread_indices(length_or_zero(dataset)):
            for _ in range(_LOADS_PER_SAMPLE):
                os.write(write_end, _digest_of_sample(dataset, index))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _spread_indices(length: int) -> list[int]:
    """A few distinct indices, evenly spread from the first to the last."""
    if length == 0:
        return []
    return sorted({(length - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES)})


def _digest_of_sample(dataset: Any, index: int) -> bytes:
    """Load a sample and digest its pickle. If loading raises, the name of the exception's type stands for it."""
    file = io.BytesIO()
    encoder = Encoder(file, key_of=lambda _: None)
    encoder.fast = True  # or equal samples would differ in which of their strings are one object
    try:
        sample = dataset[index]
    except Exception as error:
        return xxhash.xxh3_64_digest(type(error).__name__.encode())
    try:
        encoder.dump(sample)
    except Exception:
        file.write(b"what came before the part that cannot be pickled")
    return xxhash.xxh3_64_digest(file.getvalue())
