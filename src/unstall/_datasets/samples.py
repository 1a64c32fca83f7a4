"""How a cache identifies its samples, and turns them into bytes."""

import enum
import io
import operator
from typing import Any, NamedTuple

import xxhash

from unstall._datasets.encoding import Encoder, decode, is_importable


class SampleId(NamedTuple):
    """A dataset index, in a form that is the same in every process and run."""

    position: int | None  # the index itself, if it is an integer within the dataset's length
    digest: int  # of 128 bits. Stored format: it is in the names and the checksums of cache files


def sample_id_of(index: Any, length: int) -> SampleId | None:
    """The id of the sample at an index. None for an index that stands for no single sample, such as a slice."""
    try:
        index = _plain_index(index)
    except TypeError:
        return None
    position = None
    if type(index) is int and 0 <= index < length:
        position = index
    return SampleId(position, xxhash.xxh3_128_intdigest(ascii(index).encode()))


def _plain_index(index: Any) -> Any:
    """The index as a built-in value, whose repr identifies it. Raises ``TypeError`` if it has no such form."""
    if getattr(index, "__dict__", None) and not isinstance(index, enum.Enum):  # such as an int that carries a size
        raise TypeError
    if isinstance(index, str):
        return str.__str__(index)
    if isinstance(index, tuple):
        return tuple(map(_plain_index, index))
    if type(index) in (bytes, float, bool):
        return index
    if getattr(index, "ndim", 0):  # an array of indices, even if it has only one
        raise TypeError
    return operator.index(index)


class SampleCodec:
    """Encodes and decodes the samples of the `Store` that owns it, in one process.

    A class that pickle cannot import is written as its qualified name. A process can decode such a sample only once
    it has itself encoded one that uses the class.
    """

    def __init__(self) -> None:
        self._local_classes: dict[str, type] = {}

    def encode(self, sample: Any) -> bytes:
        file = io.BytesIO()
        Encoder(file, self._key_of).dump(sample)
        return file.getvalue()

    def decode(self, data: bytes) -> Any:
        """A new copy of the sample. Raises ``KeyError`` if it uses a class that this codec has not met."""
        return decode(data, self._local_classes.__getitem__)

    def _key_of(self, definition: Any) -> str | None:
        if is_importable(definition) or not isinstance(definition, type):
            return None
        name = f"{definition.__module__}.{definition.__qualname__}"
        known_class = self._local_classes.setdefault(name, definition)
        if known_class is not definition:
            raise TypeError(f"there is more than one class named {name}")
        return name
