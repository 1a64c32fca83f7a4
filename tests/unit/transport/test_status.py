"""What a worker writes to its status is what the main process reads there."""

import gc
import weakref

import pytest

from unstall._transport.arena import Arena
from unstall._transport.messages import WorkerConfig
from unstall._transport.status import BATCH, COLLATING, IDLE, POSITION, TASK, TaskPosition, WorkerStatus

NOTHING = ([], [])


def make_config(threads=1, workers=1):
    unused = dict.fromkeys(set(WorkerConfig._fields) - set(WorkerConfig._field_defaults))
    return WorkerConfig(**unused)._replace(threads=threads, max_workers=workers)


def show(thread_status, task, batch, position):
    thread_status[TASK] = task
    thread_status[BATCH] = batch
    thread_status[POSITION] = position


class SharedStatuses:
    """Both ends of the statuses of three workers, in one process."""

    def __init__(self, arena, threads):
        config = make_config(threads, workers=3)
        self.slot = arena.take(WorkerStatus.bytes_for(config), reusable=False)
        self.config = config._replace(status=self.slot.block)
        self.memfd = arena.store.memfd

    def in_worker(self, worker):
        return WorkerStatus.open(self.config, worker, self.memfd)

    def read(self, worker):
        return WorkerStatus.at(self.slot.address, self.config, worker, self.slot).activity()


@pytest.fixture
def arena(system):
    arena = Arena()
    yield arena
    arena.close()


def test_the_main_process_sees_a_workers_tasks_and_its_sample(arena):
    statuses = SharedStatuses(arena, threads=1)
    worker = statuses.in_worker(1)
    worker.cells[0][0] = 11
    worker.cells[1][0] = 12
    show(worker.thread_statuses[0], task=11, batch=2, position=5)
    assert statuses.read(1) == ([11, 12], [TaskPosition(11, 2, 5)])


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_a_worker_that_fills_its_status_leaves_its_neighbours_empty(arena, threads):
    statuses = SharedStatuses(arena, threads)
    worker = statuses.in_worker(1)
    for task, cell in enumerate(worker.cells, 1):
        cell[0] = task
    for task, thread_status in enumerate(worker.thread_statuses, 101):
        show(thread_status, task, batch=1, position=2)
    tasks, positions = statuses.read(1)
    assert tasks == list(range(1, 2 * threads + 1))
    assert positions == [(task, 1, 2) for task in range(101, 102 + threads)]
    assert [statuses.read(0), statuses.read(2)] == [NOTHING, NOTHING]


def test_a_replacement_worker_clears_only_its_own_status(arena):
    statuses = SharedStatuses(arena, threads=1)
    statuses.in_worker(0).cells[0][0] = 4
    statuses.in_worker(1).cells[0][0] = 5
    statuses.in_worker(1)
    assert [statuses.read(0), statuses.read(1)] == [([4], []), NOTHING]


def test_only_busy_threads_have_a_position():
    status = WorkerStatus.open(make_config(threads=2), 0, None)
    main, finished, _never_used = status.thread_statuses
    show(main, task=3, batch=0, position=COLLATING)
    show(finished, task=3, batch=0, position=IDLE)
    assert status.activity() == ([], [(3, 0, COLLATING)])


def test_without_a_block_each_status_is_private():
    config = make_config()
    first = WorkerStatus.open(config, 0, None)
    second = WorkerStatus.open(config, 0, None)
    first.cells[0][0] = 9
    assert [first.activity(), second.activity()] == [([9], []), NOTHING]


@pytest.mark.parametrize(("threads", "row_bytes"), [(1, 128), (2, 128), (3, 256), (8, 384)])
def test_each_worker_has_whole_cache_lines(threads, row_bytes):
    assert WorkerStatus.bytes_for(make_config(threads, workers=5)) == 5 * row_bytes + 8  # and the stop time


def test_a_thread_status_keeps_the_memory_mapped(arena):
    statuses = SharedStatuses(arena, threads=1)
    thread_status = WorkerStatus.at(statuses.slot.address, statuses.config, 0, statuses.slot).thread_statuses[0]
    slot = weakref.ref(statuses.slot)
    del statuses
    gc.collect()
    assert slot() is not None
    del thread_status
    assert slot() is None
