"""Tells whether a call of the dataset seeds a global generator, as some do to augment an image and its mask alike."""

import contextlib
import dis
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from unstall._inspect.ownership import is_user_module

# The last two words of each way to do it, as in ``np.random.seed``.
_SEEDING_NAMES = {
    *itertools.product(["random"], ["seed", "setstate", "set_state", "manual_seed", "set_rng_state", "fork_rng"]),
    *itertools.product(["torch"], ["manual_seed", "set_rng_state"]),
}


@contextlib.contextmanager
def noting_reseeds(found: list[str]) -> Iterator[None]:
    """Add to `found` the name of each function of the user's that runs within, and has a statement that does it."""
    if sys.getprofile() is not None:  # the user's profiler comes first
        yield
        return
    modules_by_code: dict[CodeType, object] = {}

    def on_event(frame: FrameType, event: str, _argument: Any) -> None:
        if event == "call":
            modules_by_code[frame.f_code] = frame.f_globals.get("__name__")

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
        found += [code.co_name for code, module in modules_by_code.items() if is_user_module(module) and _seeds(code)]


def _seeds(code: CodeType) -> bool:
    names = [step.argval for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    return not _SEEDING_NAMES.isdisjoint(itertools.pairwise(names))
