"""Pipelines on real libraries, under torch's loader and under unstall's with only the import changed. Linux only.

    python benchmarks/libraries.py                            every row
    python benchmarks/libraries.py pyg --rounds 5             this row, in place of its earlier results
    python benchmarks/libraries.py --fixed-costs              start-up, the gap between epochs, and a large sampler

Run it with nothing else busy. It prints a Markdown table, and writes libraries.json or fixed-costs.json.
A figure covers three epochs, start-up included, in the main process and all its descendants. Each cell has torch's
median, unstall's, and the second divided by the first. The exit status is 1 if unstall is over 10% worse in any cell,
beyond 50 MB of memory or 1 MB read, or if a row fails. Fixed costs are only reported.
"""

import argparse
import contextlib
import ctypes
import datetime
import functools
import gc
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from compare import positive
from comparison import isolation, results, tables
from memory import Records, megabytes, records
from torch.utils import data

import unstall

from workloads import Ready

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
import pipelines

EPOCHS = 3
BATCH_SIZE = 32  # for pipelines that ask for less
TOLERANCE = 0.1
RUN_TIMEOUT_SECONDS = 120
SECONDS_BETWEEN_SAMPLES = 0.03  # of memory; about as long as one takes
PR_SET_CHILD_SUBREAPER = 36
LOADERS = {"torch": data.DataLoader, "unstall": unstall.DataLoader}


class Figure(NamedTuple):
    label: str
    more_is_better: bool = False
    allowance: float = 0  # by how much unstall may be worse, on top of the tolerance

    def is_worse(self, ours, theirs):
        if self.more_is_better:
            return ours < theirs * (1 - TOLERANCE)
        return ours > theirs * (1 + TOLERANCE) + self.allowance


FIGURES = {
    "rate": Figure("batches/s", more_is_better=True),
    "cpu": Figure("CPU seconds"),
    "memory": Figure("peak MB added", allowance=50),
    "read": Figure("MB read", allowance=1),
}


# ---- The rows ----


class Hdf5Chunks(pipelines.Hdf5Rows):
    """Keeps the array open, and with it HDF5's cache of the chunks that were inflated last."""

    images = None

    def __getitem__(self, index):
        import h5py

        if self.images is None:
            self.images = h5py.File(self.path, "r")["images"]
        return index, self.images[index]


def hdf5_in_order(folder):
    """Each batch is one compressed chunk, which is inflated once if one worker loads the whole batch."""
    import h5py

    path = folder / "chunks.h5"
    if not path.exists():
        images = np.random.default_rng(0).integers(0, 16, (pipelines.SIZE, 64, 64, 3), np.uint8)
        with h5py.File(path, "w") as file:
            chunk = (min(BATCH_SIZE, len(images)), 64, 64, 3)
            file.create_dataset("images", data=images, chunks=chunk, compression="gzip", compression_opts=1)
    return pipelines.Pipeline(Hdf5Chunks(path), {"num_workers": 8})


def python_records(_folder):
    return pipelines.Pipeline(Records(list(records(pipelines.SIZE))), {"batch_size": 256, "shuffle": True})


