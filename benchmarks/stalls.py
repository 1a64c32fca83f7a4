"""unstall beside torch's loader, in interleaved rounds. Run it with nothing else busy.

python benchmarks/stalls.py [SCENARIO ...]
"""

import argparse
import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils import data

import unstall

from workloads import Ready, Waits, trains_mlp, waits_for_gpu

ROUNDS = 5
LOADERS = {
    "torch": data.DataLoader,
    "torch, persistent": functools.partial(data.DataLoader, persistent_workers=True),
    "unstall": unstall.DataLoader,
}


def steps_per_second(gaps):
    return len(gaps) / sum(gaps)


def evenness(gaps):
    return statistics.fmean(gaps) / sorted(gaps)[int(0.95 * len(gaps))]


class Scenario(NamedTuple):
    dataset: Callable
    options: dict
    step: Callable | None = None
    figure: Callable = steps_per_second
    seconds: float = 1.5
    warm_up: int = 20


def scenarios():
    def shuffled(batch_size, workers):
        return {"batch_size": batch_size, "shuffle": True, "num_workers": workers}

    def short():
        return Waits(96, 0.002)

    def rows():
        return data.Subset(data.TensorDataset(torch.rand(200_000, 16), torch.arange(200_000)), list(range(180_000)))

    return {
        "tiny": Scenario(lambda: torch.rand(100, 32), shuffled(64, 1), trains_mlp(32)),
        "short-epochs": Scenario(short, shuffled(32, 4), waits_for_gpu(0.02)),
        "short-epochs-dropout": Scenario(short, shuffled(32, 4), waits_for_gpu(0.02, dropout=True)),
        "pauses": Scenario(lambda: Waits(30_000, 0.004), shuffled(32, 8), waits_for_gpu(0.005), evenness),
        "stragglers": Scenario(
            lambda: Waits(30_000, 0.002, 0.005), shuffled(32, 8), waits_for_gpu(0.016), seconds=3, warm_up=50
        ),
        "large": Scenario(lambda: Ready(12_800, 3, 224, 224), shuffled(64, 2)),
        "small": Scenario(lambda: Ready(50_000, 128), shuffled(32, 2)),
        "tensors": Scenario(rows, shuffled(1024, 2)),
    }


def measure(scenario, loader):
    """The scenario's figure, from the times between steps over as many epochs as it takes."""
    step, times = scenario.step or id, []
    for number, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
        step(batch)
        if number >= scenario.warm_up:
            times.append(time.perf_counter())
            if len(times) > 20 and times[-1] - times[0] > scenario.seconds:
                break
    return scenario.figure([later - earlier for earlier, later in itertools.pairwise(times)])


def compare(scenario):
    dataset = scenario.dataset()
    makers = {name: functools.partial(make, dataset, **scenario.options) for name, make in LOADERS.items()}
    if scenario.step and scenario.figure is steps_per_second:
        makers["limit"] = lambda: [next(iter(data.DataLoader(dataset, scenario.options["batch_size"])))]
    rounds = [{name: measure(scenario, make()) for name, make in makers.items()} for _ in range(ROUNDS)]
    for name in makers:
        figures = [one[name] for one in rounds]
        ratio = statistics.median(one["unstall"] / one[name] for one in rounds)
        spread = f"({min(figures):.2f} to {max(figures):.2f})"
        print(f"  {name:<18}{statistics.median(figures):>10.2f} {spread:<26}unstall is {ratio:.2f} times this")


def compare_starts():
    """One round, since each of torch's workers imports torch."""
    for name, make in LOADERS.items():
        loader, waits = make(Waits(512, 0), 64, True, num_workers=7, multiprocessing_context="spawn"), []
        for _ in range(2):
            start = time.perf_counter()
            times = [time.perf_counter() for _ in loader]
            waits.append(times[0] - start)
        print(f"  {name:<18}{waits[0]:>10.3f}{waits[1]:>10.3f}")
        del loader


def main():
    known = scenarios()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=", ".join([*known, "spawn"]))
    names = parser.parse_args().names or [*known, "spawn"]
    if unknown := set(names) - {*known, "spawn"}:
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    for name in names:
        if name == "spawn":
            print("spawn: seconds to the first batch of epochs 1 and 2", flush=True)
            compare_starts()
        else:
            print(f"{name}: {known[name].figure.__name__.replace('_', ' ')}", flush=True)
            compare(known[name])


if __name__ == "__main__":
    main()
