"""One worker's passes over an iterable dataset."""

from typing import Any

from unstall import _torch
from unstall._transport.messages import Bookmark, Brief, Job, Pull
from unstall._worker.fetching import fetch
from unstall._worker.profiler import Profiler
from unstall._worker.saved_state import Bookmarker, mark_stream, resume_stream


class Puller:
    def __init__(
        self, job: Job, brief: Brief, bookmarker: Bookmarker, resumed: Bookmark | None, profiler: Profiler
    ) -> None:
        self._job, self._brief, self._bookmarker, self._profiler = job, brief, bookmarker, profiler
        self._resumed = resumed
        self._stream: fetch.StreamBatches | None = None
        self._lap: int | None = None
        self._generators: str | None = None  # for the next bookmark

    def pull(self, task: Pull) -> Any:
        """The next batch. Raises StopIteration at the end of the pass."""
        if task.lap != self._lap:
            job, brief = self._job, self._brief
            if self._lap is not None:
                _torch.seed_pipe(job.dataset, task.pipe_seed)
            resumed, self._resumed, self._lap, self._stream = self._resumed, None, task.lap, None
            self._generators = self._bookmarker.generators()
            collate_fn = self._profiler.begin_stream(job.collate_fn, brief.batched)
            items = resume_stream(job.dataset, resumed)
            self._stream = fetch.StreamBatches(items, collate_fn, brief.batch_size, brief.drop_last)
        if self._stream is None:
            raise StopIteration
        return next(self._stream)

    def bookmark(self) -> Bookmark:
        generators, self._generators = self._generators, None
        spent = self._stream is None or self._stream.spent
        if spent and self._brief.keeps_state:  # the next pass goes on from these
            generators = self._bookmarker.generators()
        return mark_stream(self._job.dataset, spent, generators)
