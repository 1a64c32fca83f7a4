"""Reads the stack frames of other threads, which go on running meanwhile.

Since Python 3.11, a frame's data lies on its thread's stack. If the GIL is released in the middle of a read, that
thread may return from the frame, and the process crashes. Two things release it there: a garbage collection, and the
freeing of an object such as a tensor. This module prevents both.
"""

import _thread
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar, cast

_T = TypeVar("_T")


def current_stacks() -> dict[int, list[FrameType]]:
    """Return the frames of every thread but the caller's, innermost first, by the thread's id."""
    innermost_frames = _without_collection(sys._current_frames)
    del innermost_frames[_thread.get_ident()]  # it would be a cycle, and keep every stack alive
    return {thread: _stack_from(frame) for thread, frame in innermost_frames.items()}


def _stack_from(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = _attribute(frame, "f_back")
    return stack


class LocalsReader:
    """Reads local variables of other threads' frames. Whoever looks at the stacks again and again owns one.

    Each read replaces a copy of the variables that the frame keeps, which may free the values of the read before. So
    the reader holds those values too, until it is told that their frame has returned.
    """

    def __init__(self) -> None:
        self._values: dict[int, list[Any]] = {}  # by the id of the frame

    def read(self, frame: FrameType, name: str) -> Any:
        """Return the value of a variable, or None if it has none."""
        variables = dict(_attribute(frame, "f_locals"))
        self._values[id(frame)] = list(variables.values())
        return variables.get(name)

    def keep_only(self, stacks: Iterable[list[FrameType]]) -> None:
        """Release the values of all frames but these."""
        live_ids = {id(frame) for stack in stacks for frame in stack}
        for frame_id in self._values.keys() - live_ids:
            self._values.pop(frame_id, None)  # `clear` may run meanwhile

    def clear(self) -> None:
        """Release all values, once the frames that were read have returned. Any thread may call it."""
        self._values.clear()


def _attribute(frame: FrameType, name: str) -> Any:
    return _without_collection(functools.partial(getattr, frame, name))


def _without_collection(builtin: Callable[[], _T]) -> _T:
    """Call a built-in function with the garbage collector off. From Python 3.12 on, none collects in any case."""
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return builtin()
    try:
        # No bytecode runs between these calls, so no other thread ever finds the collector off.
        _, result, _ = map(operator.methodcaller("__call__"), (gc.disable, builtin, gc.enable))
    except BaseException:
        gc.enable()
        raise
    return cast(_T, result)
