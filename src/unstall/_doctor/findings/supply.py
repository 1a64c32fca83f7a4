"""The findings for time lost within an epoch: which part of loading cannot keep up. Their advice is in `remedies`."""

from collections import Counter

from unstall._doctor.findings import remedies
from unstall._doctor.findings.base import Finding, matters, wait_finding
from unstall._doctor.formatting import counted, duration, number, relative_path
from unstall._doctor.measures import EPSILON, Measures

# Which lines, transforms and indices the evidence names.
_MIN_SIGHTINGS = 5  # in all
_MIN_LOCATION_SHARE = 0.1
_MAX_LOCATIONS = 3
_MAX_INDICES = 5

_CROWDED_THREADS_PER_CORE = 1.4
_BUSY_PROCESS_SHARE = 0.5  # of its time on a core
_MIN_HANDOVER_SHARE = 0.35  # of a step: torch takes 2 ms over any batch, and more on a busy machine


def slow_loading(measures: Measures) -> list[Finding]:
    """Finds why loading is slower than training: too few cores, the collation or the dataset.

    The wait is split among the three. The largest part is reported, and so is any other that matters by itself.
    """
    lost = measures.lost_to_supply
    if not matters(measures, lost) or measures.cost.seconds <= 0:
        return []
    crowding_share = _crowding_share(measures)
    collation_share = (1 - crowding_share) * measures.cost.collating / measures.processes / measures.interval
    dataset_share = 1 - crowding_share - collation_share
    largest_share = max(crowding_share, collation_share, dataset_share)

    def is_reported(share: float) -> bool:
        return share == largest_share or matters(measures, share * lost)

    findings = []
    if crowding_share > 0:  # however small
        findings.append(_oversubscribed(measures, crowding_share * lost))
    if is_reported(collation_share):
        findings.append(_slow_collate(measures, collation_share * lost))
    if is_reported(dataset_share):
        findings.append(_slow_dataset(measures, dataset_share * lost))
    return findings


def stragglers(measures: Measures) -> Finding | None:
    """Finds that training waits for a few samples, or batches, which take many times the usual."""
    lost = measures.lost_to_stragglers
    if not matters(measures, lost):
        return None
    slowest = _slow_samples(measures) if measures.has_indices else _slow_batches(measures)
    evidence = [slowest, _where_time_goes(measures, collating=False)]
    return wait_finding(measures, "stragglers", lost, evidence, remedies.for_stragglers(measures))


def slow_sampler(measures: Measures) -> Finding | None:
    """Finds that training waits for the sampler."""
    lost = measures.stats.steps.sampler_seconds
    if not matters(measures, lost) or measures.setup.iterable:
        return None
    evidence = [
        f"{measures.setup.sampler} takes {duration(measures.sampler_seconds_per_batch)} for each batch, "
        f"in the main process, beside a step of {duration(measures.step_seconds)}.",
        f"That is {lost / measures.wait_seconds:.0%} of the wait.",
    ]
    return wait_finding(measures, "slow-sampler", lost, evidence, remedies.for_slow_sampler(measures))


def slow_handover(measures: Measures) -> Finding | None:
    """Finds that the workers keep up, and yet every step waits, since the main process is busy receiving the batch."""
    if not measures.workers or not measures.stats.tasks.latest:
        return None
    usual_wait = measures.usual_wait()
    lost = min(measures.unexplained_wait, usual_wait * measures.batches)
    if not matters(measures, lost) or lost < _MIN_HANDOVER_SHARE * measures.steady_seconds:
        return None
    evidence = [
        f"The workers load a batch in {duration(measures.cost.seconds)}, but it takes {duration(usual_wait)} to pass "
        f"to the main process, beside a step of {duration(measures.step_seconds)}."
    ]
    return wait_finding(measures, "cpu-bound", lost, evidence, remedies.for_slow_handover(measures))


