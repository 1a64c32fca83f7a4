"""Tells whether loading a sample drew random numbers, without moving any generator."""

import contextlib
import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from unstall._inspect.fingerprint import fingerprint_worker
from unstall._rng.generators import get_state, global_generators, set_state
from unstall._system import use_linux_features

_GLOBAL_NAMES = ("torch's global generator", "the random module", "NumPy's global generator")
# Reading a dataset's objects copies their pages into a worker. Past its budget, the walk still skims for generators.
_BUDGET_SECONDS = 0.01
# Where other threads may have moved a generator, so many samples are loaded twice, and then one in so many.
# A coin toss escapes the first lot once in 256 times.
_FIRST_RETRIED = 8
_RETRIED_ONE_IN = 16


class Generators:
    """The global generators and a dataset's own, in this process."""

    def __init__(self, dataset: Any) -> None:
        self.pid = os.getpid()
        self._all = global_generators() + _stored_on(dataset)
        self._has_looked_again = False
        self._doubts = 0
        self.has_drawn = False  # from then on, the dataset gets no benefit of the doubt

    def watch(self) -> "DrawCheck":
        return DrawCheck(self._all)

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """Undo what is drawn meanwhile, unless another thread may have drawn too: it would get its numbers again."""
        others = _other_threads()
        states = list(map(get_state, self._all))
        yield
        if others is not None and others == _other_threads():
            for generator, state in zip(self._all, states, strict=True):
                set_state(generator, state)

    def have_grown(self, dataset: Any) -> bool:
        """Whether the first load has stored a generator. Later calls give False."""
        if self._has_looked_again:
            return False
        known = self._all
        self._all = known + [found for found in _stored_on(dataset) if not any(found is one for one in known)]
        self._has_looked_again = True
        return len(self._all) > len(known)

    def should_retry(self) -> bool:
        self._doubts += 1
        return self._doubts <= _FIRST_RETRIED or self._doubts % _RETRIED_ONE_IN == 0


class DrawCheck:
    def __init__(self, generators: list[Any]) -> None:
        self._generators = generators
        self._others = _other_threads()
        self._states = [_state_of(generator) for generator in generators]

    def moved(self) -> str | None:
        """The name of a generator that has moved."""
        for number, generator in enumerate(self._generators):
            if _state_of(generator) != self._states[number]:
                return _GLOBAL_NAMES[number] if number < len(_GLOBAL_NAMES) else "a generator that it stores"
        return None

    def was_alone(self) -> bool:
        """True if no other thread can have drawn anything."""
        return self._others is not None and self._others == _other_threads()


def _stored_on(dataset: Any) -> list[Any]:
    return fingerprint_worker([dataset], _BUDGET_SECONDS, hashing=False).generators


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return pickle.dumps(bits.state), getattr(getattr(bits, "seed_seq", None), "n_children_spawned", None)


def _other_threads() -> dict[int, int] | None:
    """The CPU time that each has used, or None if that is not known."""
    others = [thread.native_id for thread in threading.enumerate() if thread is not threading.current_thread()]
    if not others:
        return {}
    if sys.platform != "linux" or not use_linux_features() or None in others:
        return None
    return {thread: _cpu_time(thread) for thread in others if thread}


def _cpu_time(thread: int) -> int:
    try:  # the clock that pthread_getcpuclockid would give, but that call crashes if the thread has just ended
        return time.clock_gettime_ns(~thread << 3 | 6)
    except OSError:
        return time.monotonic_ns()
