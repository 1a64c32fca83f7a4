"""A worker's main loop: it sets the worker up, then answers tasks until the main process stops or retires it."""

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from unstall._system.causes import limit_behind
from unstall._transport.failure import Failure
from unstall._transport.messages import SEED_FROM_TASK, ReadStream, Started, UserObjects, WorkerConfig
from unstall._transport.status import WorkerStatus
from unstall._transport.wire import decode_task, encode_reply, is_retire
from unstall._worker.fetching.shared_handles import warning_for_threads
from unstall._worker.handles import InheritedHandles
from unstall._worker.heap import limit_thread_heaps
from unstall._worker.runner import Runner
from unstall._worker.tasks.context import TaskContext
from unstall._worker.threaded import ThreadedWorker
from unstall._worker.worker_context import WorkerContext


class PoolLink(Protocol):
    """A worker's end of the connection to its pool. Each kind of pool makes one, which lasts as long as the worker.

    `cell` is a word of the worker's status. A link may write a task's id there in the same step that takes the task,
    so that the main process knows which task was lost if the worker dies.
    """

    def receive(self, cell: memoryview) -> bytes | None:
        """Wait for a task, and return it encoded. None tells the worker to stop."""

    def receive_urgent(self, cell: memoryview) -> bytes | None:
        """Return an urgent task if one is waiting, or else None. It never waits."""

    def send(self, payload: bytes) -> None:
        """Send an encoded reply. It may be called while another thread waits in `receive`."""


@contextlib.contextmanager
def reporting_limits(worker_id: int, send: Callable[[bytes], object]) -> Iterator[None]:
    """If a resource limit causes an error, tell the main process and exit. A new worker would fare no better.

    Any other error passes through. It can also decorate a function.
    """
    try:
        yield
    except Exception as error:
        if not limit_behind(error):
            raise
        with contextlib.suppress(ConnectionError):
            send(encode_failure(error, "starting, or exchanging a message with the main process", worker_id))
        raise SystemExit(1) from None


def encode_failure(error: Exception, doing: str, worker_id: int) -> bytes:
    """Encode the reply of a worker that cannot work. The main process raises the error whenever the reply arrives."""
    failure = Failure.capture(error, doing, worker_id)
    return encode_reply(Started(worker_id, os.getpid(), failure))


def serve(
    load_user_objects: Callable[[], UserObjects],
    config: WorkerConfig,
    worker_id: int,
    memfd: int | None,
    status: WorkerStatus,
    link: PoolLink,
    forked: bool = False,
) -> None:
    """Act as a worker until `link` says to stop. Call it within `reporting_limits`.

    The first reply is a `Started`, which holds the error if the worker could not be set up. `forked` says that the
    dataset is inherited from the main process, with whatever files it has open.
    """
    cell, urgent_cell, *_ = status.cells
    has_threads = config.threads > 1
    limit_thread_heaps()

    @reporting_limits(worker_id, link.send)  # or the error would be taken for a sample's
    def run_urgent_tasks(paused: TaskContext) -> None:
        if has_threads:  # the receiver thread takes all the tasks
            return
        while payload := link.receive_urgent(urgent_cell):
            link.send(encode_reply(runner.run_between_samples(decode_task(payload), paused)))

    doing = "unpickling the dataset"
    threaded_worker = None
    first_task = None
    try:
        handles = InheritedHandles(config, forked)
        user_objects = load_user_objects()
        gc.freeze()  # a collection would write to every object, and so copy the pages that workers share
        if config.base_seed == SEED_FROM_TASK:
            payload = link.receive(cell)
            if payload is None:
                return
            first_task = decode_task(payload)
            assert isinstance(first_task, ReadStream)
            config = config._replace(base_seed=first_task.base_seed, pipe_seed=first_task.pipe_seed)
        doing = "starting, or running worker_init_fn"
        worker = WorkerContext(user_objects, config, worker_id, memfd, status.thread_statuses[0])
        runner = Runner(worker, run_urgent_tasks)
        warning = handles.unshare_held(worker.fingerprint)
        if has_threads:
            warning = warning or warning_for_threads(worker.fingerprint)
            threaded_worker = ThreadedWorker(worker, runner, status)
    except Exception as error:
        link.send(encode_failure(error, doing, worker_id))
        _discard_tasks(link, cell)
        return
    queued = worker.queued_counter.read() / 1e9
    link.send(encode_reply(Started(worker_id, os.getpid(), None, warning, ready_at=time.time(), queued=queued)))

    if threaded_worker is not None:
        receive = reporting_limits(worker_id, link.send)(link.receive)  # another thread calls it
        threaded_worker.serve(receive, link.send)
        return
    if first_task is not None:
        link.send(encode_reply(runner.run(first_task)))
    while (payload := link.receive(cell)) is not None and not is_retire(payload):
        link.send(encode_reply(runner.run(decode_task(payload))))


def _discard_tasks(link: PoolLink, cell: memoryview) -> None:
    """Answer nothing until the main process stops the worker."""
    while link.receive(cell) is not None:
        pass
