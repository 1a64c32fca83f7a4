"""A second epoch from the cache beside the first, for samples that take 5 ms. Run it with nothing else busy.

python benchmarks/cache.py [--samples N] [--rounds N]
"""

import argparse
import functools
import statistics
import tempfile
import time
import warnings

import torch
from torch.utils import data

import unstall

SAMPLE_SECONDS = 0.005
LOADERS = {
    "unstall, 2 workers": functools.partial(unstall.DataLoader, num_workers=2),
    "unstall, no workers": unstall.DataLoader,
    "torch, 2 workers": functools.partial(data.DataLoader, num_workers=2),
}


class SlowPictures(data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(SAMPLE_SECONDS)
        return torch.full((3, 64, 64), index % 256, dtype=torch.uint8), index


def flip(sample):
    picture, label = sample
    return picture.flip(-1) if torch.rand(()) < 0.5 else picture, label


def epoch_seconds(loader):
    start = time.perf_counter()
    total = sum(int(labels.sum()) for _, labels in loader)
    seconds = time.perf_counter() - start
    assert total == sum(range(len(loader.dataset)))
    return seconds


def two_epochs(make, size, on_disk):
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_bytes": 0, "directory": folder, "key": "pictures"} if on_disk else {}
        loader = make(unstall.cache(SlowPictures(size), flip, **options), 32, shuffle=True)
        seconds = epoch_seconds(loader), epoch_seconds(loader)
        del loader  # its workers stop before their directory goes
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=2000, metavar="N")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    cases = {f"{name}, memory": (make, False) for name, make in LOADERS.items()}
    cases["unstall, 2 workers, directory"] = LOADERS["unstall, 2 workers"], True
    print(f"{'seconds an epoch':<32}{'first':>8}{'second':>8}  times as fast")
    for name, (make, on_disk) in cases.items():
        rounds = [two_epochs(make, options.samples, on_disk) for _ in range(options.rounds)]
        first, second = map(statistics.median, zip(*rounds, strict=True))
        ratios = [one / two for one, two in rounds]
        spread = f"({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"{name:<32}{first:>8.3f}{second:>8.3f}  {statistics.median(ratios):.1f} {spread}", flush=True)


if __name__ == "__main__":
    main()
