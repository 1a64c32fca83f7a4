"""Every use of a private name of Hugging Face ``datasets``, which this module does not import."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from unstall._rng.generators import digest_of
from unstall._rng.seeds import mix

_PREPARE_METHOD = "_prepare_ex_iterable_for_iteration"
_MAX_WRAPPERS = 3


@contextlib.contextmanager
def resuming(dataset: Any) -> Iterator[None]:
    """Make Hugging Face's streams resume correctly. Use it around the first ``next()`` after ``load_state_dict``.

    It acts on a dataset that is one of their ``IterableDataset``, or wraps some, and on no other.
    """
    streams = _streams_in(dataset)
    for stream in streams:
        if hasattr(stream, _PREPARE_METHOD) and hasattr(stream, "_starting_state_dict"):
            setattr(stream, _PREPARE_METHOD, functools.partial(_prepare_without_state, stream))
    try:
        yield
    finally:
        for stream in streams:
            vars(stream).pop(_PREPARE_METHOD, None)
            stream.load_state_dict(None)  # or each later pass would begin at the same position


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is one of their ``IterableDataset``."""
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def is_table(dataset: Any) -> bool:
    """Whether a dataset is one of their map-style ``Dataset``."""
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def fingerprint_of(table: Any) -> str:
    """Return the text by which they tell one ``Dataset`` from another."""
    return str(table._fingerprint)


def chosen_rows(table: Any) -> Any:
    """Return the rows that a ``Dataset`` has been shuffled, split or sharded to, as an array. It may be empty."""
    indices = table._indices
    return () if indices is None else indices.column(0).to_numpy()


def slice_offsets_of(table: Any) -> list[int]:
    """Return numbers that differ between two contiguous parts of one ``Dataset``."""
    slices = [arguments[0] for name, arguments, _ in getattr(table.data, "replays", ()) if name == "slice"]
    chunks = table.data.column(0).chunks if table.data.num_columns else []
    return [*slices, *(chunk.offset for chunk in chunks[:1])]


def ranks_that_share(stream: Any) -> int:
    """Return the number of ranks that was given to ``split_dataset_by_node``, or 1."""
    distributed = getattr(stream, "_distributed", None)
    return 1 if distributed is None else int(distributed.world_size)


def what_state_loses(dataset: Any) -> str | None:
    """Name what the state of a dataset that is, or wraps, one of their streams is known to leave out, if anything."""
    size = max((shuffle.buffer_size for shuffle in _shuffles_in(dataset)), default=1)
    return f"the up to {size} samples in the shuffle buffer of a datasets.IterableDataset" if size > 1 else None


def digest_of_shuffle_seeds(dataset: Any) -> int | None:
    """Return a digest of the generators with which such a dataset shuffles, or None if it does not."""
    shuffles = _shuffles_in(dataset)
    return mix([digest_of(shuffle.generator) for shuffle in shuffles]) if shuffles else None


def _shuffles_in(dataset: Any) -> list[Any]:
    steps: list[Any] = [getattr(stream, "_ex_iterable", None) for stream in _streams_in(dataset)]
    for step in steps:  # which grows as it is read
        steps += getattr(step, "ex_iterables", ())
        if hasattr(step, "ex_iterable"):
            steps.append(step.ex_iterable)
    return [step for step in steps if type(step).__name__ == "BufferShuffledExamplesIterable"]


def _streams_in(dataset: Any) -> list[Any]:
    if "datasets" not in sys.modules:
        return []
    return list(filter(is_stream, _datasets_in(dataset, _MAX_WRAPPERS)))


def _datasets_in(dataset: Any, depth: int) -> Iterator[Any]:
    yield dataset
    for value in getattr(dataset, "__dict__", {}).values() if depth else ():
        if hasattr(type(value), "__iter__") and hasattr(value, "__dict__"):
            yield from _datasets_in(value, depth - 1)


def _prepare_without_state(stream: Any, *args: Any, **options: Any) -> Any:
    """Call the stream's own method with its state hidden.

    In a worker, a stream loads its state before it takes its shards, and again after. The first load fails for a
    shuffled stream.
    """
    state = stream._starting_state_dict
    if get_worker_info() is not None:
        stream._starting_state_dict = None
    try:
        return getattr(type(stream), _PREPARE_METHOD)(stream, *args, **options)
    finally:
        stream._starting_state_dict = state
