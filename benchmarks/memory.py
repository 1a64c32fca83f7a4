"""The memory that workers add, beside torch's loader, for a dataset of Python records. Linux only.

python benchmarks/memory.py [--records N ...] [--workers N ...]

Memory is that of the main process and all its workers, with each shared page counted once. A figure that would not fit
in this machine is left out.
"""

import argparse
import contextlib
import gc
import multiprocessing
import re
import time
import warnings
from pathlib import Path

import psutil
import torch
from torch.utils import data

import unstall

BATCH_SIZE = 512
# To save time, an epoch is cut short at this many records. That understates what torch's workers copy.
MOST_READS = 2_000_000
# A case is left out if it is expected to take more than this share of the free memory, and stopped if it does.
SAFE_SHARE = 0.7
RECORD_BYTES = 550  # as Python objects, a little over the truth


class Records(data.Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return len(record["path"]) + sum(record["box"])


def records(count):
    for number in range(count):
        yield {"path": f"train/{number % 1000:04d}/{number:09d}.jpg", "box": list(range(number, number + 4))}


def megabytes():
    """Of the benchmark's processes. Shared memory is the machine's total: a queued batch is in no process's."""
    me = psutil.Process().parent()
    while True:
        sizes = {process: anonymous_bytes(process) for process in [me, *me.children(recursive=True)]}
        # If one has ended since it was read, the others may have counted its share of their pages again.
        if all(has_memory(process) for process, size in sizes.items() if size):
            return (psutil.virtual_memory().shared + sum(sizes.values())) / 1e6


def anonymous_bytes(process):
    """A shared page is divided among those that share it."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text()))
        return 1024 * int(sizes["Pss_Anon"])
    return 0


def has_memory(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.memory_info().rss > 0
    return False


def free_megabytes():
    return psutil.virtual_memory().available / 1e6


def added_by_workers(make, dataset, workers):
    """After a shuffled epoch. None if memory ran short."""
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[:MOST_READS].numpy()
    floor, before = (1 - SAFE_SHARE) * free_megabytes(), megabytes()
    loader = make(dataset, BATCH_SIZE, sampler=order, num_workers=workers, persistent_workers=True)
    if any(step % 16 == 0 and free_megabytes() < floor for step, _ in enumerate(loader)):
        return None
    return megabytes() - before


def column(name, count, worker_counts, results):
    """Runs in a process of its own, so that one dataset's freed memory does not count for the next."""
    start, before = time.perf_counter(), megabytes()
    dataset = Records(list(records(count)) if name == "torch" else unstall.PackedList(records(count)))
    gc.collect()
    figures = {"dataset": megabytes() - before, "seconds": time.perf_counter() - start}
    make, expected_of_each = data.DataLoader if name == "torch" else unstall.DataLoader, figures["dataset"]
    for workers in worker_counts:
        if workers * expected_of_each > SAFE_SHARE * free_megabytes():
            break
        if (added := added_by_workers(make, dataset, workers)) is None:
            break
        figures[workers], expected_of_each = added, added / workers
    results.send(figures)


def measure(name, count, worker_counts):
    if name == "torch" and count * RECORD_BYTES / 1e6 > SAFE_SHARE * free_megabytes():
        return {}
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=column, args=(name, count, worker_counts, theirs))
    process.start()
    theirs.close()
    figures = ours.recv()
    process.join()
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, nargs="+", default=[1_000_000, 10_000_000], metavar="N")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 16, 48], metavar="N")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    unstall.DataLoader, unstall.PackedList  # noqa: B018 (imported now, so that their modules are not counted)
    gc.freeze()  # or a collection would copy this process's objects into each column's
    worker_counts = sorted(options.workers)
    for count in options.records:
        theirs, ours = (measure(name, count, worker_counts) for name in ("torch", "unstall"))
        print(f"{count:,} records, {min(count, MOST_READS):,} of them read")
        print(f"  {'':<26}{'torch, list':>16}{'unstall, packed':>18}{'ratio':>8}")
        rows = {"seconds": "seconds to build", "dataset": "MB in the dataset"}
        for row, label in (rows | {workers: f"MB added by {workers} workers" for workers in worker_counts}).items():
            cells = [f"{figures[row]:,.1f}" if row in figures else "would not fit" for figures in (theirs, ours)]
            ratio = f"{theirs[row] / ours[row]:.1f}" if row in theirs and ours.get(row, 0) > 0 else ""
            print(f"  {label:<26}{cells[0]:>16}{cells[1]:>18}{ratio:>8}", flush=True)


if __name__ == "__main__":
    main()
