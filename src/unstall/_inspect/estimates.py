"""Estimates what it would cost to read a long container, from a few of its items. It runs no user code."""

import sys
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from unstall._inspect import children
from unstall._inspect.kinds import PRIMITIVES, Kind, kind_of
from unstall._inspect.walk import PER_OBJECT, PER_PICKLED_BYTE

_SAMPLED_ITEMS = 32
_MAX_PARTS = 2000  # of each half of the sample
_PICKLED_BYTES_PER_NUMBER = 2  # at least
_RELATIVE_PRICES = {Kind.TEXT: 1 / 3, Kind.TENSOR: 3}  # beside another object's
_PLAIN_CONTAINERS = (list, tuple, dict, set, frozenset)


class ReadingCost(NamedTuple):
    """What a walk would spend on one container."""

    seconds: float  # at the walk's prices
    bytes: float  # of Python objects, which a forked process would copy
    holds_only_records: bool  # no generator and no dataset was among the sampled items and their parts
    has_objects: bool  # some of those were more than built-in data and arrays
    is_editable: bool  # some were lists, dicts or sets


def reading_cost(container: Any) -> ReadingCost:
    """Estimate the cost of a container that `children.stored_count` can count."""
    items = children.sample_items(container, _SAMPLED_ITEMS)
    seen: dict[int, Any] = {}
    # What the items share is paid for once, so the first half of them only serves to find that.
    first_half = _cost_of(items[::2], seen)
    second_half = _cost_of(items[1::2], seen)
    scale = children.stored_count(container) / len(items[1::2])
    holds_only_records = first_half.holds_only_records and second_half.holds_only_records
    has_objects = first_half.has_objects or second_half.has_objects
    is_editable = first_half.is_editable or second_half.is_editable
    seconds = scale * second_half.seconds
    return ReadingCost(seconds, scale * second_half.bytes, holds_only_records, has_objects, is_editable)


def _cost_of(items: list[Any], seen: dict[int, Any]) -> ReadingCost:
    """Add up the items and their parts, other than those in `seen`."""
    seconds = 0.0
    size = 0
    has_objects = False
    is_editable = False
    pending = list(items)
    for _ in range(_MAX_PARTS):
        if not pending:
            break
        part = pending.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        cls = type(part)
        if cls in PRIMITIVES or cls in _PLAIN_CONTAINERS:
            pickled_bytes = len(part) if cls in (str, bytes) else _PICKLED_BYTES_PER_NUMBER
            seconds += pickled_bytes * PER_PICKLED_BYTE
            size += sys.getsizeof(part)
            is_editable |= cls in (list, dict, set)
            pending += _members_of(part)
            continue
        kind = kind_of(cls)
        if kind is Kind.GENERATOR or Dataset in cls.__mro__:
            return ReadingCost(seconds, size, holds_only_records=False, has_objects=True, is_editable=True)
        seconds += PER_OBJECT * _RELATIVE_PRICES.get(kind, 1)
        size += cls.__basicsize__
        has_objects |= kind not in (Kind.TEXT, Kind.ARRAY, Kind.TENSOR)
        if kind in (Kind.ATTRIBUTES, Kind.TENSOR) and children.attributes_of(part):
            pending.append(children.attributes_of(part))
    return ReadingCost(seconds, size, holds_only_records=True, has_objects=has_objects, is_editable=is_editable)


def _members_of(value: Any) -> list[Any]:
    if not children.stored_count(value):
        return []
    return children.sample_items(value, _MAX_PARTS)
