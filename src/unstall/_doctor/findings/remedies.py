"""The advice for each finding in `supply`: what to change, and the rate that it should bring."""

import math

from unstall._doctor.findings.base import Advice, set_options
from unstall._doctor.findings.images import advise_on_images
from unstall._doctor.formatting import counted
from unstall._doctor.measures import EPSILON, Measures

_HEADROOM = 1.5  # the supply to aim for, over the demand
_MIN_STEP_SECONDS = 0.002  # to aim for: a loop with no step in it would otherwise want endless threads
_MAX_THREADS = 64  # for each worker
_MANY_WORKERS = 32  # beyond this, a prediction is trusted only as far as twice the present number
_OVERBOOKING = 0.25  # of a worker, by which the cores may be overbooked
_MIN_CHUNKS_PER_BATCH = 0.75  # with fewer reads than this, several batches lie in one chunk

# The batches to load ahead: from twice the default, to what memory is likely to hold.
_MIN_DEPTH = 4
_MAX_DEPTH = 64

# More workers are worth advising if they multiply the rate by so much, or reach this share of the rate with no wait.
_MIN_WORKER_GAIN = 1.25
_NEARLY_NO_WAIT = 0.95

_WIDEN_AFFINITY = (
    "Widen the affinity, so that more workers can run at once: call os.sched_setaffinity(0, range(os.cpu_count())) in "
    "worker_init_fn, or remove what narrows it, such as taskset, OMP_PROC_BIND or KMP_AFFINITY."
)


def for_layout(measures: Measures) -> Advice | None:
    """Advises another layout of the data, if the present one keeps more workers from helping."""
    setup = measures.setup
    has_every_shard = setup.shards is not None and setup.shards <= max(1, measures.workers)
    if measures.idle_workers or has_every_shard:
        return Advice(
            f"The stream has only {counted(setup.shards or measures.processes, 'shard')} for this rank, so more "
            "workers would have nothing to read. Write it as more shards, at least one for each worker.",
            otherwise="Or, if decoding is the cost, unstall.shard(stream, transform) divides that between the workers.",
        )
    reads = measures.chunk_reads.number
    if reads and reads < _MIN_CHUNKS_PER_BATCH * measures.batches:
        return Advice(
            "A chunk spans several batches, so each worker reads it again. Make batch_size a multiple of the chunk, "
            "or read the chunks in an IterableDataset that gives each worker its own."
        )
    return None


def for_io_bound(measures: Measures) -> Advice:
    """Advises more reads at once: on threads where the loader can have them, and otherwise in more workers."""
    setup = measures.setup
    cost = measures.cost
    if setup.kind == "prefetch":
        return _for_prefetch_source("Let the source read several samples at once, or move its data to faster storage.")
    threads_needed = (cost.seconds + cost.straggling) / _target_interval(measures)  # in all the workers together
    if _can_use_threads(measures) and setup.threads < _MAX_THREADS:
        return _more_threads(measures, threads_needed)
    workers = _limit_workers(measures, threads_needed / setup.threads)
    if workers <= measures.workers:
        return Advice("Move the data to faster storage, or keep it in memory with unstall.cache(dataset).")
    interval = cost.seconds / workers / setup.threads
    return _advise_workers(measures, workers, rate=measures.sure_rate_with(interval, cost.cpu))


def for_cpu_bound(measures: Measures) -> Advice:
    """Advises more workers if they would help, and otherwise less work for each batch."""
    if measures.setup.kind == "prefetch":
        return _for_prefetch_source("Make the source cheaper: its one thread computes all the time.")
    more_workers = _more_workers(measures)
    if more_workers is not None:
        return more_workers
    less_work = _less_work(measures)
    if measures.cores_if_widened is not None and _lacks_cores(measures):
        return Advice(_WIDEN_AFFINITY, otherwise=f"If it is meant to be so narrow: {less_work.change}")
    return less_work


def _less_work(measures: Measures) -> Advice:
    setup = measures.setup
    cost = measures.cost
    if measures.workers and cost.cpu < _MIN_STEP_SECONDS and not _lacks_cores(measures):
        change = "Batches are so cheap that passing them on is much of the cost. Use a larger batch_size."
        if setup.remote:
            return Advice(change, otherwise='Or leave out backend="ray", which pays only for expensive samples.')
        return Advice(change)

    why = _why_no_more_workers(measures)
    about_images = advise_on_images(measures, why)
    if about_images is not None:
        return about_images
    if setup.iterable:
        return Advice(f"{why} Do that work once, ahead of training, or on the GPU.")
    if setup.cached:
        change = (
            f"{why} Leave only the random steps in the cache's transform, see that "
            "its max_bytes holds every sample, and move expensive steps to the GPU."
        )
        if measures.stats.steps.epochs < 2:
            change += " The cache only fills in the first epoch."
        return Advice(change)
    return Advice(
        f"{why} Wrap the dataset in unstall.cache(dataset, transform=...), with only the random steps in transform.",
        otherwise="That saves only the other steps. Random steps that are expensive belong on the GPU.",
    )


