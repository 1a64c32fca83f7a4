"""Records what one call of the user's code did that a comparison of states would miss."""

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import Any

from unstall._inspect.first_use import deferrable, trigger_for
from unstall._inspect.ownership import is_core_module


class CallTrace:
    """A context manager that notes which generators the code within it uses, and what that code can assign to.

    It serves one call, and the caller owns it. Its attributes are final once the ``with`` block has been left.
    """

    def __init__(self, generators: list[Any]) -> None:
        self.unused_generators = set(map(id, generators))
        # What the functions that ran can assign to, whether or not they reached the assignment:
        self.assigned_attributes: set[str] = set()
        self.assigned_globals: list[tuple[dict[str, Any], str]] = []  # a namespace and a name
        self.stores_items = False  # or anything else that has no name in the code
        self.reads_arguments = False  # the first function that ran mentions one of its own, other than `self`
        # Whether every function that ran was seen. A thread can have only one profiler, and the user's comes first.
        self.is_complete = sys.getprofile() is None
        self._globals_of_code: dict[CodeType, dict[str, Any]] = {}  # for each function that ran
        triggerable = deferrable(generators, ())
        self._triggers = [
            trigger_for(generator, functools.partial(self.unused_generators.discard, id(generator)))
            for generator in generators
            if id(generator) in triggerable
        ]

    def __enter__(self) -> "CallTrace":
        for trigger in self._triggers:
            trigger.arm()
        if self.is_complete:
            sys.setprofile(self._on_profile_event)
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_complete = sys.getprofile() == self._on_profile_event  # the traced code may have set its own
        if self.is_complete:
            sys.setprofile(None)
        for trigger in self._triggers:
            trigger.disarm()
        first_code = next(iter(self._globals_of_code), None)
        self.reads_arguments = first_code is not None and _reads_arguments(first_code)
        for code, namespace in self._globals_of_code.items():
            # A constructor fills a new object, which a comparison does see.
            fills_new_object = code.co_name in ("__init__", "<module>")
            if not fills_new_object and not is_core_module(namespace.get("__name__")):
                self._read_assignments(code, namespace)

    def _on_profile_event(self, frame: FrameType, event: str, c_function: Any) -> None:
        if event == "call":
            self._globals_of_code[frame.f_code] = frame.f_globals
        elif event == "c_call":
            self.unused_generators.discard(id(getattr(c_function, "__self__", None)))
            if c_function is setattr and not is_core_module(frame.f_globals.get("__name__")):
                self.stores_items = True

    def _read_assignments(self, code: CodeType, namespace: dict[str, Any]) -> None:
        for instruction in dis.get_instructions(code):
            operation = instruction.opname
            name = instruction.argval
            assigns_nonlocal = operation == "STORE_DEREF" and name in code.co_freevars
            if operation == "STORE_ATTR":
                self.assigned_attributes.add(name)
            elif operation == "STORE_GLOBAL":
                self.assigned_globals.append((namespace, name))
            elif operation == "STORE_SUBSCR" or assigns_nonlocal:
                self.stores_items = True


def _reads_arguments(code: CodeType) -> bool:
    count = code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)
    arguments = set(code.co_varnames[:count]) - {"self"}
    for instruction in dis.get_instructions(code):
        if "FAST" in instruction.opname:  # one instruction may load two variables
            names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
            if not arguments.isdisjoint(names):
                return True
    return not arguments.isdisjoint(code.co_cellvars)
