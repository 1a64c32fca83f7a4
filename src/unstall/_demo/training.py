"""An ordinary training loop, with a stopwatch."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import nn

from unstall._demo.pictures import SIDE


class Result(NamedTuple):
    steps: int
    seconds: float
    waiting: float
    loss: float
    weights: torch.Tensor


def train(make_loader: Callable[[], Any], classes: int, epochs: int, on_step: Callable[[], None]) -> Result:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * (SIDE // 4) ** 2, max(2, classes))),
    )
    optimizer = torch.optim.Adam(model.parameters())
    steps, waiting, loss = 0, 0.0, torch.zeros(())
    start = asked = perf_counter()
    loader = make_loader()
    for _ in range(epochs):
        for images, labels in loader:
            waiting += perf_counter() - asked
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            steps += 1
            on_step()
            asked = perf_counter()
    end = perf_counter()
    return Result(
        steps, end - start, waiting + end - asked, loss.item(), nn.utils.parameters_to_vector(model.parameters())
    )
