"""Real training on Fashion-MNIST (Zalando Research, MIT licence), from Debian's dataset-fashion-mnist."""

import gzip
import os
import pathlib

import pytest
import torch
from torch import nn
from torch.utils import data
from torchvision import datasets, transforms

import unstall

from toys import starts

PACKED = pathlib.Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
pytestmark = pytest.mark.skipif(
    not PACKED.is_dir() and "CI" not in os.environ, reason="apt-get install dataset-fashion-mnist"
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    (root / "FashionMNIST/raw").mkdir(parents=True)
    for file in PACKED.glob("*.gz"):
        (root / "FashionMNIST/raw" / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    return root


def train(root, make, augment=(), **options):
    torch.manual_seed(0)
    images = datasets.FashionMNIST(root, transform=transforms.Compose([*augment, transforms.ToTensor()]))
    training, validation, _ = data.random_split(images, [5000, 1000, 54_000])
    loader = make(training, 50, True, **{"num_workers": 2, **options})
    model = nn.Sequential(nn.Conv2d(1, 4, 4, 2), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(676, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(3):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    right = sum((model.eval()(x).argmax(1) == y).sum().item() for x, y in make(validation, 250, num_workers=1))
    assert right > 750
    return nn.utils.parameters_to_vector(model.parameters()), loader


def test_the_weights_are_torchs_and_the_workers_stay(root):
    ours, loader = train(root, unstall.DataLoader)
    assert torch.equal(ours, train(root, data.DataLoader)[0])
    assert starts(loader) == 1


def test_with_augmentation_the_weights_are_torchs_in_torch_mode(root):
    flip = [transforms.RandomHorizontalFlip()]
    assert torch.equal(train(root, unstall.DataLoader, flip, mode="torch")[0], train(root, data.DataLoader, flip)[0])


def test_with_augmentation_the_weights_do_not_depend_on_the_workers(root):
    one, three = (
        train(root, unstall.DataLoader, [transforms.RandomHorizontalFlip()], num_workers=n)[0] for n in (1, 3)
    )
    assert torch.equal(one, three)
