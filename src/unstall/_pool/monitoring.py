"""How a pool sees what its workers are doing: their boards, and their stacks."""

import ctypes
import itertools
import re
import sys
import traceback

from unstall._transport.arena import Arena
from unstall._transport.messages import WorkerConfig
from unstall._transport.status import WorkerStatus
from unstall._util import package
from unstall._util.user_calls import is_declared

_FRAME = re.compile(r'^  File "(?P<file>.*)", line \S+ in (?P<function>.*)$', re.MULTILINE)
_MOST_THREADS = 3


class WorkerStatuses:
    """The trainer's side of one pool's boards. Workers find theirs through `config`."""

    def __init__(self, arena: Arena, config: WorkerConfig) -> None:
        self._slot = arena.take(WorkerStatus.bytes_for(config), reusable=False)
        ctypes.memset(self._slot.address, 0, WorkerStatus.bytes_for(config))
        self.config = config._replace(status=self._slot.block)

    def of(self, worker: int) -> WorkerStatus:
        return WorkerStatus.at(self._slot.address, self.config, worker, self._slot)

    def abandon(self) -> None:
        """For a pool that stops before all its workers are gone: one that starts late still clears its board."""
        self._slot.abandon()


def own_stacks() -> str:
    """The stacks of this process, as faulthandler prints them."""
    return "\n\n".join(
        "\n".join(
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}'
            for frame, line in traceback.walk_stack(innermost)
        )
        for innermost in sys._current_frames().values()
    )


def users_frames(dump: str) -> str:
    """Of the threads that are in code which the loader called, the frames above that call, most recent last."""
    stacks: dict[str, None] = {}
    for thread in dump.split("\n\n"):
        frames = list(_FRAME.finditer(thread))
        ours = [frame for frame in frames if _is_ours(frame)]
        if ours and not any(is_declared(frame["file"], frame["function"]) for frame in ours):
            continue  # the thread waits for work
        above = [frame.group() for frame in itertools.takewhile(lambda frame: not _is_ours(frame), frames)]
        if above:
            stacks["\n".join(reversed(above))] = None
    return "\n\n".join(list(stacks)[:_MOST_THREADS])


def _is_ours(frame: re.Match[str]) -> bool:
    return frame["file"].startswith(package.FOLDER)
