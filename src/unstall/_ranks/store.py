"""The part of a process group's store that is unstall's."""

import os
from typing import Any

import torch.distributed as dist

from unstall import _torch


def group_or_default(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def store_of(group: Any) -> Any:
    """Return the store of a group, or of the default group for None."""
    return under("unstall", _torch.store_of_group(group_or_default(group)))


def under(prefix: str, store: Any) -> Any:
    """Return the part of a store whose keys begin with a prefix."""
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def first_posted(group: Any, key: str, value: str) -> str:
    """Post a value unless another rank has one under this key, and return the one that stands. It never waits."""
    posted: bytes = store_of(group).compare_set(_in_this_attempt(key), "", value)
    return posted.decode()


def is_posted(group: Any, key: str) -> bool:
    """Return whether any rank has called `first_posted` with this key."""
    return bool(store_of(group).check([_in_this_attempt(key)]))


def count_in(group: Any, key: str) -> None:
    """Count this rank under a key, unless it has been counted there already. It never waits."""
    store = store_of(group)
    if store.add(_in_this_attempt(f"{key}/{dist.get_rank()}"), 1) == 1:
        store.add(_in_this_attempt(key), 1)


def count_of(group: Any, key: str) -> int:
    """Return how many ranks have called `count_in` with this key."""
    return int(store_of(group).add(_in_this_attempt(key), 0))


def is_inherited() -> bool:
    """Whether this process is a fork of a rank. It shares that rank's connection to the store, and must not use it."""
    return any(group is dist.group.WORLD for group in _inherited_groups)


def _note_fork() -> None:
    if dist.is_available() and dist.is_initialized():
        _inherited_groups.append(dist.group.WORLD)


_inherited_groups: list[Any] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _in_this_attempt(key: str) -> str:
    """torchrun keeps its store when it restarts the ranks."""
    return f"first/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{key}"
