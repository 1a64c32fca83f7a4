"""One worker's passes over an iterable dataset."""

from typing import Any

from unstall import _torch
from unstall._transport.messages import ReadStream, UserObjects, WorkerConfig, WorkerState
from unstall._worker.fetching import fetch
from unstall._worker.profiler import Profiler
from unstall._worker.saved_state import GeneratorSaver, resume_stream, save_stream


class StreamReader:
    """Reads batches from a worker's copy of an iterable dataset, and starts it again for each new pass.

    The worker's context owns it, and it lasts as long as the worker.
    """

    def __init__(
        self,
        user_objects: UserObjects,
        config: WorkerConfig,
        generator_saver: GeneratorSaver,
        resumed: WorkerState | None,
        profiler: Profiler,
    ) -> None:
        """`resumed` is the state that the first pass is to go on from."""
        self._user_objects = user_objects
        self._config = config
        self._generator_saver = generator_saver
        self._profiler = profiler
        self._resumed = resumed
        self._batches: fetch.StreamBatches | None = None
        self._pass_number: int | None = None
        self._unsent_generators: str | None = None  # their states at the start of the pass, until those are sent

    def next_batch(self, task: ReadStream) -> Any:
        """Return the next batch of the task's pass. It raises StopIteration at the end of the pass."""
        if task.pass_number != self._pass_number:
            self._begin_pass(task)
        if self._batches is None:  # beginning this pass raised an error
            raise StopIteration
        return next(self._batches)

    def worker_state(self) -> WorkerState:
        """Return the state to send with a batch. It leaves the generators out where the last one sent still holds."""
        generators = self._unsent_generators
        self._unsent_generators = None
        is_exhausted = self._batches is None or self._batches.exhausted
        if is_exhausted and self._config.keeps_state:  # the next pass goes on from these
            generators = self._generator_saver.generators()
        return save_stream(self._user_objects.dataset, is_exhausted, generators)

    def _begin_pass(self, task: ReadStream) -> None:
        dataset = self._user_objects.dataset
        config = self._config
        if self._pass_number is not None:  # for the first pass, it was seeded as the worker started
            _torch.seed_pipe(dataset, task.pipe_seed)
        resumed = self._resumed
        self._resumed = None
        self._pass_number = task.pass_number
        self._batches = None
        self._unsent_generators = self._generator_saver.generators()
        collate_fn = self._profiler.begin_stream(self._user_objects.collate_fn, config.batched)
        items = resume_stream(dataset, resumed)
        self._batches = fetch.StreamBatches(items, collate_fn, config.batch_size, config.drop_last)
