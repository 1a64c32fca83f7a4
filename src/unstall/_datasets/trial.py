"""Loads a few samples in a forked process, where whatever the dataset does to itself is thrown away."""

import contextlib
import io
import itertools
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
# Slower datasets are judged on the samples that they gave in this time.
_SECONDS = 5.0
_DIGEST_BYTES = 8


def try_out(dataset: Any, prepare: Callable[[], None]) -> list[bytes]:
    """A digest of each sample, loaded twice after `prepare`. Empty where that cannot be done."""
    if not hasattr(os, "fork") or isinstance(dataset, IterableDataset):  # reading a stream may use it up
        return []
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as replies, _files_put_back(dataset):
        try:
            child = _fork()
            if child == 0:
                _serve(dataset, prepare, writer)
        finally:
            os.close(writer)
        digests, deadline = list[bytes](), time.monotonic() + _SECONDS
        try:
            poller = select.poll()
            poller.register(reader)
            while len(digests) < 2 * _SAMPLES and poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
                if not (digest := replies.read(_DIGEST_BYTES)):
                    break
                digests.append(digest)
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program may ignore SIGCHLD
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    return digests


def agree(one: list[bytes], other: list[bytes]) -> bool:
    """As far as both go."""
    return bool(one and other) and all(first == second for first, second in zip(one, other, strict=False))


@contextlib.contextmanager
def _files_put_back(dataset: Any) -> Iterator[None]:
    """A child shares its offset in the files that it cannot open anew: writable ones and, off Linux, all."""
    with contextlib.ExitStack() as undo:
        for file in fingerprint_worker([dataset], 0.0, hashing=False).objects.values():
            if issubclass(type(file), io.IOBase):
                with contextlib.suppress(OSError, ValueError):  # closed, or not a real file
                    if file.readable() and file.fileno() > 2:
                        undo.callback(os.lseek, file.fileno(), os.lseek(file.fileno(), 0, os.SEEK_CUR), os.SEEK_SET)
        yield


def _fork() -> int:
    with warnings.catch_warnings():  # about other threads: a child that they leave stuck is killed
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _serve(dataset: Any, prepare: Callable[[], None], writer: int) -> None:
    """As a worker would."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(_SECONDS) + 1)  # in case the parent is killed
        torch.set_num_threads(1)
        unshare_file_offsets()
        _torch.publish_worker_info(0, 1, 0, dataset)
        bypass_caches()
        prepare()
        seed_as_torch(0, 0)
        for index in _indices(length_or_zero(dataset)):
            os.write(writer, _digest(dataset, index))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _indices(length: int) -> Iterator[int]:
    """Each one twice, so that an edit made by the first load shows in the second."""
    spread = sorted({(length - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES)}) if length else []
    return itertools.chain.from_iterable(zip(spread, spread, strict=True))


def _digest(dataset: Any, index: int) -> bytes:
    file = io.BytesIO()
    encoder = Encoder(file, lambda _: None)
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