def _slow_dataset(measures: Measures, lost: float) -> Finding:
    evidence = [_supply_and_demand(measures), _batch_times(measures), _where_time_goes(measures, collating=False)]
    evidence += [_idle_workers(measures), _chunk_reads(measures)]
    if _is_io_bound(measures):
        advice = remedies.for_layout(measures) or remedies.for_io_bound(measures)
        return wait_finding(measures, "io-bound", lost, evidence, advice)
    advice = remedies.for_layout(measures) or remedies.for_cpu_bound(measures)
    return wait_finding(measures, "cpu-bound", lost, [*evidence, _affinity(measures)], advice)


def _is_io_bound(measures: Measures) -> bool:
    cost = measures.cost
    if measures.setup.threads > 1:  # waiting for the GIL looks like waiting for storage, but keeps the process busy
        between_batches = max(measures.interval, 1 / measures.rate)
        return cost.cpu / measures.processes < _BUSY_PROCESS_SHARE * between_batches
    # Collation is taken to compute, as far as the CPU time allows.
    collation_cpu = cost.collating * cost.cpu / max(cost.cpu + cost.queued, EPSILON)
    dataset_cpu = max(cost.cpu - collation_cpu, 0.0)
    return cost.blocked > dataset_cpu


def _slow_collate(measures: Measures, lost: float) -> Finding:
    cost = measures.cost
    name = measures.setup.collate_fn or "default_collate"
    evidence = [
        f"{name} takes {duration(cost.collating)} of a batch's {duration(cost.seconds)}, "
        f"and causes {lost / measures.wait_seconds:.0%} of the wait.",
        _supply_and_demand(measures),
    ]
    if measures.setup.collate_fn:
        evidence.append(_where_time_goes(measures, collating=True))
    return wait_finding(measures, "slow-collate", lost, evidence, remedies.for_slow_collate(measures))


def _oversubscribed(measures: Measures, lost: float) -> Finding:
    setup = measures.setup
    busy_threads = _busy_threads(measures)
    workers = counted(measures.workers, "worker")
    if busy_threads > 1:
        workers += f" of {busy_threads} busy threads"
    if setup.local_ranks > 1:
        workers += f" in each of {setup.local_ranks} ranks"
    evidence = [
        f"There are {workers} for {counted(_shared_cores(measures), 'usable core')}.",
        f"They wait for a core {measures.cost.queued / measures.cost.seconds:.0%} of the time.",
        _affinity(measures),
    ]
    return wait_finding(measures, "oversubscribed", lost, evidence, remedies.for_oversubscribed(measures, busy_threads))


def _busy_threads(measures: Measures) -> int:
    """The threads of one worker that compute at once. Those that load samples take turns at the GIL."""
    if measures.setup.threads == 1:
        return measures.stats.tasks.busy_threads
    return 1


def _crowding_share(measures: Measures) -> float:
    """The share of a batch's time that goes to waiting for a core which this job's own workers hold."""
    setup = measures.setup
    cost = measures.cost
    # A thread that sleeps needs no core.
    computing_share = min(1.0, setup.threads * cost.cpu / max(cost.cpu + cost.blocked, EPSILON))
    threads = (measures.workers - measures.idle_workers) * setup.local_ranks * _busy_threads(measures) * computing_share
    cores = _shared_cores(measures)
    if threads < _CROWDED_THREADS_PER_CORE * cores or not cost.waits_for_cores:
        return 0.0
    return min(cost.queued / cost.seconds, 1 - cores / threads)


def _shared_cores(measures: Measures) -> float:
    """The cores that the workers of all the ranks on this machine can use."""
    return min(measures.setup.cores, measures.cores * measures.setup.local_ranks)


# Each of the following writes part of the evidence, in whole sentences. It is empty if there is nothing to say.


