"""The user's iterable, and the rules that make each pass over it whole. It is read on the background thread alone."""

import copy
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import numpy as np
import torch

from unstall._datasets.encoding import copy_image, is_image
from unstall._doctor.recording.events import Events
from unstall._prefetch.trail import SourcePass, trail_of
from unstall._transport.device import openmp
from unstall._transport.device.cuda import Handover
from unstall._transport.device.nested import map_contents
from unstall._transport.messages import Cost
from unstall._transport.pickling import is_plain
from unstall._util.user_calls import calls_user_code

# A length can be wrong by a few batches. A source that runs on to twice its length, and this many more, has no end.
_SPARE_BATCHES = 100


class Loaded(NamedTuple):
    batch: Any
    handover: Handover


class Source:
    def __init__(self, iterable: Iterable[Any], copies: bool, events: Events) -> None:
        self.iterable, self._copies, self._events = iterable, copies, events
        self.trail = trail_of(iterable)
        self._fruitful: object = None  # the last iterator that gave a batch and then ended

    def length(self) -> int | None:
        """None if it is unknown, which DALI says with a length of zero or less."""
        try:
            length = len(self.iterable)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError, ValueError):
            return None
        return None if length == 0 and isinstance(self.iterable, Iterator) else length

    def may_rewind(self) -> bool:
        """Whether its ``__iter__`` does more than return itself. One that says it has no length, like DALI, runs on."""
        kind, plain = type(self.iterable), Iterator.__iter__.__code__
        return getattr(kind.__iter__, "__code__", plain).co_code != plain.co_code and not hasattr(kind, "__len__")

    @calls_user_code("loading")
    def open(self, stopping: Callable[[], bool]) -> SourcePass:
        last = self.trail.source_pass
        if last is not None and last.pulled and last.length is not None:
            self._drain(last, 2 * last.length + _SPARE_BATCHES, stopping)
        iterator = iter(self.iterable)
        source_pass = SourcePass(None if iterator is self.iterable else iterator, self.length())
        if source_pass.is_source and last is not None:
            source_pass.suspect = last.suspect or last.pulled > 0
            source_pass.begins_midway = source_pass.suspect and last.length is None and not last.is_over
        else:
            source_pass.suspect = iterator is self._fruitful
        self.trail.source_pass, self._fruitful = (
            source_pass if source_pass.is_source else None,
            iterator if source_pass.suspect else None,
        )
        return source_pass

    @calls_user_code("loading")
    def pull(self, source_pass: SourcePass) -> Loaded | None:
        """The next batch, or None at the end. The source is never asked again after its StopIteration."""
        began, cpu = perf_counter(), thread_time()
        try:
            batch = self._next(source_pass)
        except StopIteration:
            return None
        loading = perf_counter() - began
        if self._copies:
            with openmp.one_thread():
                batch = map_contents(batch, _clone, _copy_array)
        self._events.worked(Cost(loading=loading, total=perf_counter() - began, cpu=thread_time() - cpu), None)
        return Loaded(batch, Handover(batch))

    def _next(self, source_pass: SourcePass) -> Any:
        if source_pass.is_over:
            raise StopIteration
        iterator: Any = self.iterable if source_pass.is_source else source_pass.iterator
        source_pass.pulled += 1
        try:
            return next(iterator)
        except StopIteration:
            source_pass.pulled -= 1
            source_pass.end()
            if source_pass.pulled:
                self._fruitful = iterator
            elif source_pass.suspect and not source_pass.begins_midway:
                raise RuntimeError(
                    f"The {type(self.iterable).__name__} given to unstall.prefetch is used up, so this epoch would be "
                    "empty. Pass an object whose __iter__ begins anew, or call prefetch on a new iterator each epoch."
                ) from None
            raise

    def _drain(self, source_pass: SourcePass, limit: int, stopping: Callable[[], bool]) -> None:
        """Such a source rewinds only at its end. What it gives or raises on the way belongs to an abandoned pass."""
        failure = None
        for _ in range(limit):
            if stopping():
                raise RuntimeError("unstall.prefetch was closed while it was finishing the last pass.")
            try:
                self._next(source_pass)
            except StopIteration:
                return
            except Exception as error:
                failure = error
        raise RuntimeError(
            f"The {type(self.iterable).__name__} given to unstall.prefetch has a length of {source_pass.length}, but "
            f"has not ended after {source_pass.pulled} batches, so no new pass can begin. If it is endless, hide its "
            "length: prefetch(batch for batch in source) goes on where it was at each iter()."
        ) from failure


def _copy_array(array: Any) -> Any:
    if isinstance(array, memoryview):
        view = np.array(array).data
        return view.toreadonly() if array.readonly else view
    return copy_image(array) if is_image(array) else copy.deepcopy(array)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.requires_grad and tensor.is_leaf:
        clone = _copy_elements(tensor.detach()).requires_grad_()
    else:
        clone = _copy_elements(tensor)
    if vars(tensor):
        vars(clone).update({**vars(tensor), **vars(clone)})
    return clone


def _copy_elements(tensor: torch.Tensor) -> torch.Tensor:
    """The copy of a pinned tensor is pinned, or the user's ``non_blocking`` copy to the GPU would block."""
    if not _is_pinned(tensor):
        return tensor.clone()
    if is_plain(tensor):
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.clone().pin_memory()


def _is_pinned(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_pinned()
    except Exception:  # in a fork, which cannot call CUDA; or a subclass that supports only some operations
        return False
