"""Datasets of real pictures and text, and of common shapes of batch. Each is a plain torch Dataset."""

import gzip
import io
import os
import random
import re
from pathlib import Path

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
SIDE = 224
PHOTO_SIZE = (500, 375)  # the commonest in ImageNet


class MissingData(Exception):
    """A dataset is not on this machine; the message says how to get it."""


class Fields(data.Dataset):
    """Rows of a table, as dictionaries of small tensors and a number."""

    def __init__(self, size):
        self.columns = {name: torch.randint(1000, (size, 128)) for name in ("ids", "mask", "segments", "targets")}

    def __len__(self):
        return len(self.columns["ids"])

    def __getitem__(self, index):
        return {name: column[index] for name, column in self.columns.items()} | {"row": index}


class Annotated(data.Dataset):
    """Small pictures that cost nothing, each with a record of Python objects."""

    def __init__(self, size):
        self.pictures = list(torch.rand(8, 3, 32, 32))
        self.records = [{"path": f"{number:09d}.jpg", "label": number % 1000} for number in range(size)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.pictures[index % len(self.pictures)], self.records[index]["label"]


class Paragraphs(data.Dataset):
    """Python's language reference, split into words and signs beforehand. Lengths vary, up to 256 tokens."""

    def __init__(self, size):
        from pydoc_data.topics import topics

        vocabulary, paragraphs = {}, "\n\n".join(topics.values()).split("\n\n")
        split = [tokens[:256] for text in paragraphs if len(tokens := re.findall(r"\w+|\S", text)) >= 16]
        self.rows = [[vocabulary.setdefault(token, len(vocabulary) + 1) for token in tokens] for tokens in split]
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"input_ids": torch.tensor(self.rows[index % len(self.rows)]), "label": index % 2}


def pad(samples):
    ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = torch.tensor([sample["label"] for sample in samples])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def stack_those_loaded(samples):
    """A common way to pass over samples that failed to load."""
    return data.default_collate([sample for sample in samples if sample is not None])


def split_table(rows):
    table = data.TensorDataset(torch.rand(rows, 16), torch.arange(rows))
    return data.random_split(table, [0.9, 0.1], torch.Generator().manual_seed(0))[0]


def fashion_mnist(scratch):
    """Zalando Research's Fashion-MNIST (MIT licence)."""
    from torchvision import datasets, transforms

    source = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not (archives := list(source.glob("*-ubyte.gz"))):
        raise MissingData("install Debian's dataset-fashion-mnist, or set FASHION_MNIST to the folder of its .gz files")
    (raw := scratch / "FashionMNIST" / "raw").mkdir(parents=True, exist_ok=True)
    for archive in archives:
        (raw / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    steps = [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    return datasets.FashionMNIST(scratch, transform=transforms.Compose(steps))


def photos(scratch, count):
    """An ImageFolder with ImageNet's training augmentation, of cuts from the photographs that scikit-learn ships."""
    from sklearn.datasets import load_sample_images
    from torchvision import datasets, transforms

    originals, draw = [Image.fromarray(pixels) for pixels in load_sample_images().images], random.Random(0)
    root = scratch / f"photos-{count}"
    for number in range(0 if root.exists() else count):  # each is another, since the image cache goes by content
        (folder := root / str(number % len(originals))).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(_cut(originals[number % len(originals)], draw, number))
    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(root, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))


def photos_for_v2(scratch, count):
    """The same, with the transforms that torchvision now advises. Its samples are channels-last ``Image``s."""
    from torchvision.transforms import v2

    folder = photos(scratch, count)
    steps = [v2.ToImage(), v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    folder.transform = v2.Compose([*steps, v2.Normalize(MEAN, STD)])
    return folder


def _cut(photo, draw, number):
    (width, height), file = PHOTO_SIZE, io.BytesIO()
    left, top = draw.randrange(photo.width - width), draw.randrange(photo.height - height)
    photo.crop((left, top, left + width, top + height)).save(file, "JPEG", quality=90, comment=str(number))
    return file.getvalue()
