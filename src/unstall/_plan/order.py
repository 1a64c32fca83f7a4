"""The real sampler, read at the very moments when torch's loader would read it.

Samplers draw from generators that the user shares, so reading sooner or later would change other random numbers.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from unstall import _torch
from unstall._plan import samplers
from unstall._plan.seeds import Laps
from unstall._settings import Settings


class Request:
    """One batch that a sampler asked for, or the exception that it raised instead."""

    __slots__ = ("error", "keys", "number", "offset", "size")

    def __init__(self, number: int, offset: int, keys: Any, size: int, error: Exception | None = None) -> None:
        self.number = number
        self.offset = offset  # how many samples come before it in the lap
        self.keys = keys
        self.size = size
        self.error = error


class Reader:
    """Numbers what a sampler yields."""

    def __init__(self, source: Iterator[Any], batched: bool) -> None:
        self.count = 0
        self._source, self._batched = source, batched
        self._offset = 0

    def read(self) -> Request | None:
        try:
            keys = next(self._source)
        except StopIteration:
            return None
        size = 1
        if self._batched:
            if type(keys) is list or not hasattr(keys, "__len__"):  # some samplers refill one list
                keys = list(keys)
            size = len(keys)
        request = Request(self.count, self._offset, keys, size)
        self.count += 1
        self._offset += size
        return request


_NOT_STARTED = Reader(iter(()), False)


class Order:
    """One lap. Workers start between its construction and `start`, as they do in torch."""

    def __init__(self, settings: Settings, laps: Laps, steps_left: int | None) -> None:
        self.settings = settings
        self.steps_left = steps_left  # until the epoch ends, if that is not when the lap does
        self.delivered = 0
        self.window: deque[Request] = deque()  # read, and not yet delivered
        self.ended = False
        self.pipe_seed = _torch.draw_pipe_seed(settings.dataset, settings.generator) if settings.iterable else None
        self.epochs = samplers.epochs_of(settings.index_sampler)
        self._lead = settings.lead
        self._source: Iterator[Any] | None = None
        self.reader = _NOT_STARTED
        anew = laps.draws_for(settings)
        source = iter(settings.index_sampler) if anew else None
        self.base_seed = laps.begin(settings)
        self.number = laps.count - 1
        self.drawn_seed = self.base_seed if anew else None
        if not settings.workers:
            self._source = source
        elif anew and self.pipe_seed is not None:
            # With workers, torch throws away that first iterator, and a DataPipe's second seed.
            _torch.draw_pipe_seed(settings.dataset, settings.generator)

    def start(self) -> None:
        settings = self.settings
        if settings.iterable:
            return
        self.reader = Reader(iter(settings.index_sampler) if self._source is None else self._source, settings.batched)
        while len(self.window) < self._lead and not self.ended:
            if (request := self.reader.read()) is None:
                self.ended = True
            else:
                self.window.append(request)
        self._epochs_after_start = samplers.epochs_of(settings.index_sampler)  # some advance their own

    def advance(self) -> Request | None:
        """Read one more batch, as torch does at each delivery. A sampler's exception waits for its turn."""
        if self.ended:
            return None
        try:
            request = self.reader.read()
        except Exception as error:
            request = Request(self.reader.count, 0, None, 0, error)
        if request is None:
            self.ended = True
        else:
            self.window.append(request)
        return request

    def follow_set_epoch(self) -> bool:
        """Begin anew if ``set_epoch`` was called since `start`. Returns whether it was."""
        if self.settings.iterable:
            return False
        epochs = samplers.epochs_of(self.settings.index_sampler)
        if epochs == self._epochs_after_start:
            return False
        self.epochs, self.ended, self._source = epochs, False, None
        self.window.clear()
        # torch reads the sampler once, so a second reading must leave no trace in the generators.
        shared = {torch.default_generator, self.settings.generator or torch.default_generator}
        states = [(generator, generator.get_state()) for generator in shared] if self._lead else []
        self.start()
        for generator, state in states:
            generator.set_state(state)
        return True

    def deliver(self, request: Request | None) -> None:
        """Count a batch, or the exception that took its place, as the user's."""
        if request is not None:
            self.window.remove(request)
        self.delivered += 1
        if self.steps_left is not None:
            self.steps_left -= 1

    @property
    def finished(self) -> bool:
        return self.ended and not self.window
