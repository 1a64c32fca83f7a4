"""Keeps the workers' memory flat: it has a growing worker replaced, or warns where that would change the data."""

from unstall._doctor.recording.records import Trace
from unstall._errors import warn_user
from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.memory_growth import MemoryGrowth
from unstall._executor.worker_factory import WorkerFactory
from unstall._inspect.python_objects import heaviest_attribute
from unstall._pool.supervisor import Supervisor
from unstall._rng.seeds import as_base_seed, mix
from unstall._transport.messages import Cost

_MIN_WARNED_GROWTH_BYTES = 64 << 20  # in the later half of a worker's life
_MIN_BLAMED_BYTES = 32 << 20  # of an attribute's Python objects


class MemoryWatch:
    """Follows the private memory of one supervisor's workers. A dispatcher makes one for each set of workers."""

    def __init__(self, factory: WorkerFactory, supervisor: Supervisor, cost_model: CostModel) -> None:
        self._factory = factory
        self._supervisor = supervisor
        self._cost_model = cost_model
        self._growth = MemoryGrowth()
        self._replacements = 0
        self._first_sample_seconds = 0.0  # of the newest worker. It pays for whatever opens lazily

    def observe(self, trace: Trace, cost: Cost) -> None:
        """Take in a task's trace, which now and then has a reading of its worker's memory."""
        supervisor = self._supervisor
        worker = trace.worker
        # Waits for a core say how busy the machine was, and not what a worker costs.
        self._growth.observe_task(worker, cost.samples, max(0.0, cost.loading - cost.queued), is_first=not cost.warm)
        if not cost.warm:
            self._first_sample_seconds = max(0.0, cost.first_seconds - cost.queued)
        if trace.notes is None or trace.notes.private_bytes is None or supervisor.is_renewing(worker):
            return
        private_bytes = trace.notes.private_bytes
        age = supervisor.age_of(worker)
        growth = self._growth.observe(worker, age, private_bytes, self._cost_model.batch_bytes)
        if not growth:
            return

        why_not = self._factory.why_workers_are_irreplaceable
        if why_not is not None:
            if growth >= _MIN_WARNED_GROWTH_BYTES and self._growth.has_grown_steadily(worker):
                self._warn(private_bytes, why_not)
            return
        start_seconds = supervisor.least_start_seconds + self._first_sample_seconds
        if self._growth.is_worth_replacing(worker, age, start_seconds):
            self._growth.note_replacement(worker)
            self._replacements += 1
            # worker_init_fn may seed generators that the loader cannot see, and those must not repeat their draws.
            supervisor.renew(worker, as_base_seed(mix(supervisor.base_seed, self._replacements)), may_share=True)
            self._factory.events.decide("worker-replaced", "its private memory kept growing")

    def _warn(self, private_bytes: int, why_not: str) -> None:
        if not self._factory.facts.is_new_warning("growing memory"):
            return
        text = (
            f"A DataLoader worker's private memory has grown to {private_bytes / 1e6:,.0f} MB, and goes on growing. "
            f"It cannot be replaced by a new worker, because {why_not}."
        )
        attribute = heaviest_attribute(self._factory.inspection.settings.dataset)
        if attribute is not None and attribute.bytes >= _MIN_BLAMED_BYTES:
            text += (
                f" Each worker copies the Python objects that it reads from {attribute.name}. "
                "Call unstall.pack(dataset) before making the loader, or keep them in an unstall.PackedList."
            )
        else:
            text += " If the dataset keeps what it has loaded, use unstall.cache(dataset), which all workers share."
        warn_user(text)
