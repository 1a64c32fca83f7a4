"""Exceptions from the user's code: naming the sample, and carrying them from a worker with their type."""

import contextlib
import errno
import pickle
import re
import reprlib
import signal
import sys
import traceback
from typing import Any, NamedTuple

import torch

from unstall._system.causes import limit_behind
from unstall._transport.pickling import dumps

# Exceptions such as OSError and UnicodeError print one of these in place of their arguments.
_TEXT_ATTRIBUTES = ("strerror", "msg", "message", "reason")
_USUAL_CAUSES = {
    "SIGKILL": " (most often, the system ran out of memory)",
    "SIGBUS": " (most often, a mapped file was cut short, or its disk is full)",
}
_NAMES_A_LIMIT = re.compile(r"\(RLIMIT_|pids\.max\)")
_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 16
_SHORT.maxstring = _SHORT.maxother = 200


def name_index(key: Any) -> str:
    return f"dataset index {_SHORT.repr(key)}"


def name_indices(keys: Any) -> str:
    return f"dataset indices {_SHORT.repr(keys)}"


def name_exit(code: int | None) -> str:
    if code is None:
        return "was lost"
    if code >= 0:
        return f"exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}{_USUAL_CAUSES.get(name, '')}"


class UsageError(ValueError):
    """A mistake in the program, raised while loading a sample. It is never skipped as a bad sample."""


def is_fatal(error: Exception) -> bool:
    """Whether an error is no fault of the sample, so that skipping the sample would only hide it."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE)
    is_torchs = isinstance(error, RuntimeError) and "can't allocate memory" in _text(error)
    lacks_a_thread = isinstance(error, RuntimeError) and "can't start new thread" in _text(error)
    return is_torchs or lacks_a_thread or isinstance(error, MemoryError | torch.OutOfMemoryError | UsageError)


def name_limit(error: Exception) -> None:
    """If a resource limit lies behind an error, add it to the error's text, unless it is there already."""
    limit = limit_behind(error)
    if not limit or _NAMES_A_LIMIT.search(_text(error)):
        return
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror.rstrip('.')}. {limit}"
    elif type(error).__str__ is BaseException.__str__:
        error.args = (f"{_text(error).rstrip('.') or 'Out of memory'}. {limit}",)
    elif limit not in getattr(error, "__notes__", ()):
        _add_note(error, limit)


class UserCodeError(Exception):
    """Takes an exception of the user's, and what was being done, up to the code that reports it."""

    def __init__(self, error: Exception, doing: str) -> None:
        if isinstance(error, StopIteration):  # it would end the user's loop as if the epoch were over
            cause, error = error, RuntimeError("StopIteration was raised in the middle of an epoch")
            error.__cause__ = cause
        self.error, self.doing = error, doing

    def annotated(self) -> Exception:
        """The user's own exception object, now naming the sample."""
        error, args = self.error, self.error.args
        if len(args) == 1 and type(args[0]) is str and type(error).__str__ is BaseException.__str__:
            error.args = (f"{args[0]} (while {self.doing})",)
        else:
            _add_note(error, f"Raised while {self.doing}.")
        return error


class _Verbatim(str):
    """KeyError prints the repr of its argument, which would put a whole traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    """An exception, in a form that can always be pickled."""

    whole: bytes | None
    lineage: list[bytes | None]  # its class and the bases, nearest first
    attributes: dict[str, bytes | None]
    text: str
    context: str
    fatal: bool

    @classmethod
    def capture(cls, error: Exception, doing: str, worker: int) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        return cls(
            _try_dumps(error),
            [_try_dumps(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)],
            {name: _try_dumps(value) for name, value in vars(error).items()},
            _text(error),
            f"Raised in DataLoader worker {worker} while {doing}.\n{trace}{limit_behind(error)}",
            is_fatal(error),
        )

    def rebuild(self) -> Exception:
        error = self._bare()
        error.args = (_Verbatim(f"{self.text}\n\n{self.context}"),)
        for name in _TEXT_ATTRIBUTES:
            if self.context not in _text(error) and isinstance(text := getattr(error, name, None), str):
                with contextlib.suppress(AttributeError):
                    setattr(error, name, f"{text}\n\n{self.context}")
                    if self.context not in _text(error):
                        setattr(error, name, text)
        if self.context not in _text(error):
            _add_note(error, self.context)
        return error

    def _bare(self) -> Exception:
        kinds = [kind for kind in map(_try_loads, self.lineage) if kind is not None]
        error: Exception = _try_loads(self.whole)
        if type(error) is not kinds[0]:
            error = _without_init(kinds)
        vars(error).update({name: _try_loads(value) for name, value in self.attributes.items()})
        return error


class ShippedError(UserCodeError):
    """One that another worker has captured already."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.rebuild(), "")
        self.failure = failure


def _without_init(kinds: list[type[Exception]]) -> Exception:
    """An instance of the nearest class that can be made without knowing its constructor's arguments."""
    for kind in kinds:
        with contextlib.suppress(TypeError):
            return kind.__new__(kind)
    return Exception()


def _add_note(error: Exception, note: str) -> None:
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
    if sys.version_info < (3, 11) and error.__cause__ is None:  # notes are not printed
        error.__cause__ = RuntimeError(note)


def _text(error: Exception) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def _try_dumps(value: Any) -> bytes | None:
    try:
        return dumps(value)
    except Exception:
        return None


def _try_loads(data: bytes | None) -> Any:
    try:
        return None if data is None else pickle.loads(data)
    except Exception:
        return None
