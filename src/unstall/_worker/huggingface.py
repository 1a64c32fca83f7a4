"""Every use of a private name of Hugging Face ``datasets``, which this module does not import."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

_PREPARE = "_prepare_ex_iterable_for_iteration"


@contextlib.contextmanager
def resuming(dataset: Any) -> Iterator[None]:
    """Around the first ``next()`` after ``load_state_dict``, for a stream that is or holds one of theirs."""
    kind: Any = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    streams: list[Any] = [one for one in (dataset, *getattr(dataset, "__dict__", {}).values()) if isinstance(one, kind)]
    for stream in streams:
        if get_worker_info() is not None and hasattr(stream, _PREPARE) and hasattr(stream, "_starting_state_dict"):
            setattr(stream, _PREPARE, functools.partial(_prepare_without_state, stream))
    try:
        yield
    finally:
        for stream in streams:
            vars(stream).pop(_PREPARE, None)
            stream.load_state_dict(None)  # or each later pass would begin at the same place


def _prepare_without_state(stream: Any, *args: Any, **options: Any) -> Any:
    """A worker loads its state before it takes its shards and again after. The first fails for a shuffled stream."""
    state, stream._starting_state_dict = stream._starting_state_dict, None
    try:
        return getattr(type(stream), _PREPARE)(stream, *args, **options)
    finally:
        stream._starting_state_dict = state
