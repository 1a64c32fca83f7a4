"""A worker's life, from its start to the trainer's goodbye."""

import gc
import pickle
from collections.abc import Callable

from unstall._errors import Failure
from unstall._messages import Brief, Job, Started
from unstall._transport.pickling import dumps
from unstall._worker.runner import Runner


def serve(
    load_job: Callable[[], Job],
    brief: Brief,
    worker_id: int,
    memfd: int | None,
    receive: Callable[[], bytes | None],
    send: Callable[[bytes], object],
) -> None:
    doing = "unpickling the dataset"
    try:
        job = load_job()
        gc.freeze()  # a collection would write to every object, and so copy the pages that workers share
        doing = "starting, or running worker_init_fn"
        runner = Runner(job, brief, worker_id, memfd)
    except Exception as error:
        send(dumps(Started(worker_id, Failure.capture(error, doing, worker_id))))
        while receive() is not None:
            pass
        return
    send(dumps(Started(worker_id, None)))
    while (payload := receive()) is not None:
        send(pickle.dumps(runner.run(pickle.loads(payload)), pickle.HIGHEST_PROTOCOL))
