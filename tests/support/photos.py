"""Images and image files for the tests of the fused path."""

import contextlib
import io
import os

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from unstall._worker.fused import extensions, patches
from unstall._worker.fused.log import LOG
from unstall._worker.fused.switch import ImageSwitch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
needs_extensions = pytest.mark.skipif(
    not extensions.HAS_DECODER and not os.environ.get("CI"), reason="needs a C compiler and libjpeg-turbo's headers"
)


def noise(mode="RGB", size=(61, 53), seed=0):
    width, height = size
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).convert(mode)


def photo(size=(160, 120), seed=0):
    """Smooth shapes with some grain, which compress as a photograph does."""
    return Image.blend(noise("RGB", (9, 7), seed).resize(size), noise("RGB", size, seed), 0.15)


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def scraped_files():
    """What a folder of downloads holds."""
    image = photo()
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [encoded(photo(seed=kind), subsampling=kind, quality=90) for kind in (0, 1, 2)]
    files += [encoded(image, progressive=True), encoded(image, exif=turned), encoded(image) + b"trailing bytes"]
    files += [encoded(image.convert(mode)) for mode in ("L", "CMYK")]
    files += [encoded(image.convert(mode), "PNG") for mode in ("RGB", "RGBA", "P", "1")]
    files += [encoded(image, "WEBP"), encoded(image, "MPO", save_all=True, append_images=[image])]
    return files + [encoded(photo(size)) for size in ((17, 23), (300, 20))]


def write_folder(root, files):
    """Returns the root of two class folders, in which every file is named as a JPEG."""
    for number, content in enumerate(files):
        folder = root / str(number % 2)
        folder.mkdir(exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(content)
    return root


def small_dataset(name, transform, length=40):
    """One of torchvision's datasets of small images, with noise in place of its download."""
    generator = np.random.default_rng(0)
    shapes = {"CIFAR100": (32, 32, 3), "SVHN": (3, 32, 32), "STL10": (3, 24, 30), "USPS": (16, 16)}
    kind = getattr(datasets, name)
    dataset = kind.__new__(kind)
    datasets.VisionDataset.__init__(dataset, "unused", transform=transform)
    dataset.data = generator.integers(0, 256, (length, *shapes.get(name, (28, 28))), np.uint8)
    labels = generator.integers(0, 10, length)
    if name in ("SVHN", "STL10"):
        dataset.labels = labels.astype(np.uint8)
    elif name in shapes:
        dataset.targets = labels.tolist()
    else:
        dataset.data = torch.from_numpy(dataset.data)
        dataset.targets = torch.from_numpy(labels)
    return dataset


@contextlib.contextmanager
def fusing(fuse=True, cache=None):
    """Patches this process as a worker would. It gives a function that returns the decisions of some kind so far."""
    decisions = []

    def decided(kind):
        decisions.extend(LOG.take().decisions)
        return [decision.reason for decision in decisions if decision.kind == kind]

    ImageSwitch(fuse, cache).update()
    try:
        yield decided
    finally:
        decided("")
        patches.restore_all()
        LOG.clear()
