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

SIDE = 32
_MOST_PICTURES = 256  # a small dataset, where the pause at each epoch shows
_MOST_SECONDS = 3.0  # for reading them once, so that large photographs do not make the demo long
_SHAPES = ("ellipse", "rectangle", "line")


class FolderError(Exception):
    """The folder cannot be used; the message says why."""


class Pictures(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, samples: list[tuple[str, int]]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        return _decode(path), label


class Selection(NamedTuple):
    pictures: Pictures
    classes: int
    found: int
    unreadable: list[str]
    seconds: float  # that reading them all took


def _decode(path: str) -> torch.Tensor:
    with Image.open(path) as image:
        image.draft("RGB", (SIDE, SIDE))
        upright = ImageOps.exif_transpose(image) or image
        opaque = upright.convert("RGBA") if upright.mode == "P" else upright
        pixels = np.array(opaque.convert("RGB").resize((SIDE, SIDE)), np.float32)
    return torch.from_numpy(pixels / 255 - 0.5).permute(2, 0, 1).contiguous()


def select(folder: Path) -> Selection:
    """A sample of the images under a folder. The first level of subfolders gives the classes."""
    if not folder.is_dir():
        raise FolderError(f"{str(folder)!r} is not a folder")
    endings = tuple(ending for ending, kind in Image.registered_extensions().items() if kind in Image.OPEN)
    files = sorted(_visible_files(folder, endings))
    random.Random(0).shuffle(files)
    samples, unreadable, classes, start = [], [], dict[str, int](), time.perf_counter()
    for file in files:
        try:
            _decode(str(file))
        except Exception:  # decoders raise all sorts
            unreadable.append(str(file))
            continue
        *parents, _ = file.relative_to(folder).parts
        samples.append((str(file), classes.setdefault(parents[0] if parents else "", len(classes))))
        if len(samples) == _MOST_PICTURES or time.perf_counter() - start > _MOST_SECONDS:
            break
    if not samples:
        reason = f"; {len(unreadable)} could not be decoded, such as {unreadable[0]!r}" if unreadable else ""
        raise FolderError(f"found no readable images under {str(folder)!r}{reason}")
    return Selection(Pictures(samples), len(classes), len(files), unreadable, time.perf_counter() - start)


def _visible_files(folder: Path, endings: tuple[str, ...]) -> list[Path]:
    files, visited = [], set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # links can form a loop
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(parent, name) for name in names if name.lower().endswith(endings) and not name.startswith(".")]
    return files


def generate(folder: Path) -> None:
    """Coloured shapes on noise, with a subfolder for each shape."""
    draw = np.random.default_rng(0)
    for number in range(_MOST_PICTURES):
        shape = _SHAPES[number % len(_SHAPES)]
        image = Image.fromarray(draw.integers(0, 96, (96, 96, 3), np.uint8))
        left, top, size, *colour = map(
            int, (*draw.integers(4, 36, 2), draw.integers(36, 56), *draw.integers(128, 256, 3))
        )
        getattr(ImageDraw.Draw(image), shape)((left, top, left + size, top + size), fill=tuple(colour), width=6)
        (folder / shape).mkdir(exist_ok=True)
        image.save(folder / shape / f"{number}.jpg")
