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
# What torch says when memory runs out, and Python when threads do. Both raise a plain RuntimeError.
_EXHAUSTION_TEXTS = ("can't allocate memory", "can't start new thread")
_NAMES_A_LIMIT = re.compile(r"\(RLIMIT_|pids\.max\)")

_KEY_REPR = reprlib.Repr()
_KEY_REPR.maxlist = 16
_KEY_REPR.maxtuple = 16
_KEY_REPR.maxstring = 200
_KEY_REPR.maxother = 200


@package.public
class DataWarning(UserWarning):
    """Training sees other data than was meant. The message gives the evidence and the cure."""


class UsageError(ValueError):
    """A mistake in the program, raised while loading a sample. It is never skipped as a bad sample."""


class UserCodeError(Exception):
    """Takes an exception of the user's, and what was being done, up to the code that reports it.

    That code unwraps it, so the user never sees this class.
    """

    def __init__(self, error: Exception, doing: str) -> None:
        """`doing` follows the word "while" in a message, as in "loading dataset index 3"."""
        if isinstance(error, StopIteration):  # it would end the user's loop as if the epoch were over
            stop_iteration = error
            error = RuntimeError("StopIteration was raised in the middle of an epoch")
            error.__cause__ = stop_iteration
        self.error = error
        self.doing = doing

    def annotated(self) -> Exception:
        """Add what was being done to the user's own exception object, in its text or as a note, and return it."""
        error = self.error
        args = error.args
        has_one_text = len(args) == 1 and type(args[0]) is str
        if has_one_text and _prints_its_args(error):
            error.args = (f"{args[0]} (while {self.doing})",)
        else:
            add_note(error, f"Raised while {self.doing}.")
        return error


class Raised(NamedTuple):
    """Stands in a list of samples for one that another thread or worker failed to load."""

    error: BaseException


def short_repr(key: Any) -> str:
    """Return the repr of a key, or of a list of them. A long one is cut short."""
    return _KEY_REPR.repr(key)


def name_index(key: Any) -> str:
    """Name one sample in a message, as in "dataset index 3". A long key is cut short."""
    return f"dataset index {short_repr(key)}"


def name_indices(keys: Any) -> str:
    """Name the samples of a batch in a message, as in "dataset indices [3, 4]". A long list is cut short."""
    return f"dataset indices {short_repr(keys)}"


def name_exit(code: int | None) -> str:
    """Say how a process ended, as in "exited with status 1". A negative code is a signal, and None is unknown."""
    if code is None:
        return "was lost"
    if code >= 0:
        return f"exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}{_USUAL_CAUSES.get(name, '')}"


def is_fatal(error: Exception) -> bool:
    """Whether an error is no fault of the sample, so that skipping the sample would only hide it."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE)
    if isinstance(error, RuntimeError):
        text = text_of(error)
        if any(words in text for words in _EXHAUSTION_TEXTS):
            return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError | UsageError) or is_from_debugger(error)


def is_from_debugger(error: Exception) -> bool:
    """Whether pdb has raised this to end the program, as it does when it has no input to read."""
    return isinstance(error, getattr(sys.modules.get("bdb"), "BdbQuit", ()))


def name_limit(error: Exception) -> None:
    """If a resource limit lies behind an error, add it to the error's text, unless it is there already."""
    limit = limit_behind(error)
    if not limit or _NAMES_A_LIMIT.search(text_of(error)):
        return
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror.rstrip('.')}. {limit}"
    elif _prints_its_args(error):
        text = text_of(error).rstrip(".") or "Out of memory"  # a MemoryError has no text
        error.args = (f"{text}. {limit}",)
    elif limit not in getattr(error, "__notes__", ()):
        add_note(error, limit)


def add_note(error: Exception, note: str) -> None:
    """Add a line that is printed with an exception's traceback, on every version of Python."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
    if sys.version_info < (3, 11) and error.__cause__ is None:  # notes are not printed
        error.__cause__ = RuntimeError(note)


def text_of(error: Exception) -> str:
    """Return ``str(error)``, or the name of its class if that raises."""
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def _prints_its_args(error: Exception) -> bool:
    """Whether an exception's text is made from its ``args`` in the usual way, so that changing them changes it."""
    return type(error).__str__ is BaseException.__str__


class _Verbatim(str):
    """Users' pickles of a worker's exception name this class, so it must keep its module and its name."""

    def __repr__(self) -> str:
        return str(self)


def verbatim(text: str) -> str:
    """Return the text as a string that is its own repr. KeyError would otherwise print a traceback on one line."""
    return _Verbatim(text)


def warn_user(text: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into unstall, however many of its frames lie between."""
    stack_level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(package.FOLDER):
            break
        stack_level += 1
    warnings.warn(text, category, stacklevel=stack_level)
