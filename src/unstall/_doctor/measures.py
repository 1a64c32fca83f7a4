"""The rates of a loader, and its wait split by cause. This is pure arithmetic on its setup and stats."""

import itertools
import math
import statistics
from dataclasses import dataclass

from unstall._doctor.recording.durations import DurationGroup
from unstall._doctor.recording.records import Setup, TaskTotals
from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED, StepStats

EPSILON = 1e-9  # stands in for a divisor of zero

# Gaps between steps are pauses (validation, a checkpoint, compiling) if they are so many times the median, and rare.
_PAUSE_FACTOR = 10
_MAX_PAUSE_SHARE = 0.05

# Samples or tasks are stragglers on the same two conditions.
_STRAGGLER_FACTOR = 8
_MAX_STRAGGLER_SHARE = 0.15
# To be taken for reads of chunks, so many must be known by index, and this share must follow another closely.
_MIN_CHUNKS = 3
_MIN_REREAD_SHARE = 0.2

_MIN_TURNS = 3  # for each worker. After so many batches of a stream, one that has given none has none
_CONTENDED_GIL_SHARE = 0.1  # of a worker's time with the GIL held
_BARELY_KEEPS_UP = 0.7  # workers that need this share of the step fall behind at any hiccup
_MIN_QUEUED_SHARE = 0.25  # of a batch's time: on any machine, a thread waits a little for its core
_SATURATED_WAIT_SHARE = 0.1  # of a step: if training waits this long, whatever loads in the background never rests

# A prediction is left out if it is so many times the present rate, and would need more than this share of the cores.
_MUCH_BUSIER = 1.25
_MAX_SURE_LOAD = 0.75
_NEARLY_NO_WAIT = 0.8  # of the rate with no wait: faster loading can then add little

# A wait is long if it is so many times the mean. Long waits have a period if enough of the distances between them
# are equal.
_LONG_WAIT_FACTOR = 1.3
_MIN_DISTANCES = 4
_MIN_EQUAL_SHARE = 0.7


@dataclass(frozen=True)
class BatchCost:
    """What the average batch takes to load, in seconds, summed over threads. Stragglers count only in `straggling`."""

    seconds: float = 0.0
    cpu: float = 0.0  # on a core
    queued: float = 0.0  # ready to run, with no core free
    collating: float = 0.0
    straggling: float = 0.0  # what stragglers add, on average
    samples: float = 0.0  # in the batch

    @property
    def blocked(self) -> float:
        """The time in which it neither ran nor was ready to, as when it waits for storage."""
        return max(0.0, self.seconds - self.cpu - self.queued)

    @property
    def waits_for_cores(self) -> bool:
        return self.queued > _MIN_QUEUED_SHARE * self.seconds


