"""A few words of shared memory on which each worker shows what it is doing, for the day when it dies or hangs."""

import ctypes
from typing import Any, NamedTuple

from unstall._transport.memory import open_block
from unstall._transport.messages import Brief

# The places that are not a sample's position in its batch:
AT_ONCE, AT_ONCE_AGAIN, COLLATING, IDLE = -1, -2, -3, -4
# The words of a lane:
TASK, BATCH, PLACE = range(3)
_WORD = 8


class Spot(NamedTuple):
    task: int
    batch: int  # its position in the task
    place: int


class Activity(NamedTuple):
    tasks: list[int]  # all that the worker has taken and may not have answered
    spots: list[Spot]  # where its threads are


class Board:
    """One worker's part: a cell for each task that it holds, and a lane for each of its threads."""

    def __init__(self, words: memoryview, threads: int) -> None:
        cells = _cells(threads)
        self._words = words
        self.cells = [words[cell : cell + 1] for cell in range(cells)]
        self.lanes = [words[start : start + 3] for start in range(cells, _words(threads), 3)]

    @classmethod
    def open(cls, brief: Brief, worker: int, memfd: int | None) -> "Board":
        """In the worker. Without a block, the board is private."""
        if brief.board is None:
            board = cls(memoryview(bytearray(_words(brief.threads) * _WORD)).cast("q"), brief.threads)
        else:
            mapping = open_block(brief.board, memfd)
            board = cls.at(mapping.address, brief, worker, mapping)
        board.clear()  # which also maps its page, so that a dying worker cannot fail to write there
        return board

    @classmethod
    def at(cls, address: int, brief: Brief, worker: int, owner: Any) -> "Board":
        size = _row_bytes(brief.threads)
        memory: Any = (ctypes.c_char * size).from_address(address + worker * size)
        memory.owner = owner  # a thread may still write to its lane after all else is gone
        return cls(memoryview(memory).cast("B").cast("q"), brief.threads)

    @staticmethod
    def bytes_for(brief: Brief) -> int:
        return _row_bytes(brief.threads) * brief.most_workers

    def clear(self) -> None:
        self._words[:] = memoryview(bytes(self._words.nbytes)).cast("q")

    def activity(self) -> Activity:
        spots = [Spot(*lane) for lane in self.lanes if lane[TASK] and lane[PLACE] != IDLE]
        return Activity([cell[0] for cell in self.cells if cell[0]], spots)


def _cells(threads: int) -> int:
    return 2 * threads


def _words(threads: int) -> int:
    return _cells(threads) + 3 * (threads + 1)


def _row_bytes(threads: int) -> int:
    return -(-_words(threads) * _WORD // 128) * 128  # workers write often, so they share no cache line
