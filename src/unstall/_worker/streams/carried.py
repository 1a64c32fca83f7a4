"""Saves the plain attributes through which a stream's passes depend on the earlier ones, if its copy lives on.

They are counts of passes, as in litdata and webdataset's ``detshuffle``; generators that were made on first use; and
lists that are shuffled in place. A new copy must be given them before it is replayed, which the checks then test.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from unstall._rng.generators import GENERATORS, is_global_generator
from unstall._util import typed_json

_MAX_DEPTH = 6  # a mixture, its list of datasets, a dataset, its list of stages, and a stage
_MAX_MEMBERS = 32  # a longer list of objects is data
_MAX_OBJECTS = 128
_MAX_SHUFFLED_LENGTH = 16_384
_EPOCH_NAMES = ("epoch", "current_epoch", "own_epoch")  # these may also be set from outside, to any value


class CarriedAttributes:
    """Compares one copy of a stream with what it was before its first pass. Its `StreamCopy` owns it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._first_values = {path: _copied(value) for path, _, _, value in _attributes(dataset)}
        self._restored: set[str] = set()

    def save(self, passes: int) -> str | None:
        """Return the attributes by their paths, as text, for a copy that has begun so many passes."""
        carried = {
            path: value
            for path, owner, name, value in _attributes(self._dataset)
            if self._is_carried(path, name, value, getattr(type(owner), name, None), passes)
        }
        try:
            return typed_json.write(carried) if carried else None
        except TypeError:  # a generator of a kind that cannot be written
            return None

    def _is_carried(self, path: str, name: str, value: Any, class_value: Any, passes: int) -> bool:
        first = self._first_values.get(path, class_value)
        if type(value) is int:
            is_count = type(first) is int and 0 < value - first <= passes
            return is_count or path in self._restored or name.lstrip("_") in _EPOCH_NAMES
        if type(value) is list:
            return _is_list_of_names(first) and value != first and Counter(value) == Counter(first)
        return first is None

    def restore(self, text: str | None) -> None:
        if text is None:
            return
        owners = dict(_owners(self._dataset))
        for path, value in typed_json.read(text).items():
            owner_path, _, name = path.rpartition(".")
            attributes = getattr(owners.get(owner_path), "__dict__", None)
            if attributes is None:
                continue
            self._restored.add(path)
            if type(value) is list and type(attributes.get(name)) is list:
                attributes[name][:] = value
            else:
                attributes[name] = value


def _copied(value: Any) -> Any:
    return list(value) if type(value) is list else value


def _attributes(dataset: Any) -> Iterator[tuple[str, Any, str, Any]]:
    """Yield the path, the owner, the name and the value of each attribute that is of a kind to be carried."""
    for path, owner in _owners(dataset):
        for name, value in getattr(owner, "__dict__", {}).items():
            is_generator = isinstance(value, GENERATORS) and not is_global_generator(value)
            if type(value) is int or is_generator or _is_list_of_names(value):
                yield f"{path}.{name}", owner, name, value


def _is_list_of_names(value: Any) -> bool:
    if type(value) is not list or not 1 < len(value) <= _MAX_SHUFFLED_LENGTH:
        return False
    kinds = set(map(type, value))
    return len(kinds) == 1 and issubclass(kinds.pop(), int | str | PurePath)


def _owners(dataset: Any) -> list[tuple[str, Any]]:
    """Return the dataset and the streams and stages within it, each with its path. Paths are saved."""
    owners: list[tuple[str, Any]] = [("", dataset)]
    for path, owner in owners:  # which grows as it is read
        members: Any = enumerate(owner) if type(owner) in (list, tuple) else getattr(owner, "__dict__", {}).items()
        for name, value in members:
            if path.count(".") < _MAX_DEPTH and len(owners) < _MAX_OBJECTS and _may_be_part_of_stream(value):
                owners.append((f"{path}.{name}", value))
    return owners


def _may_be_part_of_stream(value: Any) -> bool:
    if type(value) in (list, tuple):
        return 0 < len(value) <= _MAX_MEMBERS and hasattr(value[0], "__dict__")
    is_stream_or_stage = hasattr(type(value), "__iter__") or hasattr(type(value), "run")
    return is_stream_or_stage and hasattr(value, "__dict__")
