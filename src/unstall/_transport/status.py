"""A few words of shared memory in which each worker shows what it is doing.

The main process reads them when a worker dies or hangs, to learn which tasks were lost and which sample to suspect.
Each worker has a row of 64-bit words:

    cells            one word each: the id of a task that the worker has taken, or 0
    thread statuses  three words each: TASK, BATCH and POSITION
    pid              one word: the worker's process id, or 0 until it can show its stacks

After the rows comes one more word, which the main process writes: when idle workers are to stop by themselves.
"""

import ctypes
from typing import Any, NamedTuple

from unstall._transport.memory import open_block, round_up
from unstall._transport.messages import WorkerConfig

# The indices of the words in a thread status. They are written for every sample, so they are plain items of a view.
TASK = 0  # the id of the task that the thread is working on
BATCH = 1  # the position of the batch in that task
POSITION = 2  # the position of the sample in that batch, or one of the values below

AT_ONCE = -1  # loading a whole batch with ``__getitems__``
AT_ONCE_AGAIN = -2  # doing so again, after its bad samples were left out or replaced
COLLATING = -3  # collating, or any other part of a task that belongs to no one sample
IDLE = -4

_WORD_BYTES = 8
_WORDS_PER_THREAD = 3
_ROW_ALIGNMENT = 128  # workers write often, so no two of them share a cache line


class TaskPosition(NamedTuple):
    """Where one thread of a worker was at the moment when its status was read."""

    task: int  # the task's id
    batch: int  # the position of the batch in the task
    sample: int  # the word at POSITION. A value past the batch's last sample means a replacement for a bad one


class Activity(NamedTuple):
    """What a worker was doing at the moment when its status was read."""

    tasks: list[int]  # the ids of the tasks that it has taken, and may not have answered
    positions: list[TaskPosition]  # where each of its busy threads is


class WorkerStatus:
    """A view of one worker's row. The worker holds one for its whole life; the main process makes one to read it.

    The first of `thread_statuses` is that of the worker's main thread, and the others are for its loading threads.
    """

    def __init__(self, words: memoryview, threads: int) -> None:
        cell_count = _cell_count(threads)
        self._words = words[: _word_count(threads)]
        self.cells = [words[index : index + 1] for index in range(cell_count)]
        starts = range(cell_count, _word_count(threads) - 1, _WORDS_PER_THREAD)
        self.thread_statuses = [words[start : start + _WORDS_PER_THREAD] for start in starts]

    @classmethod
    def open(cls, config: WorkerConfig, worker: int, memfd: int | None) -> "WorkerStatus":
        """Map and clear a worker's own row, as it starts. If `config` names no block, the row is private memory."""
        if config.status is None:
            private = bytearray(_word_count(config.threads) * _WORD_BYTES)
            status = cls(memoryview(private).cast("q"), config.threads)
        else:
            mapping = open_block(config.status, memfd)
            status = cls.at(mapping.address, config, worker, owner=mapping)
        status.clear()  # which also maps its page, so that a dying worker cannot fail to write there
        return status

    @classmethod
    def at(cls, address: int, config: WorkerConfig, worker: int, owner: Any) -> "WorkerStatus":
        """View a worker's row in the block that is mapped at `address`. `owner` is what keeps the block mapped."""
        size = _row_bytes(config.threads)
        memory: Any = (ctypes.c_char * size).from_address(address + worker * size)
        memory.owner = owner  # on the memory itself, since a thread may write to its status after all else is gone
        return cls(memoryview(memory).cast("B").cast("q"), config.threads)

    @staticmethod
    def bytes_for(config: WorkerConfig) -> int:
        """The size of a block with a row for every worker that there may come to be."""
        return _row_bytes(config.threads) * config.max_workers + _WORD_BYTES

    @property
    def pid(self) -> int:
        return self._words[-1]

    @pid.setter
    def pid(self, pid: int) -> None:
        self._words[-1] = pid

    def clear(self) -> None:
        """Set every word to 0, which shows no task."""
        self._words[:] = memoryview(bytes(self._words.nbytes)).cast("q")

    def activity(self) -> Activity:
        """Read what the worker is doing, or was doing when it died."""
        positions = [
            TaskPosition(*thread_status)
            for thread_status in self.thread_statuses
            if thread_status[TASK] and thread_status[POSITION] != IDLE
        ]
        tasks = [cell[0] for cell in self.cells if cell[0]]
        return Activity(tasks, positions)


def stop_time_at(address: int, config: WorkerConfig, owner: Any) -> ctypes.c_double:
    """View the workers' stop time in the block that is mapped at `address`. It is monotonic, and 0 means never."""
    stop_time: Any = ctypes.c_double.from_address(address + _row_bytes(config.threads) * config.max_workers)
    stop_time.owner = owner
    return stop_time  # type: ignore[no-any-return]


def _cell_count(threads: int) -> int:
    """How many tasks a worker can hold at once. With one thread, those are an ordinary task and an urgent one."""
    return 2 * threads


def _word_count(threads: int) -> int:
    return _cell_count(threads) + _WORDS_PER_THREAD * (threads + 1) + 1


def _row_bytes(threads: int) -> int:
    return round_up(_word_count(threads) * _WORD_BYTES, _ROW_ALIGNMENT)
