"""How a pool sees what its workers are doing: their boards, and their stacks."""

import ctypes
import re
import sys
import traceback

from unstall._transport.arena import Arena
from unstall._transport.messages import WorkerConfig
from unstall._transport.status import WorkerStatus
from unstall._util import package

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
        frames = re.findall(r'^  File ".*$', thread, re.MULTILINE)
        ours = next((place for place, frame in enumerate(frames) if package.FOLDER in frame), len(frames))
        is_idle = ours < len(frames) and not re.search(
            r"fetch\.py|saved_state\.py|_datasets|initialise\.py", frames[ours]
        )
        if frames[:ours] and not is_idle:
            stacks["\n".join(reversed(frames[:ours]))] = None
    return "\n\n".join(list(stacks)[:_MOST_THREADS])
