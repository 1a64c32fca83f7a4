"""Many epochs while workers are killed at random instants. Every batch must be that of an undisturbed run.

python benchmarks/soak.py [--epochs 10000] [--kills 200] [--seed 0]

The exit status is 1 if a batch differs, or if memory or descriptors have grown. Linux only.
"""

import argparse
import contextlib
import random
import re
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
import xxhash

import unstall

WORKERS = 3
MOST_GROWTH_MB = 30  # workers that replace the first ones share fewer pages with the main process
MOST_MORE_DESCRIPTORS = 2 * WORKERS * WORKERS  # and inherit descriptors for all others, the one just killed included


class Augmented:
    """Expensive enough for workers to share a batch, large enough to be lent, and random."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.0008)
        return torch.full((8192,), index + random.random()), torch.rand(2), np.random.rand(), index


def workers():
    return [worker for fork_server in psutil.Process().children() for worker in fork_server.children()]


def own_bytes(process):
    """Its share of all but mapped files, whose share moves whenever another program loads the same libraries."""
    sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
    return 1024 * sum(map(int, sizes))


def usage():
    """Megabytes and descriptors of the main process and all below it."""
    while True:
        with contextlib.suppress(psutil.Error, OSError):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            if len(family) == WORKERS + 2:
                return sum(map(own_bytes, family)) / 1e6, sum(one.num_fds() for one in family)
        time.sleep(0.01)


def kill_one(delay, which, killed):
    time.sleep(delay)
    with contextlib.suppress(psutil.Error, ZeroDivisionError):
        alive = workers()
        alive[which % len(alive)].kill()
        killed.append(True)


def run(epochs, kills, seed):
    """A digest of each batch, the number of kills, and the usage after a tenth of the epochs and at the end."""
    draw, digests, killed, killers = random.Random(seed), np.zeros((epochs, 4), np.uint64), [], []
    first = epochs // 10
    doomed = set(draw.sample(range(first + 1, epochs - first // 2), kills))
    generator = torch.Generator().manual_seed(seed)
    with unstall.DataLoader(Augmented(), 8, True, num_workers=WORKERS, generator=generator) as loader:
        for epoch in range(epochs):
            if epoch in doomed:
                killers.append(
                    threading.Thread(target=kill_one, args=(draw.random() / 100, draw.randrange(99), killed))
                )
                killers[-1].start()
            digests[epoch] = [xxhash.xxh64_intdigest(b"".join(f.numpy().tobytes() for f in batch)) for batch in loader]
            if epoch in doomed:
                killers.pop().join()
            if epoch == first:
                start = usage()
        return digests, len(killed), start, usage()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("epochs", 10_000), ("kills", 200), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create|DataLoader worker .* has been replaced")
    torch.set_num_threads(1)
    disturbed, kills, (megabytes, descriptors), end = run(options.epochs, options.kills, options.seed)
    changed = int((disturbed != run(options.epochs, 0, options.seed)[0]).sum())
    print(f"{options.epochs:,} epochs, {kills} kills: {changed} of {disturbed.size:,} batches differ")
    print(f"memory: {megabytes:.0f} MB after a tenth of the epochs, {end[0]:.0f} MB at the end")
    print(f"descriptors: {descriptors} after a tenth of the epochs, {end[1]} at the end")
    return int(
        changed > 0 or not kills or end[0] > megabytes + MOST_GROWTH_MB or end[1] > descriptors + MOST_MORE_DESCRIPTORS
    )


if __name__ == "__main__":
    sys.exit(main())
