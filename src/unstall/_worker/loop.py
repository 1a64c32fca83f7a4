"""A worker's life, from its start to the trainer's goodbye."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import Protocol

from unstall._system.causes import limit_behind
from unstall._transport.failure import Failure
from unstall._transport.messages import Started, UserObjects, WorkerConfig
from unstall._transport.status import WorkerStatus
from unstall._transport.wire import decode_task, encode_reply
from unstall._worker.handles import Handles, warning_for_threads
from unstall._worker.heap import limit_thread_heaps
from unstall._worker.runner import Runner
from unstall._worker.threaded import ThreadedWorker


class PoolLink(Protocol):
    """A worker's side of its pool. A link may write a task's id to `cell` in the very act of taking the task."""

    def receive(self, cell: memoryview) -> bytes | None:
        """Wait for a task. None stops the worker."""

    def receive_urgent(self, cell: memoryview) -> bytes | None:
        """Never waits."""

    def send(self, payload: bytes) -> None:
        """May be called while another thread waits in `receive`."""


@contextlib.contextmanager
def reporting_limits(worker_id: int, send: Callable[[bytes], object]) -> Iterator[None]:
    """If a resource limit stops the worker, it tells the trainer and exits. A replacement would fare no better."""
    try:
        yield
    except Exception as error:
        if not limit_behind(error):
            raise
        with contextlib.suppress(ConnectionError):
            send(encode_failure(error, "starting, or exchanging a message with the trainer", worker_id))
        raise SystemExit(1) from None


def encode_failure(error: Exception, doing: str, worker_id: int) -> bytes:
    """The reply of a worker that cannot work. The trainer raises the error whenever it arrives."""
    return encode_reply(Started(worker_id, os.getpid(), Failure.capture(error, doing, worker_id)))


def serve(
    load_user_objects: Callable[[], UserObjects],
    config: WorkerConfig,
    worker_id: int,
    memfd: int | None,
    status: WorkerStatus,
    link: PoolLink,
    forked: bool = False,
) -> None:
    """Call it within `reporting_limits`. `forked` says that the dataset is inherited, with whatever it has open."""
    cell, urgent_cell, *_ = status.cells
    limit_thread_heaps()

    @reporting_limits(worker_id, link.send)  # or the error would be taken for a sample's
    def give_way() -> None:
        while config.threads == 1 and (payload := link.receive_urgent(urgent_cell)):
            link.send(encode_reply(runner.run_between_samples(decode_task(payload))))

    doing = "unpickling the dataset"
    try:
        handles = Handles(config, forked)
        user_objects = load_user_objects()
        gc.freeze()  # a collection would write to every object, and so copy the pages that workers share
        doing = "starting, or running worker_init_fn"
        runner = Runner(user_objects, config, worker_id, memfd, status.thread_statuses[0], give_way)
        warning = handles.settle(runner.fingerprint) or (
            warning_for_threads(runner.fingerprint) if config.threads > 1 else None
        )
        threaded = ThreadedWorker(runner, user_objects.dataset, status) if config.threads > 1 else None
    except Exception as error:
        link.send(encode_failure(error, doing, worker_id))
        while link.receive(cell) is not None:
            pass
        return
    link.send(encode_reply(Started(worker_id, os.getpid(), None, warning)))
    if threaded is not None:
        receive = reporting_limits(worker_id, link.send)(link.receive)  # another thread calls it
        threaded.serve(receive, link.send)
        return
    while (payload := link.receive(cell)) is not None:
        link.send(encode_reply(runner.run(decode_task(payload))))
