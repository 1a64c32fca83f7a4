"""Says which resource limit lies behind an error, or behind a process's death.

A "task" here is the kernel's: a process or a thread.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from unstall._system import cgroups
from unstall._system.limits import UNLIMITED, is_address_space_short, soft_limit

# Some errors come without an errno, and are known by the words in their message.
_ERRNO_BY_WORDS = {
    "can't start new thread": errno.EAGAIN,  # from Python
    "can't allocate memory": errno.ENOMEM,  # from torch
    "std::bad_alloc": errno.ENOMEM,
    "failed to map segment": errno.ENOMEM,  # from an import
}
# Linux limits the descriptors that are on their way through sockets as it does the open ones.
_DESCRIPTOR_ERRORS = (errno.EMFILE, errno.ETOOMANYREFS)
# A limit on open files that is lower than this is suspected when a process dies.
_LOW_DESCRIPTOR_LIMIT = 64
# A limit on tasks counts as near within this margin. A process that has died no longer counts towards the limit, and
# nor do its threads: up to two pools with one thread for each core.
_TASK_MARGIN = 8 + 2 * (os.cpu_count() or 1)


class _TaskLimit(NamedTuple):
    """A limit on processes and threads together."""

    description: str
    is_near: bool


def limit_behind(error: BaseException) -> str:
    """Sentences that name the limits which can have caused this error, or an empty string if there are none."""
    number = _errno_of(error.__cause__) or _errno_of(error)
    if number == errno.EFBIG:
        return _describe_limit("The size of a file", "RLIMIT_FSIZE", ulimit_flag="-f")
    if number in _DESCRIPTOR_ERRORS:
        return _describe_descriptor_limit()
    if number == errno.ENOMEM:
        address_space = _describe_address_space_limit()
        data = _describe_limit("A process's data", "RLIMIT_DATA", ulimit_flag="-d")
        return _join([address_space, data])
    if number == errno.EAGAIN:
        return _limit_behind_failed_start(error)
    return ""


def suspected_limits() -> str:
    """Sentences that name the limits which are near, for a process that died without reporting an error.

    The result begins with a space, so that it can be added to a message. It is empty if no limit is near.
    """
    near = [limit.description for limit in _task_limits() if limit.is_near]
    if is_address_space_short():
        near.append(_describe_address_space_limit())
    if soft_limit("RLIMIT_NOFILE") < _LOW_DESCRIPTOR_LIMIT:
        near.append(_describe_descriptor_limit())
    if not near:
        return ""
    return f" A limit may be the cause. {_join(near)}"


def _limit_behind_failed_start(error: BaseException) -> str:
    """Name the limits that can have kept a process or a thread from starting."""
    task_limits = list(_task_limits())
    causes = [limit.description for limit in task_limits if limit.is_near]
    is_from_thread = not isinstance(error, OSError)
    if is_from_thread and is_address_space_short():  # a thread needs room for its stack
        causes.append(_describe_address_space_limit())
    if not causes:
        # A container hides the user's other processes, so a limit can be reached without seeming near.
        causes = [limit.description for limit in task_limits]
    return _join(causes)


def _errno_of(error: BaseException | None) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    if isinstance(error, MemoryError):
        return errno.ENOMEM
    if isinstance(error, RuntimeError | ImportError) and error.args and isinstance(error.args[0], str):
        for words, number in _ERRNO_BY_WORDS.items():
            if words in error.args[0]:
                return number
    return None


def _describe_address_space_limit() -> str:
    return _describe_limit("A process's address space", "RLIMIT_AS", ulimit_flag="-v")


def _describe_descriptor_limit() -> str:
    return _describe_limit("The number of open files", "RLIMIT_NOFILE", ulimit_flag="-n", unit="")


def _describe_limit(subject: str, name: str, *, ulimit_flag: str, unit: str = " bytes") -> str:
    """A sentence that gives a limit's value and says how to raise it, or an empty string if it is not set."""
    value = soft_limit(name)
    if value == UNLIMITED:
        return ""
    return f"{subject} is limited to {value:,}{unit} ({name}): raise it with `ulimit {ulimit_flag}`."


def _task_limits() -> Iterator[_TaskLimit]:
    """Yield the limits on tasks that are set: the user's, and then each cgroup's."""
    description = _describe_limit(
        "The number of the user's processes and threads", "RLIMIT_NPROC", ulimit_flag="-u", unit=""
    )
    if description:
        yield _TaskLimit(description, is_near=_count_users_tasks() + _TASK_MARGIN > soft_limit("RLIMIT_NPROC"))
    for folder in cgroups.folders("pids"):
        try:
            max_tasks = int((folder / "pids.max").read_text())
            tasks = int((folder / "pids.current").read_text())
        except (OSError, ValueError):  # no such file, or the limit is "max"
            continue
        description = (
            f"The number of the cgroup's processes and threads is limited to {max_tasks:,} ({folder / 'pids.max'}): "
            "raise it where the job is started, as with Docker's `--pids-limit` or systemd's `TasksMax`."
        )
        yield _TaskLimit(description, is_near=tasks + _TASK_MARGIN > max_tasks)


def _count_users_tasks() -> int:
    if sys.platform == "win32":
        return 0
    count = 0
    with contextlib.suppress(OSError):
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.uids().real == os.getuid():
                    count += process.num_threads()
    return count


def _join(sentences: list[str]) -> str:
    """Join the sentences that are not empty."""
    return " ".join(filter(None, sentences))
