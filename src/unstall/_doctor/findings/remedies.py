"""What to change when loading cannot keep up, and the rate that it should bring."""

import math

from unstall._doctor.findings.base import Advice, use
from unstall._doctor.measures import Measures

_HEADROOM = 1.5  # supply to aim for, over demand
_MOST_THREADS = 64  # for each worker
_MANY_WORKERS = 32  # beyond this, a forecast is trusted only as far as twice the present number
_SHALLOWEST, _DEEPEST = 4, 64  # batches ahead: twice the default, and what memory is likely to hold
_SHORTEST_STEP = 0.002  # to aim for: a loop with no step in it would otherwise want endless threads
_WORTH_MORE_WORKERS = 1.25  # times the rate, unless they end the wait
_ENDS_THE_WAIT = 0.95  # of the rate with no wait at all
_SPARE_WORKER = 0.25  # of a worker, by which the cores may be overbooked
_AUTO = 'With unstall.DataLoader, num_workers="auto" finds the number of workers.'


def _target(measures: Measures, cpu: float) -> float:
    """The interval between batches that there is a point in reaching."""
    return max(measures.step, _SHORTEST_STEP, cpu / measures.cores) / _HEADROOM


def _workers_for(measures: Measures, needed: float) -> int:
    return max(1, min(math.ceil(needed), max(_MANY_WORKERS, 2 * measures.workers)))


def _can_share(measures: Measures) -> bool:
    """Whether unstall's shared mode, with its threads and "auto", is open to this loader."""
    return not measures.setup.iterable and not measures.setup.torch_mode


def _set_workers(measures: Measures, workers: int) -> str:
    if not measures.setup.iterable:
        return f"{use(measures, f'num_workers={workers}')}."
    shards = ", each reading its own share of the stream" if workers > 1 and measures.workers < 2 else ""
    return f"Set num_workers={workers}{shards}."


def _for_source(change: str) -> Advice:
    """``prefetch`` has one thread, and nothing to tune."""
    return Advice(f"{change} As a Dataset under unstall.DataLoader, it can be read by several workers.")


def for_waiting(measures: Measures) -> Advice:
    setup, load = measures.setup, measures.load
    if setup.kind == "prefetch":
        return _for_source("Let the source read several samples at once, or move its data to faster storage.")
    needed = (load.seconds + load.straggling) / _target(measures, load.cpu)  # workers, or threads in all
    if not (_can_share(measures) and setup.by_sample) or setup.threads >= _MOST_THREADS:
        workers = _workers_for(measures, needed / setup.threads)
        if workers <= measures.workers:
            return Advice("Move the data to faster storage, or keep it in memory with unstall.cache(dataset).")
        interval = load.seconds / workers / setup.threads
        return Advice(_set_workers(measures, workers), measures.rate_with(interval, load.cpu))
    workers = measures.workers or 2
    threads = min(_MOST_THREADS, 2 ** math.ceil(math.log2(max(2 * setup.threads, needed / workers))))
    interval = max(load.collating, load.seconds / threads) / workers
    arguments = f"num_workers={workers}, " * (not measures.workers) + f"threads_per_worker={threads}"
    return Advice(
        f"{use(measures, arguments)}, so that the reads overlap.",
        measures.rate_with(max(interval, load.cpu / workers), load.cpu),
        'If __getitem__ is not safe for threads, use num_workers="auto".'
        + " unstall.cache(dataset) spares later epochs the reads." * (not setup.cached),
    )


def _more_workers(measures: Measures) -> Advice | None:
    """None if they would not help."""
    load = measures.load
    seconds = load.cpu if measures.setup.threads > 1 else load.seconds - load.queued
    most = math.floor(measures.cores * seconds / max(load.cpu, 1e-9) + _SPARE_WORKER)
    workers = _workers_for(measures, min(most, seconds / _target(measures, load.cpu)))
    # Whatever keeps these workers from their cores will keep new ones too.
    rate = measures.rate_with((seconds + load.queued) / workers, load.cpu)
    worthwhile = min(_WORTH_MORE_WORKERS * measures.rate, _ENDS_THE_WAIT * measures.rate_with(0.0, 0.0))
    if workers <= measures.workers or rate < worthwhile:
        return None
    return Advice(_set_workers(measures, workers), rate, _AUTO if _can_share(measures) else "")


def _lacks_cores(measures: Measures) -> bool:
    """Whether the cores of this machine are taken, by this job or by others."""
    load = measures.load
    in_use = max((load.cpu + measures.main_cpu) * measures.rate, load.cpu / measures.interval)
    return not measures.setup.remote and (load.waits_for_cores or _WORTH_MORE_WORKERS * in_use > measures.cores)


def _why_no_more_workers(measures: Measures) -> str:
    if _lacks_cores(measures):
        return "More workers would find no free core."
    if measures.load.waits_for_cores:
        return "The workers wait for cores on their nodes: raise num_cpus in ray_options, or make them compute less."
    return "More workers would gain little."


