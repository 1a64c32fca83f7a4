"""Datasets and training steps that reproduce the ways in which loading stalls."""

import random
import time

import torch
from torch import nn
from torch.utils.data import Dataset


class Waits(Dataset):
    """Each sample sleeps, as on slow storage or on cores that this machine lacks. A share of them sleep longer."""

    def __init__(self, size, seconds, slow_share=0.0, slow_factor=100):
        draw = random.Random(1)
        self.seconds = [seconds * (slow_factor if draw.random() < slow_share else 1) for _ in range(size)]

    def __len__(self):
        return len(self.seconds)

    def __getitem__(self, index):
        time.sleep(self.seconds[index])
        return torch.zeros(16).fill_(index), index


class Ready(Dataset):
    """Samples that cost nothing to make, so that only moving them counts."""

    def __init__(self, size, *shape):
        self.size, self.samples = size, list(torch.rand(8, *shape))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.samples[index % len(self.samples)], index


def waits_for_gpu(seconds, dropout=False):
    def step(_batch):
        if dropout:
            torch.rand(1)
        time.sleep(seconds)

    return step


def trains_mlp(width):
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
