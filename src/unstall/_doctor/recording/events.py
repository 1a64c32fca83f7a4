"""The one stream of what a loader did and decided. Times are from ``perf_counter``.

A step pays for one append. The events are summed into a `Stats` some hundreds at a time.
"""

import logging
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch

from unstall._doctor.recording import probes
from unstall._doctor.recording.audit import Audit
from unstall._doctor.recording.places import users_places
from unstall._doctor.recording.records import Decision, DecisionKind, Trace
from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED, ENDED, STARTED, Call
from unstall._transport.messages import Cost

_LOG = logging.getLogger("unstall")
_SUMMED_AT_ONCE = 256  # enough for the code to run warm, and too few for a step to notice
_record: Any = tuple.__new__  # a named tuple's own constructor is a Python function, and three times slower


def _no_loader() -> None:
    return None


class Events:
    # Set by ``unstall doctor``. It is told of each new loader, and may give its events a journal and callbacks.
    observer: ClassVar[Callable[["Events", Any], None] | None] = None

    def __init__(self) -> None:
        self.sampler_seconds = 0.0  # spent reading the real sampler
        self.made_at: str | None = None  # the line that first iterated, unless an observer saw the loader made
        self.listener: Callable[[int], None] | None = None  # hears the kind of each call before it is recorded
        self.look_back: Callable[[float], Any] | None = None  # gives a trace for a batch that the trainer loaded
        self.order: Callable[[], Hashable | None] | None = None  # asked at each epoch's first batch
        self._audit = Audit(Stats())
        self._loader: Callable[[], Any] = _no_loader
        self._attentive = False  # whether anything needs each call as it happens
        self._calls: list[Call] = []
        self._tasks: list[tuple[Cost, Any, float]] = []
        self._decided: list[Decision] = []
        self._workers = 0
        self._cpu: float | None = None
        self._summing = threading.RLock()

    def started(self, loader: Any, asked: float, returned: float) -> None:
        """One ``iter(loader)``."""
        if self._loader() is not loader:
            self._meet(loader)
        if self._attentive:
            self._attend(STARTED)
        self._calls.append((STARTED, asked, returned, self.sampler_seconds))
        if len(self._calls) > _SUMMED_AT_ONCE:
            self.stats()

    def delivered(self, asked: float, returned: float) -> None:
        """One ``next()`` that gave a batch."""
        if self._attentive:
            self._attend(DELIVERED)
        self._calls.append((DELIVERED, asked, returned, self.sampler_seconds))
        if len(self._calls) > _SUMMED_AT_ONCE:
            self.stats()

    def ended(self, asked: float, returned: float) -> None:
        """One ``next()`` that raised StopIteration."""
        if self._attentive:
            self._attend(ENDED)
        self._calls.append((ENDED, asked, returned, self.sampler_seconds))
        if len(self._calls) > _SUMMED_AT_ONCE:
            self.stats()

    def resumed(self) -> None:
        """The epoch that is beginning starts part-way, from a loaded state."""
        self._audit.resumed = True

    def worker_ready(self, worker: int) -> None:
        """The trainer has heard that a worker has started. It may be on another machine, so it measures itself."""
        self._workers = max(self._workers, worker + 1)

    def worked(self, cost: Cost, trace: Any) -> None:
        """One task, with what the worker's `Profiler` made of it; or one batch loaded in the trainer, with None.

        It may be called from any thread.
        """
        if trace is None and self.look_back is not None:
            trace = self.look_back(cost.total)
        self._tasks.append((cost, trace, time.perf_counter()))
        if len(self._tasks) > _SUMMED_AT_ONCE:
            self.stats()

    def decide(self, kind: DecisionKind, reason: str) -> None:
        self._decided.append(Decision(kind, reason))
        if kind == "workers-started":
            self._workers = 0
        _LOG.debug("%s: %s", kind, reason)
        if len(self._decided) > _SUMMED_AT_ONCE:
            self.stats()

    def write_to(self, stats: Stats) -> None:
        """For an observer to call, when it is told of the loader."""
        self._audit.stats = stats

    def stats(self) -> Stats:
        """Brought up to date."""
        with self._summing:
            stats, ahead = self._audit.stats, time.time() - time.perf_counter()
            for cost, trace, heard in _drain(self._tasks):
                if trace is None:
                    trace = 0, heard + ahead, cost.total, 0.0, cost.warm, None, None
                trace = _record(Trace, trace)
                if cost.total > trace.seconds:  # the samples were loaded before the profiler's task began
                    trace = trace._replace(seconds=cost.total)
                stats.tasks.add(trace, cost.samples, cost.cpu, cost.collating, min(heard, trace.ended - ahead))
                if trace.notes is not None and (birth := trace.notes.birth) is not None:
                    stats.steps.births.append(birth._replace(ready=birth.ready - ahead))
            stats.tasks.workers = self._workers or stats.tasks.workers
            for decision in _drain(self._decided):
                stats.add_decision(decision)
            if self._calls and self._cpu is not None:
                before, self._cpu = self._cpu, time.process_time()
                stats.main_cpu += self._cpu - before
            stats.steps.add(_drain(self._calls))
            return stats

    def snapshot(self) -> Stats:
        """A copy that later events leave alone."""
        with self._summing:
            copy: Stats = pickle.loads(pickle.dumps(self.stats()))  # ten times quicker than deepcopy
            return copy

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # The observer's journal outlives the loader. At exit it has been written, and the modules may be gone.
        if self.listener is not None and not exiting():
            self.stats()

    def _meet(self, loader: Any) -> None:
        audit, is_first = self._audit, self._loader is _no_loader
        self._loader = weakref.ref(loader)
        audit.whole = probes.certain_length(loader)
        audit.length = probes.claimed_length(loader) if audit.whole is None else None
        audit.leeway = probes.leeway_of(loader)
        if self.order is None and (sampler := probes.reshuffler_of(loader)) is not None:
            self.order = lambda: probes.order_of(sampler)
        if is_first:
            self._cpu, self.made_at = time.process_time(), next(iter(users_places()), None)
            if Events.observer is not None:
                Events.observer(self, loader)
        self._attentive = not audit.whole or self.order is not None or self.listener is not None

    def _attend(self, kind: int) -> None:
        audit = self._audit
        if self.listener is not None:
            self.listener(kind)
        if kind == STARTED:
            audit.start()
        elif kind == ENDED:
            audit.end()
        else:
            audit.batches += 1
            # Without gradients it is an evaluation, whose order does not matter.
            trains = audit.batches == 1 and torch.is_grad_enabled()
            if trains and self.order is not None and (order := self.order()) is not None:
                audit.ordered(order)


def _drain(pending: list[Any]) -> list[Any]:
    """Loses nothing that another thread appends meanwhile."""
    taken = pending[:]
    del pending[: len(taken)]
    return taken
