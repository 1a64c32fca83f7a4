"""Digests of a dataset that can be compared between ranks. They read a little of it, and call only its ``len()``."""

import enum
import functools
import os
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch.utils import data

from unstall._inspect import children, huggingface
from unstall._inspect.kinds import PRIMITIVES, Kind, kind_of
from unstall._inspect.ownership import is_user_module
from unstall._rng.seeds import mix
from unstall._util.lengths import length_of

_MAX_OBJECTS = 2000
_MAX_ITEMS = 16  # of each container or array
_MAX_TEXT = 256
_RANK_NAMES = frozenset({"get_rank", "environ", "getenv"})  # with these, code may read other data on each rank
_WITHOUT_DATA = (Kind.CONSTANT, Kind.GENERATOR, Kind.LOGGER, Kind.MODULE, Kind.TOKENIZER)


class _UnreadableDatasetError(Exception):
    """Part of the dataset cannot be read, and may differ between ranks."""


def digest_of_contents(dataset: Any) -> int | None:
    """Return a value that is equal on two ranks only if their datasets look alike. None if that cannot be told."""
    parts: list[str] = []
    seen = {}
    pending = deque([dataset])
    try:
        while pending and len(parts) < _MAX_OBJECTS:
            value = pending.popleft()
            if type(value) in PRIMITIVES:
                parts.append(repr(value[-_MAX_TEXT:] if isinstance(value, str | bytes) else value))
            elif id(value) not in seen:
                seen[id(value)] = value
                parts.append(type(value).__name__)
                pending.extend(_members_of(value))
    except Exception:
        return None
    return mix(parts)


def _members_of(value: Any) -> list[Any]:
    kind = kind_of(type(value))
    if kind in _WITHOUT_DATA:
        return []
    if kind is Kind.TEXT or isinstance(value, enum.Enum):
        return [repr(value)]
    if kind in (Kind.TENSOR, Kind.ARRAY):
        items = _spread(value)
        if len(items) >= _MAX_ITEMS // 2 and all(item == items[0] for item in items):  # as in sparse data
            raise _UnreadableDatasetError
        return [repr(tuple(value.shape)), *items]
    if kind in (Kind.SEQUENCE, Kind.MAPPING):
        return [children.stored_length(value), *children.sample_items(value, _MAX_ITEMS)]
    if kind is Kind.FUNCTION:
        return _members_of_function(value)
    if kind is Kind.CLASS:
        members = [
            member for base in value.__mro__ if is_user_module(base.__module__) for member in vars(base).values()
        ]
        return [member for member in members if not isinstance(member, types.GetSetDescriptorType)]
    if kind is Kind.WRAPPER:
        return [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if huggingface.is_table(value):
        return [huggingface.fingerprint_of(value)]
    if kind is Kind.ATTRIBUTES:
        slots = [member for _, member in children.slots_of(value)]
        return [*children.attributes_of(value).values(), *slots, type(value)]
    if type(value).__name__ in ("_abc_data", "GenericAlias"):  # parts of a class
        return []
    raise _UnreadableDatasetError


def _members_of_function(function: types.FunctionType) -> list[Any]:
    if not is_user_module(function.__module__):
        return [function.__qualname__]
    if not _RANK_NAMES.isdisjoint(function.__code__.co_names):
        raise _UnreadableDatasetError
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    return [*captured, function.__defaults__, *(value for _, value in children.named_globals(function))]


def _spread(values: Any) -> list[Any]:
    """Return some evenly spread items of a list, a range, an array or a tensor on the CPU."""
    if isinstance(values, torch.Tensor):
        values = values.detach().numpy()
    if isinstance(values, np.ndarray):
        spread: list[Any] = values.flat[:: values.size // _MAX_ITEMS + 1].tolist()
        return spread
    return list(values[:: len(values) // _MAX_ITEMS + 1])


def digest_of_selection(dataset: Any) -> int:
    """Return a value that differs between two ranks only if they have chosen different samples.

    It goes by the length, and by indices and the names of files. Data that each rank makes up does not count.
    """
    length = length_of(dataset)
    parts: list[Any] = [length]
    while type(dataset) is data.Subset:
        parts.append(_selection(dataset.indices, may_be_unsorted=True))
        dataset = dataset.dataset
        length = length_of(dataset)
    if huggingface.is_table(dataset):
        parts.append(_selection(huggingface.chosen_rows(dataset), may_be_unsorted=True))
        return mix(parts, huggingface.slice_offsets_of(dataset))
    for values in (dataset, *children.attributes_of(dataset).values()):
        if type(values) in (list, tuple, range, np.ndarray, torch.Tensor) and length_of(values) == length:
            parts.append(_selection(values, may_be_unsorted=False))
    return mix(parts)


def _selection(values: Any, may_be_unsorted: bool) -> list[Any]:
    try:
        items = _spread(values)
    except Exception:
        return []
    if len(set(map(id, items))) < len(items):
        return []
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [os.path.basename(item) for item in items if os.path.splitext(item)[1]]  # a folder may be a node's own
    if all(type(item) is int for item in items) and (may_be_unsorted or items == sorted(set(items))):
        return items
    return []
