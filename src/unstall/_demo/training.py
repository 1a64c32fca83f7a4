"""An ordinary training loop, which times its waits for data."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import nn

from unstall._demo.pictures import SIDE


class TrainingResult(NamedTuple):
    """What one training run took, and where it ended."""

    steps: int
    seconds: float
    wait_seconds: float  # the time outside the steps, in which the loader was made and read
    loss: float  # of the last step
    weights: torch.Tensor  # all of them, in one vector


def train(make_loader: Callable[[], Any], classes: int, epochs: int, on_step: Callable[[], None]) -> TrainingResult:
    """Trains a new model from a fixed seed, so that loaders which give the same batches give the same weights."""
    torch.manual_seed(0)
    model = _small_cnn(classes)
    optimizer = torch.optim.Adam(model.parameters())
    steps = 0
    wait_seconds = 0.0
    loss = torch.zeros(())

    start = perf_counter()
    waiting_since = start
    loader = make_loader()
    for _ in range(epochs):
        for images, labels in loader:
            wait_seconds += perf_counter() - waiting_since
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            steps += 1
            on_step()
            waiting_since = perf_counter()
    end = perf_counter()
    wait_seconds += end - waiting_since

    return TrainingResult(
        steps=steps,
        seconds=end - start,
        wait_seconds=wait_seconds,
        loss=loss.item(),
        weights=nn.utils.parameters_to_vector(model.parameters()),
    )


def _small_cnn(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=1, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(32 * (SIDE // 4) ** 2, max(2, classes)),
    )
