"""Gives each task to the right worker, and has used workers replaced by clean ones where a pass needs those."""

from collections import Counter

from unstall._executor.worker_factory import WorkerFactory
from unstall._pool.supervisor import Supervisor
from unstall._rng.seeds import PassInfo
from unstall._transport.messages import Collate, LoadBatches, LoadTask, TaskHeader


class Router:
    """Knows what each worker of one supervisor has been used for. A dispatcher makes one for each set of workers."""

    def __init__(self, factory: WorkerFactory, supervisor: Supervisor) -> None:
        self.has_shared = False  # a task has gone to whichever worker was free
        self._factory = factory
        self._supervisor = supervisor
        self._used_for: dict[int, TaskHeader] = {}  # by worker, its latest task's header. A clean worker has none
        self._shared_header: TaskHeader | None = None  # the latest that `_used_for` has for every worker
        self._reported_pass: int | None = None

    def submit(self, task: LoadTask, in_order: bool) -> None:
        """Queue a task: for the worker whose turn it is, or else for the first that is free."""
        header = task.header
        assert header is not None
        if header.in_turn and isinstance(task, LoadBatches):  # a batch that was split before is finished as it began
            worker = self._worker_for(task, in_order)
            self._use(worker, header)
            self._shared_header = None
            self._supervisor.submit(task, worker)
            return

        self.has_shared = True
        is_collation = type(task) is Collate
        if header != self._shared_header and not is_collation:
            for worker in range(self._supervisor.workers):
                self._use(worker, header)
            self._shared_header = header
        self._supervisor.submit(task, urgent=is_collation)

    def _worker_for(self, task: LoadBatches, in_order: bool) -> int:
        workers = self._supervisor.workers
        turn = task.batches[0].number % workers
        if in_order:
            return turn
        # A slow worker must not gather all the work.
        queued = Counter(self._supervisor.queued_workers())
        return min(range(workers), key=lambda worker: (queued[worker], (worker - turn) % workers))

    def _use(self, worker: int, header: TaskHeader) -> None:
        earlier = self._used_for.get(worker)
        if earlier is not None and earlier.attempt != header.attempt and self._factory.forks_ahead:
            self._renew(worker, header.pass_info, may_share=not earlier.in_turn)
        self._used_for[worker] = header

    def note_growth(self) -> None:
        """Count the workers that have just been added as used, if they can take shared tasks."""
        if self._shared_header is not None:
            for worker in range(self._supervisor.workers):
                self._used_for.setdefault(worker, self._shared_header)

    # Clean workers

    def has_used_workers(self) -> bool:
        return bool(self._used_for)

    def workers_used_before(self, pass_number: int) -> list[int]:
        """Return the workers whose latest task was for an earlier pass than this."""
        return [worker for worker, header in self._used_for.items() if header.pass_info.number < pass_number]

    def renew_for(self, pass_info: PassInfo) -> None:
        """Have clean workers ready for a later pass. No task of an earlier pass may be left in a shared queue."""
        for worker in self.workers_used_before(pass_info.number):
            self._renew(worker, pass_info, may_share=False)
            del self._used_for[worker]
            self._shared_header = None

    def _renew(self, worker: int, pass_info: PassInfo, may_share: bool) -> None:
        self._supervisor.renew(worker, pass_info.worker_seed, may_share)
        if pass_info.number != self._reported_pass:
            self._reported_pass = pass_info.number
            reason = self._factory.why_needs_clean_workers
            self._factory.events.decide(
                "workers-started", f"{reason}, so clean workers are started ahead of each epoch"
            )
