"""Time lost within an epoch: which part of loading cannot keep up."""

from collections import Counter

from unstall._doctor.findings import remedies
from unstall._doctor.findings.base import Finding, matters, slow
from unstall._doctor.measures import Measures
from unstall._doctor.words import counted, duration, number, place

_LEAST_SIGHTINGS = 5
_LEAST_SPOT_SHARE = 0.1
_SPOTS_NAMED = 3
_INDICES_NAMED = 5
_CROWDED = 1.4  # busy threads for each core
_BUSY_PROCESS = 0.5  # of its time on a core
_LEAST_HANDOVER = 0.35  # of a step: torch takes 2 ms over any batch, and more on a busy machine


def findings(measures: Measures) -> list[Finding | None]:
    found = [_stragglers(measures), _slow_sampler(measures), _handover(measures)]
    lost, load = measures.lost_to_supply, measures.load
    if not matters(measures, lost) or load.seconds <= 0:
        return found
    crowding = _crowding(measures)
    collating = (1 - crowding) * load.collating / measures.processes / measures.interval
    causes = [(crowding, _oversubscribed), (collating, _slow_collate), (1 - crowding - collating, _slow_dataset)]
    largest = max(share for share, _ in causes)
    for share, finding in causes:
        if share == largest or matters(measures, share * lost) or (share and finding is _oversubscribed):
            found.append(finding(measures, share * lost))
    return found


def _supply_and_demand(measures: Measures) -> str:
    load, step = measures.load, measures.step
    if not measures.overlaps:
        return f"The trainer loads each batch itself, in {duration(load.seconds)}, beside a step of {duration(step)}."
    threads = counted(measures.setup.threads, "thread")
    who = counted(measures.workers, "worker") + f" of {threads}" * (measures.lanes > measures.workers)
    who = who if measures.workers else threads
    supply, demand = number(1 / measures.interval), number(1 / max(step, 1e-6))
    period = measures.pause_period()
    pauses = f" Training pauses every {period} steps." if period else ""
    return f"Supply is {supply} batches/s from {who}, and training could use {demand}.{pauses}"


def _spots(measures: Measures, collating: bool) -> str:
    lines, transforms = Counter[str](), Counter[str]()
    for spot, count in measures.stats.tasks.spots.items():
        if spot.collating == collating:
            lines[place(spot.line)] += count
            if spot.transform is not None:
                transforms[spot.transform] += count
    total = lines.total()
    if total < _LEAST_SIGHTINGS:
        return ""

    def named(counts: Counter[str], least: float) -> str:
        most = counts.most_common(_SPOTS_NAMED)
        return ", ".join(f"{name} ({count / total:.0%})" for name, count in most if count >= least * total)

    in_transforms = named(transforms, _LEAST_SPOT_SHARE)
    at_lines = named(lines, _LEAST_SPOT_SHARE) or named(lines, 0)
    return f"The time goes to {at_lines}." + (f" By transform: {in_transforms}." if in_transforms else "")


def _slow_dataset(measures: Measures, lost: float) -> Finding:
    load = measures.load
    queued = f", and {duration(load.queued)} waiting for a free one" * load.waits_for_cores
    times = f"A batch takes {duration(load.seconds)}, with {duration(load.cpu)} on a core{queued}."
    is_measured = measures.stats.tasks.latest
    evidence = [_supply_and_demand(measures), times if is_measured else "", _spots(measures, collating=False)]
    if _is_io_bound(measures):
        return slow(measures, "io-bound", lost, evidence, remedies.for_waiting(measures))
    return slow(measures, "cpu-bound", lost, evidence, remedies.for_computing(measures))


def _is_io_bound(measures: Measures) -> bool:
    """Collation is taken to compute, as far as the CPU time allows."""
    load = measures.load
    if measures.setup.threads > 1:  # waiting for the GIL looks like waiting for storage, but keeps the process busy
        return load.cpu / measures.processes < _BUSY_PROCESS * max(measures.interval, 1 / measures.rate)
    collating_cpu = load.collating * load.cpu / max(load.cpu + load.queued, 1e-9)
    return load.blocked > max(load.cpu - collating_cpu, 0.0)


