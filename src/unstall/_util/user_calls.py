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