def for_slow_collate(measures: Measures) -> Advice:
    """Advises unstall's stacking in place of torch's, or else more workers or a cheaper collation."""
    setup = measures.setup
    if setup.collate_fn is not None:
        cheaper = f"Make {setup.collate_fn} cheaper: work on whole tensors, or move the work to the GPU."
    elif setup.kind == "torch" and measures.workers:
        return Advice("Use unstall.DataLoader, which stacks batches in memory that it reuses.")
    else:
        cheaper = "Return fewer and smaller values from the dataset: a few tensors, and images as uint8."
    more_workers = _more_workers(measures)
    if more_workers is not None:
        return Advice(more_workers.change, rate=more_workers.rate, otherwise=f"Or {cheaper[0].lower()}{cheaper[1:]}")
    return Advice(cheaper, rate=_rate_without_collation(measures), condition="if collation cost nothing")


def for_oversubscribed(measures: Measures, busy_threads: int) -> Advice:
    """Advises one thread for each worker, and no more workers than cores. `busy_threads` are those of one worker."""
    cost = measures.cost
    whole_cores = max(1, math.floor(measures.cores))
    workers = min(measures.workers, whole_cores)
    if measures.cores_if_widened is not None:
        return Advice(_WIDEN_AFFINITY, otherwise=f"If it is meant to be so narrow, set num_workers={workers}.")
    if busy_threads > 1:
        change = "Give each worker one thread: set OMP_NUM_THREADS=1, and call cv2.setNumThreads(0) if it uses OpenCV."
        if workers < measures.workers:
            return Advice(change, otherwise=f"Set num_workers={workers}.")
        return Advice(change)
    return Advice(
        f"Set num_workers={workers}: more only take turns, use memory and slow the main process.",
        rate=measures.rate_with((cost.cpu + cost.blocked) / workers, cost.cpu),
        otherwise="A higher rate takes cheaper samples or more cores.",
    )


def for_stragglers(measures: Measures) -> Advice:
    """Advises loading far enough ahead that training goes on while a sample is late."""
    setup = measures.setup
    cost = measures.cost
    if not _can_share_samples(measures):
        return _deeper_buffer(measures)
    mend = "Make those samples cheaper, or leave them out."
    if setup.has_prefetch_factor:
        return Advice("Leave out prefetch_factor, which keeps the buffer too shallow to ride them out.", otherwise=mend)

    seconds = (cost.seconds + cost.straggling) / setup.threads
    # The buffer has to fill between stragglers, which takes more headroom than an even flow does.
    workers = _limit_workers(measures, _HEADROOM * seconds / _target_interval(measures))
    if workers > measures.workers:
        change = set_options(measures, workers=workers)
    elif setup.kind == "unstall":
        return Advice(
            mend,
            rate=measures.rate_without(measures.lost_to_stragglers),
            otherwise="If the order of batches does not matter, in_order=False lets the others pass.",
        )
    else:
        change = "Use unstall.DataLoader"
        workers = measures.workers
    return Advice(
        f"{change}, so that the other workers load far enough ahead to ride them out.",
        rate=measures.sure_rate_with(seconds / workers, cost.cpu),
        otherwise="Or make those samples cheaper.",
    )


def for_slow_sampler(measures: Measures) -> Advice:
    """Advises a cheaper sampler."""
    rate = measures.rate_without(measures.stats.steps.sampler_seconds)
    if measures.loads_in_background:
        rate = min(rate, 1 / max(measures.interval, EPSILON))
    return Advice(
        f"Move the work out of {measures.setup.sampler}.__iter__: do it once in __init__, or draw a whole epoch's "
        "indices in one NumPy or torch call. Workers cannot help, since the main process runs the sampler.",
        rate=rate,
    )


def for_slow_handover(measures: Measures) -> Advice:
    """Advises batches that cost the main process less to receive."""
    fewer_objects = "Put fewer Python objects in a batch: one tensor for each field is the cheapest to send."
    if measures.setup.kind != "torch":
        return Advice(fewer_objects, otherwise="A larger batch_size makes for fewer batches.")
    return Advice("Use unstall.DataLoader, which passes tensors at far less cost.", otherwise=fewer_objects)


def _for_prefetch_source(change: str) -> Advice:
    """``prefetch`` has one thread, and nothing to tune."""
    return Advice(f"{change} As a Dataset under unstall.DataLoader, it can be read by several workers.")


def _more_threads(measures: Measures, threads_needed: float) -> Advice:
    setup = measures.setup
    cost = measures.cost
    workers = measures.workers or 2
    wanted = max(2 * setup.threads, threads_needed / workers)
    next_power_of_two = 2 ** math.ceil(math.log2(wanted))
    threads = min(_MAX_THREADS, next_power_of_two)

    change = set_options(measures, f"threads_per_worker={threads}", workers=0 if measures.workers else workers)
    otherwise = 'If __getitem__ is not safe for threads, use num_workers="auto".'
    if not setup.cached:
        otherwise += " unstall.cache(dataset) spares later epochs the reads."
    interval = max(cost.collating, cost.seconds / threads, cost.cpu) / workers
    return Advice(
        f"{change}, so that the reads overlap.",
        rate=measures.sure_rate_with(interval, cost.cpu),
        otherwise=otherwise,
    )


