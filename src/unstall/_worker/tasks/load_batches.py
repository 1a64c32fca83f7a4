"""The `LoadBatches` task: one worker loads and collates whole batches."""

from typing import Any

from unstall._transport.encoding import Region
from unstall._transport.messages import Cost, LoadBatches
from unstall._worker.tasks.batch_maker import BatchMaker
from unstall._worker.tasks.context import TaskContext
from unstall._worker.tasks.outcomes import Outcomes
from unstall._worker.worker_context import WorkerContext


def load_batches(
    worker: WorkerContext, context: TaskContext, task: LoadBatches, preloaded: list[list[Any]] | None
) -> tuple[Outcomes, Cost]:
    """Return an outcome for each batch, and a cost that holds the number of samples and the largest batch's size.

    `preloaded` holds the samples of each batch, if the worker's threads have loaded them.
    """
    region = Region(worker.mappings.open(task.block), 0, task.block.size)
    maker = BatchMaker(worker, context, region)
    outcomes: Outcomes = []
    largest_bytes = 0
    sample_count = 0
    header = task.header
    keeper = worker.copy_state if header is None or header.in_turn else None
    for batch, spec in enumerate(task.batches):
        context.outcome = task.id, batch
        samples = preloaded[batch] if preloaded else None
        if keeper is not None:
            keeper.before_batch(None if header is None else header.pass_info.number)
        outcomes.append(maker.make(spec, batch, samples))
        copy_state = None if keeper is None else keeper.after_batch()
        if copy_state is not None:
            context.copy_states = (context.copy_states or {}) | {batch: copy_state}
        largest_bytes = max(largest_bytes, maker.writer.encoded_bytes)
        if worker.config.batched:
            sample_count += len(spec.keys)
        else:
            sample_count += 1
    return outcomes, Cost(sample_count, largest=largest_bytes)
