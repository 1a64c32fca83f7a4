"""Remembers where each loader was made, so that the report can name the user's line."""

import functools
import itertools
import weakref
from types import FrameType
from typing import Any

from torch.utils import data

from unstall._doctor.recording.frames import callers, is_user_frame, location_of, user_locations

Origin = tuple[str, ...]  # the user's lines that led there, innermost first

_MAX_DATASETS = 1024

_by_loader: dict[int, Origin] = {}  # by the id of a loader that is alive
# The origins of the loaders that the user's own code made, by dataset and then by batch size.
_by_dataset: dict[tuple[int, type], dict[object, Origin]] = {}


def track_instances(cls: Any) -> None:
    """Wraps the ``__init__`` of a class of loaders, so that the origin of each new one is remembered."""
    original_init = cls.__init__

    @functools.wraps(original_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        _remember(self)

    cls.__init__ = __init__


def origin_of(loader: Any) -> Origin:
    """Where a loader was made.

    One that was never seen made, such as a copy, gets the origin of its dataset's loader, or else the present lines.
    """
    return _by_loader.get(id(loader)) or _origin_by_dataset(loader) or user_locations()


def _remember(loader: Any) -> None:
    frames = list(itertools.dropwhile(functools.partial(_is_initialising, loader), callers()))
    origin = tuple(location_of(frame) for frame in frames if is_user_frame(frame))
    if isinstance(loader, data.DataLoader):
        is_made_by_user = bool(frames) and is_user_frame(frames[0])
        if is_made_by_user:
            _remember_by_dataset(loader, origin)
        else:  # trainers such as Lightning rebuild the loader that they are given
            origin = _origin_by_dataset(loader) or origin
    _by_loader[id(loader)] = origin
    weakref.finalize(loader, _by_loader.pop, id(loader), None)


def _is_initialising(loader: Any, frame: FrameType) -> bool:
    """Whether a frame is the ``__init__`` of the loader's subclass, or a wrapper that a trainer has put around one."""
    code = frame.f_code
    if not code.co_argcount:
        return False
    if is_user_frame(frame) and code.co_name != "__init__":
        return False
    first_argument = frame.f_locals.get(code.co_varnames[0])
    return first_argument is loader


def _dataset_key(loader: Any) -> tuple[int, type]:
    return id(loader.dataset), type(loader.dataset)


def _remember_by_dataset(loader: Any, origin: Origin) -> None:
    by_batch_size = _by_dataset.setdefault(_dataset_key(loader), {})
    by_batch_size[loader.batch_size] = origin
    if len(_by_dataset) > _MAX_DATASETS:
        oldest = next(iter(_by_dataset))
        del _by_dataset[oldest]


def _origin_by_dataset(loader: Any) -> Origin | None:
    """The origin of a loader that the user made for the same dataset, with the same batch size if there is one."""
    if not isinstance(loader, data.DataLoader):
        return None
    by_batch_size = _by_dataset.get(_dataset_key(loader), {})
    return by_batch_size.get(loader.batch_size) or next(iter(by_batch_size.values()), None)
