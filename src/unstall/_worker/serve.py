"""A worker's life, from its start to the trainer's goodbye."""

import gc
import os
from collections.abc import Callable
from typing import Protocol

from unstall._errors import Failure
from unstall._protocol.board import Board
from unstall._protocol.messages import Brief, Job, Started
from unstall._protocol.wire import decode_task, encode_reply
from unstall._worker.handles import Handles, caution_for_threads
from unstall._worker.runner import Runner
from unstall._worker.threaded import Threaded


class Link(Protocol):
    """A worker's side of its pool. A link may write a task's id to `cell` in the very act of taking the task."""

    def receive(self, cell: memoryview) -> bytes | None:
        """Wait for a task. None stops the worker."""

    def receive_urgent(self, cell: memoryview) -> bytes | None:
        """Never waits."""

    def send(self, payload: bytes) -> None:
        """May be called while another thread waits in `receive`."""


def serve(
    load_job: Callable[[], Job],
    brief: Brief,
    worker_id: int,
    memfd: int | None,
    board: Board,
    link: Link,
    forked: bool = False,
) -> None:
    """`forked` says that the dataset, with whatever it has open, is inherited from the trainer."""
    cell, urgent_cell, *_ = board.cells

    def give_way() -> None:
        while brief.threads == 1 and (payload := link.receive_urgent(urgent_cell)):
            link.send(encode_reply(runner.run_between_samples(decode_task(payload))))

    doing = "unpickling the dataset"
    try:
        handles = Handles(brief, forked)
        job = load_job()
        gc.freeze()  # a collection would write to every object, and so copy the pages that workers share
        doing = "starting, or running worker_init_fn"
        runner = Runner(job, brief, worker_id, memfd, board.lanes[0], give_way)
        caution = handles.settle(runner.survey) or (caution_for_threads(runner.survey) if brief.threads > 1 else None)
        threaded = Threaded(runner, job.dataset, board) if brief.threads > 1 else None
    except Exception as error:
        link.send(encode_reply(Started(worker_id, os.getpid(), Failure.capture(error, doing, worker_id))))
        while link.receive(cell) is not None:
            pass
        return
    link.send(encode_reply(Started(worker_id, os.getpid(), None, caution)))
    if threaded is not None:
        threaded.serve(link.receive, link.send)
        return
    while (payload := link.receive(cell)) is not None:
        link.send(encode_reply(runner.run(decode_task(payload))))
