"""Says which resource limit lies behind an error, or behind a process's death."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from unstall._system import cgroups
from unstall._system.limits import UNLIMITED, is_address_space_short, soft_limit

# The errors that come without a number, by the words in them.
_NUMBERS_BY_WORDS = {
    "can't start new thread": errno.EAGAIN,  # Python
    "can't allocate memory": errno.ENOMEM,  # torch
    "std::bad_alloc": errno.ENOMEM,
    "failed to map segment": errno.ENOMEM,  # an import
}
# Linux limits the descriptors that are on their way through sockets as it does the open ones.
_DESCRIPTOR_ERRORS = (errno.EMFILE, errno.ETOOMANYREFS)
_FEW_DESCRIPTORS = 64
# A process that has died no longer counts, and nor do its threads: up to two pools with one thread for each core.
_FEW_TASKS = 8 + 2 * (os.cpu_count() or 1)


class _TaskLimit(NamedTuple):
    """A limit on processes and threads together."""

    description: str
    is_near: bool


def limit_behind(error: BaseException) -> str:
    """Sentences that name the limits which can have caused this error. Empty if there are none."""
    number = _number(error.__cause__) or _number(error)
    if number == errno.EFBIG:
        return _describe("The size of a file", "RLIMIT_FSIZE", "-f")
    if number in _DESCRIPTOR_ERRORS:
        return _descriptors()
    if number == errno.ENOMEM:
        return _join([_address_space(), _describe("A process's data", "RLIMIT_DATA", "-d")])
    if number == errno.EAGAIN:
        limits = list(_task_limits())
        causes = [limit.description for limit in limits if limit.is_near]
        if not isinstance(error, OSError) and is_address_space_short():  # a thread needs room for its stack
            causes.append(_address_space())
        # A container hides the user's other processes, so a limit can be reached without seeming near.
        return _join(causes or [limit.description for limit in limits])
    return ""


def suspected_limits() -> str:
    """For a process that died without a word: sentences that name the limits which are near, or an empty string."""
    near = [limit.description for limit in _task_limits() if limit.is_near]
    if is_address_space_short():
        near.append(_address_space())
    if soft_limit("RLIMIT_NOFILE") < _FEW_DESCRIPTORS:
        near.append(_descriptors())
    return f" A limit may be the cause. {_join(near)}" if near else ""


def _number(error: BaseException | None) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    if isinstance(error, MemoryError):
        return errno.ENOMEM
    if isinstance(error, RuntimeError | ImportError) and error.args and isinstance(error.args[0], str):
        for words, number in _NUMBERS_BY_WORDS.items():
            if words in error.args[0]:
                return number
    return None


def _address_space() -> str:
    return _describe("A process's address space", "RLIMIT_AS", "-v")


def _descriptors() -> str:
    return _describe("The number of open files", "RLIMIT_NOFILE", "-n", unit="")


def _describe(subject: str, name: str, flag: str, unit: str = " bytes") -> str:
    value = soft_limit(name)
    if value == UNLIMITED:
        return ""
    return f"{subject} is limited to {value:,}{unit} ({name}): raise it with `ulimit {flag}`."


def _task_limits() -> Iterator[_TaskLimit]:
    if description := _describe("The number of the user's processes and threads", "RLIMIT_NPROC", "-u", unit=""):
        yield _TaskLimit(description, _users_tasks() + _FEW_TASKS > soft_limit("RLIMIT_NPROC"))
    for folder in cgroups.folders("pids"):
        try:
            most = int((folder / "pids.max").read_text())
            used = int((folder / "pids.current").read_text())
        except (OSError, ValueError):  # no such file, or "max"
            continue
        description = (
            f"The number of the cgroup's processes and threads is limited to {most:,} ({folder / 'pids.max'}): "
            "raise it where the job is started, as with Docker's `--pids-limit` or systemd's `TasksMax`."
        )
        yield _TaskLimit(description, used + _FEW_TASKS > most)


def _users_tasks() -> int:
    count = 0
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            for pid in psutil.pids():
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if process.uids().real == os.getuid():
                        count += process.num_threads()
    return count


def _join(sentences: list[str]) -> str:
    return " ".join(filter(None, sentences))
