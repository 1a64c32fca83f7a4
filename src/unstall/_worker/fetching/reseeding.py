"""Tells whether a call of the dataset seeds a shared generator, as some do to augment an image and its mask alike."""

import contextlib
import dis
import itertools
import random
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from unstall._inspect.children import attributes_of
from unstall._inspect.code import names_in
from unstall._inspect.ownership import is_user_module
from unstall._rng.generators import GENERATORS

_SEEDING_METHODS = ("seed", "setstate", "set_state", "manual_seed")
# The last two words of each way to do it, as in ``np.random.seed``.
_SEEDING_NAMES = {
    *itertools.product(["random"], [*_SEEDING_METHODS, "set_rng_state", "fork_rng"]),
    *itertools.product(["torch"], ["manual_seed", "set_rng_state"]),
}
# The same, for a function that was imported under a name of its own.
_SEEDING_FUNCTIONS = (
    random.seed,
    random.setstate,
    np.random.seed,
    np.random.set_state,
    torch.manual_seed,
    torch.set_rng_state,
    torch.random.fork_rng,
)


class Reseeding:
    """Knows which statements seed a generator that the threads share. A thread guard owns it."""

    def __init__(self, objects: Iterable[Any], functions: Iterable[FunctionType]) -> None:
        """`objects` are the dataset's. `functions` are those that loading may run."""
        self._seeding_names = set(_SEEDING_NAMES)
        for value in objects:
            stored = [name for name, held in attributes_of(value).items() if issubclass(type(held), GENERATORS)]
            self._seeding_names.update(itertools.product(stored, _SEEDING_METHODS))
        # The names of the user's functions that have such a statement.
        self.found = sorted(each.__qualname__ for each in functions if self._seeds(each.__code__, each.__globals__))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Look at each function that runs within, too."""
        if sys.getprofile() is not None:  # the user's profiler comes first
            yield
            return
        globals_by_code: dict[CodeType, dict[str, Any]] = {}

        def on_event(frame: FrameType, event: str, _argument: Any) -> None:
            if event == "call":
                globals_by_code[frame.f_code] = frame.f_globals

        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            self.found += [code.co_name for code, namespace in globals_by_code.items() if self._seeds(code, namespace)]

    def _seeds(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        if not is_user_module(namespace.get("__name__")):
            return False
        if any(namespace.get(name) is function for name in names_in(code).globals for function in _SEEDING_FUNCTIONS):
            return True
        names = [step.argval for step in dis.get_instructions(code) if step.opcode in dis.hasname]
        return not self._seeding_names.isdisjoint(itertools.pairwise(names))
