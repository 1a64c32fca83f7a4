"""A few words of shared memory on which each worker shows what it is doing, for the day when it dies or hangs."""

import ctypes
from typing import Any, NamedTuple

from unstall._transport.memory import open_block
from unstall._transport.messages import WorkerConfig

# The places that are not a sample's position in its batch:
AT_ONCE, AT_ONCE_AGAIN, COLLATING, IDLE = -1, -2, -3, -4
# The words of a lane:
TASK, BATCH, POSITION = range(3)
_WORD = 8


class TaskPosition(NamedTuple):
    task: int
    batch: int  # its position in the task
    place: int


class Activity(NamedTuple):
    tasks: list[int]  # all that the worker has taken and may not have answered
    spots: list[TaskPosition]  # where its threads are


class WorkerStatus:
    """One worker's part: a cell for each task that it holds, and a lane for each of its threads."""

    def __init__(self, words: memoryview, threads: int) -> None:
        cells = _cells(threads)
        self._words = words
        self.cells = [words[cell : cell + 1] for cell in range(cells)]
        self.thread_statuses = [words[start : start + 3] for start in range(cells, _words(threads), 3)]

    @classmethod
    def open(cls, config: WorkerConfig, worker: int, memfd: int | None) -> "WorkerStatus":
        """In the worker. Without a block, the board is private."""
        if config.status is None:
            status = cls(memoryview(bytearray(_words(config.threads) * _WORD)).cast("q"), config.threads)
        else:
            mapping = open_block(config.status, memfd)
            status = cls.at(mapping.address, config, worker, mapping)
        status.clear()  # which also maps its page, so that a dying worker cannot fail to write there
        return status

    @classmethod
    def at(cls, address: int, config: WorkerConfig, worker: int, owner: Any) -> "WorkerStatus":
        size = _row_bytes(config.threads)
        memory: Any = (ctypes.c_char * size).from_address(address + worker * size)
        memory.owner = owner  # a thread may still write to its lane after all else is gone
        return cls(memoryview(memory).cast("B").cast("q"), config.threads)

    @staticmethod
    def bytes_for(config: WorkerConfig) -> int:
        return _row_bytes(config.threads) * config.most_workers

    def clear(self) -> None:
        self._words[:] = memoryview(bytes(self._words.nbytes)).cast("q")

    def activity(self) -> Activity:
        spots = [
            TaskPosition(*thread_status)
            for thread_status in self.thread_statuses
            if thread_status[TASK] and thread_status[POSITION] != IDLE
        ]
        return Activity([cell[0] for cell in self.cells if cell[0]], spots)


def _cells(threads: int) -> int:
    return 2 * threads


def _words(threads: int) -> int:
    return _cells(threads) + 3 * (threads + 1)


def _row_bytes(threads: int) -> int:
    return -(-_words(threads) * _WORD // 128) * 128  # workers write often, so they share no cache line
