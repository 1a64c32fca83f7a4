"""``install()`` and ``uninstall()``, which make unstall's loader serve torch's loaders.

torch's class is patched in place, so that earlier imports, subclasses and existing loaders all follow. Each of torch's
loaders stays what it is, and gets its iterators from a delegate: see `_delegates`.
"""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils import data

from unstall import _startup, _torch
from unstall._config import install_options
from unstall._config.arguments import PrefetchFactor
from unstall._loader import DataLoader
from unstall._util.package import package_of, public
from unstall.integrations._delegate_options import may_change_length
from unstall.integrations._delegates import begin_delegated_epoch, delegate_of, drop_delegates, prepare_delegate
from unstall.integrations._hooks import empty_epochs
from unstall.integrations._torch_loaders import ALREADY_STARTED, LEFT_TO_TORCH, OWN_ITERATOR, why_left_to_torch

_LOG = logging.getLogger("unstall")
_SETUP = "unstall:install"  # the function that the Python processes which this one launches are to call
_ABSENT = object()


@public
def install(**options: Any) -> None:
    """Run every ``torch.utils.data.DataLoader`` on unstall's loader, from its next epoch on.

    It applies to loaders that exist already or that a library builds, and in the Python processes that this one
    launches. A subclass with an iterator of its own is left alone.

    Args:
        options: Any arguments that `unstall.DataLoader` adds to torch's, ``num_workers="auto"`` and
            ``persistent_workers=False``. Each goes to every loader that it suits. Those of earlier calls stay.
    """
    earlier = _patches.options if _patches.is_active else _inherited_options()
    install_options.check_install_options(options, earlier)
    _patches.options = earlier | options
    install_options.pass_on(_patches.options)
    _startup.register_for_descendants(_SETUP)
    _patches.apply()
    empty_epochs.watch_lightning(_needs_check_by_trainer)


@public
def uninstall() -> None:
    """Give torch's loaders back to torch, and stop their workers. An epoch under way ends on unstall's loader."""
    _startup.unregister_for_descendants(_SETUP)
    install_options.pass_on({})
    _patches.revert()
    drop_delegates()
    LEFT_TO_TORCH.clear()


def is_installed() -> bool:
    return _patches.is_active


def _needs_check_by_trainer(loader: Any) -> bool:
    """unstall's loaders, and those that it serves, warn of their own empty epochs."""
    is_ours = isinstance(loader, DataLoader) or package_of(type(loader).__module__) == "unstall"
    is_served = isinstance(loader, data.DataLoader) and delegate_of(loader) is not None
    return _patches.is_active and not is_ours and not is_served


def _inherited_options() -> dict[str, Any]:
    values, _patches.lost_options = install_options.inherited()
    return values


class _InsideIter(threading.local):
    """For each thread: the loader for which torch's ``__iter__`` is running, if any."""

    loader: object = None


_inside_iter = _InsideIter()


def _patched_init(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    PrefetchFactor.mark_default(loader, kwargs.get("prefetch_factor"))


def _patched_iter(original: Callable[[Any], Any], loader: Any) -> Any:
    kept_before = vars(loader).get(_torch.KEPT_ITERATOR)
    outer_loader = _inside_iter.loader
    _inside_iter.loader = loader
    try:
        iterator = original(loader)
    finally:
        _inside_iter.loader = outer_loader
    if delegate_of(loader) is not None:
        vars(loader)[_torch.KEPT_ITERATOR] = None  # torch would keep a persistent iterator, and reset it
    elif iterator is kept_before:
        LEFT_TO_TORCH.add(loader, ALREADY_STARTED)
    return iterator


def _patched_get_iterator(original: Callable[[Any], Any], loader: Any) -> Any:
    is_inside_iter = _inside_iter.loader is loader
    reason = why_left_to_torch(loader, is_inside_iter)
    if reason is not None:
        LEFT_TO_TORCH.add(loader, reason)
        return original(loader)
    while _patches.lost_options:
        name = _patches.lost_options.pop()
        if name not in _patches.options:
            _LOG.warning("The value of %s cannot be passed to a new process. Give it to unstall.install() here.", name)
    return begin_delegated_epoch(loader, _patches.options, is_inside_iter)


def _patched_len(original: Callable[[Any], int], loader: Any) -> int:
    is_ours = isinstance(loader, DataLoader)
    if is_ours or not may_change_length(_patches.options) or not _will_be_served(loader):
        return original(loader)
    return len(prepare_delegate(loader, _patches.options))


def _will_be_served(loader: Any) -> bool:
    if LEFT_TO_TORCH.reason_for(loader) is not None or not _torch.makes_iterator_as_torch(type(loader)):
        return delegate_of(loader) is not None
    return why_left_to_torch(loader, is_inside_iter=True) is None


def _patched_iterator_init(original: Callable[..., None], iterator: Any, loader: Any) -> None:
    """Some subclasses make one of torch's iterators without calling any patched method of the loader."""
    if isinstance(loader, data.DataLoader):
        LEFT_TO_TORCH.add(loader, OWN_ITERATOR)
    original(iterator, loader)


class _BadSamplesAttribute:
    """A descriptor on torch's class, for ``loader.bad_samples``. A subclass's own attribute comes first."""

    def __get__(self, loader: Any, loader_class: type | None = None) -> Any:
        if loader is None:
            return self
        delegate = delegate_of(loader)
        return [] if delegate is None else delegate.bad_samples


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
    """One attribute of a class of torch's that has been replaced."""

    owner: type
    name: str
    replacement: Any
    previous: Any  # `_ABSENT` if the class had none of its own


class _Patches:
    """The changes to torch's classes, and the options that go with them. There is one for the whole process.

    Other libraries may patch the same methods on top. Ours then cannot be taken out, and pass each call through.
    """

    def __init__(self) -> None:
        self.is_active = False
        self.options: dict[str, Any] = {}  # it is replaced, and never edited
        self.lost_options: list[str] = []  # that the launching process could not pass on, until that has been logged
        self._placed: list[_PlacedPatch] = []

    def apply(self) -> None:
        if self.is_active:
            return
        self.is_active = True
        self._patch_method(data.DataLoader, "__init__", _patched_init)
        self._patch_method(data.DataLoader, "__iter__", _patched_iter)
        self._patch_method(data.DataLoader, "__len__", _patched_len)
        self._patch_method(data.DataLoader, _torch.ITERATOR_HOOK, _patched_get_iterator)
        self._patch_method(_torch.ITERATOR_BASE, "__init__", _patched_iterator_init)
        self._place(data.DataLoader, _torch.KEPT_ITERATOR, _KeptIteratorAttribute())
        self._place(data.DataLoader, "prefetch_factor", PrefetchFactor())
        self._place(data.DataLoader, "bad_samples", _BadSamplesAttribute())

    def revert(self) -> None:
        self.is_active = False
        self.options = {}
        self.lost_options = []
        while self._placed:
            owner, name, replacement, previous = self._placed.pop()
            if vars(owner).get(name) is not replacement:
                continue
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

    def _patch_method(self, owner: type, name: str, patch: Callable[..., Any]) -> None:
        """Replace a method by `patch`, which is given the original as its first argument."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if self.is_active:
                return patch(original, *args, **kwargs)
            return original(*args, **kwargs)

        self._place(owner, name, method)

    def _place(self, owner: type, name: str, replacement: Any) -> None:
        self._placed.append(_PlacedPatch(owner, name, replacement, previous=vars(owner).get(name, _ABSENT)))
        setattr(owner, name, replacement)


_patches = _Patches()
