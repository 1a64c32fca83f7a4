"""Put stock loaders on the engine.

torch's class is patched in place, so that earlier imports, subclasses and existing loaders all follow. Each stock
loader stays what it is, and is served by a shadow: an ``unstall.DataLoader`` with the same attributes.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch.utils import data

from unstall import _startup, _torch
from unstall._config.arguments import PrefetchFactor, given_factor
from unstall._inspect.code import names_in
from unstall._inspect.kinds import NotInspected
from unstall._iterator.iterator import LoaderIterator
from unstall._loader import DataLoader
from unstall._util.package import public

_SETUP = "unstall:install"
_SEAT = "_unstall_shadow"
_ABSENT = object()
# Of the loaders that have had one epoch, so many keep their workers. It is enough for training, validation and test.
_MOST_ON_TRIAL = 3


@public
def install() -> None:
    """Run every ``torch.utils.data.DataLoader`` on unstall's engine, from its next epoch on.

    It applies to loaders that exist already or that a library builds, and in the Python processes that this one
    launches. A subclass with an iterator of its own is left alone. Calling it again does nothing.
    """
    _startup.pass_on(_SETUP)
    _patches.apply()


@public
def uninstall() -> None:
    """Give stock loaders back to torch, and stop their workers. An epoch under way ends on the engine."""
    _startup.withdraw(_SETUP)
    _patches.revert()
    for seat in list(_seats):
        seat.shadow = None


def shadow_of(loader: object) -> DataLoader[Any] | None:
    """The loader that has served this stock one, if there is any."""
    seat = vars(loader).get(_SEAT)
    return seat.shadow if isinstance(seat, _Seat) and seat.owner() is loader else None


class _Seat(NotInspected):
    """Holds the shadow, inside the stock loader: in a table, a dataset that refers to its loader would never die."""

    def __init__(self, owner: object) -> None:
        self.owner = weakref.ref(owner)  # tells a shallow copy of the loader that this seat is not its own
        self.shadow: DataLoader[Any] | None = DataLoader.__new__(DataLoader)
        self.only_epoch: weakref.ref[Any] | None = None  # until a second shows that the loader is used again
        _seats.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a saved loader takes no workers with it


_seats: weakref.WeakSet[_Seat] = weakref.WeakSet()
_on_trial: list[weakref.ref[_Seat]] = []  # the latest last


def _serve(loader: Any) -> Any:
    if is_new := shadow_of(loader) is None:
        vars(loader)[_SEAT] = _Seat(loader)
    seat = vars(loader)[_SEAT]
    shadow, seat.only_epoch = seat.shadow, None
    # Only torch's own attributes: a subclass's `device` or `mode` is not the option of that name.
    names = [name for name in _torch.loader_attributes() if name != "prefetch_factor" and hasattr(loader, name)]
    vars(shadow).update({name: getattr(loader, name) for name in names})
    vars(shadow)["prefetch_factor"] = given_factor(loader)
    vars(shadow)["persistent_workers"] = loader.persistent_workers or None
    epoch = iter(shadow) if _iterating.loader is loader else shadow._get_iterator()
    if is_new and loader.num_workers and not loader.persistent_workers:
        seat.only_epoch = weakref.ref(epoch)
        _put_on_trial(seat)
    return epoch


def _put_on_trial(new: _Seat) -> None:
    """Stop the workers of older loaders that were used once, as torch would have.

    Code that was written for torch may keep such loaders for ever: ``transformers.Trainer`` does, one per evaluation.
    """
    seats = [seat for one in _on_trial if (seat := one()) is not None and seat.only_epoch is not None] + [new]
    for seat in seats[:-_MOST_ON_TRIAL]:
        if (epoch := seat.only_epoch) is not None and epoch() is None and (shadow := seat.shadow) is not None:
            seat.only_epoch = None
            shadow.close()
    _on_trial[:] = map(weakref.ref, seats)


def _suits_the_engine(loader: Any) -> bool:
    kind, context = type(loader), loader.multiprocessing_context
    return (
        (_iterating.loader is loader or not _needs_torchs_iterator(loader))
        and _torch.samples_as_torch(kind)
        # A library's own context may start something other than a process, such as a thread.
        and (context is None or type(context).__module__ == "multiprocessing.context")
        and data.get_worker_info() is None  # there, a shadow would look like a change to the dataset that holds it
    )


def _needs_torchs_iterator(loader: Any) -> bool:
    """Whether a subclass uses private parts of torch's iterator that the engine's lacks."""
    kind = type(loader)
    if not hasattr(kind.__iter__, "__code__"):
        return True
    subclasses = [base for base in kind.__mro__ if base not in data.DataLoader.__mro__]
    members = [getattr(member, "fget", member) for base in subclasses for member in vars(base).values()]
    names = {name for member in members if hasattr(member, "__code__") for name in _unguarded_names(member.__code__)}
    if "_reset" in names and not loader.persistent_workers:  # torch then draws no new seed, and the engine would
        return True
    private = names & _torch.private_names_of_iterators()
    return not all(hasattr(loader, name) or hasattr(LoaderIterator, name) for name in private)


def _unguarded_names(code: CodeType) -> set[str]:
    """A name that stands in a string too is taken to be tested with ``hasattr`` first."""
    return set(names_in(code).all).difference(code.co_consts)


class _Iterating(threading.local):
    loader: object = None


_iterating = _Iterating()


def _init(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    PrefetchFactor.mark_default(loader, kwargs.get("prefetch_factor"))


def _iter(original: Callable[[Any], Any], loader: Any) -> Any:
    outer, _iterating.loader = _iterating.loader, loader
    try:
        epoch = original(loader)
    finally:
        _iterating.loader = outer
    if shadow_of(loader) is not None:
        vars(loader)[_torch.KEPT_ITERATOR] = None  # torch would keep a persistent iterator, and rewind it
    return epoch


def _get_iterator(original: Callable[[Any], Any], loader: Any) -> Any:
    return _serve(loader) if _suits_the_engine(loader) else original(loader)


class _IteratorAttribute:
    """Trainers release a loader's workers by clearing the iterator that it keeps. Programs stop them through it.

    Not a patch of ``__setattr__``, which Lightning swaps out and back around its hooks.
    """

    def __get__(self, loader: Any, kind: type | None = None) -> Any:
        if loader is None:
            return self
        kept, shadow = vars(loader).get(_torch.KEPT_ITERATOR), shadow_of(loader)
        if kept is None and shadow is not None and _iterating.loader is not loader:
            return vars(shadow).get(_torch.KEPT_ITERATOR)
        return kept

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)[_torch.KEPT_ITERATOR] = value
        if value is None and (shadow := shadow_of(loader)) is not None:
            setattr(shadow, _torch.KEPT_ITERATOR, None)

    def __delete__(self, loader: Any) -> None:
        self.__set__(loader, None)


class _Patches:
    """Others may patch the same methods on top. Ours then cannot be taken out, and pass each call through."""

    def __init__(self) -> None:
        self._placed: dict[str, tuple[Any, Any]] = {}  # what we put under each name, and what was there before
        self._active = False

    def apply(self) -> None:
        if self._active:
            return
        self._active = True
        for name, patch in (("__init__", _init), ("__iter__", _iter), (_torch.ITERATOR_HOOK, _get_iterator)):
            self._place(name, self._wrap(getattr(data.DataLoader, name), patch))
        self._place(_torch.KEPT_ITERATOR, _IteratorAttribute())
        self._place("prefetch_factor", PrefetchFactor())

    def revert(self) -> None:
        self._active = False
        while self._placed:
            name, (ours, before) = self._placed.popitem()
            if vars(data.DataLoader).get(name) is not ours:
                continue
            if before is _ABSENT:
                delattr(data.DataLoader, name)
            else:
                setattr(data.DataLoader, name, before)

    def _place(self, name: str, ours: Any) -> None:
        self._placed[name] = ours, vars(data.DataLoader).get(name, _ABSENT)
        setattr(data.DataLoader, name, ours)

    def _wrap(self, original: Callable[..., Any], patch: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return patch(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        return method


_patches = _Patches()
