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

from unstall._errors import name_index, name_indices, short_repr, text_of
from unstall._inspect.children import attributes_of
from unstall._util.lengths import length_of
from unstall._util.package import FOLDER, package_of

_MAX_WRAPPERS = 32
_MAX_FIELDS = 8  # of one record
_MAX_PATH_LENGTH = 1024
_MAX_NAMED_FILES = 4
# A listed name with one of these counts as a file's even if its folder is not known.
_SUFFIXES = (
    "avi bin bmp csv dcm flac gif gz h5 hdf5 jpeg jpg json mat mkv mov mp3 mp4 nii npy npz ogg parquet pkl ply png pt "
    "pth tif tiff txt wav webm webp xml"
)


class DatasetStandIn:
    """Marks an object of ours that passes each index on to its `dataset`."""

    dataset: Any


def name_sample(dataset: Any, key: Any, frames: Iterable[FrameType] = (), error: BaseException | None = None) -> str:
    """Name a sample, as in "dataset index 1 (index 5 of ImageFolder, file 'cats/5.jpg')".

    `frames` are those of the call that loads it, the innermost first. They may show the file, and so may the `error`
    that the call has raised, whose own frames are then used.
    """
    details = []
    with contextlib.suppress(Exception):  # the key may be what is wrong
        inner, inner_key, is_wrapped = _beneath_wrappers(dataset, key)
        if is_wrapped:
            details.append(f"index {short_repr(inner_key)} of {type(inner).__name__}")
        paths = _files_of(inner, inner_key, frames if error is None else _frames_of(error), error)[:_MAX_NAMED_FILES]
        if paths and paths != [key]:
            details.append(f"{'file' if len(paths) == 1 else 'files'} {' and '.join(map(repr, paths))}")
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


def _frames_of(error: BaseException) -> list[FrameType]:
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


def _files_of(dataset: Any, key: Any, frames: Iterable[FrameType], error: BaseException | None) -> list[str]:
    """Return the file that an error names. Failing that, return all that the sample may come from."""
    errors = [one for one in (error, error and error.__cause__) if isinstance(one, Exception)]
    for one in errors:
        path = _as_path(getattr(one, "filename", None))
        if isinstance(one, OSError) and path is not None:
            return [path]
    by_frame = [list(dict.fromkeys(_files_in(frame))) for frame in frames]
    in_use = next(filter(None, by_frame), [])
    listed = list(dict.fromkeys(_listed_files(dataset, key)))
    text = " ".join(map(text_of, errors))
    mentioned = [path for path in dict.fromkeys([*in_use, *listed]) if path in text]
    if mentioned:
        return [path for path in mentioned if not any(other != path and other.endswith(path) for other in mentioned)]
    if not in_use:
        return listed
    # A dataset may index its lists in its own way, so they count only if one of them agrees with the call.
    others = [name for name in listed if not any(path.endswith(name.lstrip("./")) for path in in_use)]
    return in_use + others if len(others) < len(listed) else in_use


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
    """Return the value as text if it looks like a file's name."""
    path = _as_path(value)
    if path is None:
        return None
    has_known_suffix = os.path.splitext(path)[1][1:].lower() in _SUFFIXES.split()
    return path if has_known_suffix or os.path.isfile(path) else None


def _as_path(value: Any) -> str | None:
    if not issubclass(type(value), str | os.PathLike):
        return None
    path = str(os.fsdecode(value))
    return path if len(path) <= _MAX_PATH_LENGTH else None
