"""Does the doctor's advice work, and what does recording cost? Run it with nothing else busy.

python benchmarks/doctor.py [CASE ...]

Each case runs under `unstall doctor` twice: with torch's loader, and with the first advice of its first finding.
The exit status is 1 if a finding is not the expected one, does not shrink, or predicts a rate that is off by over 25%.
The cases named "library:..." are pipelines of the library tests, for which any finding may come first, or none.
"""

import argparse
import functools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils import data

import unstall
from unstall._system import usable_cores
from unstall._worker import worker_context

from workloads import Waits

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
import pipelines

SCRIPT = Path(__file__).resolve()
SECONDS = 4  # of training in each run
TOLERANCE = 0.25
RECORDING_ROUNDS, RECORDING_SECONDS, SAMPLE_SECONDS = 50, 0.5, 60e-6


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Computes(Waits):
    def __getitem__(self, index):
        compute(self.seconds[index])
        return torch.zeros(16).fill_(index), index


class Searches(data.Sampler):
    """Looks for each index as it goes."""

    def __init__(self, size, seconds):
        self.size, self.seconds = size, seconds

    def __len__(self):
        return self.size

    def __iter__(self):
        for index in range(self.size):
            compute(self.seconds)
            yield index


def pads(samples):
    compute(0.06)
    return data.default_collate(samples)


def cached(options):
    dataset = unstall.cache(options["dataset"])
    for index in range(len(dataset)):  # the prediction is for the second epoch on
        dataset[index]
    return {"dataset": dataset}


class Case(NamedTuple):
    kind: str | None
    options: Callable
    step: float = 0.02
    # For advice that is no argument of the loader: words that it must have, and the change that they ask for.
    rewrite: tuple[str, Callable] | None = None


def loading(dataset, workers, **more):
    return {"dataset": dataset, "batch_size": 16, "num_workers": workers, **more}


def from_library(build, size, workers):
    pipelines.SIZE = size
    pipeline = build(Path.cwd())
    return {**pipeline.options, **loading(pipeline.dataset, workers), "batch_size": 32}


def library_cases():
    """Each pipeline has short epochs, a single worker, or none."""
    builds = [
        *(pipelines.timm_training, pipelines.albumentations_training, pipelines.monai_training, pipelines.pyg),
        *(pipelines.hdf5_opened_in_workers, pipelines.datasets_table, pipelines.masking_collator),
        *(pipelines.webdataset_stream, pipelines.datasets_stream),
    ]
    shapes = {"short": (96, 2, 0.02), "one": (1280, 1, 0.005), "none": (1280, 0, 0.02)}
    return {
        f"library:{build.__name__}:{shape}": Case(None, functools.partial(from_library, build, size, workers), step)
        for build in builds
        for shape, (size, workers, step) in shapes.items()
    }


def cases():
    cores = int(usable_cores())
    return {
        "boundary": Case("epoch-start", lambda: loading(Waits(48, 0.003), 4, shuffle=True)),
        "storage": Case("io-bound", lambda: loading(Waits(20_000, 0.01), 2)),
        "no-workers": Case("io-bound", lambda: loading(Waits(20_000, 0.005), 0)),
        "few-workers": Case("cpu-bound", lambda: loading(Computes(20_000, 0.005), 1)),
        "no-cores": Case(
            "cpu-bound",
            lambda: loading(Computes(640 * cores, 0.003 * cores), cores, persistent_workers=True),
            rewrite=("unstall.cache", cached),
        ),
        "stragglers": Case("stragglers", lambda: loading(Waits(20_000, 0.001, 0.004, 400), 2)),
        "collate": Case("slow-collate", lambda: loading(Waits(20_000, 0), 1, collate_fn=pads)),
        "sampler": Case(
            "slow-sampler",
            lambda: loading(Waits(20_000, 0), 2, sampler=Searches(20_000, 0.002)),
            rewrite=("do it once in __init__", lambda options: {"sampler": list(range(20_000))}),
        ),
        "crowd": Case("oversubscribed", lambda: loading(Computes(20_000, 0.002 * cores), 6 * cores)),
    } | library_cases()


def train(name, advice):
    """The script that the doctor examines. It follows the first sentence of `advice` to the letter."""
    case, change = cases()[name], re.split(r"\. (?=Expect)", advice)[0]
    options = case.options()
    options.update({option: int(value) for option, value in re.findall(r"(\w+)=(\d+)", change)})
    if "persistent_workers=True" in change:
        options["persistent_workers"] = True
    if case.rewrite is not None and case.rewrite[0] in change:
        options.update(case.rewrite[1](options))
    loader = (unstall.DataLoader if "unstall.DataLoader" in change else data.DataLoader)(**options)
    end = time.perf_counter() + SECONDS
    while True:
        for _ in loader:
            time.sleep(case.step)
            if time.perf_counter() > end:
                return


