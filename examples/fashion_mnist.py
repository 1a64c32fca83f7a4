"""Fashion-MNIST with augmentation and a one-cycle schedule: torch's loader beside unstall's.

    pip install torchvision
    python examples/fashion_mnist.py

A loader that drops batches leaves a one-cycle schedule unfinished, and the accuracy falls. Here each loader takes every
step. With `mode="torch"` the weights are torch's bit for bit. The default mode has the same order and other random
crops and flips, so its accuracy differs as it would with another seed.

The data (Zalando Research, MIT licence) is read from Debian's dataset-fashion-mnist, or else downloaded to --data.
"""

import argparse
import functools
import gzip
from pathlib import Path

import torch
from torch import nn
from torch.utils import data
from torchvision import datasets, transforms

import unstall

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
LOADERS = {
    "torch": data.DataLoader,
    "unstall": unstall.DataLoader,
    'unstall, mode="torch"': functools.partial(unstall.DataLoader, mode="torch"),
}


def load(root, train, transform):
    raw = root / "FashionMNIST" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    for packed in DEBIAN.glob("*-ubyte.gz"):
        if not (raw / packed.stem).exists():
            (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return datasets.FashionMNIST(root, train, transform, download=True)  # only if the files are missing


def train(make_loader, images, options):
    """Returns the model, and the steps taken and planned."""
    torch.manual_seed(options.seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 6 * 6, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    loader = make_loader(images, batch_size=128, shuffle=True, num_workers=2)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=options.epochs * len(loader))
    for _ in range(options.epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()
    return model.eval(), schedule.last_epoch, schedule.total_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path.home() / ".cache" / "fashion-mnist")
    parser.add_argument("--images", type=int, default=60_000, help="how many of the training images to use")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # the model is small, and the workers need the other cores

    augment = [transforms.RandomCrop(28, padding=1), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = load(options.data, True, transforms.Compose(augment))
    images = data.Subset(images, range(min(options.images, len(images))))
    test = load(options.data, False, None)

    print(f"{'loader':<22} {'steps':>11} {'accuracy':>9}  torch's weights")
    reference = None
    for name, make_loader in LOADERS.items():
        model, taken, planned = train(make_loader, images, options)
        with torch.no_grad():
            accuracy = (model(test.data[:, None] / 255).argmax(1) == test.targets).double().mean()
        weights = nn.utils.parameters_to_vector(model.parameters())
        reference = weights if reference is None else reference
        same = "yes" if torch.equal(weights, reference) else "no"
        print(f"{name:<22} {f'{taken} of {planned}':>11} {accuracy:>9.4f}  {same}", flush=True)


if __name__ == "__main__":
    main()
