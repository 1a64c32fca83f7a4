"""How the items of a ``PackedList`` lie in its block.

Integers alone, or floats alone, are a plain array. Other items lie end to end, followed by an array of their bounds.
A string is UTF-8, and anything else a pickle, whose first byte cannot begin UTF-8.
"""

import io
import itertools
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from unstall._datasets.blocks import SharedBytes, SharedBytesWriter
from unstall._datasets.encoding import Encoder, decode, has_name
from unstall._inspect.kinds import NotInspected

_NUMBER_CODES = {int: "q", float: "d"}
_PICKLE = pickle.PROTO[0]
_WRITTEN_AT_ONCE = 1 << 20

EncoderType = Callable[[IO[bytes], Callable[[Any], int | None]], Encoder]


class Column(NotInspected):
    def __init__(self, block: SharedBytes, code: str, count: int, definitions: tuple[Any, ...]) -> None:
        """`code` is the type of the array: of the numbers or, in capitals, of the bounds."""
        self.parts = block, code, count, definitions
        self.count, self.definitions, self._data = count, definitions, block.data
        whole: Any = memoryview(block.data)
        entries = count + code.isupper()
        self._array = whole[len(whole) - entries * array(code).itemsize :].cast(code)
        self._holds_numbers = code.islower()

    def item(self, place: int) -> Any:
        if self._holds_numbers:
            return self._array[place]
        data = self._data[self._array[place] : self._array[place + 1]]
        if not data or data[0] != _PICKLE:
            return str(data, "utf-8", "surrogatepass")
        return decode(data, self.definitions.__getitem__) if self.definitions else pickle.loads(data)

    def items(self) -> Iterator[Any]:
        return iter(self._array) if self._holds_numbers else map(self.item, range(self.count))


def write_column(items: Iterable[Any], encoder_type: EncoderType = Encoder) -> Column:
    """Each item is encoded before the next is asked for."""
    once = (item for item in items)  # a second iter() would rewind some iterators
    numbers, rest = _leading_numbers(once)
    if rest is not None:
        return _write_objects(itertools.chain(numbers, rest), encoder_type)
    writer = SharedBytesWriter()
    writer.write(memoryview(numbers).cast("B"))
    return Column(writer.finish(), numbers.typecode, len(numbers), ())


def _leading_numbers(items: Iterator[Any]) -> "tuple[array[Any], Iterator[Any] | None]":
    """The integers or the floats that the items begin with, and the rest, if there is any."""
    numbers: array[Any] = array("q")
    kind = None
    for item in items:
        if kind is None and type(item) in _NUMBER_CODES:
            kind, numbers = type(item), array(_NUMBER_CODES[type(item)])
        if type(item) is not kind or (kind is int and item.bit_length() > 63):
            return numbers, itertools.chain(iter([item]), items)
        numbers.append(item)
    return numbers, None


def _write_objects(items: Iterable[Any], encoder_type: EncoderType) -> Column:
    writer, pending, bounds, definitions = SharedBytesWriter(), io.BytesIO(), array("Q", [0]), _Definitions()
    encoder = encoder_type(pending, definitions.refer)
    for item in items:
        if type(item) is str:
            pending.write(item.encode("utf-8", "surrogatepass"))
        else:
            try:
                encoder.dump(item)
            except Exception as error:
                place, kind = len(bounds) - 1, type(item).__name__
                raise TypeError(f"PackedList cannot pickle item {place}, a {kind}: {error}") from error
            encoder.clear_memo()
        size = pending.tell()
        bounds.append(writer.size + size)
        if size >= _WRITTEN_AT_ONCE:
            writer.write(pending.getvalue())
            pending.seek(0)
            pending.truncate()
    writer.write(pending.getvalue())
    if writer.size < 1 << 32:
        bounds = array("I", bounds)
    writer.write(bytes(-writer.size % bounds.itemsize))
    writer.write(memoryview(bounds).cast("B"))
    return Column(writer.finish(), bounds.typecode, len(bounds) - 1, tuple(definitions.found))


class _Definitions:
    """The classes and functions that another process may not find by name. They travel beside the block."""

    def __init__(self) -> None:
        self._numbers: dict[int, int | None] = {}
        self._seen: list[Any] = []  # kept, so that their ids are not used again
        self.found: list[Any] = []

    def refer(self, value: Any) -> int | None:
        if id(value) not in self._numbers:
            self._seen.append(value)
            self._numbers[id(value)] = None
            if value.__module__ in ("__main__", "__mp_main__") or not has_name(value):
                self._numbers[id(value)] = len(self.found)
                self.found.append(value)
        return self._numbers[id(value)]