def examine(name, advice=""):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [sys.executable, "-m", "unstall", "doctor", "--json", path, SCRIPT, "--train", name, advice]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        if done.returncode:
            sys.exit(done.stderr)
        (report,) = json.loads(path.read_text())["loaders"]
        return report


def follow_advice(name):
    """Prints one row, and returns whether the advice held."""
    case, before = cases()[name], examine(name)
    findings = [finding for finding in before["findings"] if finding["seconds_lost"]]  # and none about the data
    kinds = [finding["kind"] for finding in findings]
    if case.kind is not None and kinds[:1] != [case.kind]:
        print(f"{name:<42}expected {case.kind}, but found {kinds}", flush=True)
        return False
    if not findings:
        print(f"{name:<42}{'no finding':<16}{before['steps_per_second']:>8.1f}", flush=True)
        return True
    finding = findings[0]
    predicted = finding["predicted_rate"]
    row = f"{name:<42}{finding['kind']:<16}{before['steps_per_second']:>8.1f}"
    row += f"{'none':>11}" if predicted is None else f"{predicted:>11.1f}"
    change = re.search(r"\b(Use|Set|Wrap|Make|Move|Do|Write|Return)\b.*?(?=[.,:] |\.$)", finding["advice"])[0]
    if case.rewrite is None and not re.search(r"unstall.DataLoader|\w=\w", change):  # it takes new code
        print(f"{row}{'':<33}{change}", flush=True)
        return predicted is None or "if " in finding["advice"].partition("Expect")[2].partition(", up")[0]

    after = examine(name, finding["advice"])
    lost = [
        sum(one["seconds_lost"] for one in report["findings"] if one["kind"] == finding["kind"]) / report["steps"]
        for report in (before, after)
    ]
    measured = after["steps_per_second"]
    error = "" if predicted is None else f"{predicted / measured - 1:+.0%}"
    fate = f"{lost[1] / lost[0]:.0%} is left" if lost[1] else "gone"
    print(f"{row}{measured:>10.1f}{error:>8}  {fate:<13}{change}", flush=True)
    return lost[1] < lost[0] and (predicted is None or abs(predicted / measured - 1) <= TOLERANCE)


class Counts(data.Dataset):
    """A fixed amount of computing, so that whatever else takes the core shows."""

    def __init__(self, seconds):
        start = time.thread_time()
        sum(range(10**7))
        self.count = int(10**7 * seconds / (time.thread_time() - start))

    def __len__(self):
        return 10**8

    def __getitem__(self, index):
        return sum(range(self.count))


class NoProfiler:
    def __init__(self, worker):
        pass

    def begin(self):
        pass

    def end(self):
        pass


def rate(batches):
    for _ in range(40):  # what was loaded ahead during the other's turn
        next(batches)
    count, start = 0, time.perf_counter()
    while (now := time.perf_counter()) < start + RECORDING_SECONDS:
        next(batches)
        count += 1
    return count / (now - start)


def recording_cost():
    """Two loaders take turns. One has its events and its workers' profilers taken out."""
    dataset, options = Counts(SAMPLE_SECONDS), {"batch_size": 64, "num_workers": 2, "multiprocessing_context": "fork"}
    with unstall.DataLoader(dataset, **options) as on, unstall.DataLoader(dataset, **options) as off:
        events = off._iterators().state.events
        events.started = events.delivered = events.worked = lambda *event: None
        with mock.patch.object(worker_context, "Profiler", NoProfiler):
            next(without := iter(off))
        recorded, costs = iter(on), []
        for number in range(RECORDING_ROUNDS):
            rates = {batches: rate(batches) for batches in (recorded, without)[:: 1 if number % 2 else -1]}
            costs.append(rates[without] / rates[recorded] - 1)
    low, middle, high = statistics.quantiles(costs, n=4)
    print(f"recording costs {middle:+.2%} at 60 us a sample (the middle half of the rounds: {low:+.2%} to {high:+.2%})")


def main():
    known = [*cases(), "recording"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"or the start of one: {', '.join(known)}")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    if options.train:
        return train(*options.train)
    names = [name for name in known if name.startswith(tuple(options.names or [""]))]
    if unknown := [name for name in options.names if not any(one.startswith(name) for one in known)]:
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if advised := [name for name in names if name != "recording"]:
        print(f"{'steps/s':<58}{'before':>8}{'predicted':>11}{'measured':>10}{'error':>8}  {'finding':<13}advice")
    held = list(map(follow_advice, advised))
    if "recording" in names:
        recording_cost()
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
