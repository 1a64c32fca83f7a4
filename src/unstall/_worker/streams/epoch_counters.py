"""Finds the attributes in which a stream without a state counts its own passes.

litdata and webdataset's ``detshuffle`` shuffle by such a count. A new copy must be given it before it is replayed.
Going by the name is a guess, which the replay's checks then test.
"""

from collections.abc import Iterator
from typing import Any

from unstall._transport.worker_state import EpochCounters

_MAX_DEPTH = 4  # a dataset that holds a pipeline, its list of stages, and a stage
_MAX_LIST_LENGTH = 32  # a longer list is data
_MAX_OBJECTS = 64


def read_counters(dataset: Any) -> EpochCounters:
    return tuple((path, getattr(owner, name)) for path, owner, name in _find(dataset))


def restore_counters(dataset: Any, counters: EpochCounters) -> None:
    if not counters:
        return
    values = dict(counters)
    for path, owner, name in _find(dataset):
        if path in values:
            vars(owner)[name] = values[path]


def _find(dataset: Any) -> Iterator[tuple[str, Any, str]]:
    """Yield the path, the owner and the name of each counter. Paths are saved."""
    to_search: list[tuple[str, Any, int]] = [("", dataset, 1)]
    for path, owner, depth in to_search:  # which grows as it is read
        members: Any = enumerate(owner) if type(owner) in (list, tuple) else getattr(owner, "__dict__", {}).items()
        for name, value in members:
            if type(value) is int and _names_a_counter(name):
                yield f"{path}.{name}", owner, name
            elif depth < _MAX_DEPTH and len(to_search) < _MAX_OBJECTS and _may_hold_counter(value):
                to_search.append((f"{path}.{name}", value, depth + 1))


def _names_a_counter(name: object) -> bool:
    return isinstance(name, str) and name.lstrip("_") in ("epoch", "current_epoch")


def _may_hold_counter(value: Any) -> bool:
    if type(value) in (list, tuple):
        return 0 < len(value) <= _MAX_LIST_LENGTH and hasattr(value[0], "__dict__")
    is_stream_or_stage = hasattr(type(value), "__iter__") or hasattr(type(value), "run")
    return is_stream_or_stage and hasattr(value, "__dict__")
