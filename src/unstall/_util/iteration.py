"""Reading from the user's iterators."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

_T = TypeVar("_T")


def next_items(iterator: Iterator[_T], count: int) -> list[_T]:
    """Return the next `count` items, or fewer if the iterator ends. It calls only ``next()``.

    ``islice``, ``zip`` and ``for`` call ``iter()`` again. That rewinds some iterators, and others do not define it.
    """
    return list(map(next, itertools.repeat(iterator, count)))
