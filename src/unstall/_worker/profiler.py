"""Notes where a worker's time goes, for the report."""

from typing import Any


class Profiler:
    """Made in each worker once the dataset is there, before ``worker_init_fn`` runs."""

    def __init__(self, worker_id: int) -> None:
        self._worker_id = worker_id

    def begin(self) -> None:
        """A task begins. A collation may run between two samples of another task, so calls can nest."""

    def end(self) -> Any:
        """The task has ended. The result is pickled, and goes to `Events.worked`."""
        return None
