"""Takes one batch from its keys to its encoded form, for the two kinds of task that give batches by index."""

import contextlib
from time import perf_counter
from typing import Any

from unstall._errors import UserCodeError, name_indices
from unstall._transport.encoding import BatchWriter, EncodedBatch, Region
from unstall._transport.failure import Failure
from unstall._transport.messages import BatchSpec
from unstall._transport.status import COLLATING, POSITION
from unstall._worker.collation.stacking import BatchRows, Stacker
from unstall._worker.fetching import fetch
from unstall._worker.fetching.fast import FastFetcher
from unstall._worker.fetching.fetcher import Bad
from unstall._worker.tasks.context import TaskContext
from unstall._worker.tasks.outcomes import encode_batch, failure_of
from unstall._worker.tasks.small_images import load_small_images
from unstall._worker.worker_context import WorkerContext


class BatchMaker:
    """Loads, collates and encodes the batches of one task, into that task's region of shared memory.

    The function that runs the task owns it, and drops it on returning.
    """

    __slots__ = ("_context", "_fetcher", "_from_parts", "_region", "_worker", "writer")

    def __init__(self, worker: WorkerContext, context: TaskContext, region: Region, from_parts: bool = False) -> None:
        """`from_parts` says that the samples were loaded by `LoadSamples` tasks, and were read from shared memory."""
        self.writer = BatchWriter(region)
        self._worker = worker
        self._context = context
        self._region = region
        self._from_parts = from_parts
        self._fetcher = worker.fetcher_for(context)

    def make(self, spec: BatchSpec, batch: int, preloaded: list[Any] | None) -> EncodedBatch | Failure:
        """Make the batch at position `batch` in the task, and note its bad samples in the task's context.

        `preloaded` holds its samples, if threads or other workers have loaded them.
        """
        worker = self._worker
        bad: Bad = []
        try:
            self._fetcher.enter(batch, COLLATING, name_indices, spec.keys)
            collated = None
            if worker.fast_fetcher is not None and not preloaded:
                collated = self._fetch_fast(worker.fast_fetcher, spec.keys)
            if worker.small_images is not None and not preloaded:
                collated = self._make_small_images(spec, batch)
            if collated is None:
                samples, keys = self._load(spec, batch, preloaded, bad)
                worker.thread_status[POSITION] = COLLATING
                collated = self._collate(samples, keys, spec.number)
            return encode_batch(self.writer, collated, spec.keys)
        except UserCodeError as caught:
            return failure_of(caught, worker.id)
        finally:
            if bad:
                self._context.bad[batch] = [(key, failure_of(caught, worker.id)) for key, caught in bad]

    def _fetch_fast(self, fast_fetcher: FastFetcher, keys: Any) -> Any:
        """Return the collated batch, or None if the fast fetcher declines."""
        stacker = self._worker.stacker
        stacker.write_to(self._region)
        try:
            return fast_fetcher.fetch(keys, stacker.allocate)
        finally:
            stacker.write_to(None)

    def _make_small_images(self, spec: BatchSpec, batch: int) -> Any:
        """Return the collated batch, or None if the samples must be loaded one by one."""
        loaded = load_small_images(self._worker, self._context, spec, batch, Stacker(self._region).allocate)
        if loaded is None:
            return None
        images, labels = loaded
        return [images, self._collate(tuple(labels), spec.keys, spec.number)]

    def _load(self, spec: BatchSpec, batch: int, preloaded: list[Any] | None, bad: Bad) -> tuple[Any, Any]:
        """Return what ``collate_fn`` is to be given, and the keys of those samples."""
        worker = self._worker
        start = perf_counter()
        fetcher = self._fetcher
        row_filler = None
        if worker.fills_rows and worker.allows_plain_loop and preloaded is None:
            row_filler = worker.row_filler(BatchRows(self._region, len(spec.keys)).row_at)
            fetcher = worker.fetcher_for(self._context, row_filler)
        if worker.allows_plain_loop and preloaded is None and not self._must_act_between_samples():
            samples = fetch.load_samples_with_status(row_filler or worker.dataset, spec.keys, worker.thread_status)
            keys = spec.keys
        else:
            samples, keys = fetcher.load(spec, batch, preloaded, bad, singly=self._from_parts)
        self._context.loading_seconds += perf_counter() - start
        return samples, keys

    def _must_act_between_samples(self) -> bool:
        """Whether there are generators to seed, urgent tasks to pause for, or poisoned positions to avoid."""
        seeder = self._worker.seeder
        if seeder is None:
            return False
        return not seeder.idle or self._worker.has_slow_samples or bool(self._context.poisoned)

    def _collate(self, samples: Any, keys: Any, batch_number: int) -> Any:
        worker = self._worker
        is_default = worker.has_default_collation
        if worker.seeder is not None and not is_default:
            worker.seeder.seed("collate", batch_number, self._context.outcome)
        worker.stacker.write_to(self._region if is_default else None)
        start = perf_counter()
        try:
            # Samples that come from parts lie in their rows already, where the stacker finds them.
            if is_default and not self._from_parts and type(samples) is list:
                with contextlib.suppress(Exception):  # the default collation will say what is wrong
                    return worker.field_writer.write(samples, self._region)
            return fetch.collate(worker.collate_fn, samples, keys, worker.dataset)
        finally:
            self._context.collating_seconds += perf_counter() - start
            worker.stacker.write_to(None)
