"""Every use of a private name of Hugging Face ``datasets``, which this module does not import."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

_PREPARE_METHOD = "_prepare_ex_iterable_for_iteration"


@contextlib.contextmanager
def resuming(dataset: Any) -> Iterator[None]:
    """Make Hugging Face's streams resume correctly. Use it around the first ``next()`` after ``load_state_dict``.

    It acts on a dataset that is one of their ``IterableDataset``, or has some as attributes, and on no other.
    """
    streams = _streams_in(dataset)
    in_worker = get_worker_info() is not None
    for stream in streams:
        if in_worker and hasattr(stream, _PREPARE_METHOD) and hasattr(stream, "_starting_state_dict"):
            setattr(stream, _PREPARE_METHOD, functools.partial(_prepare_without_state, stream))
    try:
        yield
    finally:
        for stream in streams:
            vars(stream).pop(_PREPARE_METHOD, None)
            stream.load_state_dict(None)  # or each later pass would begin at the same position


def _streams_in(dataset: Any) -> list[Any]:
    stream_type: Any = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    candidates = [dataset, *getattr(dataset, "__dict__", {}).values()]
    return [candidate for candidate in candidates if isinstance(candidate, stream_type)]


def _prepare_without_state(stream: Any, *args: Any, **options: Any) -> Any:
    """Call the stream's own method with its state hidden.

    In a worker, a stream loads its state before it takes its shards, and again after. The first load fails for a
    shuffled stream.
    """
    state = stream._starting_state_dict
    stream._starting_state_dict = None
    try:
        return getattr(type(stream), _PREPARE_METHOD)(stream, *args, **options)
    finally:
        stream._starting_state_dict = state
