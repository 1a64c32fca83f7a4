"""unstall's device= beside torch's pin_memory and non_blocking, in interleaved rounds. It needs a CUDA GPU.

python benchmarks/gpu.py [--workers N] [--steps N] [--rounds N]
"""

import argparse
import itertools
import statistics
import time

import torch
from torch import nn
from torch.utils import data

import unstall

from workloads import Ready

WARM_UP = 10
BATCH_SIZE = 64
SIDES = {"small images": 32, "large images": 224}


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def with_torch(dataset, workers, device):
    loader = data.DataLoader(dataset, BATCH_SIZE, num_workers=workers, pin_memory=True, persistent_workers=workers > 0)
    return ([part.to(device, non_blocking=True) for part in batch] for batch in endless(loader))


def with_unstall(dataset, workers, device):
    return endless(unstall.DataLoader(dataset, BATCH_SIZE, num_workers=workers, device=device))


def with_no_loading(dataset, _workers, device):
    return itertools.repeat([part.to(device) for part in next(iter(data.DataLoader(dataset, BATCH_SIZE)))])


SOURCES = {"torch, pinned": with_torch, "unstall": with_unstall, "limit": with_no_loading}


def steps_per_second(batches, steps, device, reads_loss):
    layers = [nn.Conv2d(3, 64, 7, 2), nn.ReLU(), nn.Conv2d(64, 128, 3, 2), nn.ReLU(), nn.Conv2d(128, 10, 3, 2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(count):
        for images, indices in itertools.islice(batches, count):
            loss = nn.functional.cross_entropy(model(images), indices % 10)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if reads_loss:
                loss.item()
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    start = train(WARM_UP)
    return steps / (train(steps) - start)


def compare(side, reads_loss, options, device):
    dataset = Ready(BATCH_SIZE * (WARM_UP + options.steps), 3, side, side)
    rounds = [
        {
            name: steps_per_second(source(dataset, options.workers, device), options.steps, device, reads_loss)
            for name, source in SOURCES.items()
        }
        for _ in range(options.rounds)
    ]
    for name in SOURCES:
        figure = statistics.median(one[name] for one in rounds)
        ratio = statistics.median(one["unstall"] / one[name] for one in rounds)
        print(f"  {name:<18}{figure:>10.2f}   unstall is {ratio:.2f} times this", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: torch finds no CUDA GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: steps per second")
    for (name, side), reads_loss in itertools.product(SIDES.items(), (False, True)):
        print(f"{name}, {'reading the loss at each step' if reads_loss else 'the host running ahead'}")
        compare(side, reads_loss, options, "cuda")


if __name__ == "__main__":
    main()
