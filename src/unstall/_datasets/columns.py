"""How the items of a ``PackedList`` lie in its block. Stored format: users' pickles hold these bytes.

Integers alone, or floats alone, are a plain array. Other items lie end to end, followed by an array of their bounds.
A string is UTF-8, and anything else is a pickle, whose first byte cannot begin UTF-8.
"""

import io
import itertools
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from unstall._datasets.blocks import SharedBytes, SharedBytesWriter
from unstall._datasets.encoding import Encoder, decode, is_importable
from unstall._inspect.kinds import NotInspected

_NUMBER_TYPECODES = {int: "q", float: "d"}
_MAX_INTEGER_BITS = 63
_FIRST_BYTE_OF_PICKLE = pickle.PROTO[0]
_WRITTEN_BYTES_AT_ONCE = 1 << 20

EncoderType = Callable[[IO[bytes], Callable[[Any], int | None]], Encoder]


class Column(NotInspected):
    """Reads the items in a block. A ``PackedList`` owns it, and shares it with the ``PackedList``s made from that one.

    Args:
        block: The bytes.
        typecode: The type of the array at the block's end. In lower case it holds the items, and in capitals their
            bounds.
        count: The number of items.
        definitions: The classes and functions that the items refer to by number.
    """

    def __init__(self, block: SharedBytes, typecode: str, count: int, definitions: tuple[Any, ...]) -> None:
        # Stored format: a pickled PackedList holds this plain tuple, and passes it back as the arguments.
        self.parts = (block, typecode, count, definitions)
        self.count = count
        self.definitions = definitions
        self._data = block.data
        self._holds_numbers = typecode.islower()
        array_length = count if self._holds_numbers else count + 1
        view: Any = memoryview(block.data)
        array_start = len(view) - array_length * array(typecode).itemsize
        self._array: Sequence[Any] = view[array_start:].cast(typecode)

    def size_in_bytes(self) -> int:
        return len(self._data)

    def item(self, position: int) -> Any:
        """A new copy of one item. The position must be in range, and not negative."""
        if self._holds_numbers:
            return self._array[position]
        data = self._data[self._array[position] : self._array[position + 1]]
        if not data or data[0] != _FIRST_BYTE_OF_PICKLE:
            return str(data, "utf-8", "surrogatepass")
        if self.definitions:
            return decode(data, self.definitions.__getitem__)
        return pickle.loads(data)

    def items(self) -> Iterator[Any]:
        """A new copy of each item, in order."""
        if self._holds_numbers:
            return iter(self._array)
        return map(self.item, range(self.count))


def write_column(items: Iterable[Any], encoder_type: EncoderType = Encoder) -> Column:
    """Write the items to a new block. Raises ``TypeError`` if one cannot be pickled.

    Each item is encoded before the next is asked for, so the items need never be in memory together.
    """
    remaining = (item for item in items)  # a second iter() would rewind some iterators
    numbers, rest = _take_leading_numbers(remaining)
    if rest is not None:
        return _write_objects(itertools.chain(numbers, rest), encoder_type)
    writer = SharedBytesWriter()
    writer.write(memoryview(numbers).cast("B"))
    return Column(writer.finish(), numbers.typecode, len(numbers), definitions=())


def _take_leading_numbers(items: Iterator[Any]) -> "tuple[array[Any], Iterator[Any] | None]":
    """The integers or the floats that the items begin with; and the other items, or None if there are none."""
    numbers: array[Any] = array("q")
    number_type = None
    for item in items:
        if number_type is None and type(item) in _NUMBER_TYPECODES:
            number_type = type(item)
            numbers = array(_NUMBER_TYPECODES[number_type])
        if type(item) is not number_type or (number_type is int and item.bit_length() > _MAX_INTEGER_BITS):
            # `chain` would keep a list, and so this item, alive to the end. An iterator lets go of it.
            return numbers, itertools.chain(iter([item]), items)
        numbers.append(item)
    return numbers, None


def _write_objects(items: Iterable[Any], encoder_type: EncoderType) -> Column:
    writer = SharedBytesWriter()
    pending = io.BytesIO()
    bounds = array("Q", [0])
    definitions = _DefinitionTable()
    encoder = encoder_type(pending, definitions.number_of)
    for item in items:
        if type(item) is str:
            pending.write(item.encode("utf-8", "surrogatepass"))
        else:
            try:
                encoder.dump(item)
            except Exception as error:
                position = len(bounds) - 1
                raise TypeError(
                    f"PackedList cannot pickle item {position}, a {type(item).__name__}: {error}"
                ) from error
            encoder.clear_memo()  # each item must be readable by itself
        pending_size = pending.tell()
        bounds.append(writer.size + pending_size)
        if pending_size >= _WRITTEN_BYTES_AT_ONCE:
            writer.write(pending.getvalue())
            pending.seek(0)
            pending.truncate()
    writer.write(pending.getvalue())

    if writer.size < 1 << 32:
        bounds = array("I", bounds)
    padding = -writer.size % bounds.itemsize  # aligns the array
    writer.write(bytes(padding))
    writer.write(memoryview(bounds).cast("B"))
    return Column(writer.finish(), bounds.typecode, len(bounds) - 1, tuple(definitions.numbered))


class _DefinitionTable:
    """Numbers the classes and functions that another process may not find by name, while one column is written.

    They are kept beside the block, and the items refer to them by their numbers.
    """

    def __init__(self) -> None:
        self.numbered: list[Any] = []
        self._numbers: dict[int, int | None] = {}  # by id
        self._seen: list[Any] = []  # kept, so that their ids are not used again

    def number_of(self, definition: Any) -> int | None:
        """None for one that can be pickled by its name."""
        if id(definition) not in self._numbers:
            self._seen.append(definition)
            self._numbers[id(definition)] = None
            if definition.__module__ in ("__main__", "__mp_main__") or not is_importable(definition):
                self._numbers[id(definition)] = len(self.numbered)
                self.numbered.append(definition)
        return self._numbers[id(definition)]
