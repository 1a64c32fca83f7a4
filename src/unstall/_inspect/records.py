"""Checks on a dataset's records that need not touch the records which loading does not read."""

import bisect
import contextlib
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from unstall._inspect import children, kinds
from unstall._inspect.kinds import PRIMITIVES, Kind, kind_of
from unstall._inspect.shallow import FORKED_LIMITS, ShallowFingerprint, fingerprint_shallow
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH

_MAX_KEYS = 4
_MAX_TABLES = 16
_MAX_ROW_BYTES = 1 << 20
_IMMUTABLE_KINDS = (Kind.TEXT, Kind.CONSTANT, Kind.ARROW)


class RecordCheck:
    """Tells whether loading some samples edits their records, or their rows of an array.

    A sample's record is taken to lie at its index. A worker makes one before its first task, and drops it after.
    """

    def __init__(self, fingerprint: ShallowFingerprint, dataset: Any, keys: Iterable[Any]) -> None:
        self._indices = [_innermost_index(dataset, key) for key in itertools.islice(keys, _MAX_KEYS)]
        tables = itertools.islice(filter(_is_table, fingerprint.objects.values()), _MAX_TABLES)
        self._before = [(table, self._fingerprint(table, None)) for table in tables]

    def edited_table(self) -> Any | None:
        """Return the first container or array in which one of the records has changed."""
        for table, before in self._before:
            if self._fingerprint(table, before).digest != before.digest:
                return table
        return None

    def _fingerprint(self, table: Any, baseline: ShallowFingerprint | None) -> ShallowFingerprint:
        records = []
        for index in self._indices:
            with contextlib.suppress(LookupError, TypeError):
                records.append(_record_at(table, index))
        return fingerprint_shallow(records, FORKED_LIMITS, hashing=True, baseline=baseline)


def _innermost_index(dataset: Any, key: Any) -> Any:
    """Return the key that torch's wrappers pass on. Any other key is returned as it is."""
    with contextlib.suppress(LookupError, TypeError):
        while type(dataset) in (Subset, ConcatDataset):
            if type(dataset) is Subset:
                key = operator.index(dataset.indices[key])
                dataset = dataset.dataset
            else:
                part = bisect.bisect_right(dataset.cumulative_sizes, key)
                key -= [0, *dataset.cumulative_sizes][part]
                dataset = dataset.datasets[part]
    return key


def _is_table(value: Any) -> bool:
    if type(value) is np.ndarray:
        is_private = kinds.sharing_of(value) is None
        return is_private and value.ndim > 0 and 0 < value.nbytes <= _MAX_ROW_BYTES * len(value)
    return type(value) in (list, tuple, dict) and len(value) > MAX_SHORT_LENGTH


def _record_at(table: Any, index: Any) -> Any:
    if type(table) is np.ndarray:
        record = table[operator.index(index)]
        return record if table.dtype.hasobject else record.tobytes()
    return table[index]


def holds_only_constants(container: Any) -> bool:
    """Whether a list, tuple or set holds nothing that can be edited. This touches every item, and loops in C."""
    if not issubclass(type(container), children.COLLECTION_TYPES):
        return False
    items = children.stored_items(container)
    while items:
        classes = set(map(type, items))
        if not all(cls is tuple or cls in PRIMITIVES or kind_of(cls) in _IMMUTABLE_KINDS for cls in classes):
            return False
        if tuple not in classes:
            break
        tuples = items if len(classes) == 1 else [item for item in items if type(item) is tuple]
        items = list(itertools.chain.from_iterable(tuples))
    return True
