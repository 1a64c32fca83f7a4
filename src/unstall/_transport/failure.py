"""Carries an exception from a worker to the main process, with its type."""

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from unstall._errors import UserCodeError, add_note, is_fatal, text_of
from unstall._system.causes import limit_behind
from unstall._transport.pickling import dumps

# Exceptions such as OSError and UnicodeError print one of these in place of their arguments.
_TEXT_ATTRIBUTES = ("strerror", "msg", "message", "reason")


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
            text_of(error),
            f"Raised in DataLoader worker {worker} while {doing}.\n{trace}{limit_behind(error)}",
            is_fatal(error),
        )

    def rebuild(self) -> Exception:
        error = self._bare()
        error.args = (_Verbatim(f"{self.text}\n\n{self.context}"),)
        for name in _TEXT_ATTRIBUTES:
            if self.context not in text_of(error) and isinstance(text := getattr(error, name, None), str):
                with contextlib.suppress(AttributeError):
                    setattr(error, name, f"{text}\n\n{self.context}")
                    if self.context not in text_of(error):
                        setattr(error, name, text)
        if self.context not in text_of(error):
            add_note(error, self.context)
        return error

    def _bare(self) -> Exception:
        kinds = [kind for kind in map(_try_loads, self.lineage) if kind is not None]
        error: Exception = _try_loads(self.whole)
        if type(error) is not kinds[0]:
            error = _without_init(kinds)
        vars(error).update({name: _try_loads(value) for name, value in self.attributes.items()})
        return error


class CapturedError(UserCodeError):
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