def _more_workers(measures: Measures) -> Advice | None:
    """Advises as many workers as training needs and the cores allow. Returns None if more would not help."""
    cost = measures.cost
    seconds = cost.cpu if measures.setup.threads > 1 else cost.seconds - cost.queued  # of one worker, for a batch
    cores_allow = math.floor(measures.cores * seconds / max(cost.cpu, EPSILON) + _OVERBOOKING)
    needed = seconds / _target_interval(measures)
    workers = _limit_workers(measures, min(cores_allow, needed))

    # Whatever keeps these workers from their cores will keep new ones too.
    interval = (seconds + cost.queued) / workers
    rate = measures.rate_with(interval, cost.cpu)
    rate_with_no_wait = measures.rate_with(interval=0.0, cpu=0.0)
    worthwhile_rate = min(_MIN_WORKER_GAIN * measures.rate, _NEARLY_NO_WAIT * rate_with_no_wait)
    if workers <= measures.workers or rate < worthwhile_rate:
        return None
    return _advise_workers(measures, workers, measures.sure_rate_with(interval, cost.cpu))


def _deeper_buffer(measures: Measures) -> Advice:
    """Advises enough batches ahead to last through the longest recent task."""
    longest = max(task.seconds for task in measures.stats.tasks.latest)
    batches = _HEADROOM * longest / max(measures.step_seconds, _MIN_STEP_SECONDS)
    depth = math.ceil(batches / measures.total_threads)
    depth = max(_MIN_DEPTH, min(_MAX_DEPTH, depth))
    name = "depth" if measures.setup.kind == "prefetch" else "prefetch_factor"
    arguments = f"{name}={depth}"
    if not measures.loads_in_background:
        arguments = f"num_workers=1, {arguments}"
    return Advice(f"Set {arguments}, so that there are batches in hand while one is late.")


def _rate_without_collation(measures: Measures) -> float:
    cost = measures.cost
    if not measures.loads_in_background:
        return measures.rate_without(cost.collating * measures.batches)
    loading = cost.seconds - cost.collating
    return measures.rate_with(loading / measures.total_threads, min(loading, cost.cpu))


def _target_interval(measures: Measures) -> float:
    """The interval between batches that there is a point in reaching."""
    return max(measures.step_seconds, _MIN_STEP_SECONDS, measures.cost.cpu / measures.cores) / _HEADROOM


def _limit_workers(measures: Measures, needed: float) -> int:
    """Rounds a number of workers up, to at least one and at most what a prediction is trusted for."""
    trusted = max(_MANY_WORKERS, 2 * measures.workers)
    return max(1, min(math.ceil(needed), trusted, measures.setup.shards or trusted))


def _can_use_shared_mode(measures: Measures) -> bool:
    """Whether unstall's shared mode, with its threads and "auto", is open to this loader."""
    return not measures.setup.iterable and not measures.setup.torch_mode


def _can_share_samples(measures: Measures) -> bool:
    """Whether unstall's loader could spread the samples of one batch over workers and threads."""
    return _can_use_shared_mode(measures) and measures.setup.by_sample


def _can_use_threads(measures: Measures) -> bool:
    """Threads would each read a chunk again, and may be refused for a dataset that loading changes."""
    is_plain = measures.setup.suits_threads and not measures.stats.changes_dataset and not measures.chunk_reads.number
    return _can_share_samples(measures) and (is_plain or measures.setup.threads > 1)


def _lacks_cores(measures: Measures) -> bool:
    """Whether the cores of this machine are taken, by this job or by others."""
    if measures.setup.remote:
        return False
    cost = measures.cost
    cores_in_use = max((cost.cpu + measures.step_cpu) * measures.rate, cost.cpu / measures.interval)
    return cost.waits_for_cores or _MIN_WORKER_GAIN * cores_in_use > measures.cores


def _why_no_more_workers(measures: Measures) -> str:
    if _lacks_cores(measures):
        return "More workers would find no free core."
    if measures.cost.waits_for_cores:
        return "The workers wait for cores on their nodes: raise num_cpus in ray_options, or make them compute less."
    return "More workers would gain little."


def _advise_workers(measures: Measures, workers: int, rate: float | None) -> Advice:
    """Advises this number of workers. `rate` is what they give if each can do a full share."""
    setup = measures.setup
    change = f"Set num_workers={workers}" if setup.iterable else set_options(measures, workers=workers)
    if setup.iterable and setup.shards is None:
        return Advice(f"{change}, if the stream has a shard for each, and each reads only its own.")
    otherwise = ""
    if _can_use_shared_mode(measures):
        otherwise = 'With unstall, num_workers="auto" finds the number of workers.'
    return Advice(f"{change}.", rate=rate, otherwise=otherwise)
