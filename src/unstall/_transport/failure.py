"""Carries an exception from a worker to the main process, with its type."""

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from unstall._errors import UserCodeError, add_note, is_fatal, is_from_debugger, text_of, verbatim
from unstall._system.causes import limit_behind
from unstall._transport.pickling import dumps

# Exceptions such as OSError and UnicodeError print one of these in place of their arguments.
_TEXT_ATTRIBUTES = ("strerror", "msg", "message", "reason")
_NO_TERMINAL = "A worker has no terminal, so the debugger quit at once. To stop at a breakpoint, set num_workers=0."


class Failure(NamedTuple):
    """An exception, in a form that can always be pickled and unpickled.

    Its parts are pickled one by one, and a part that could not be is None. So an exception with an unusual constructor,
    a local class or an unpicklable attribute still arrives, as nearly as it can.
    """

    pickled_error: bytes | None
    pickled_classes: list[bytes | None]  # its class and the bases, nearest first
    attributes: dict[str, bytes | None]
    text: str  # its own message
    context: str  # the worker, what that was doing, the traceback, and any resource limit behind the error
    fatal: bool  # it is no fault of the sample, so ``on_error`` must not hide it

    @classmethod
    def capture(cls, error: Exception, doing: str, worker: int) -> "Failure":
        """Record an exception in a worker. `doing` completes the sentence "Raised in worker 0 while ..."."""
        trace = "".join(traceback.format_exception(error))
        hint = _NO_TERMINAL if is_from_debugger(error) else limit_behind(error)
        return cls(
            pickled_error=_try_dumps(error),
            pickled_classes=[_try_dumps(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)],
            attributes={name: _try_dumps(value) for name, value in vars(error).items()},
            text=text_of(error),
            context=f"Raised in DataLoader worker {worker} while {doing}.\n{trace}{hint}",
            fatal=is_fatal(error),
        )

    def rebuild(self) -> Exception:
        """Make a new exception like the original, whose message is followed by the context.

        If the class prints neither its arguments nor a usual attribute, the context becomes a note.
        """
        error = self._unpickle()
        error.args = (verbatim(f"{self.text}\n\n{self.context}"),)
        for name in _TEXT_ATTRIBUTES:
            if not self._shows_context(error):
                self._try_context_in_attribute(error, name)
        if not self._shows_context(error):
            add_note(error, self.context)
        return error

    def _unpickle(self) -> Exception:
        classes = [kind for kind in map(_try_loads, self.pickled_classes) if kind is not None]
        error: Exception = _try_loads(self.pickled_error)
        if type(error) is not classes[0]:
            error = _new_without_init(classes)
        vars(error).update({name: _try_loads(value) for name, value in self.attributes.items()})
        return error

    def _shows_context(self, error: Exception) -> bool:
        return self.context in text_of(error)

    def _try_context_in_attribute(self, error: Exception, name: str) -> None:
        """Add the context to a string attribute, and undo that if the exception does not print it."""
        text = getattr(error, name, None)
        if not isinstance(text, str):
            return
        with contextlib.suppress(AttributeError):  # it is read-only
            setattr(error, name, f"{text}\n\n{self.context}")
            if not self._shows_context(error):
                setattr(error, name, text)


class CapturedError(UserCodeError):
    """A sample's exception that another worker has captured already. The worker that collates passes it on as it is."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.rebuild(), "")
        self.failure = failure


def _new_without_init(classes: list[type[Exception]]) -> Exception:
    """An instance of the nearest class that can be made without knowing its constructor's arguments."""
    for kind in classes:
        with contextlib.suppress(TypeError):
            return kind.__new__(kind)
    return Exception()


def _try_dumps(value: Any) -> bytes | None:
    try:
        return dumps(value)
    except Exception:
        return None


def _try_loads(data: bytes | None) -> Any:
    if data is None:
        return None
    try:
        return pickle.loads(data)
    except Exception:
        return None
