"""A read-only list that workers do not copy."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, SupportsIndex, TypeVar, overload

from unstall._datasets.columns import Column, write_column
from unstall._util.package import public

T = TypeVar("T", covariant=True)

_FORMAT = 1
_READ_ONLY = "A PackedList is read-only. Edit list(packed), and make a new PackedList of that."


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
        self._hold(items._column if isinstance(items, PackedList) else write_column(items))

    def _hold(self, column: Column) -> None:
        self._column = column
        self._definitions = column.definitions  # unlike the bytes, these can change, so the loader must see them

    def __len__(self) -> int:
        return self._column.count

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        column = self._column
        if isinstance(index, slice):
            return [column.item(place) for place in range(column.count)[index]]
        place = operator.index(index)
        if not -column.count <= place < column.count:
            raise IndexError(f"index {place} is out of range for a PackedList of {column.count} items")
        return column.item(place % column.count)

    def __iter__(self) -> Iterator[T]:
        return self._column.items()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | PackedList):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __add__(self, other: "list[Any] | PackedList[Any]") -> list[Any]:
        return [*self, *other] if isinstance(other, list | PackedList) else NotImplemented

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __mul__(self, times: SupportsIndex) -> list[T]:
        return list(self) * times

    __rmul__ = __mul__

    def copy(self) -> list[T]:
        """An ordinary list, which can be edited."""
        return list(self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(_READ_ONLY)

    def __delitem__(self, index: Any) -> NoReturn:
        raise TypeError(_READ_ONLY)

    def __repr__(self) -> str:
        return f"<PackedList of {len(self):,} items in {len(self._column.parts[0].data):,} bytes>"

    def __getstate__(self) -> tuple[Any, ...]:
        others = {name: value for name, value in vars(self).items() if name not in ("_column", "_definitions")}
        return _FORMAT, self._column.parts, others

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _FORMAT:
            raise ValueError(f"This PackedList was saved in format {state[0]}, which needs a newer unstall.")
        self._hold(Column(*state[1]))
        vars(self).update(state[2])


def wrap(column: Column) -> PackedList[Any]:
    packed: PackedList[Any] = PackedList.__new__(PackedList)
    packed._hold(column)
    return packed
