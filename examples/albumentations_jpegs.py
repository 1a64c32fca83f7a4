"""Trains on JPEGs through albumentations, with torch's loader and then with unstall's.

    python examples/albumentations_jpegs.py

It draws its own pictures: a square, a disc or a triangle on noise. An albumentations pipeline stores its random
generators. torch's workers each get a copy of those in every epoch, and so repeat the same augmentations. unstall seeds
them for each sample.
"""

import os
import pathlib
import tempfile

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

import albumentations
import cv2
import numpy as np
import torch
from albumentations.pytorch import ToTensorV2
from torch import nn

import unstall

SIDE = 48
CROP = 40
CLASSES = 3
EPOCHS = 8
BATCH_SIZE = 32


def draw_pictures(folder, count, seed):
    """Returns the path and the class of each."""
    generator = np.random.default_rng(seed)
    samples = []
    for number in range(count):
        label = number % CLASSES
        image = generator.integers(0, 80, (SIDE, SIDE, 3), np.uint8)
        colour = generator.integers(150, 256, 3).tolist()
        x, y = generator.integers(20, 29, 2).tolist()
        if label == 0:
            cv2.rectangle(image, (x - 9, y - 9), (x + 9, y + 9), colour, cv2.FILLED)
        elif label == 1:
            cv2.circle(image, (x, y), 10, colour, cv2.FILLED)
        else:
            cv2.fillPoly(image, [np.array([(x, y - 10), (x - 10, y + 10), (x + 10, y + 10)])], colour)
        path = str(folder / f"{seed}-{number}.jpg")
        cv2.imwrite(path, image)
        samples.append((path, label))
    return samples


class Pictures(torch.utils.data.Dataset):
    """A sample is the image, its class, and a description of the augmentation that it got."""

    def __init__(self, samples, steps):
        self.samples = samples
        steps = [*steps, albumentations.Normalize(), ToTensorV2()]
        self.transform = albumentations.Compose(steps, seed=0, save_applied_params=True)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        result = self.transform(image=cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB))
        return result["image"], label, str(result["applied_transforms"])


def train(make_loader, training, test):
    """Returns the accuracy on the test pictures, and the number of different augmentations in training."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 5, 2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    steps = [
        albumentations.RandomCrop(CROP, CROP),
        albumentations.HorizontalFlip(),
        albumentations.RandomBrightnessContrast(p=1),
    ]
    loader = make_loader(Pictures(training, steps), BATCH_SIZE, shuffle=True, num_workers=2)
    augmentations = set()
    for _ in range(EPOCHS):
        for images, labels, applied in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            augmentations.update(applied)

    model.eval()
    loader = make_loader(Pictures(test, [albumentations.CenterCrop(CROP, CROP)]), BATCH_SIZE, num_workers=2)
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum().item() for images, labels, _ in loader)
    return right / len(test), len(augmentations)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        training = draw_pictures(pathlib.Path(name), 384, seed=0)
        test = draw_pictures(pathlib.Path(name), 192, seed=1)
        for title, make_loader in (("torch", torch.utils.data.DataLoader), ("unstall", unstall.DataLoader)):
            accuracy, count = train(make_loader, training, test)
            print(f"{title}: accuracy {accuracy:.3f}, {count} different augmentations in {EPOCHS * len(training)}")
