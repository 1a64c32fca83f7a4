"""``install()`` and ``uninstall()``, which make unstall's loader serve torch's loaders.

torch's class is patched in place, so that earlier imports, subclasses and existing loaders all follow. Each of torch's
loaders stays what it is, and gets its iterators from a delegate: see `_delegates`.
"""

import functools
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from torch.utils import data

from unstall import _startup, _torch
from unstall._config.arguments import PrefetchFactor
from unstall._inspect.code import names_in
from unstall._iterator.iterator import LoaderIterator
from unstall._util.package import public
from unstall.integrations._delegates import begin_delegated_epoch, delegate_of, drop_delegates

_SETUP = "unstall:install"  # the function that the Python processes which this one launches are to call
_ABSENT = object()


@public
def install() -> None:
    """Run every ``torch.utils.data.DataLoader`` on unstall's loader, from its next epoch on.

    It applies to loaders that exist already or that a library builds, and in the Python processes that this one
    launches. A subclass with an iterator of its own is left alone. Calling it again does nothing.
    """
    _startup.register_for_descendants(_SETUP)
    _patches.apply()


@public
def uninstall() -> None:
    """Give torch's loaders back to torch, and stop their workers. An epoch under way ends on unstall's loader."""
    _startup.unregister_for_descendants(_SETUP)
    _patches.revert()
    drop_delegates()


class _InsideIter(threading.local):
    """For each thread: the loader for which torch's ``__iter__`` is running, if any."""

    loader: object = None


_inside_iter = _InsideIter()


def _can_delegate(loader: Any) -> bool:
    """Whether unstall's iterator can take the place of the one that torch's ``_get_iterator()`` would return."""
    if _inside_iter.loader is not loader and _needs_torchs_iterator(loader):
        return False
    if not _torch.samples_as_torch(type(loader)):
        return False
    context = loader.multiprocessing_context
    if context is not None and type(context).__module__ != "multiprocessing.context":
        return False  # a library's own context may start something other than a process, such as a thread
    # In a worker, a delegate would look like a change to the dataset that holds the loader.
    return data.get_worker_info() is None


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


def _patched_init(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    PrefetchFactor.mark_default(loader, kwargs.get("prefetch_factor"))


def _patched_iter(original: Callable[[Any], Any], loader: Any) -> Any:
    outer_loader = _inside_iter.loader
    _inside_iter.loader = loader
    try:
        iterator = original(loader)
    finally:
        _inside_iter.loader = outer_loader
    if delegate_of(loader) is not None:
        vars(loader)[_torch.KEPT_ITERATOR] = None  # torch would keep a persistent iterator, and reset it
    return iterator


def _patched_get_iterator(original: Callable[[Any], Any], loader: Any) -> Any:
    if not _can_delegate(loader):
        return original(loader)
    return begin_delegated_epoch(loader, is_inside_iter=_inside_iter.loader is loader)


class _KeptIteratorAttribute:
    """A descriptor on torch's class, for the attribute in which a loader keeps the iterator of persistent workers.

    Trainers release a loader's workers by clearing it, and programs stop them through it, so both must reach the
    delegate. It is not a patch of ``__setattr__``, which Lightning swaps out and back around its hooks.
    """

    def __get__(self, loader: Any, loader_class: type | None = None) -> Any:
        if loader is None:
            return self
        kept = vars(loader).get(_torch.KEPT_ITERATOR)
        delegate = delegate_of(loader)
        # torch's __iter__ must find none, so that it asks for a new iterator.
        if kept is None and delegate is not None and _inside_iter.loader is not loader:
            return vars(delegate).get(_torch.KEPT_ITERATOR)
        return kept

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)[_torch.KEPT_ITERATOR] = value
        if value is not None:
            return
        delegate = delegate_of(loader)
        if delegate is not None:
            setattr(delegate, _torch.KEPT_ITERATOR, None)

    def __delete__(self, loader: Any) -> None:
        self.__set__(loader, None)


class _PlacedPatch(NamedTuple):
    """One attribute of torch's class that has been replaced."""

    replacement: Any
    previous: Any  # `_ABSENT` if the class had none of its own


class _Patches:
    """The changes to torch's class of loader. There is one of these for the whole process.

    Other libraries may patch the same methods on top. Ours then cannot be taken out, and pass each call through.
    """

    def __init__(self) -> None:
        self._placed: dict[str, _PlacedPatch] = {}
        self._is_active = False

    def apply(self) -> None:
        if self._is_active:
            return
        self._is_active = True
        self._patch_method("__init__", _patched_init)
        self._patch_method("__iter__", _patched_iter)
        self._patch_method(_torch.ITERATOR_HOOK, _patched_get_iterator)
        self._place(_torch.KEPT_ITERATOR, _KeptIteratorAttribute())
        self._place("prefetch_factor", PrefetchFactor())

    def revert(self) -> None:
        self._is_active = False
        while self._placed:
            name, patch = self._placed.popitem()
            if vars(data.DataLoader).get(name) is not patch.replacement:
                continue
            if patch.previous is _ABSENT:
                delattr(data.DataLoader, name)
            else:
                setattr(data.DataLoader, name, patch.previous)

    def _patch_method(self, name: str, patch: Callable[..., Any]) -> None:
        """Replace a method by `patch`, which is given the original as its first argument."""
        original = getattr(data.DataLoader, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if self._is_active:
                return patch(original, *args, **kwargs)
            return original(*args, **kwargs)

        self._place(name, method)

    def _place(self, name: str, replacement: Any) -> None:
        self._placed[name] = _PlacedPatch(replacement, previous=vars(data.DataLoader).get(name, _ABSENT))
        setattr(data.DataLoader, name, replacement)


_patches = _Patches()
