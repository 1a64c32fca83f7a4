"""A worker's life, from its start to the trainer's goodbye."""

import gc
import os
from collections.abc import Callable

from unstall._errors import Failure
from unstall._messages import Brief, Job, Started
from unstall._wire import decode_task, encode_reply
from unstall._worker.runner import Runner


def serve(
    load_job: Callable[[], Job],
    brief: Brief,
    worker_id: int,
    memfd: int | None,
    receive: Callable[[], bytes | None],
    send: Callable[[bytes], object],
    receive_urgent: Callable[[], bytes | None] = lambda: None,
) -> None:
    """`receive` waits for a task, and returns None to stop the worker. `receive_urgent` never waits."""

    def give_way() -> None:
        while payload := receive_urgent():
            send(encode_reply(runner.run_between_samples(decode_task(payload))))

    doing = "unpickling the dataset"
    try:
        job = load_job()
        gc.freeze()  # a collection would write to every object, and so copy the pages that workers share
        doing = "starting, or running worker_init_fn"
        runner = Runner(job, brief, worker_id, memfd, give_way)
    except Exception as error:
        send(encode_reply(Started(worker_id, os.getpid(), Failure.capture(error, doing, worker_id))))
        while receive() is not None:
            pass
        return
    send(encode_reply(Started(worker_id, os.getpid(), None)))
    while (payload := receive()) is not None:
        send(encode_reply(runner.run(decode_task(payload))))