def _slow_collate(measures: Measures, lost: float) -> Finding:
    load, name = measures.load, measures.setup.collate_fn or "default_collate"
    share = f"{name} takes {duration(load.collating)} of a batch's {duration(load.seconds)}"
    evidence = [
        f"{share}, and causes {lost / measures.wait:.0%} of the wait.",
        _supply_and_demand(measures),
        _spots(measures, collating=True) if measures.setup.collate_fn else "",
    ]
    return slow(measures, "slow-collate", lost, evidence, remedies.for_collation(measures))


def _busy_threads(measures: Measures) -> int:
    """Of one worker. Those that load samples take turns at the GIL."""
    return measures.stats.tasks.busy_threads if measures.setup.threads == 1 else 1


def _crowding(measures: Measures) -> float:
    """The share of a batch's time that goes to waiting for a core which this job's own workers hold."""
    load, setup = measures.load, measures.setup
    computing = min(1.0, setup.threads * load.cpu / max(load.cpu + load.blocked, 1e-9))  # a sleeper needs no core
    threads = measures.workers * setup.local_ranks * _busy_threads(measures) * computing
    if threads < _CROWDED * setup.cores or not load.waits_for_cores:
        return 0.0
    return min(load.queued / load.seconds, 1 - setup.cores / threads)


def _oversubscribed(measures: Measures, lost: float) -> Finding:
    load, setup, threads = measures.load, measures.setup, _busy_threads(measures)
    who = counted(measures.workers, "worker") + f" of {threads} busy threads" * (threads > 1)
    ranks = f" in each of {setup.local_ranks} ranks" * (setup.local_ranks > 1)
    evidence = [
        f"There are {who}{ranks} for {counted(setup.cores, 'usable core')}.",
        f"They wait for a core {load.queued / load.seconds:.0%} of the time.",
    ]
    return slow(measures, "oversubscribed", lost, evidence, remedies.for_crowding(measures, threads))


def _stragglers(measures: Measures) -> Finding | None:
    lost, tasks, load = measures.lost_to_stragglers, measures.stats.tasks, measures.load
    if not matters(measures, lost):
        return None
    if measures.has_indices:
        slowest = sorted(tasks.slowest.items(), key=lambda entry: -entry[1])[: min(_INDICES_NAMED, measures.stragglers)]
        usual = load.seconds / max(1.0, load.samples)
        evidence = [
            f"{measures.stragglers} of {tasks.warm.samples:,} samples took many times the usual {duration(usual)}.",
            "The slowest indices: " + ", ".join(f"{key} ({duration(seconds)})" for key, seconds in slowest) + ".",
        ]
    else:
        longest = max(task.seconds for task in tasks.latest)
        evidence = [
            f"{measures.stragglers} of {tasks.warm.tasks:,} batches took many times the usual "
            f"{duration(load.seconds)}, lately up to {duration(longest)}."
        ]
    evidence.append(_spots(measures, collating=False))
    return slow(measures, "stragglers", lost, evidence, remedies.for_stragglers(measures))


def _slow_sampler(measures: Measures) -> Finding | None:
    lost = measures.stats.steps.sampler
    if not matters(measures, lost) or measures.setup.iterable:
        return None
    evidence = [
        f"{measures.setup.sampler} takes {duration(lost / max(1, measures.batches))} for each batch, in the trainer, "
        f"beside a step of {duration(measures.step)}. That is {lost / measures.wait:.0%} of the wait."
    ]
    return slow(measures, "slow-sampler", lost, evidence, remedies.for_sampler(measures))


def _handover(measures: Measures) -> Finding | None:
    """The workers keep up, and yet every step waits: the trainer is busy receiving the batches."""
    usual = measures.usual_wait()
    lost = min(measures.unexplained, usual * measures.batches)
    if not measures.workers or not measures.stats.tasks.latest:
        return None
    if not matters(measures, lost) or lost < _LEAST_HANDOVER * measures.steady:
        return None
    evidence = [
        f"The workers load a batch in {duration(measures.load.seconds)}, but it takes {duration(usual)} to pass to "
        f"the trainer, beside a step of {duration(measures.step)}."
    ]
    return slow(measures, "cpu-bound", lost, evidence, remedies.for_handover(measures))
