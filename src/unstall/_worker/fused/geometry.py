"""Does ``RandomResizedCrop`` and ``RandomHorizontalFlip`` without torchvision's layers of calls.

It serves deferred images, and for v2 also plain tensors, whose pixels torchvision's own functions then move.

Once decoding is fused, those layers and their small tensors take a sixth of a sample's time. The numbers still come
from torch's global generator, in torchvision's order, so the generator ends in the same state.
"""

import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from unstall import _torch
from unstall._worker.fused import arguments, checks, deferred, proofs, vision
from unstall._worker.fused.conversion import are_identical
from unstall._worker.fused.pixels import Box, Size

_CROP_ATTEMPTS = 10
_FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}  # Pillow's numbers
# Sizes of images, and the scales of the crops, for the proof. They reach each case of `_choose_box`.
_PROOF_CASES = (((50, 40), (0.08, 1.0)), ((5, 90), (0.5, 1.0)), ((90, 5), (0.5, 1.0)), ((21, 20), (2.0, 3.0)))


class _Scratch(threading.local):
    """Tensors of one number, which each thread draws into again and again."""

    def __init__(self) -> None:
        self.number = torch.empty(1, dtype=torch.float32, device="cpu")
        self.integer = torch.empty(1, dtype=torch.int64, device="cpu")


class RandomGeometry:
    """Stands in for those transforms, in v1 and v2. The wrappers of ``Compose`` own it, for the worker's life."""

    def __init__(self) -> None:
        self._scratch = _Scratch()
        self._schedule = checks.Schedule()
        self._functions: dict[str | None, Callable[[Any, Image.Image], Any]] = {}
        for library in ("v1", "v2"):
            self._functions[f"{library}.RandomResizedCrop"] = self._crop
            self._functions[f"{library}.RandomHorizontalFlip"] = self._flip
        self.names = frozenset(self._functions)

    def apply(self, transform: Any, image: Any) -> Any:
        """Return what ``transform(image)`` would."""
        name = vision.name_of_transform(transform)
        if name is None or not _is_served(image, name):
            return transform(image)
        step = f"drawing for {name}"
        function = self._functions[name]
        is_usual = torch.get_default_dtype() is torch.float32 and not _torch.has_default_device()
        if not is_usual or not checks.allows(step, functools.partial(_prove, function, transform)):
            return transform(image)
        if self._schedule.is_due():
            expected, agrees = _compare(function, transform, image)
            if not agrees:
                checks.stop(step)
            return expected
        result = function(transform, image)
        return transform(image) if result is None else result

    # These two return None, before they draw, for a transform with unusual arguments.

    def _flip(self, transform: Any, image: Any) -> Any:
        if type(transform.p) is not float:
            return None
        if self._scratch.number.uniform_().item() >= _as_float32(transform.p):
            return image
        if type(image) is torch.Tensor:
            return sys.modules[vision.V2_FUNCTIONAL].horizontal_flip(image)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    def _crop(self, transform: Any, image: Any) -> Any:
        resampling = _FILTERS.get(getattr(transform.interpolation, "value", transform.interpolation))
        shape = arguments.read_size(transform.size)
        scale = arguments.read_range(transform.scale)
        ratio = arguments.read_range(transform.ratio)
        if resampling is None or shape is None or scale is None or ratio is None or transform.antialias is not True:
            return None
        log_ratio = vision.stored_log_ratio(transform) or _log_of(ratio)
        if type(image) is torch.Tensor:
            left, top, right, bottom = self._choose_box((image.shape[2], image.shape[1]), scale, ratio, log_ratio)
            resized_crop = sys.modules[vision.V2_FUNCTIONAL].resized_crop
            return resized_crop(image, top, left, bottom - top, right - left, transform.size, transform.interpolation)
        height, width = shape
        return image.crop(self._choose_box(image.size, scale, ratio, log_ratio)).resize((width, height), resampling)

    def _choose_box(self, size: Size, scale: Any, ratio: Any, log_ratio: Any) -> Box:
        """Draw a share of the area and an aspect ratio until they fit, and then a place."""
        number = self._scratch.number
        integer = self._scratch.integer
        full_width, full_height = size
        for _ in range(_CROP_ATTEMPTS):
            area = full_width * full_height * number.uniform_(*scale).item()
            aspect = number.uniform_(*log_ratio).exp_().item()
            width = round(math.sqrt(area * aspect))
            height = round(math.sqrt(area / aspect))
            if 0 < width <= full_width and 0 < height <= full_height:
                top = int(integer.random_(0, full_height - height + 1).item())
                left = int(integer.random_(0, full_width - width + 1).item())
                return left, top, left + width, top + height
        return _largest_central_box(size, ratio)


def _is_served(image: Any, transform_name: str) -> bool:
    if type(image) is torch.Tensor:
        is_usual = image.dtype is torch.uint8 and image.ndim == 3 and image.is_cpu and image.numel() > 0
        return is_usual and transform_name.startswith("v2.")
    return type(image) is Image.Image and deferred.operation_of(image) is not None


def _largest_central_box(size: Size, ratio: tuple[float, float]) -> Box:
    """Return the largest box in the middle of an image whose aspect ratio lies in a range."""
    width, height = size
    narrowest, widest = ratio
    if width / height < narrowest:
        height = round(width / narrowest)
    elif width / height > widest:
        width = round(height * widest)
    left = (size[0] - width) // 2
    top = (size[1] - height) // 2
    return left, top, left + width, top + height


@functools.lru_cache(maxsize=64)
def _as_float32(number: float) -> float:
    return torch.tensor(number).item()


@functools.lru_cache(maxsize=64)
def _log_of(ratio: tuple[float, float]) -> list[float]:
    return torch.tensor(ratio).log().tolist()


def _compare(function: Callable[..., Any], transform: Any, image: Any) -> tuple[Any, bool]:
    """Run a transform both ways from the same state. Returns torchvision's result, and whether the two agree."""
    before = torch.get_rng_state()
    ours = function(transform, image)
    our_state = torch.get_rng_state()
    torch.set_rng_state(before)
    expected = transform(image)
    if ours is None:
        return expected, True
    are_alike = are_identical if type(image) is torch.Tensor else deferred.are_alike
    is_same_image = (ours is image) == (expected is image) and are_alike(ours, expected)
    return expected, is_same_image and torch.equal(our_state, torch.get_rng_state())


def _prove(function: Callable[..., Any], transform: Any) -> bool:
    before = torch.get_rng_state()
    try:
        for size, scale in _PROOF_CASES:
            trial = type(transform)((9, 7), scale) if hasattr(transform, "scale") else type(transform)()
            image = deferred.derive(Image.Image(), proofs.noise("RGB", size))
            if not _compare(function, trial, image)[1]:
                return False
    finally:
        torch.set_rng_state(before)
    return True