def for_computing(measures: Measures) -> Advice:
    setup, load = measures.setup, measures.load
    if setup.kind == "prefetch":
        return _for_source("Make the source cheaper: its one thread computes all the time.")
    if (advice := _more_workers(measures)) is not None:
        return advice
    if measures.workers and load.cpu < _SHORTEST_STEP and not _lacks_cores(measures):
        change = "Batches are so cheap that passing them on is much of the cost. Use a larger batch_size."
        return Advice(change, None, 'Or leave out backend="ray", which pays only for dear samples.' * setup.remote)
    why = _why_no_more_workers(measures)
    if setup.iterable:
        return Advice(f"{why} Do that work once, ahead of training, or on the GPU.")
    if setup.cached:
        filling = " The cache only fills in the first epoch." * (measures.stats.steps.epochs < 2)
        return Advice(
            f"{why} Leave only the random steps in the cache's transform, see that "
            f"its max_bytes holds every sample, and move dear steps to the GPU.{filling}"
        )
    return Advice(
        f"{why} Wrap the dataset in unstall.cache(dataset, transform=...), with only the random steps in transform.",
        measures.rate_with(load.collating / measures.processes, load.collating),
        "Random steps that are dear belong on the GPU.",
        " from the second epoch if those are cheap",
    )


def for_collation(measures: Measures) -> Advice:
    setup, load = measures.setup, measures.load
    rest = load.seconds - load.collating
    free = measures.rate_with(rest / measures.lanes, min(rest, load.cpu))
    if not measures.overlaps:
        free = measures.rate_without(load.collating * measures.batches)
    if setup.collate_fn is None and setup.kind == "torch" and measures.workers:
        return Advice("Use unstall.DataLoader, which stacks batches in memory that it reuses.")
    cheaper = f"Make {setup.collate_fn} cheaper: work on whole tensors, or move the work to the GPU."
    if setup.collate_fn is None:
        cheaper = "Return fewer and smaller values from the dataset: a few tensors, and images as uint8."
    if (advice := _more_workers(measures)) is not None:
        return Advice(advice.change, advice.rate, f"Or {cheaper[0].lower()}{cheaper[1:]}")
    return Advice(cheaper, free, condition=" if collation cost nothing")


def for_crowding(measures: Measures, threads: int) -> Advice:
    load, workers = measures.load, min(measures.workers, max(1, math.floor(measures.cores)))
    if threads > 1:
        change = "Give each worker one thread: set OMP_NUM_THREADS=1, and call cv2.setNumThreads(0) if it uses OpenCV."
        return Advice(change, None, f"Set num_workers={workers}." if workers < measures.workers else "")
    return Advice(
        f"Set num_workers={workers}: more only take turns, use memory and slow the trainer.",
        measures.rate_with((load.cpu + load.blocked) / workers, load.cpu),
        "A higher rate takes cheaper samples or more cores.",
    )


def for_stragglers(measures: Measures) -> Advice:
    setup, load = measures.setup, measures.load
    mend = "Make those samples cheaper, or leave them out."
    if not _can_share(measures) or not setup.by_sample:
        deeper = "depth=" if setup.kind == "prefetch" else "prefetch_factor="
        longest = max(task.seconds for task in measures.stats.tasks.latest)
        depth = min(_DEEPEST, math.ceil(_HEADROOM * longest / max(measures.step, _SHORTEST_STEP) / measures.lanes))
        worker = "num_workers=1, " * (not measures.overlaps)
        return Advice(
            f"Set {worker}{deeper}{max(_SHALLOWEST, depth)}, so that there are batches in hand while one is late."
        )
    if setup.capped:
        return Advice("Leave out prefetch_factor, which keeps the buffer too shallow to ride them out.", None, mend)
    seconds = (load.seconds + load.straggling) / setup.threads
    # The buffer has to fill between stragglers, which takes more headroom than an even flow does.
    workers = max(measures.workers, _workers_for(measures, _HEADROOM * seconds / _target(measures, load.cpu)))
    if setup.kind == "unstall" and workers == measures.workers:
        otherwise = "If the order of batches does not matter, in_order=False lets the others pass."
        return Advice(mend, measures.rate_without(measures.lost_to_stragglers), otherwise)
    change = "Use unstall.DataLoader" if workers == measures.workers else use(measures, f"num_workers={workers}")
    return Advice(
        f"{change}, so that the other workers load far enough ahead to ride them out.",
        measures.rate_with(seconds / workers, load.cpu),
        "Or make those samples cheaper.",
    )


def for_sampler(measures: Measures) -> Advice:
    rate = measures.rate_without(measures.stats.steps.sampler)
    if measures.overlaps:
        rate = min(rate, 1 / max(measures.interval, 1e-9))
    return Advice(
        f"Move the work out of {measures.setup.sampler}.__iter__: do it once in __init__, or draw a whole epoch's "
        "indices in one NumPy or torch call. Workers cannot help, since the trainer runs the sampler.",
        rate,
    )


def for_handover(measures: Measures) -> Advice:
    fewer = "Put fewer Python objects in a batch: one tensor for each field is the cheapest to send."
    if measures.setup.kind != "torch":
        return Advice(fewer, None, "A larger batch_size makes for fewer batches.")
    return Advice("Use unstall.DataLoader, which passes tensors at far less cost.", None, fewer)
