"""The `ReadStream` task: a worker takes the next batch from its own copy of an iterable dataset."""

from time import perf_counter

from unstall._errors import UserCodeError
from unstall._transport.encoding import BatchWriter, Region
from unstall._transport.failure import Failure
from unstall._transport.messages import Cost, ReadStream
from unstall._worker.tasks.context import TaskContext
from unstall._worker.tasks.outcomes import Outcomes, encode_batch, failure_of
from unstall._worker.worker_context import WorkerContext


def read_stream(worker: WorkerContext, context: TaskContext, task: ReadStream) -> tuple[Outcomes, Cost]:
    """Return one outcome, or none at the end of the pass, and a cost that holds the batch's size."""
    assert worker.stream_reader is not None
    writer = BatchWriter(Region(worker.mappings.open(task.block), 0, task.block.size))
    outcomes: Outcomes = []
    start = perf_counter()
    try:
        outcomes.append(encode_batch(writer, worker.stream_reader.next_batch(task), keys=None))
    except StopIteration:
        pass
    except UserCodeError as caught:
        outcomes.append(failure_of(caught, worker.id))
    except Exception as error:
        outcomes.append(Failure.capture(error, "reading the iterable dataset", worker.id))
    bad_items = worker.stream_reader.take_bad_items()
    if bad_items:
        context.bad[0] = [(position, failure_of(caught, worker.id)) for position, caught in bad_items]
    context.loading_seconds = perf_counter() - start
    return outcomes, Cost(largest=writer.encoded_bytes)
