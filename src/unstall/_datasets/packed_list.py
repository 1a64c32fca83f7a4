"""``PackedList``: a read-only list that workers do not copy."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, SupportsIndex, TypeVar, overload

from unstall._datasets.columns import Column, write_column
from unstall._util.package import public

T = TypeVar("T", covariant=True)

_FORMAT = 1
_READ_ONLY_MESSAGE = "A PackedList is read-only. Edit list(packed), and make a new PackedList of that."


# Stored format: users' pickles hold this class under its path in this module, as well as under its public one.
@public
class PackedList(Sequence[T]):
    """A read-only sequence of any picklable items, in one block of memory that all workers share.

    Reading a Python object writes to its reference count, so each worker ends up with its own copy of an ordinary
    list. Here the items are kept as bytes, and **each read makes a new copy** of the item: editing it changes nothing.

    >>> paths = PackedList(f"{number}.jpg" for number in range(1000))
    >>> len(paths), paths[-1], paths[:2]
    (1000, '999.jpg', ['0.jpg', '1.jpg'])
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        if isinstance(items, PackedList):
            self._set_column(items._column)
        else:
            self._set_column(write_column(items))

    def _set_column(self, column: Column) -> None:
        self._column = column
        # Change detection does not enter the column. Unlike its bytes, these classes and functions can change.
        self._definitions = column.definitions

    def __len__(self) -> int:
        return self._column.count

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        column = self._column
        if isinstance(index, slice):
            return [column.item(position) for position in range(column.count)[index]]
        position = operator.index(index)
        if not -column.count <= position < column.count:
            raise IndexError(f"index {position} is out of range for a PackedList of {column.count} items")
        return column.item(position % column.count)

    def __iter__(self) -> Iterator[T]:
        return self._column.items()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | PackedList):
            return NotImplemented
        if self is other:
            return True
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: "list[Any] | PackedList[Any]") -> list[Any]:
        if not isinstance(other, list | PackedList):
            return NotImplemented
        return [*self, *other]

    def __radd__(self, other: list[Any]) -> list[Any]:
        if not isinstance(other, list):
            return NotImplemented
        return [*other, *self]

    def __mul__(self, times: SupportsIndex) -> list[T]:
        return list(self) * times

    __rmul__ = __mul__

    def copy(self) -> list[T]:
        """An ordinary list, which can be edited."""
        return list(self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(_READ_ONLY_MESSAGE)

    def __delitem__(self, index: Any) -> NoReturn:
        raise TypeError(_READ_ONLY_MESSAGE)

    def __repr__(self) -> str:
        return f"<PackedList of {len(self):,} items in {self._column.size_in_bytes():,} bytes>"

    def __getstate__(self) -> tuple[Any, ...]:
        """Stored format: the format's number, the column's parts, and the attributes that others have added."""
        attributes = {name: value for name, value in vars(self).items() if name not in ("_column", "_definitions")}
        return _FORMAT, self._column.parts, attributes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        saved_format = state[0]  # read by itself, since a later format may have other fields
        if saved_format != _FORMAT:
            raise ValueError(f"This PackedList was saved in format {saved_format}, which needs a newer unstall.")
        parts, attributes = state[1:3]
        self._set_column(Column(*parts))
        vars(self).update(attributes)


def packed_list_from(column: Column) -> PackedList[Any]:
    """A ``PackedList`` of a column that has been written already."""
    packed: PackedList[Any] = PackedList.__new__(PackedList)
    packed._set_column(column)
    return packed
