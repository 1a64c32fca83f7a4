"""The `LoadSamples` task: a worker loads one part of a batch, and leaves the samples in shared memory."""

import math
from time import perf_counter
from typing import Any

from unstall._errors import UserCodeError, name_indices
from unstall._transport.encoding import Region
from unstall._transport.messages import BatchSpec, Cost, LoadSamples
from unstall._transport.status import AT_ONCE, COLLATING
from unstall._worker.collation.sample_writer import SampleWriter
from unstall._worker.collation.stacking import Stacker, as_rows
from unstall._worker.tasks.context import TaskContext
from unstall._worker.tasks.outcomes import Outcomes, failure_of
from unstall._worker.tasks.small_images import load_small_images
from unstall._worker.worker_context import WorkerContext

_ONLY_BATCH = 0  # the position of the batch in the task


def load_samples(
    worker: WorkerContext, context: TaskContext, task: LoadSamples, preloaded_batches: list[list[Any]] | None
) -> tuple[Outcomes, Cost]:
    """Return an outcome for each sample, and a cost that holds their sizes and the time taken to write them.

    A bad sample gives a failure, which is dealt with when the batch is collated. If the worker's threads have loaded
    the samples, they are the only item of `preloaded_batches`. It raises `NotCopyableError` if a copy of a sample
    would not do.
    """
    region = Region(worker.mappings.open(task.block), task.start, task.stop)
    writer = SampleWriter(region, task.rows, worker.fingerprint.objects, worker.copy_check)
    row_filler = worker.row_filler(writer.row_at) if worker.fills_rows else None
    fetcher = worker.fetcher_for(context, row_filler)
    spec = BatchSpec(0, task.offset, task.keys)
    preloaded = preloaded_batches[_ONLY_BATCH] if preloaded_batches else None
    fetcher.enter(_ONLY_BATCH, COLLATING, name_indices, task.keys)
    if worker.takes_batches:
        start = perf_counter()
        preloaded = fetcher.load_at_once(spec, _ONLY_BATCH, AT_ONCE, task.keys, preloaded)
        context.loading_seconds += perf_counter() - start
    small_images = load_small_images(worker, context, spec, _ONLY_BATCH, Stacker().allocate)
    if small_images is not None:
        preloaded = list(zip(*small_images, strict=True))

    outcomes: Outcomes = []
    largest_bytes = 0
    largest_outside_rows = 0
    quickest_write = math.inf  # the slower writes include page faults
    for position, key in enumerate(task.keys):
        context.outcome = task.id, position
        if row_filler is not None:
            row_filler.position = position
        start = perf_counter()
        try:
            sample = fetcher.load_sample(spec, _ONLY_BATCH, position, key, preloaded)
        except UserCodeError as caught:
            outcomes.append(failure_of(caught, worker.id))
            continue
        loaded = perf_counter()
        if context.first_sample is not None:
            context.first_sample.end()
        if worker.has_default_collation:
            outcomes.append(writer.pack_sample(as_rows(sample), position))
        else:
            outcomes.append(writer.pack_sample(sample, position))
        del sample  # its memory serves the next one
        context.loading_seconds += loaded - start
        quickest_write = min(quickest_write, perf_counter() - loaded)
        largest_bytes = max(largest_bytes, writer.encoded_bytes)
        largest_outside_rows = max(largest_outside_rows, writer.encoded_bytes - writer.bytes_in_rows)

    row_sizes: tuple[int, ...] = ()
    if worker.has_default_collation:
        row_sizes = tuple(writer.row_sizes)
    writing_seconds = 0.0
    if largest_bytes:  # or every sample failed
        writing_seconds = quickest_write * len(task.keys)
    return outcomes, Cost(
        samples=len(task.keys),
        encoding=writing_seconds,
        largest=largest_bytes,
        outside_rows=largest_outside_rows,
        row_sizes=row_sizes,
    )