class Measures:
    """The figures of one loader, from which the findings are drawn. A `Diagnosis` owns it.

    It is made for one report, from stats that no longer change. All times are in seconds.
    """

    def __init__(self, setup: Setup, stats: Stats) -> None:
        self.setup = setup
        self.stats = stats
        steps = stats.steps

        # The training loop over this loader.
        self.batches = steps.batches
        self.step_seconds = _mean_step_seconds(steps)
        self.wait_seconds = steps.wait_seconds
        self.loop_seconds = self.wait_seconds + self.step_seconds * self.batches  # less the pauses
        self.wait_share = _share(self.wait_seconds, of=self.loop_seconds)
        self.first_start_seconds = steps.first_epoch.starting + steps.first_epoch.imports  # which no advice removes
        self.steady_seconds = self.loop_seconds - self.first_start_seconds  # what every later epoch is like

        # Who loads. unstall's loader may run another number of workers than it was given.
        self.workers = setup.workers if setup.kind == "torch" else stats.tasks.workers
        self.loads_in_background = self.workers > 0 or setup.kind == "prefetch" or setup.threads > 1
        self.idle_workers = self._count_idle_workers()  # whose share of a stream is empty
        self.processes = max(1, self.workers - self.idle_workers)
        self.total_threads = self.processes * setup.threads
        self.cores = max(1.0, setup.cores / setup.local_ranks)  # of this rank
        if stats.tasks.worker_cores and not setup.remote:
            self.cores = min(self.cores, len(stats.tasks.worker_cores))

        # What loading costs.
        self.stragglers = self._find_stragglers()
        self.chunk_reads = DurationGroup()  # slow samples that are no stragglers, since they read for the next ones
        if self.stragglers.number and self._reads_in_chunks():
            self.chunk_reads = self.stragglers
            self.stragglers = DurationGroup()
        self.cost = self._batch_cost()
        # The time between two batches, if the workers never rest. Each collates on one thread.
        self.interval = max(self.cost.seconds / self.total_threads, self.cost.collating / self.processes)

        # The wait, by cause. The sampler's part is in the stats.
        self.lost_to_supply = self._supply_deficit()
        self.lost_to_refilling = self._avoidable_refilling()
        self.lost_to_ending = self._avoidable_ending()
        restarting = steps.later_epochs.starting + steps.later_epochs.imports
        self.lost_at_boundaries = restarting + self.lost_to_refilling + self.lost_to_ending
        rest_of_mid_epoch = max(0.0, steps.mid_epoch_seconds - self.lost_to_supply)
        self.lost_to_stragglers = min(rest_of_mid_epoch, self.stragglers.seconds)
        self.unexplained_wait = rest_of_mid_epoch - self.lost_to_stragglers
        if self.chunk_reads.number or self._supply_is_marginal():
            self.lost_to_supply += self.unexplained_wait
            self.unexplained_wait = 0.0

    @property
    def rate(self) -> float:
        """The steps per second, without the first start of the workers."""
        if self.steady_seconds <= 0:
            return 0.0
        return self.batches / self.steady_seconds

    @property
    def step_cpu(self) -> float:
        """The CPU time that the main process takes for one step, without any loading."""
        stats = self.stats
        cpu = stats.main_cpu
        if not self.workers:
            cpu -= stats.tasks.warm.cpu + stats.tasks.cold.cpu
        in_loop = max(0.0, cpu) * _share(self.loop_seconds, of=stats.steps.run_seconds)
        return min(in_loop / max(1, self.batches), self.step_seconds * self.cores)

    @property
    def sampler_seconds_per_batch(self) -> float:
        return self.stats.steps.sampler_seconds / max(1, self.batches)

    @property
    def cores_if_widened(self) -> float | None:
        """This rank's cores with the widest affinity, if the workers' own leaves out half of those or more."""
        cores = self.setup.allowed_cores / self.setup.local_ranks
        has_affinity = bool(self.stats.tasks.worker_cores)
        return cores if has_affinity and cores >= 2 * self.cores else None

    @property
    def has_indices(self) -> bool:
        """Whether slow samples were seen one by one. Otherwise only their batches were."""
        return self.setup.by_sample and bool(self.stats.tasks.locations)

    def rate_without(self, seconds: float) -> float:
        """The steps per second to expect if the wait were shorter by `seconds` in all."""
        return self.batches / max(self.steady_seconds - seconds, self.step_seconds * self.batches, EPSILON)

    def rate_with(self, interval: float, cpu: float) -> float:
        """The steps per second to expect if workers that stay gave a batch at each `interval`, for `cpu` on a core."""
        in_main_process = self.step_seconds + self.sampler_seconds_per_batch
        on_all_cores = (cpu + self.step_cpu) / self.cores
        return 1 / max(in_main_process, interval, on_all_cores, EPSILON)

    def sure_rate_with(self, interval: float, cpu: float) -> float | None:
        """Like `rate_with`, for unstall's workers. It is None where a batch may then cost something else than now."""
        rate = self.rate_with(interval, cpu)
        # Cores that are all busy slow each other down, by an amount that depends on the machine.
        is_much_busier = rate > _MUCH_BUSIER * self.rate
        if is_much_busier and (cpu + self.step_cpu) * rate > _MAX_SURE_LOAD * self.cores:
            return None
        will_be_fused = self.setup.has_image_transforms or self.stats.decoding.files > 0
        is_fused_now = self.setup.kind == "unstall" and self.workers > 0
        waits_for_loading = rate < _NEARLY_NO_WAIT * self.rate_with(interval=0.0, cpu=0.0)
        if will_be_fused and not is_fused_now and waits_for_loading:
            return None
        return rate

    def latest_waits(self) -> list[float]:
        """The wait for each batch on the timeline, in order."""
        return [returned - asked for kind, asked, returned, _ in self.stats.steps.calls if kind == DELIVERED]

    def usual_wait(self) -> float:
        """What three steps in four wait at least, less the sampler's part."""
        waits = sorted(self.latest_waits())
        if not waits:
            return 0.0
        return max(0.0, waits[len(waits) // 4] - self.sampler_seconds_per_batch)

    def long_wait_period(self) -> int | None:
        """The number of steps from one long wait to the next, if that is regular."""
        waits = self.latest_waits()
        if not waits:
            return None
        threshold = _LONG_WAIT_FACTOR * statistics.fmean(waits)
        long_steps = [step for step, wait in enumerate(waits) if wait > threshold]
        distances = [after - before for before, after in itertools.pairwise(long_steps)]
        if len(distances) < _MIN_DISTANCES:
            return None
        period = statistics.mode(distances)
        if period > 1 and distances.count(period) >= _MIN_EQUAL_SHARE * len(distances):
            return period
        return None

    def _count_idle_workers(self) -> int:
        batches = self.stats.tasks.stream_batches
        if batches.total() > _MIN_TURNS * self.workers:  # torch's workers do not say when their streams end
            return max(0, self.workers - len(+batches))
        return list(batches.values()).count(0)

    def _find_stragglers(self) -> DurationGroup:
        """The few samples that took many times the usual, or the few tasks, where samples were not seen."""
        tasks = self.stats.tasks
        warm = tasks.warm
        factor = _STRAGGLER_FACTOR
        if warm.cpu * self.setup.threads > _CONTENDED_GIL_SHARE * warm.seconds:
            factor *= self.setup.threads  # any sample may have to wait for the other threads' turns
        if self.has_indices:
            count = warm.samples
            outliers = tasks.long_samples.outliers(count, max(0.0, warm.seconds - warm.collating), factor)
        else:
            count = warm.tasks
            outliers = tasks.long_tasks.outliers(count, warm.seconds, factor)
        if outliers.number > _MAX_STRAGGLER_SHARE * count:
            return DurationGroup()
        return outliers

    def _reads_in_chunks(self) -> bool:
        """Whether the slow samples are those at which a worker reads a new chunk, for it and the samples after it."""
        setup = self.setup
        indices = sorted(key for key in self.stats.tasks.slowest_samples if isinstance(key, int))
        if setup.shuffled or not setup.batch_size or len(indices) < _MIN_CHUNKS:
            return False
        batch_starts = [index for index in indices if index % setup.batch_size == 0]
        if self.stats.changes_dataset and (batch_starts or math.gcd(*indices) > 1):  # it keeps the chunk
            return True
        # Each worker reads a chunk for itself, so the first samples of neighbouring batches are slow.
        reach = setup.batch_size * max(1, self.workers - 1)
        rereads = [later for earlier, later in itertools.pairwise(indices) if later - earlier <= reach]
        return setup.batch_size > 1 and len(set(rereads) & set(batch_starts)) >= _MIN_REREAD_SHARE * len(indices)

    def _batch_cost(self) -> BatchCost:
        tasks = self.stats.tasks
        all_tasks = tasks.warm + tasks.cold
        if not all_tasks.tasks:
            return self._batch_cost_from_waits()
        totals = tasks.warm if tasks.warm.tasks >= tasks.cold.tasks else all_tasks
        batches = self._batches_in(totals, all_tasks)
        seconds = max(0.0, totals.seconds - self.stragglers.seconds)
        cpu = min(totals.cpu, seconds * tasks.busy_threads)
        if self.setup.threads > 1 and not self.workers:
            # The threads' CPU time is the main process's, less its steps at most.
            cpu_per_batch = self.stats.main_cpu / max(1, self.batches) - self.step_seconds
            cpu = max(cpu, cpu_per_batch * batches)
        off_core = max(0.0, seconds - cpu / tasks.busy_threads)
        return BatchCost(
            seconds=seconds / batches,
            cpu=cpu / batches,
            queued=min(totals.queued, off_core) / batches,
            collating=min(totals.collating, seconds) / batches,
            straggling=(totals.seconds - seconds) / batches,
            samples=totals.samples / batches,
        )

    def _batch_cost_from_waits(self) -> BatchCost:
        """An estimate for when no task was recorded, and all that is known is how long the main process waited."""
        if self.workers:
            return BatchCost()
        steps = self.stats.steps
        wait = steps.mid_epoch_seconds / max(1, self.batches - steps.epochs)
        seconds = wait
        if self.loads_in_background and wait > _SATURATED_WAIT_SHARE * self.step_seconds:
            seconds += self.step_seconds
        return BatchCost(seconds, cpu=seconds, samples=self.setup.batch_size or 0)

    def _batches_in(self, totals: TaskTotals, all_tasks: TaskTotals) -> float:
        """How many batches the tasks in `totals` amount to.

        unstall's tasks are parts or bundles of batches, and some are loaded that no step asks for.
        """
        if self.setup.kind != "unstall" or self.setup.iterable or not totals.samples:
            return totals.tasks
        batch_size = all_tasks.samples / max(1, self.batches)
        if self.setup.batch_size:
            batch_size = min(batch_size, self.setup.batch_size)
        return totals.samples / batch_size

    def _supply_deficit(self) -> float:
        """The wait that comes of loading more slowly than training."""
        steps = self.stats.steps
        hidden_by_step = self.step_seconds if self.loads_in_background else 0.0
        deficit = self.batches * max(0.0, self.interval - hidden_by_step)
        # Workers that cannot keep up are as busy during an epoch's first wait as during any other.
        waited = steps.mid_epoch_seconds + steps.later_epochs.refilling + steps.first_epoch.refilling
        return min(deficit, waited)

    def _avoidable_refilling(self) -> float:
        """The wait for the first batches of later epochs, less the part that slow loading explains."""
        steps = self.stats.steps
        if self.loads_in_background:
            explained = max(0.0, self._supply_deficit() - steps.mid_epoch_seconds)
        else:
            explained = self.interval * steps.epochs
        boundaries = max(0, steps.epochs - 1)
        return max(0.0, steps.later_epochs.refilling - explained * boundaries / max(1, steps.epochs))

    def _avoidable_ending(self) -> float:
        """The wait for StopIteration in the epochs that another followed."""
        steps = self.stats.steps
        boundaries = max(0, steps.epochs - 1)
        return steps.end_seconds * min(1.0, boundaries / max(1, steps.ends))

    def _supply_is_marginal(self) -> bool:
        """Whether loading keeps up so narrowly that it also explains the waits which have no other cause."""
        usual_wait = self.usual_wait()
        barely_keeps_up = self.interval >= _BARELY_KEEPS_UP * self.step_seconds
        # With torch's loader, the main process needs the worker awake to receive a tensor.
        is_starved_of_cores = self.cost.queued > self.cost.cpu
        if barely_keeps_up and (is_starved_of_cores or self.interval >= usual_wait):
            return True
        # There may be too little work at a time for all the threads.
        return self.setup.threads > 1 and min(self.cost.seconds, usual_wait) > self.step_seconds


def _share(seconds: float, of: float) -> float:
    if of <= 0:
        return 0.0
    return min(1.0, seconds / of)


def _mean_step_seconds(steps: StepStats) -> float:
    """The time of one training step: the mean gap after a batch, without the pauses."""
    if not steps.gaps:  # no epoch went beyond one batch, as with ``next(iter(loader))``
        return steps.epoch_gap_seconds / max(1, steps.epoch_gaps)
    pauses = steps.long_gaps.outliers(steps.gaps, steps.gap_seconds, _PAUSE_FACTOR)
    if pauses.number > max(1, _MAX_PAUSE_SHARE * steps.gaps):
        pauses = DurationGroup()
    return max(0.0, steps.gap_seconds - pauses.seconds) / max(1, steps.gaps - pauses.number)
