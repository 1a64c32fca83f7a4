"""Names a sample in a message: its index, its index beneath every ``Subset`` and ``ConcatDataset``, and its file."""

import bisect
import contextlib
import io
import operator
import os
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from unstall._errors import name_index, name_indices, short_repr
from unstall._inspect.children import attributes_of
from unstall._util.lengths import length_of
from unstall._util.package import FOLDER, package_of

_MAX_WRAPPERS = 32
_MAX_FIELDS = 8  # of one record
_MAX_PATH_LENGTH = 1024
_MAX_SUFFIX_LENGTH = 8


class DatasetStandIn:
    """Marks an object of ours that passes each index on to its `dataset`."""

    dataset: Any


def name_sample(dataset: Any, key: Any, frames: Iterable[FrameType] = ()) -> str:
    """Name a sample, as in "dataset index 1 (index 5 of ImageFolder, file 'cats/5.jpg')".

    `frames` are those of the call that loads it, the innermost first. They may show the file.
    """
    details = []
    with contextlib.suppress(Exception):  # the key may be what is wrong
        inner, inner_key, is_wrapped = _beneath_wrappers(dataset, key)
        if is_wrapped:
            details.append(f"index {short_repr(inner_key)} of {type(inner).__name__}")
        path = _file_of(inner, inner_key, frames)
        if path is not None and path != key:
            details.append(f"file {path!r}")
    return f"{name_index(key)} ({', '.join(details)})" if details else name_index(key)


def name_samples(dataset: Any, keys: Any) -> str:
    """Name the samples of a batch, with their indices beneath the wrappers if they are all of one dataset."""
    with contextlib.suppress(Exception):
        if len(keys) == 1:
            return name_sample(dataset, keys[0])
        inner, inner_keys, is_wrapped = zip(*(_beneath_wrappers(dataset, key) for key in keys), strict=True)
        if is_wrapped[0] and all(one is inner[0] for one in inner):
            return f"{name_indices(keys)} (indices {short_repr(list(inner_keys))} of {type(inner[0]).__name__})"
    return name_indices(keys)


def frames_of(error: BaseException) -> list[FrameType]:
    """Return the frames that an exception has passed through, the innermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def _beneath_wrappers(dataset: Any, key: Any) -> tuple[Any, Any, bool]:
    """Return the dataset that has the sample, the key there, and whether any wrapper has changed it."""
    is_wrapped = False
    for _ in range(_MAX_WRAPPERS):
        get_item = getattr(type(dataset), "__getitem__", None)
        if issubclass(type(dataset), DatasetStandIn):
            dataset = dataset.dataset
            continue
        if get_item is Subset.__getitem__:
            key = operator.index(dataset.indices[key])
            dataset = dataset.dataset
        elif get_item is ConcatDataset.__getitem__:
            starts = [0, *dataset.cumulative_sizes]
            key = range(starts[-1])[key]
            part = bisect.bisect_right(starts, key) - 1
            key -= starts[part]
            dataset = dataset.datasets[part]
        else:
            break
        is_wrapped = True
    return dataset, key, is_wrapped


def _file_of(dataset: Any, key: Any, frames: Iterable[FrameType]) -> str | None:
    """A file that the call was using is better evidence than a list, which the dataset may index in its own way."""
    in_use = [path for frame in frames for path in _files_in(frame)]
    listed = list(_listed_files(dataset, key))
    for path in in_use:
        if any(path.endswith(name.lstrip("./")) for name in listed):
            return path
    return next(iter(in_use or listed), None)


def _files_in(frame: FrameType) -> Iterator[str]:
    """Yield the existing files that a frame's variables name or hold open."""
    if frame.f_code.co_filename.startswith((FOLDER, "<frozen ")) or frame.f_locals is frame.f_globals:
        return
    for value in list(frame.f_locals.values()):
        if isinstance(value, io.IOBase):
            value = getattr(value, "name", None)
        elif package_of(type(value).__module__) == "PIL":
            value = attributes_of(value).get("filename")
        path = _as_path(value)
        if path is not None and not path.endswith(".py") and os.path.isfile(path):
            yield path


def _listed_files(dataset: Any, key: Any) -> Iterator[str]:
    """Yield the file names at this index, in the lists of a dataset that have an entry for each sample."""
    length = length_of(dataset)
    if not hasattr(key, "__index__") or length is None or not 0 <= key < length:
        return
    attributes = attributes_of(dataset)
    in_reader = attributes_of(attributes.get("reader")).values()  # where timm keeps them
    for values in (dataset, *attributes.values(), *in_reader):
        is_list = type(values) in (list, tuple, np.ndarray) or type(values).__name__ == "PackedList"
        if is_list and length_of(values) == length:
            yield from filter(None, map(_as_file_name, _fields_of(values[key])))


def _fields_of(record: Any) -> list[Any]:
    if isinstance(record, dict):
        return list(dict.values(record))[:_MAX_FIELDS]
    if isinstance(record, list | tuple):
        return list(record[:_MAX_FIELDS])
    return [record]


def _as_file_name(value: Any) -> str | None:
    """Return the value as text if it looks like a file's name. A sentence does not, though it may hold a dot."""
    path = _as_path(value)
    if path is None:
        return None
    suffix = os.path.splitext(path)[1][1:]
    has_suffix = suffix.isalnum() and not suffix.isdecimal() and len(suffix) <= _MAX_SUFFIX_LENGTH
    return path if (has_suffix and " " not in path) or os.path.isfile(path) else None


def _as_path(value: Any) -> str | None:
    if not issubclass(type(value), str | os.PathLike):
        return None
    path = str(os.fsdecode(value))
    return path if len(path) <= _MAX_PATH_LENGTH else None
