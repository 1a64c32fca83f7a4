"""Workers on a Ray cluster of two nodes on this machine. Run it with nothing else busy.

python benchmarks/ray_workers.py [--seconds S] [scaling | intake]
"""

import argparse
import functools
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import unstall

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import loopback

WAIT, BATCH, ACTORS = 0.02, 16, 8
WARM_UP_SECONDS, LONGEST_START_SECONDS = 2.0, 45.0
# The shape of a sample of floats, and the size of a batch.
INTAKES = {"4 KiB": ((16,), 64), "1 MiB": ((4096,), 64), "9.2 MiB": ((3, 112, 112), 64), "37 MiB": ((3, 224, 224), 64)}


def load(index):
    time.sleep(WAIT)
    return {"x": np.full(16, index, np.float32), "pid": os.getpid()}


class Waiting:
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return load(index)


class Rows:
    def __call__(self, row):
        return load(row["data"])


class Ready:
    """Samples that cost nothing to make, so that only moving them counts."""

    def __init__(self, shape):
        self.sample = torch.rand(shape)

    def __len__(self):
        return 1_000_000_000

    def __getitem__(self, index):
        return {"x": self.sample, "pid": os.getpid()}


def measure(batches, actors, seconds, others=()):
    """Once all actors have started: batches a second, and the CPU seconds for each in this process and in `others`."""

    def clocks():
        return np.array([time.perf_counter(), time.process_time(), sum(sum(one.cpu_times()[:2]) for one in others)])

    started = set()
    while len(started) < actors:
        started.update(next(batches)["pid"].tolist())
    for span in (WARM_UP_SECONDS, seconds):
        start = clocks()
        for count, _ in enumerate(batches, 1):  # noqa: B007
            if time.perf_counter() - start[0] > span:
                break
    elapsed, own, theirs = (clocks() - start) / count
    return 1 / elapsed, own, theirs


def ours(dataset, batch_size, actors, seconds, others=(), backend="ray"):
    with unstall.DataLoader(dataset, batch_size, num_workers=actors, backend=backend) as loader:
        return measure(iter(loader), actors, seconds, others)


def ray_data(actors, seconds):
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    blocks = int((seconds + LONGEST_START_SECONDS) * actors / WAIT) // BATCH
    source = ray.data.from_numpy([np.arange(BATCH) + BATCH * block for block in range(blocks)])
    mapped = source.map(Rows, compute=ray.data.ActorPoolStrategy(size=actors))
    return measure(iter(mapped.iter_torch_batches(batch_size=BATCH)), actors, seconds)[0]


def scaling(seconds):
    print(f"samples that wait {WAIT * 1000:g} ms, in batches of {BATCH}: samples a second", flush=True)
    one, many = (BATCH * ours(Waiting(), BATCH, actors, seconds)[0] for actors in (1, ACTORS))
    theirs = BATCH * ray_data(ACTORS, seconds)
    print(f"  unstall, 1 actor   {one:8.1f}")
    print(f"  unstall, {ACTORS} actors  {many:8.1f}   {many / one:.2f} x one actor, {many / theirs:.3f} x Ray Data")
    print(f"  Ray Data, {ACTORS} actors {theirs:8.1f}")


def intake(seconds, raylet):
    print("samples that cost nothing, from 2 actors: CPU ms for each batch on the main process's node", flush=True)
    print(f"  {'batch':<10}{'main':>10}{'raylet':>10}{'batches/s':>11}{'main, local workers':>24}")
    for name, (shape, size) in INTAKES.items():
        run = functools.partial(ours, Ready(shape), size, 2, seconds / 5)
        (rate, own, store), local = run([raylet]), run(backend="local")[1]
        print(f"  {name:<10}{own * 1000:>10.2f}{store * 1000:>10.2f}{rate:>11.0f}{local * 1000:>24.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["scaling", "intake"])
    parser.add_argument("--seconds", type=float, default=20.0, help="for each rate")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with loopback.cluster(object_store_memory=1 << 30) as nodes:
        (raylet,) = (child for child in psutil.Process().children() if child.name() == "raylet")
        nodes.add(ACTORS + 1, object_store_memory=1 << 30)  # one to spare, for Ray Data's own tasks
        if options.part != "intake":
            scaling(options.seconds)
        if options.part != "scaling":
            intake(options.seconds, raylet)


if __name__ == "__main__":
    main()