def _supply_and_demand(measures: Measures) -> str:
    if not measures.loads_in_background:
        return (
            f"The main process loads each batch itself, in {duration(measures.cost.seconds)}, "
            f"beside a step of {duration(measures.step_seconds)}."
        )
    threads = counted(measures.setup.threads, "thread")
    workers = counted(measures.processes, "worker")
    if not measures.workers:
        source = threads
    elif measures.setup.threads > 1:
        source = f"{workers} of {threads}"
    else:
        source = workers
    supply = number(1 / measures.interval)
    demand = number(1 / max(measures.step_seconds, 1e-6))
    sentences = f"Supply is {supply} batches/s from {source}, and training could use {demand}."
    period = measures.long_wait_period()
    if period is not None:
        sentences += f" Training pauses every {period} steps."
    return sentences


def _idle_workers(measures: Measures) -> str:
    if not measures.idle_workers:
        return ""
    return f"{measures.idle_workers} of {measures.workers} workers had no share of {measures.setup.dataset}."


def _chunk_reads(measures: Measures) -> str:
    reads = measures.chunk_reads
    if not reads.number:
        return ""
    return f"The dataset reads in chunks: {reads.number} samples began one, and took {duration(reads.seconds)} in all."


def _affinity(measures: Measures) -> str:
    if measures.cores_if_widened is None:
        return ""
    return (
        f"The workers' CPU affinity confines them to {counted(len(measures.stats.tasks.worker_cores), 'core')}, "
        f"where this job may use {number(measures.setup.allowed_cores)}."
    )


def _batch_times(measures: Measures) -> str:
    if not measures.stats.tasks.latest:  # the cost is then an estimate from the waits
        return ""
    cost = measures.cost
    times = f"A batch takes {duration(cost.seconds)}, with {duration(cost.cpu)} on a core"
    if cost.waits_for_cores:
        times += f", and {duration(cost.queued)} waiting for a free one"
    return f"{times}."


def _where_time_goes(measures: Measures, collating: bool) -> str:
    """Names the lines and the transforms that the stack sampler saw most, in ``collate_fn`` or in the dataset."""
    lines: Counter[str] = Counter()
    transforms: Counter[str] = Counter()
    for location, count in measures.stats.tasks.locations.items():
        if location.collating != collating:
            continue
        lines[relative_path(location.line)] += count
        if location.transform is not None:
            transforms[location.transform] += count
    total = lines.total()
    if total < _MIN_SIGHTINGS:
        return ""

    def list_top(counts: Counter[str], min_share: float) -> str:
        top = counts.most_common(_MAX_LOCATIONS)
        return ", ".join(f"{name} ({count / total:.0%})" for name, count in top if count >= min_share * total)

    top_lines = list_top(lines, _MIN_LOCATION_SHARE) or list_top(lines, min_share=0)
    top_transforms = list_top(transforms, _MIN_LOCATION_SHARE)
    sentences = f"The time goes to {top_lines}."
    if top_transforms:
        sentences += f" By transform: {top_transforms}."
    return sentences


def _slow_samples(measures: Measures) -> str:
    tasks = measures.stats.tasks
    count = measures.stragglers.number
    usual = measures.cost.seconds / max(1.0, measures.cost.samples)
    seconds_of = tasks.slowest_samples
    slowest_first = sorted(seconds_of, key=seconds_of.__getitem__, reverse=True)
    named = slowest_first[: min(_MAX_INDICES, count)]
    indices = ", ".join(f"{key} ({duration(seconds_of[key])})" for key in named)
    return (
        f"{count} of {tasks.warm.samples:,} samples took many times the usual {duration(usual)}. "
        f"The slowest indices: {indices}."
    )


def _slow_batches(measures: Measures) -> str:
    tasks = measures.stats.tasks
    longest = max(task.seconds for task in tasks.latest)
    return (
        f"{measures.stragglers.number} of {tasks.warm.tasks:,} batches took many times the usual "
        f"{duration(measures.cost.seconds)}, lately up to {duration(longest)}."
    )
