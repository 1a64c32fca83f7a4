"""How a pool sees what its workers are doing: their statuses in shared memory, and their stacks."""

import ctypes
import itertools
import re
from types import FrameType

from unstall._transport.arena import Arena
from unstall._transport.messages import WorkerConfig
from unstall._transport.status import WorkerStatus, stop_time_at
from unstall._util import package
from unstall._util.live_frames import current_stacks
from unstall._util.user_calls import is_declared

_FRAME = re.compile(r'^  File "(?P<file>.*)", line \S+ in (?P<function>.*)$', re.MULTILINE)
_MAX_STACKS_SHOWN = 3


class WorkerStatuses:
    """The shared memory in which one pool's workers show what they are doing, as the main process sees it.

    The pool owns it. The workers must be given `config`, a copy of their config that says where this memory is.
    """

    def __init__(self, arena: Arena, config: WorkerConfig) -> None:
        size = WorkerStatus.bytes_for(config)
        self._slot = arena.take(size, reusable=False)
        ctypes.memset(self._slot.address, 0, size)
        self.config = config._replace(status=self._slot.block)
        self.stop_time = stop_time_at(self._slot.address, config, self._slot)

    def of(self, worker: int) -> WorkerStatus:
        """A view of one worker's status, which keeps the memory alive."""
        return WorkerStatus.at(self._slot.address, self.config, worker, self._slot)

    def abandon(self) -> None:
        """Keep the memory from ever being used again.

        This is for a pool that stops before all its workers are gone: one that starts late still clears its status.
        """
        self._slot.abandon()


def dump_stacks() -> str:
    """The stacks of this process's other threads, as faulthandler prints them."""
    return "\n\n".join(map(_format_stack, current_stacks().values()))


def _format_stack(stack: list[FrameType]) -> str:
    return "\n".join(
        f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}' for frame in stack
    )


def user_stacks(dump: str) -> str:
    """Cut a dump of a worker's stacks down to the code that the loader called, with the most recent call last.

    Threads that wait for work are left out, and threads with the same stack are shown once.
    """
    stacks: list[str] = []
    for thread in dump.split("\n\n"):
        frames = list(_FRAME.finditer(thread))  # the most recent call comes first
        if _is_waiting_for_work(frames):
            continue
        called = [frame.group() for frame in itertools.takewhile(lambda frame: not _is_ours(frame), frames)]
        stack = "\n".join(reversed(called))
        if stack and stack not in stacks:
            stacks.append(stack)
    return "\n\n".join(stacks[:_MAX_STACKS_SHOWN])


def _is_waiting_for_work(frames: list[re.Match[str]]) -> bool:
    """Whether a thread runs unstall's code, but none of the functions that call the user's."""
    our_frames = [frame for frame in frames if _is_ours(frame)]
    if not our_frames:
        return False
    return not any(is_declared(frame["file"], frame["function"]) for frame in our_frames)


def _is_ours(frame: re.Match[str]) -> bool:
    return frame["file"].startswith(package.FOLDER)
