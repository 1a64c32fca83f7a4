"""Records what one call of the user's code did that a comparison of states would miss."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

from unstall._inspect.code import is_foundation
from unstall._inspect.first_use import deferrable, trigger_for


class CallTrace:
    """A context manager around the call. Its attributes are complete once it has been left."""

    def __init__(self, generators: list[Any]) -> None:
        self.untouched = set(map(id, generators))
        # What the functions that ran can assign to:
        self.attributes: set[str] = set()
        self.globals: list[tuple[dict[str, Any], str]] = []  # a namespace and a name
        self.stores_items = False  # or anything else that has no name in the code
        self.is_complete = sys.getprofile() is None  # a thread can have only one profiler
        self._functions: dict[CodeType, dict[str, Any]] = {}
        lazy = deferrable(generators, ())
        self._triggers = [
            trigger_for(generator, functools.partial(self.untouched.discard, id(generator)))
            for generator in generators
            if id(generator) in lazy
        ]

    def __enter__(self) -> "CallTrace":
        for trigger in self._triggers:
            trigger.arm()
        if self.is_complete:
            sys.setprofile(self._observe)
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_complete = sys.getprofile() == self._observe
        if self.is_complete:
            sys.setprofile(None)
        for trigger in self._triggers:
            trigger.disarm()
        for code, space in self._functions.items():
            # A constructor fills a new object, which a comparison does see.
            if code.co_name not in ("__init__", "<module>") and not is_foundation(space.get("__name__")):
                self._read_stores(code, space)

    def _observe(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            self._functions[frame.f_code] = frame.f_globals
        elif event == "c_call":
            self.untouched.discard(id(getattr(function, "__self__", None)))
            if function is setattr and not is_foundation(frame.f_globals.get("__name__")):
                self.stores_items = True

    def _read_stores(self, code: CodeType, space: dict[str, Any]) -> None:
        for step in dis.get_instructions(code):
            if step.opname == "STORE_ATTR":
                self.attributes.add(step.argval)
            elif step.opname == "STORE_GLOBAL":
                self.globals.append((space, step.argval))
            elif step.opname == "STORE_SUBSCR" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
                self.stores_items = True
