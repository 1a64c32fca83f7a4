"""``unstall.prefetch``, and the wrapper that it returns."""

import functools
import numbers
import os
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import torch
from torch.utils import data

from unstall._config.devices import check_device
from unstall._loader import DataLoader
from unstall._prefetch.conversion import as_unstall_loader
from unstall._prefetch.state import PrefetchState
from unstall._util.package import public

if TYPE_CHECKING:
    from unstall._doctor.report import Report

_T = TypeVar("_T")
_Wrapper = TypeVar("_Wrapper", bound="Prefetcher[Any]")
_Device = torch.device | str | int | None

# The source's attributes that the wrapper shows, because trainers look for them on a loader. `state_dict` and `reset`
# are not among them: the source is ahead of what was delivered.
_FORWARDED_ATTRIBUTES = frozenset({"batch_sampler", "batch_size", "dataset", "sampler"})


# A STORED FORMAT: users' pickles hold the names of these two classes, this module, and the constructor's arguments.


class Prefetcher(Generic[_T]):
    """An iterable that is read on a background thread. `prefetch` makes it, and the user owns it.

    The thread starts at the first ``iter()``. It ends at `close`, or once the wrapper and its iterators are dropped.
    """

    def __init__(self, iterable: Iterable[_T], depth: int, device: _Device, copy: bool) -> None:
        self._iterable = iterable
        self._depth = depth
        self._device = device
        self._copy = copy
        self._state = PrefetchState(iterable, depth, copy)

    def __iter__(self) -> Iterator[_T]:
        asked_at = perf_counter()
        state = self._current_state()
        transfer = state.transfers.get(self._device, pin_memory=False, pin_memory_device="")
        batches = state.begin_pass(transfer)
        state.events.started(self, asked_at, perf_counter())
        return batches

    def report(self) -> "Report":
        """Report how much of its time training has waited for this source."""
        from unstall._doctor.loaders import report_for

        return report_for(self, self._current_state().events, is_ours=False)

    def close(self) -> None:
        """End the thread. Batches stay valid, the source stays open, and iterating again restarts the wrapper."""
        self._current_state().close()

    def __enter__(self: _Wrapper) -> _Wrapper:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name == "set_epoch":  # not a method, since trainers ask whether there is one
            state = self._current_state()
            return functools.partial(state.set_epoch, self._iterable.set_epoch)  # type: ignore[attr-defined]
        if name in _FORWARDED_ATTRIBUTES:
            return getattr(self._iterable, name)
        raise AttributeError(f"what unstall.prefetch returns has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._iterable, self._depth, self._device, self._copy)

    def __repr__(self) -> str:
        return f"unstall.prefetch({type(self._iterable).__name__}, depth={self._depth}, device={self._device!r})"

    def _current_state(self) -> PrefetchState:
        """Return this process's state. A forked child gets a new one, since a fork leaves the thread behind."""
        if self._state.owner_pid != os.getpid():
            self._state = PrefetchState(self._iterable, self._depth, self._copy)
        return self._state


class SizedPrefetcher(Prefetcher[_T]):
    """The `Prefetcher` of a source that has ``__len__``.

    It is a class of its own because some trainers ask only whether a loader has that method.
    """

    def __len__(self) -> int:
        length = self._current_state().length()
        if length is None:
            raise TypeError(f"the {type(self._iterable).__name__} given to unstall.prefetch does not know its length")
        return length

    def __bool__(self) -> bool:
        return True  # or Python would call __len__, which can raise


@overload
def prefetch(iterable: DataLoader[_T], depth: int = 2, device: _Device = None, copy: bool = True) -> DataLoader[_T]: ...
@overload
def prefetch(iterable: Iterable[_T], depth: int = 2, device: _Device = None, copy: bool = True) -> Prefetcher[_T]: ...
@public
def prefetch(iterable: Iterable[Any], depth: int = 2, device: _Device = None, copy: bool = True) -> Iterable[Any]:
    """Read any iterable of batches on a background thread, with no epoch empty or short by accident.

    >>> with prefetch(range(3)) as batches:
    ...     list(batches), list(batches)
    ([0, 1, 2], [0, 1, 2])

    Args:
        iterable: The source. torch's own ``DataLoader`` comes back as the same loader, as an `unstall.DataLoader`.
        depth: How many batches are read ahead.
        device: Batches arrive on this device.
        copy: Copy each batch before the next is read, since some sources write over what they returned.
    """
    _check_arguments(iterable, depth, device, copy)
    if type(iterable) is data.DataLoader or isinstance(iterable, DataLoader):
        return as_unstall_loader(iterable, device)
    wrapper_class = SizedPrefetcher if hasattr(type(iterable), "__len__") else Prefetcher
    return wrapper_class(iterable, int(depth), device, bool(copy))


def _check_arguments(iterable: Any, depth: Any, device: _Device, copy: Any) -> None:
    if not isinstance(iterable, Iterable) and not hasattr(type(iterable), "__getitem__"):
        hint = " Call it, and pass what it returns." if callable(iterable) else ""
        raise TypeError(f"unstall.prefetch needs an iterable, but got a {type(iterable).__name__}.{hint}")
    is_whole_number = isinstance(depth, numbers.Integral) and not isinstance(depth, bool)
    if not is_whole_number or depth < 1:
        raise ValueError(f"depth should be a whole number of at least 1, but got depth={depth!r}")
    if copy not in (True, False):
        raise ValueError(f"copy should be True or False, but got copy={copy!r}")
    if device is not None:
        check_device(device)
