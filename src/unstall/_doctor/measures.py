"""Rates, and the wait split by cause. Pure arithmetic on a loader's record."""

import itertools
import statistics
from dataclasses import dataclass

from unstall._doctor.recording.records import Setup, Work
from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED, Steps

# A gap between steps is a pause (validation, a checkpoint, compiling) if it is this long, and this rare.
_PAUSE_FACTOR, _PAUSE_RARITY = 10, 0.05
_STRAGGLER_FACTOR, _STRAGGLER_RARITY = 8, 0.15
_CONTENDED = 0.1  # of a worker's time with the GIL held
_BARELY_KEEPS_UP = 0.7  # workers that need this share of the step fall behind at any hiccup
_LEAST_QUEUED = 0.25  # of a batch's time: on any machine, a thread waits a little for its core
_FELT_WAIT = 0.1  # of a step: if training waits this long, whatever loads in the background never rests
# A wait this far above the mean is a pause, and this share of at least so many distances makes a period.
_LONG_WAIT, _REGULAR, _LEAST_DISTANCES = 1.3, 0.7, 4


@dataclass(frozen=True)
class Load:
    """The seconds that one batch takes whoever loads it, summed over threads, and stragglers aside."""

    seconds: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0  # ready to run, with no core free
    collating: float = 0.0
    straggling: float = 0.0  # what stragglers add, on average
    samples: float = 0.0

    @property
    def blocked(self) -> float:
        return max(0.0, self.seconds - self.cpu - self.queued)

    @property
    def waits_for_cores(self) -> bool:
        return self.queued > _LEAST_QUEUED * self.seconds