class LastFile(data.Dataset):
    """Each file holds the samples of one batch, and the one that was read last stays decoded."""

    def __init__(self, paths):
        self.paths = paths
        self.path = None
        self.images = None

    def __len__(self):
        return len(self.paths) * BATCH_SIZE

    def __getitem__(self, index):
        path = self.paths[index // BATCH_SIZE]
        if path != self.path:
            with np.load(path) as file:
                self.images = file["images"]
            self.path = path
        return index, self.images[index % BATCH_SIZE]


def last_file_kept(folder):
    paths = [folder / f"{number}.npz" for number in range(pipelines.SIZE // BATCH_SIZE)]
    for number, path in enumerate(paths):
        if not path.exists():
            images = np.random.default_rng(number).integers(0, 16, (BATCH_SIZE, 64, 64, 3), np.uint8)
            np.savez_compressed(path, images=images)
    return pipelines.Pipeline(LastFile(paths), {})


ROWS = {build.__name__: build for build in [*pipelines.PIPELINES, hdf5_in_order, python_records, last_file_kept]}
# Numbers of samples that make an epoch last about half a second under torch's loader, on two cores.
DEFAULT_SIZE = 3000
SIZES = {
    "timm_training": 600,
    "timm_evaluation": 1600,
    "albumentations_training": 600,
    "monai_training": 300,
    "monai_evaluation": 1500,  # fewer than that, since each run must fill its cache first
    "pyg": 2000,
    "webdataset_stream": 1300,
    "datasets_table": 1600,
    "padding_collator": 6000,
    "sequence_to_sequence_collator": 6000,
    "python_records": 100_000,
}


# ---- One run, in a process of its own ----


class Usage(NamedTuple):
    cpu_seconds: float
    bytes_read: int


def usage_so_far():
    """Of this process and of all the descendants that it has ever had.

    The kernel adds a process's counts to those of the one that reaps it. So what is not yet in this process's counts is
    in those of a descendant that is still there, as long as no orphan has left the family: see `adopt_orphans`.
    """
    me = psutil.Process()
    own = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in own)
    bytes_read = me.io_counters().read_chars
    for process in me.children(recursive=True):
        times = process.cpu_times()
        cpu_seconds += times.user + times.system + times.children_user + times.children_system
        bytes_read += process.io_counters().read_chars
    return Usage(cpu_seconds, bytes_read)


def adopt_orphans():
    """Make a descendant whose parent dies a child of this process, so that what it has used is not lost."""
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError("This kernel does not let a process adopt orphans, so CPU time cannot be added up.")


def run_epochs(make, pipeline, workers):
    """Returns the batches per second. The loader's workers have stopped by then."""
    options = {"num_workers": workers, **pipeline.options}
    options["batch_size"] = max(BATCH_SIZE, options.get("batch_size", 1))
    start = time.perf_counter()
    loader = make(pipeline.dataset, **options)
    batches = sum(1 for _ in range(EPOCHS) for _ in loader)
    seconds = time.perf_counter() - start
    if hasattr(loader, "close"):
        loader.close()
    return batches / seconds


def timed_run(build, make, workers):
    pipeline = build()
    adopt_orphans()
    before = usage_so_far()
    rate = run_epochs(make, pipeline, workers)
    after = usage_so_far()
    megabytes_read = (after.bytes_read - before.bytes_read) / 1e6
    return {"rate": rate, "cpu": after.cpu_seconds - before.cpu_seconds, "read": megabytes_read}


def watched_run(build, make, workers, watcher):
    pipeline = build()
    gc.collect()  # or what the build has left would be freed during the run, and hide what the loader adds
    ctypes.CDLL(None).malloc_trim(0)
    watcher.send("begin")
    watcher.recv()
    run_epochs(make, pipeline, workers)
    watcher.send("end")
    return {"memory": watcher.recv()}


def watch_memory(run):
    """Sample the memory from one message of a run to its next, and send it the most that was added."""
    run.recv()
    before = megabytes()
    run.send("ready")
    samples = [before]
    while not run.poll(SECONDS_BETWEEN_SAMPLES):
        samples.append(megabytes())
    run.send(max(samples) - before)


@contextlib.contextmanager
def memory_watcher():
    """Gives a pipe to a process that runs `watch_memory` on this one and its descendants."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=watch_memory, args=(theirs,))
    process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def in_new_process(function, *arguments, timeout=RUN_TIMEOUT_SECONDS):
    def work():
        torch.set_num_threads(1)
        torch.manual_seed(0)
        return function(*arguments), None

    with isolation.running(work, timeout) as result:
        return result


def take_turns(loaders, rounds, measure):
    """Returns the values that `measure(make)` gave, by loader and then by figure."""
    values = {name: {} for name in loaders}
    for number in range(rounds):
        for name in reversed(loaders) if number % 2 else loaders:
            for figure, value in measure(loaders[name]).items():
                values[name].setdefault(figure, []).append(value)
    return values


def measure_row(name, options):
    """Runs in a process of its own, so that no row carries the libraries of another."""
    pipelines.SIZE = max(BATCH_SIZE, round(SIZES.get(name, DEFAULT_SIZE) * options.scale))
    # A first build leaves the imports, files and raw samples. Each run builds a dataset of its own from them, since it
    # would pay for copying the pages of one that it shared with this process.
    pipelines.jpeg = functools.cache(pipelines.jpeg)
    pipelines.sentence = functools.cache(pipelines.sentence)
    build = functools.partial(ROWS[name], Path(tempfile.mkdtemp()))
    build()
    gc.collect()
    gc.freeze()

    def timed(make):
        return in_new_process(timed_run, build, make, options.workers)

    def watched(make):
        with memory_watcher() as watcher:
            return in_new_process(watched_run, build, make, options.workers, watcher)

    # Memory has runs of its own, since reading it slows the processes that are read. It varies little.
    speed = take_turns(LOADERS, options.rounds, timed)
    memory = take_turns(LOADERS, max(1, options.rounds // 2), watched)
    rounds = {loader: speed[loader] | memory[loader] for loader in LOADERS}
    return {"samples": pipelines.SIZE, "default_workers": options.workers, "rounds": rounds}


# ---- Fixed costs ----


def first_batch(make, scale, record_count, workers):
    dataset = Records(list(records(round(record_count * scale)))) if record_count else Ready(1000, 4)
    loader = make(dataset, BATCH_SIZE, shuffle=True, num_workers=workers)
    start = time.perf_counter()
    batches = iter(loader)
    next(batches)
    return {"ms to the first batch": 1000 * (time.perf_counter() - start)}


def epoch_gap(make, scale):
    loader = make(Records(list(records(round(100_000 * scale)))), 256, shuffle=True, num_workers=20)
    arrivals = [[time.perf_counter() for _ in loader] for _ in range(EPOCHS)]
    gaps = [later[0] - earlier[-1] for earlier, later in itertools.pairwise(arrivals)]
    return {"ms between epochs": 1000 * statistics.mean(gaps)}


class Labels(data.Dataset):
    """Loads a whole batch at no cost, so that only the sampler counts."""

    def __getitems__(self, indices):
        return [0]


def weighted_sampler(make, scale):
    size = round(5_000_000 * scale)
    sampler = data.WeightedRandomSampler(torch.rand(size, dtype=torch.double), size)
    loader = make(Labels(), 4096, sampler=sampler, num_workers=2)
    resident = psutil.Process().memory_info().rss
    start, cpu_start = time.perf_counter(), time.process_time()
    arrivals = [time.perf_counter() for _ in loader]
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "ms to the first batch": 1000 * (arrivals[0] - start),
        "ms for an epoch": 1000 * (arrivals[-1] - start),
        "CPU ms in the main process": 1000 * (time.process_time() - cpu_start),
        "peak MB added to the main process": (peak - resident) / 1e6,
    }


FIXED_COSTS = {
    "trivial_1_worker": functools.partial(first_batch, record_count=0, workers=1),
    "trivial_2_workers": functools.partial(first_batch, record_count=0, workers=2),
    "trivial_4_workers": functools.partial(first_batch, record_count=0, workers=4),
    "100k_records_2_workers": functools.partial(first_batch, record_count=100_000, workers=2),
    "1m_records_2_workers": functools.partial(first_batch, record_count=1_000_000, workers=2),
    "100k_records_20_workers": epoch_gap,
    "weighted_sampler_5m": weighted_sampler,
}


def measure_fixed_cost(name, options):
    function = FIXED_COSTS[name]
    loaders = dict(LOADERS)
    if function is epoch_gap:
        loaders["persistent"] = functools.partial(data.DataLoader, persistent_workers=True)
    return {"rounds": take_turns(loaders, options.rounds, lambda make: in_new_process(function, make, options.scale))}


# ---- The tables ----


def print_line(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def medians(record, figure):
    return {loader: statistics.median(values[figure]) for loader, values in record["rounds"].items()}


def ratio(median):
    return f"{median['unstall'] / median['torch']:.2f}" if median["torch"] > 0 else ""


def print_row(name, record):
    """Returns whether unstall is worse in any figure."""
    cells = []
    has_lost = False
    for key, figure in FIGURES.items():
        median = medians(record, key)
        cell = f"{tables.number(median['torch'])} / {tables.number(median['unstall'])} ({ratio(median)})"
        if figure.is_worse(median["unstall"], median["torch"]):
            cell = f"**{cell} worse**"
            has_lost = True
        cells.append(cell)
    print_line(name, *cells)
    return has_lost


def print_fixed_cost(name, record):
    for figure in record["rounds"]["torch"]:
        median = medians(record, figure)
        values = [tables.number(median.get(loader)) for loader in ("torch", "persistent", "unstall")]
        print_line(name, figure, *values, ratio(median))
    return False


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; with --fixed-costs: {', '.join(FIXED_COSTS)}")
    add("--fixed-costs", action="store_true", help="measure those, in place of the pipelines")
    add("--workers", type=int, default=2, metavar="N", help="for rows without a number of their own; default: 2")
    add("--rounds", type=positive(int), default=3, metavar="N", help="default: 3; memory gets half as many")
    add("--scale", type=positive(float), default=1.0, metavar="FACTOR", help="multiplies the number of samples")
    add("--out", type=Path, default=Path(__file__).with_name("results"), metavar="FOLDER", help="default: %(default)s")
    return parser


def main():
    parser = make_parser()
    options = parser.parse_args()
    if options.fixed_costs:
        known, measure, show = FIXED_COSTS, measure_fixed_cost, print_fixed_cost
        path = options.out / "fixed-costs.json"
        heads = ["case", "figure", "torch", "torch, persistent workers", "unstall", "unstall / torch"]
    else:
        known, measure, show = ROWS, measure_row, print_row
        path = options.out / "libraries.json"
        heads = ["torch / unstall (ratio)", *(figure.label for figure in FIGURES.values())]
    if unknown := set(options.names) - set(known):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if sys.platform != "linux":
        parser.error("measuring needs Linux")
    try:
        saved = results.load(path) if path.exists() else {}
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {path}: {error}")

    warnings.filterwarnings("ignore", "This DataLoader will create")
    setting = {"date": datetime.date.today().isoformat(), "machine": results.machine(), "scale": options.scale}
    print_line(*heads)
    print_line(*["---"] * len(heads))
    status = 0
    for name in options.names or known:
        try:
            record = in_new_process(measure, name, options, timeout=float("inf"))  # each run has a timeout of its own
        except isolation.Failed as error:
            record = {"failed": str(error)}
            print_line(name, "**failed:** " + " ".join(str(error).split()))
        if "failed" in record or show(name, record):
            status = 1
        saved[name] = setting | record
        results.save(path, saved)
    print(f"\nWritten to {path}")
    return status


if __name__ == "__main__":
    sys.exit(main())
