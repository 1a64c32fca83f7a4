"""Our functions that call the user's code declare that here, so that a stack shows what a thread is doing.

The report reads live stacks to find the slow sample, and a timeout reads printed ones to find the stuck thread.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any, Literal, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

Purpose = Literal["loading", "collating", "other"]


class UserCall(NamedTuple):
    """What one function has declared. It lasts as long as the process."""

    code: CodeType
    purpose: Purpose
    key_variable: str | None  # the local variable that holds the dataset index, if there is one


_declared: dict[int, UserCall] = {}  # by the id of the code, since hashing a code object is slow
_step_ids: set[int] = set()  # likewise


def calls_user_code(purpose: Purpose, key_variable: str | None = None) -> Callable[[_Function], _Function]:
    """Declare that the decorated function calls the user's code. The function is not wrapped, so it is no slower."""

    def declare(function: _Function) -> _Function:
        _declared[id(function.__code__)] = UserCall(function.__code__, purpose, key_variable)
        return function

    return declare


def declaration_of(code: CodeType) -> UserCall | None:
    """Return what the function of a live stack frame has declared, or None if it has declared nothing."""
    return _declared.get(id(code))


def is_declared(file: str, function: str) -> bool:
    """Return whether a frame of a printed stack, which shows only these names, is that of a declared function."""
    return any(call.code.co_filename == file and call.code.co_name == function for call in _declared.values())


def does_step(method: _Function) -> _Function:
    """A decorator for a method that does a step of the user's in its place. Its object's `step` names that step."""
    _step_ids.add(id(method.__code__))
    return method


def is_step(code: CodeType) -> bool:
    """Whether the function with this code has been declared with `does_step`."""
    return id(code) in _step_ids
