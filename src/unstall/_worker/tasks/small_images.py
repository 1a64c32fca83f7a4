"""Has the samples of a batch, or of a part of one, made at once if they are small images."""

from time import perf_counter
from typing import Any

import numpy as np
import torch

from unstall._transport.messages import BatchSpec
from unstall._transport.status import COLLATING, POSITION
from unstall._worker.fused.small.draws import Draws, SeededDraws, StreamDraws
from unstall._worker.tasks.context import TaskContext
from unstall._worker.worker_context import WorkerContext


def load_small_images(
    worker: WorkerContext, context: TaskContext, spec: BatchSpec, batch: int, allocate: Any
) -> tuple[torch.Tensor, list[Any]] | None:
    """Return the stacked images and the labels, or None if the samples must be loaded one by one.

    `batch` is the batch's position in the task. `allocate` gives the memory for the images.
    """
    if worker.small_images is None or context.poisoned:
        return None

    def load_sample(position: int) -> Any:
        return worker.fetcher_for(context).load_sample(spec, batch, position, spec.keys[position], None)

    start = perf_counter()
    loaded = worker.small_images.load(spec.keys, _draws_for(worker, context, spec), allocate, load_sample)
    worker.thread_status[POSITION] = COLLATING
    if loaded is not None:
        context.first_sample = None  # those that were loaded to compare with say nothing of a first sample's cost
    context.loading_seconds += perf_counter() - start
    return loaded


def _draws_for(worker: WorkerContext, context: TaskContext, spec: BatchSpec) -> Draws:
    seeder = worker.seeder
    if seeder is None:
        return StreamDraws()

    def seeds() -> Any:
        assert context.header is not None
        if context.header.pass_info.by_index:
            return seeder.torch_seeds("sample", np.array(spec.keys))
        return seeder.torch_seeds("sample", spec.offset + np.arange(len(spec.keys)))

    return SeededDraws(seeds)