class Measures:
    """All times are in seconds."""

    def __init__(self, setup: Setup, stats: Stats) -> None:
        self.setup, self.stats = setup, stats
        steps, tasks = stats.steps, stats.tasks
        self.batches = steps.batches
        self.step, self.pauses = _step_and_pauses(steps)
        self.wait = steps.wait
        self.loop = self.wait + self.step * self.batches  # the time in the loop over this loader, less the pauses
        self.wait_share = min(1.0, self.wait / self.loop) if self.loop > 0 else 0.0
        self.first_start = steps.first.starting + steps.first.imports  # which no advice removes
        self.steady = self.loop - self.first_start  # what every later epoch is like

        self.workers = setup.workers if setup.kind == "torch" else tasks.workers
        self.overlaps = self.workers > 0 or setup.kind == "prefetch" or setup.threads > 1  # with the training step
        self.processes = max(1, self.workers)
        self.lanes = self.processes * setup.threads
        self.stragglers, straggling = self._stragglers()
        self.load = self._load(straggling)
        # Between two batches, if the workers never rest. Each collates on one thread.
        self.interval = max(self.load.seconds / self.lanes, self.load.collating / self.processes)
        self.cores = max(1.0, setup.cores / setup.local_ranks)
        self._split_wait(straggling)

    @property
    def rate(self) -> float:
        """Steps per second."""
        return self.batches / self.steady if self.steady > 0 else 0.0

    @property
    def main_cpu(self) -> float:
        """The CPU time of one step."""
        stats, tasks = self.stats, self.stats.tasks
        cpu = stats.main_cpu - (0.0 if self.workers else tasks.warm.cpu + tasks.cold.cpu)
        share = min(1.0, self.loop / stats.steps.span) if stats.steps.span > 0 else 0.0
        return min(max(0.0, cpu) * share / max(1, self.batches), self.step * self.cores)

    def rate_without(self, seconds: float) -> float:
        return self.batches / max(self.steady - seconds, self.step * self.batches, 1e-9)

    def rate_with(self, interval: float, cpu: float) -> float:
        """The rate if workers that stay gave a batch at each `interval`, for `cpu` seconds on a core."""
        in_trainer = self.step + self.stats.steps.sampler / max(1, self.batches)
        return 1 / max(in_trainer, interval, (cpu + self.main_cpu) / self.cores, 1e-9)

    def _stragglers(self) -> tuple[int, float]:
        tasks = self.stats.tasks
        work, factor, threads = tasks.warm, _STRAGGLER_FACTOR, self.setup.threads
        if work.cpu * threads > _CONTENDED * work.seconds:  # any sample may wait out the other threads' turns
            factor *= threads
        if self.has_indices:
            loading = max(0.0, work.seconds - work.collating)
            among = work.samples
            count, seconds = tasks.long_samples.outliers(among, loading, factor)
        else:
            among = work.tasks
            count, seconds = tasks.long_tasks.outliers(among, work.seconds, factor)
        return (count, seconds) if count <= _STRAGGLER_RARITY * among else (0, 0.0)

    @property
    def has_indices(self) -> bool:
        """Whether slow samples were seen one by one, or only their batches."""
        return self.setup.by_sample and bool(self.stats.tasks.spots)

    def _load(self, straggling: float) -> Load:
        setup, steps, tasks = self.setup, self.stats.steps, self.stats.tasks
        both = tasks.warm + tasks.cold
        if not both.tasks:  # all that is known is how long the trainer waited
            if self.workers:
                return Load()
            wait = steps.midway / max(1, self.batches - steps.epochs)
            seconds = wait + self.step if self.overlaps and wait > _FELT_WAIT * self.step else wait
            return Load(seconds, cpu=seconds, samples=setup.batch_size or 0)
        work = tasks.warm if tasks.warm.tasks >= tasks.cold.tasks else both
        batches = self._batches_in(work, both)
        usual = max(0.0, work.seconds - straggling)
        cpu = min(work.cpu, usual * tasks.busy_threads)
        if setup.threads > 1 and not self.workers:  # the threads' CPU time is the trainer's, less its steps at most
            cpu = max(cpu, (self.stats.main_cpu / max(1, self.batches) - self.step) * batches)
        return Load(
            seconds=usual / batches,
            cpu=cpu / batches,
            queued=min(work.queued, max(0.0, usual - cpu / tasks.busy_threads)) / batches,
            collating=min(work.collating, usual) / batches,
            straggling=(work.seconds - usual) / batches,
            samples=work.samples / batches,
        )

    def _batches_in(self, work: Work, both: Work) -> float:
        """unstall's tasks are parts or bundles of batches, and some are loaded that no step asks for."""
        if self.setup.kind != "unstall" or self.setup.iterable or not work.samples:
            return work.tasks
        size = both.samples / max(1, self.batches)
        return work.samples / min(size, self.setup.batch_size or size)

    def _split_wait(self, straggling: float) -> None:
        steps = self.stats.steps
        later_epochs = max(0, steps.epochs - 1)
        deficit = self.batches * max(0.0, self.interval - (self.step if self.overlaps else 0.0))
        # Workers that cannot keep up are as busy during an epoch's first wait as during any other.
        self.lost_to_supply = min(deficit, steps.midway + steps.later.refilling + steps.first.refilling)
        in_first_waits = max(0.0, self.lost_to_supply - steps.midway)
        if not self.overlaps:
            in_first_waits = self.interval * steps.epochs
        self.refilling = max(0.0, steps.later.refilling - in_first_waits * later_epochs / max(1, steps.epochs))
        self.closing = steps.closing * min(1.0, later_epochs / max(1, steps.ends))
        self.lost_at_boundaries = steps.later.starting + steps.later.imports + self.refilling + self.closing

        left = max(0.0, steps.midway - self.lost_to_supply)
        self.lost_to_stragglers = min(left, straggling)
        self.unexplained = left - self.lost_to_stragglers
        usual_wait = self.usual_wait()
        is_starved = self.load.queued > self.load.cpu  # torch's trainer needs the worker awake to receive a tensor
        is_tight = self.interval >= max(_BARELY_KEEPS_UP * self.step, 0.0 if is_starved else usual_wait)
        lacks_work = self.setup.threads > 1 and min(self.load.seconds, usual_wait) > self.step  # for all its threads
        if is_tight or lacks_work:
            self.lost_to_supply += self.unexplained
            self.unexplained = 0.0

    def latest_waits(self) -> list[float]:
        return [returned - asked for kind, asked, returned, _ in self.stats.steps.calls if kind == DELIVERED]

    def usual_wait(self) -> float:
        """What three steps in four wait at least."""
        waits = sorted(self.latest_waits())
        sampler = self.stats.steps.sampler / max(1, self.batches)
        return max(0.0, waits[len(waits) // 4] - sampler) if waits else 0.0

    def pause_period(self) -> int | None:
        """The number of steps from one long wait to the next, if that is regular."""
        waits = self.latest_waits()
        least = _LONG_WAIT * statistics.fmean(waits or [0.0])
        long = [place for place, wait in enumerate(waits) if wait > least]
        distances = [after - before for before, after in itertools.pairwise(long)]
        if len(distances) < _LEAST_DISTANCES:
            return None
        period = statistics.mode(distances)
        return period if period > 1 and distances.count(period) >= _REGULAR * len(distances) else None


def _step_and_pauses(steps: Steps) -> tuple[float, float]:
    if not steps.gaps:  # no epoch went beyond one batch, as with ``next(iter(loader))``
        return steps.away_seconds / max(1, steps.away), 0.0
    count, seconds = steps.long_gaps.outliers(steps.gaps, steps.gap_seconds, _PAUSE_FACTOR)
    if count > max(1, _PAUSE_RARITY * steps.gaps):
        count, seconds = 0, 0.0
    return max(0.0, steps.gap_seconds - seconds) / max(1, steps.gaps - count), seconds
