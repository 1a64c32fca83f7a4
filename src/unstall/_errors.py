"""Exceptions from the user's code, and the words that name their sample and their cause."""

import errno
import re
import reprlib
import signal
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import torch

from unstall._system.causes import limit_behind
from unstall._util import package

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
    is_torchs = isinstance(error, RuntimeError) and "can't allocate memory" in text_of(error)
    lacks_a_thread = isinstance(error, RuntimeError) and "can't start new thread" in text_of(error)
    return is_torchs or lacks_a_thread or isinstance(error, MemoryError | torch.OutOfMemoryError | UsageError)


def name_limit(error: Exception) -> None:
    """If a resource limit lies behind an error, add it to the error's text, unless it is there already."""
    limit = limit_behind(error)
    if not limit or _NAMES_A_LIMIT.search(text_of(error)):
        return
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror.rstrip('.')}. {limit}"
    elif type(error).__str__ is BaseException.__str__:
        error.args = (f"{text_of(error).rstrip('.') or 'Out of memory'}. {limit}",)
    elif limit not in getattr(error, "__notes__", ()):
        add_note(error, limit)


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
            add_note(error, f"Raised while {self.doing}.")
        return error


def add_note(error: Exception, note: str) -> None:
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
    if sys.version_info < (3, 11) and error.__cause__ is None:  # notes are not printed
        error.__cause__ = RuntimeError(note)


def text_of(error: Exception) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


class Raised(NamedTuple):
    """Stands in for a sample that another thread or worker failed to load."""

    error: BaseException


def warn_user(text: str) -> None:
    """Warn at the line that called into unstall, however many of its frames lie between."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(package.FOLDER):
            break
        level += 1
    warnings.warn(text, stacklevel=level)
