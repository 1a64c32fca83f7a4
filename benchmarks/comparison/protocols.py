"""Ways to time a loader, in the main process.

Each returns its figures, named as in `results.FIGURES`, and something that keeps the loader running.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

FEWEST_STEPS = 8  # in a warm-up, and in a timed stretch
WARM_UP_BURSTS = 3  # two may have piled up while the last worker was starting, and would flatter the rate


def _endless(loader):
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise RuntimeError("an epoch had no batches")


def _train(batches, step, seconds, burst, fewest_bursts=1):
    """Seconds from each step to the next, and the CPU time that this process spent outside the steps.

    Workers that each make a whole batch deliver in bursts, so a whole number of those is timed.
    """
    times, in_steps, cpu = [time.perf_counter()], 0.0, time.process_time()
    fewest = max(FEWEST_STEPS, fewest_bursts * burst)
    while times[-1] - times[0] < seconds or len(times) <= fewest or (len(times) - 1) % burst:
        batch = next(batches)
        if step:
            before = time.thread_time()
            step(batch)
            in_steps += time.thread_time() - before
        times.append(time.perf_counter())
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return gaps, max(0.0, time.process_time() - cpu - in_steps)


@dataclass(frozen=True)
class Steady:
    """Epoch after epoch, for `seconds` after a warm-up that begins with the first batch."""

    seconds: float = 0.7
    warm_up: float = 0.2

    def __call__(self, make, job, step, duration):
        start = time.perf_counter()
        batches = _endless(make())
        next(batches)
        first = time.perf_counter() - start
        burst = max(1, job.reads)
        _train(batches, step, self.warm_up * duration, burst, WARM_UP_BURSTS)
        gaps, cpu = _train(batches, step, self.seconds * duration, burst)
        return {
            "rate": len(gaps) / sum(gaps),
            "evenness": statistics.fmean(gaps) / sorted(gaps)[int(0.95 * len(gaps))],
            "cpu": 1000 * cpu / len(gaps),
            "first": 1000 * first,
        }, batches


@dataclass(frozen=True)
class WholeEpoch:
    """From making the loader, through one epoch, to the first batch of the next."""

    def __call__(self, make, job, step, duration):
        start, cpu = time.perf_counter(), time.process_time()
        loader = make()
        times = [time.perf_counter() for _ in loader]
        cpu, second_epoch = time.process_time() - cpu, iter(loader)
        next(second_epoch)
        return {
            "second": 1000 * (time.perf_counter() - times[-1]),
            "epoch": 1000 * (times[-1] - start),
            "first": 1000 * (times[0] - start),
            "cpu": 1000 * cpu / len(times),
        }, second_epoch


@dataclass(frozen=True)
class Audited:
    """A trainer that stops each epoch at len(), as Lightning does, and every third one half way, as at a batch limit.

    A step is right if it gets a batch, and that batch holds the samples that are due. They are checked after the epoch,
    so that a batch that was overwritten counts as wrong.
    """

    places: Callable  # batch -> the places of its samples in the dataset
    epochs: int = 6

    def __call__(self, make, job, step, duration):
        loader, asked, delivered, right = make(), 0, 0, 0
        for _ in loader:  # a whole epoch to warm up
            pass
        start, cpu = time.perf_counter(), time.process_time()
        for epoch in range(max(3, round(self.epochs * duration))):
            steps, kept = len(loader) // (2 if epoch % 3 == 1 else 1), []
            for batch in itertools.islice(loader, steps):
                step(batch)
                kept.append(batch)
            asked, delivered = asked + steps, delivered + len(kept)
            for first, batch in zip(itertools.count(0, job.batch_size), kept):
                right += self.places(batch) == list(range(first, first + job.batch_size))
        return {
            "right": 100 * right / asked,
            "rate": delivered / (time.perf_counter() - start),
            "cpu": 1000 * (time.process_time() - cpu) / delivered,
        }, loader
