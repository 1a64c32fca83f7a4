"""The common ways to load and augment images, on the photographs of `data.photos`."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from .data import MEAN, SIDE, STD, photos

PHOTOS = 4096


class OwnClass(Dataset):
    """A user's own dataset, which opens bytes and returns a dictionary."""

    def __init__(self, folder):
        self.samples, self.transform = folder.samples, folder.transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = Image.open(io.BytesIO(Path(path).read_bytes())).convert("RGB")
        return {"image": self.transform(image), "label": label}


def own_class(scratch):
    return OwnClass(photos(scratch, PHOTOS))


def evaluation(scratch):
    from torchvision import transforms

    folder = photos(scratch, PHOTOS)
    folder.transform.transforms[:2] = [transforms.Resize(256), transforms.CenterCrop(SIDE)]
    return folder


def colour_jitter(scratch):
    from torchvision import transforms

    folder = photos(scratch, PHOTOS)
    folder.transform.transforms.insert(1, transforms.ColorJitter(0.4, 0.4, 0.4, 0.1))
    return folder


def timm_randaugment(scratch):
    from timm.data import create_transform

    folder = photos(scratch, PHOTOS)
    policy = "rand-m9-mstd0.5-inc1"
    folder.transform = create_transform(
        SIDE, is_training=True, auto_augment=policy, interpolation="bicubic", re_prob=0.25
    )
    return folder


def v2_trivialaugment(scratch):
    from torchvision.transforms import InterpolationMode, v2

    folder = photos(scratch, PHOTOS)
    augment = v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR)
    on_images = [v2.RandomResizedCrop(176), v2.RandomHorizontalFlip(), augment]
    to_floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    folder.transform = v2.Compose([*on_images, *to_floats, v2.RandomErasing(0.1)])
    return folder


def v2_decode_image(scratch):
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    folder = photos(scratch, PHOTOS)
    folder.loader = lambda path: decode_image(path, mode="RGB")
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    folder.transform = v2.Compose([*steps, v2.Normalize(MEAN, STD)])
    return folder


def cifar(_scratch):
    """torchvision's CIFAR10 class, with cuts of a photograph in place of its download."""
    from sklearn.datasets import load_sample_images
    from torchvision import datasets, transforms

    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)
    datasets.VisionDataset.__init__(dataset, transform=transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))
    photo = load_sample_images().images[0]
    corners = np.random.default_rng(0).integers(min(photo.shape[:2]) - 32, size=(50_000, 2))
    dataset.data = np.stack([photo[top : top + 32, left : left + 32] for top, left in corners])
    dataset.targets = [number % 10 for number in range(len(corners))]
    return dataset
