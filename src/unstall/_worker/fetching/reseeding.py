"""Tells whether a call of the dataset seeds a global generator, as some do to augment an image and its mask alike."""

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

from unstall._inspect.code import names_in
from unstall._inspect.ownership import is_user_module

# The last two words of each way to do it, as in ``np.random.seed``.
_SEEDING_NAMES = {
    *itertools.product(["random"], ["seed", "setstate", "set_state", "manual_seed", "set_rng_state", "fork_rng"]),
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


def reseeders_among(objects: Iterable[Any]) -> list[str]:
    """Name the user's transforms that have a statement that does it. The first samples may not call them all."""
    classes = {base for cls in set(map(type, objects)) for base in cls.__mro__}
    methods = [vars(cls).get(name) for cls in classes for name in ("__call__", "forward")]
    functions = [method for method in methods if type(method) is FunctionType]
    return sorted(function.__qualname__ for function in functions if _seeds(function.__code__, function.__globals__))


@contextlib.contextmanager
def noting_reseeds(found: list[str]) -> Iterator[None]:
    """Add to `found` the name of each function of the user's that runs within, and has a statement that does it."""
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
        found += [code.co_name for code, namespace in globals_by_code.items() if _seeds(code, namespace)]


def _seeds(code: CodeType, namespace: dict[str, Any]) -> bool:
    if not is_user_module(namespace.get("__name__")):
        return False
    if any(namespace.get(name) is function for name in names_in(code).globals for function in _SEEDING_FUNCTIONS):
        return True
    names = [step.argval for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    return not _SEEDING_NAMES.isdisjoint(itertools.pairwise(names))
