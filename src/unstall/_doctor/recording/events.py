"""The one place to which a loader reports what it did and decided. Times are from ``perf_counter``.

A step pays for one append. The events are summed into a `Stats` some hundreds at a time.
"""

import logging
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from unstall._doctor.recording import probes
from unstall._doctor.recording.audit.data_audit import DataAudit
from unstall._doctor.recording.frames import user_locations
from unstall._doctor.recording.records import Decision, DecisionKind, Trace
from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED, ENDED, STARTED, Call
from unstall._transport.messages import Cost

_LOG = logging.getLogger("unstall")
_MAX_PENDING = 256  # events of one sort: enough for the summing to run warm, and too few for a step to notice
_new_tuple: Any = tuple.__new__  # a named tuple's own constructor is a Python function, and three times slower


def _no_loader() -> None:
    """Stands for the weak reference to the loader, until there is one."""


class Events:
    """Collects the events of one loader, and sums them into its `Stats`.

    The state behind an ``unstall.DataLoader`` or ``unstall.prefetch`` owns one, and ``unstall doctor`` keeps one for
    each of torch's loaders. It lives as long as the loader or one of its iterators, and refers to the loader weakly.

    `started`, `delivered` and `ended` repeat each other, since a shared method would cost every step another call.
    Their `asked` and `returned` are the times at which the training loop's call began and ended.
    """

    # Set by ``unstall doctor``. It is called at each loader's first ``iter()``, and may replace the stats and set the
    # callbacks.
    observer: ClassVar[Callable[["Events", Any], None] | None] = None

    def __init__(self, is_ours: bool = True) -> None:
        """`is_ours` is False for one of torch's loaders."""
        self.wants_indices = False  # whether to call `note_indices` for the next batch
        self.sampler_seconds = 0.0  # spent reading the real sampler; whoever reads it adds to this
        self.made_at: str | None = None  # the line that first iterated, unless an observer saw the loader made

        # Optional callbacks.
        self.on_call: Callable[[int], None] | None = None  # is given the kind of each call before it is recorded
        self.make_trace: Callable[[float], Any] | None = None  # for a batch just loaded in the main process

        self._is_ours = is_ours
        self._stats = Stats()
        self._audit: DataAudit | None = None  # from the first ``iter()`` on, for as long as it is needed
        self._is_resumed = False  # the coming epoch starts part-way
        self._endless_epoch_length: int | None = None  # see `probes.endless_epoch_length`
        self._loader: Callable[[], Any] = _no_loader
        self._workers = 0  # since they were last started
        self._last_cpu_time: float | None = None

        self._pending_calls: list[Call] = []
        self._pending_tasks: list[tuple[Cost, Any, float]] = []  # each with its trace, and when it was reported
        self._pending_decisions: list[Decision] = []
        self._summing_lock = threading.RLock()

    def started(self, loader: Any, asked: float, returned: float) -> None:
        """Records one ``iter(loader)``."""
        if self._loader() is not loader:
            self._attach(loader)
        if self.on_call is not None:
            self.on_call(STARTED)
        self._pending_calls.append((STARTED, asked, returned, self.sampler_seconds))
        if len(self._pending_calls) > _MAX_PENDING:
            self.stats()
        if self._audit is not None:
            self._audit_new_epoch(self._audit, loader)

    def delivered(self, asked: float, returned: float, batch: Any = None) -> None:
        """Records one ``next()`` that gave a batch."""
        if self.on_call is not None:
            self.on_call(DELIVERED)
        self._pending_calls.append((DELIVERED, asked, returned, self.sampler_seconds))
        if len(self._pending_calls) > _MAX_PENDING:
            self.stats()
        audit = self._audit
        if audit is not None:
            audit.epoch.batches += 1
            if audit.wants_batches:
                audit.add_batch(batch)
            if audit.epoch.batches == self._endless_epoch_length:
                self._begin_epoch_of_endless_loader(audit)

    def ended(self, asked: float, returned: float) -> None:
        """Records one ``next()`` that raised StopIteration."""
        if self.on_call is not None:
            self.on_call(ENDED)
        self._pending_calls.append((ENDED, asked, returned, self.sampler_seconds))
        if len(self._pending_calls) > _MAX_PENDING:
            self.stats()
        if self._audit is not None:
            self._audit.end_epoch()

    def note_indices(self, keys: Any) -> None:
        """Takes the keys of the batch that is about to be delivered."""
        if self._audit is not None:
            self._audit.add_indices(keys)
            self.wants_indices = self._audit.wants_indices

    def note_changed_dataset(self) -> None:
        """Notes that loading changes the dataset."""
        self._stats.changes_dataset = True

    def resumed(self) -> None:
        """Notes that the epoch which is beginning starts part-way, from a loaded state, and so may be short."""
        self._is_resumed = True

    def worker_ready(self, worker: int) -> None:
        """Counts a worker that has started. It times its own start, since it may be on another machine."""
        self._workers = max(self._workers, worker + 1)

    def worked(self, cost: Cost, trace: Any) -> None:
        """Records one task. It may be called from any thread.

        `trace` is what the worker's `Profiler` made of the task, or None for a batch that the main process loaded.
        """
        if trace is None:
            if self.make_trace is not None:
                trace = self.make_trace(cost.total)
        elif self._audit is not None:
            self._audit.add_trace(_new_tuple(Trace, trace))
        self._pending_tasks.append((cost, trace, time.perf_counter()))
        if len(self._pending_tasks) > _MAX_PENDING:
            self.stats()

    def decide(self, kind: DecisionKind, reason: str) -> None:
        """Records something that the loader chose to do, and logs it."""
        self._pending_decisions.append(Decision(kind, reason))
        if kind == "workers-started":
            self._workers = 0
        _LOG.debug("%s: %s", kind, reason)
        if len(self._pending_decisions) > _MAX_PENDING:
            self.stats()

    def write_to(self, stats: Stats) -> None:
        """Sums into `stats` from here on. An observer calls this when it is told of the loader."""
        self._stats = stats

    def stats(self) -> Stats:
        """Sums the pending events, and returns the stats. Later events go on changing them."""
        with self._summing_lock:
            stats = self._stats
            self._sum_tasks(stats)  # before the calls, whose sums need the workers' starts
            for decision in _drain(self._pending_decisions):
                stats.add_decision(decision)
            self._sum_calls(stats)
            return stats

    def snapshot(self) -> Stats:
        """Returns a copy of the stats, which later events leave alone."""
        with self._summing_lock:
            copy: Stats = pickle.loads(pickle.dumps(self.stats()))  # ten times quicker than deepcopy
            return copy

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # The observer's stats outlive the loader. At exit they have been saved, and the modules may be gone.
        if self.on_call is not None and not is_exiting():
            self.stats()

    def _sum_tasks(self, stats: Stats) -> None:
        clock_offset = time.time() - time.perf_counter()  # traces are by the wall clock
        for cost, fields, reported_at in _drain(self._pending_tasks):
            if fields is None:  # in the order of `Trace`: worker 0, with no wait for a core, no notes and no stream
                fields = (0, reported_at + clock_offset, cost.total, 0.0, cost.warm, None, None)
            trace = _new_tuple(Trace, fields)
            if cost.total > trace.seconds:  # the samples were loaded before the profiler's task began
                trace = trace._replace(seconds=cost.total)
            ended = min(reported_at, trace.ended - clock_offset)
            stats.tasks.add(trace, cost.samples, cost.cpu, cost.collating, ended)
            if trace.notes is not None and trace.notes.has_changed_dataset:
                stats.changes_dataset = True
            if trace.notes is not None and trace.notes.images is not None:
                stats.add_images(trace.notes.images)
            if trace.notes is not None and trace.notes.worker_start is not None:
                start = trace.notes.worker_start
                stats.steps.worker_starts.append(start._replace(ready=start.ready - clock_offset))
        if self._workers:
            stats.tasks.workers = self._workers

    def _sum_calls(self, stats: Stats) -> None:
        if self._pending_calls and self._last_cpu_time is not None:
            previous_cpu_time = self._last_cpu_time
            self._last_cpu_time = time.process_time()
            stats.main_cpu += self._last_cpu_time - previous_cpu_time
        stats.steps.add(_drain(self._pending_calls))

    def _attach(self, loader: Any) -> None:
        """Learns what to check in this loader's epochs. If it is the first, the observer is told of it."""
        is_first = self._loader is _no_loader
        self._loader = weakref.ref(loader)
        if is_first:
            self._last_cpu_time = time.process_time()
            self.made_at = next(iter(user_locations()), None)
            if Events.observer is not None:
                Events.observer(self, loader)

        self._audit = DataAudit(loader, self._stats, self._is_ours)
        self._endless_epoch_length = probes.endless_epoch_length(loader)
        self._stats.steps.endless_epoch_length = self._endless_epoch_length

    def _audit_new_epoch(self, audit: DataAudit, loader: Any) -> None:
        is_resumed = self._is_resumed
        self._is_resumed = False
        self.wants_indices = False
        if not audit.is_needed:
            self._audit = None
            return
        audit.start_epoch(loader, is_resumed)
        self.wants_indices = audit.wants_indices

    def _begin_epoch_of_endless_loader(self, audit: DataAudit) -> None:
        """Such a loader calls ``iter()`` only once, so its epoch is over once it has given enough batches."""
        audit.epoch.has_ended = True
        audit.close_epoch()
        loader = self._loader()
        if loader is not None:
            self._audit_new_epoch(audit, loader)


def _drain(pending: list[Any]) -> list[Any]:
    """Takes the items out of a list, and loses none that another thread appends meanwhile."""
    taken = pending[:]
    del pending[: len(taken)]
    return taken
