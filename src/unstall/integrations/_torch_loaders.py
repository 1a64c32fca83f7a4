"""Which loaders ``install()`` leaves to torch, and why."""

import logging
import weakref
from collections import Counter
from types import CodeType
from typing import Any

from torch.utils import data

from unstall import _torch
from unstall._inspect.code import names_in
from unstall._iterator.iterator import LoaderIterator

_LOG = logging.getLogger("unstall")
_MAX_LOGGED_ALIKE = 3  # a program may make a new loader for each evaluation

OWN_ITERATOR = "its class makes an iterator of its own"
ALREADY_STARTED = "torch had already started its persistent workers"


class LeftToTorch:
    """Logs each loader that is left to torch, once, and remembers why. One serves the whole process."""

    def __init__(self) -> None:
        self._reasons: dict[int, str] = {}  # by the id of a loader that is alive
        self._logged: Counter[str] = Counter()  # by message

    def add(self, loader: Any, reason: str) -> None:
        if id(loader) in self._reasons:
            return
        self._reasons[id(loader)] = reason
        weakref.finalize(loader, self._reasons.pop, id(loader), None)
        message = f"unstall.install() leaves {name_loader(loader)} to torch: {reason}."
        self._logged[message] += 1
        is_repeat = self._logged[message] > _MAX_LOGGED_ALIKE or data.get_worker_info() is not None
        _LOG.log(logging.DEBUG if is_repeat else logging.WARNING, "%s", message)

    def reason_for(self, loader: Any) -> str | None:
        return self._reasons.get(id(loader))

    def clear(self) -> None:
        self._reasons.clear()
        self._logged.clear()


LEFT_TO_TORCH = LeftToTorch()


def name_loader(loader: Any) -> str:
    """Name a loader in a message, as in "DataLoader(ImageFolder)"."""
    return f"{type(loader).__name__}({type(loader.dataset).__name__})"


def why_left_to_torch(loader: Any, is_inside_iter: bool) -> str | None:
    """Say why unstall's iterator cannot take the place of torch's. Returns None if it can.

    `is_inside_iter` says that torch's ``__iter__`` asks for it, and not code that calls ``_get_iterator()`` directly.
    """
    if not is_inside_iter and _needs_torchs_iterator(loader):
        return "its class uses private parts of torch's iterator"
    if not _torch.samples_as_torch(type(loader)):
        return "its class chooses the indices in a way of its own"
    context = loader.multiprocessing_context
    if context is not None and type(context).__module__ != "multiprocessing.context":
        return "its multiprocessing_context is a library's own"  # which may start threads in place of processes
    if data.get_worker_info() is not None:
        return "it runs inside a worker"  # a delegate would look like a change to the dataset that holds the loader
    return None


def _needs_torchs_iterator(loader: Any) -> bool:
    """Whether a subclass may use private parts of torch's iterator that unstall's lacks."""
    loader_class = type(loader)
    if not hasattr(loader_class.__iter__, "__code__"):
        return True
    names = _names_used_by_subclasses(loader_class)
    if "_reset" in names and not loader.persistent_workers:  # torch then draws no new seed, and unstall would
        return True
    private_names = names & _torch.private_names_of_iterators()
    return not all(hasattr(loader, name) or hasattr(LoaderIterator, name) for name in private_names)


def _names_used_by_subclasses(loader_class: type) -> set[str]:
    """The names in all methods and properties that a class of loader adds to torch's."""
    names: set[str] = set()
    for base in loader_class.__mro__:
        if base in data.DataLoader.__mro__:
            continue
        for member in vars(base).values():
            function = getattr(member, "fget", member)
            if hasattr(function, "__code__"):
                names |= _unguarded_names(function.__code__)
    return names


def _unguarded_names(code: CodeType) -> set[str]:
    """The names that code uses. One that stands in a string too is left out, as if ``hasattr`` tested it first."""
    return set(names_in(code).all).difference(code.co_consts)
