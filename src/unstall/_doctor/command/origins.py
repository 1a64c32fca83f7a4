"""Remembers where each loader was made."""

import functools
import itertools
import weakref
from types import FrameType
from typing import Any

from torch.utils import data

from unstall._doctor.recording.places import callers, is_users, place_of, users_places

Origin = tuple[str, ...]  # the user's lines that led there, innermost first

_MOST_DATASETS = 1024
_of_loaders: dict[int, Origin] = {}
_of_datasets: dict[tuple[int, type], dict[object, Origin]] = {}  # of the user's own loaders, by their batch size


def note_making(cls: Any) -> None:
    make = cls.__init__

    @functools.wraps(make)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        _note(self)

    cls.__init__ = __init__


def origin_of(loader: Any) -> Origin:
    """For one that was never seen made, such as a copy: that of its dataset's loader, or else where it is used."""
    return _of_loaders.get(id(loader)) or _inherited(loader) or users_places()


def _note(loader: Any) -> None:
    frames = list(itertools.dropwhile(functools.partial(_is_initialising, loader), callers()))
    origin = tuple(place_of(frame) for frame in frames if is_users(frame))
    if isinstance(loader, data.DataLoader):
        if not frames or not is_users(frames[0]):  # trainers rebuild the loader that they are given
            origin = _inherited(loader) or origin
        else:
            _of_datasets.setdefault(_key(loader), {})[loader.batch_size] = origin
            if len(_of_datasets) > _MOST_DATASETS:
                del _of_datasets[next(iter(_of_datasets))]
    _of_loaders[id(loader)] = origin
    weakref.finalize(loader, _of_loaders.pop, id(loader), None)


def _is_initialising(loader: Any, frame: FrameType) -> bool:
    """True for the ``__init__`` of a subclass, and for the wrappers that trainers put around one."""
    code = frame.f_code
    if not code.co_argcount or (is_users(frame) and code.co_name != "__init__"):
        return False
    return frame.f_locals.get(code.co_varnames[0]) is loader


def _key(loader: Any) -> tuple[int, type]:
    return id(loader.dataset), type(loader.dataset)


def _inherited(loader: Any) -> Origin | None:
    if not isinstance(loader, data.DataLoader):
        return None
    origins = _of_datasets.get(_key(loader), {})
    return origins.get(loader.batch_size) or next(iter(origins.values()), None)
