"""The demo's data: the user's images, or generated JPEGs."""

import os
import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch.utils.data import Dataset

SIDE = 32  # pixels, to which every picture is cut

_RESIZED_SIDE = 36
_MAX_PICTURES = 256  # a small dataset, where the pause at each epoch shows
_MAX_READING_SECONDS = 3.0  # for reading them once, so that large photographs do not make the demo long
_SHAPES = ("ellipse", "rectangle", "line")  # the classes of the generated pictures, and methods of ``ImageDraw``


class FolderError(Exception):
    """The folder cannot be used; the message says why."""


class Pictures(Dataset[tuple[torch.Tensor, int]]):
    """The dataset that both loaders read. It holds paths and labels, and decodes a file at each access."""

    def __init__(self, samples: list[tuple[str, int]]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        return _decode(path), label


class Selection(NamedTuple):
    """The pictures that `select` chose from a folder, and what it learnt on the way."""

    pictures: Pictures
    classes: int
    images_in_folder: int
    unreadable: list[str]  # the paths that were tried, and could not be decoded
    reading_seconds: float  # that it took to read the pictures once


def select(folder: Path) -> Selection:
    """Chooses some of the readable images under a folder. The first level of subfolders gives the classes.

    Raises `FolderError` if it is no folder, or has no such image.
    """
    if not folder.is_dir():
        raise FolderError(f"{str(folder)!r} is not a folder")
    extensions = tuple(extension for extension, kind in Image.registered_extensions().items() if kind in Image.OPEN)
    files = sorted(_visible_files(folder, extensions))
    random.Random(0).shuffle(files)

    samples = []
    unreadable = []
    labels: dict[str, int] = {}
    start = time.perf_counter()
    for file in files:
        try:
            _decode(str(file))
        except Exception:  # decoders raise all sorts
            unreadable.append(str(file))
            continue
        label = labels.setdefault(_class_name(file, folder), len(labels))
        samples.append((str(file), label))
        if len(samples) == _MAX_PICTURES or time.perf_counter() - start > _MAX_READING_SECONDS:
            break

    if not samples:
        message = f"found no readable images under {str(folder)!r}"
        if unreadable:
            message += f"; {len(unreadable)} could not be decoded, such as {unreadable[0]!r}"
        raise FolderError(message)
    return Selection(
        Pictures(samples),
        classes=len(labels),
        images_in_folder=len(files),
        unreadable=unreadable,
        reading_seconds=time.perf_counter() - start,
    )


def generate(folder: Path) -> None:
    """Fills a folder with coloured shapes on noise, with a subfolder for each shape."""
    rng = np.random.default_rng(0)
    for number in range(_MAX_PICTURES):
        shape = _SHAPES[number % len(_SHAPES)]
        image = Image.fromarray(rng.integers(0, 96, (96, 96, 3), np.uint8))
        left, top = rng.integers(4, 36, 2).tolist()
        size = int(rng.integers(36, 56))
        colour = tuple(rng.integers(128, 256, 3).tolist())
        draw_shape = getattr(ImageDraw.Draw(image), shape)
        draw_shape((left, top, left + size, top + size), fill=colour, width=6)
        (folder / shape).mkdir(exist_ok=True)
        image.save(folder / shape / f"{number}.jpg")


def _decode(path: str) -> torch.Tensor:
    """Reads an image of any mode as a tensor of 3 x `SIDE` x `SIDE`, with values from -0.5 to 0.5.

    As is usual, it resizes the shorter side to a little more than that, and crops the centre.
    """
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image) or image
        if upright.mode == "P":  # a palette may have transparency, which the way straight to RGB warns of
            upright = upright.convert("RGBA")
        scale = _RESIZED_SIDE / min(upright.size)
        resized = upright.convert("RGB").resize((round(upright.width * scale), round(upright.height * scale)))
    left = (resized.width - SIDE) // 2
    top = (resized.height - SIDE) // 2
    pixels = np.array(resized.crop((left, top, left + SIDE, top + SIDE)), np.float32)
    return torch.from_numpy(pixels / 255 - 0.5).permute(2, 0, 1).contiguous()


def _class_name(file: Path, folder: Path) -> str:
    """The subfolder of `folder` that the file is under. It is empty for a file at the top."""
    *subfolders, _ = file.relative_to(folder).parts
    return subfolders[0] if subfolders else ""


def _visible_files(folder: Path, extensions: tuple[str, ...]) -> list[Path]:
    """The files with these extensions at any depth, without those whose name or folder begins with a dot."""
    files = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:  # links can form a loop
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in names:
            if name.lower().endswith(extensions) and not name.startswith("."):
                files.append(Path(parent, name))
    return files
