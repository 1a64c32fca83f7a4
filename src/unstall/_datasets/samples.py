"""A cache's keys and samples as bytes."""

import enum
import io
import operator
from typing import Any, NamedTuple

import xxhash

from unstall._datasets.encoding import Encoder, decode, has_name


class Name(NamedTuple):
    """A dataset index, in a form that is the same in every process and run."""

    number: int | None  # the index itself, if it is within the dataset's length
    digest: int  # of 128 bits


def name_of(index: Any, length: int) -> Name | None:
    """None for an index that stands for no single sample, such as a slice."""
    try:
        index = _plain(index)
    except TypeError:
        return None
    number = index if type(index) is int and 0 <= index < length else None
    return Name(number, xxhash.xxh3_128_intdigest(ascii(index).encode()))


def _plain(index: Any) -> Any:
    if getattr(index, "__dict__", None) and not isinstance(index, enum.Enum):  # such as an int that carries a size
        raise TypeError
    if isinstance(index, str):
        return str.__str__(index)
    if isinstance(index, tuple):
        return tuple(map(_plain, index))
    if type(index) in (bytes, float, bool):
        return index
    if getattr(index, "ndim", 0):
        raise TypeError
    return operator.index(index)


class Codec:
    """A class that pickle cannot find by name is known to a process once it has encoded a sample that uses it."""

    def __init__(self) -> None:
        self._classes: dict[str, type] = {}

    def encode(self, sample: Any) -> bytes:
        file = io.BytesIO()
        Encoder(file, self._refer).dump(sample)
        return file.getvalue()

    def decode(self, data: bytes) -> Any:
        return decode(data, self._classes.__getitem__)

    def _refer(self, value: Any) -> str | None:
        if has_name(value) or not isinstance(value, type):
            return None
        name = f"{value.__module__}.{value.__qualname__}"
        if self._classes.setdefault(name, value) is not value:
            raise TypeError(f"there is more than one class named {name}")
        return name
