"""One worker's passes over an iterable dataset."""

from typing import Any

from unstall import _torch
from unstall._transport.messages import ReadStream, UserObjects, WorkerConfig, WorkerState
from unstall._worker.fetching import fetch
from unstall._worker.profiler import Profiler
from unstall._worker.saved_state import GeneratorSaver, resume_stream, save_stream


class StreamReader:
    def __init__(
        self,
        user_objects: UserObjects,
        config: WorkerConfig,
        generator_saver: GeneratorSaver,
        resumed: WorkerState | None,
        profiler: Profiler,
    ) -> None:
        self._user_objects, self._config, self._generator_saver, self._profiler = (
            user_objects,
            config,
            generator_saver,
            profiler,
        )
        self._resumed = resumed
        self._stream: fetch.StreamBatches | None = None
        self._pass_number: int | None = None
        self._generators: str | None = None  # for the next bookmark

    def pull(self, task: ReadStream) -> Any:
        """The next batch. Raises StopIteration at the end of the pass."""
        if task.pass_number != self._pass_number:
            user_objects, config = self._user_objects, self._config
            if self._pass_number is not None:
                _torch.seed_pipe(user_objects.dataset, task.pipe_seed)
            resumed, self._resumed, self._pass_number, self._stream = self._resumed, None, task.pass_number, None
            self._generators = self._generator_saver.generators()
            collate_fn = self._profiler.begin_stream(user_objects.collate_fn, config.batched)
            items = resume_stream(user_objects.dataset, resumed)
            self._stream = fetch.StreamBatches(items, collate_fn, config.batch_size, config.drop_last)
        if self._stream is None:
            raise StopIteration
        return next(self._stream)

    def worker_state(self) -> WorkerState:
        generators, self._generators = self._generators, None
        spent = self._stream is None or self._stream.spent
        if spent and self._config.keeps_state:  # the next pass goes on from these
            generators = self._generator_saver.generators()
        return save_stream(self._user_objects.dataset, spent, generators)
