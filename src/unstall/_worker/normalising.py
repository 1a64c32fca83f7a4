"""torchvision's ``ToTensor`` followed by ``Normalize``, with the same arithmetic but in place.

The two copy an image five times, which is a fifth of the time of a JPEG pipeline and most of that of a small image.
Both work pixel by pixel, so comparing the results for all 256 values proves that the bits are the same.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unstall import _torch


def shorten_compose() -> None:
    """In this worker, if the user has imported torchvision and has replaced no part of these transforms."""
    module = sys.modules.get("torchvision.transforms.transforms")
    if module is None:
        return
    parts: tuple[Any, ...] = module.Compose.__call__, module.ToTensor.__call__, module.Normalize.forward
    parts += module.F.to_tensor, module.F.normalize, module.F.F_t.normalize
    if not all(getattr(part, "__globals__", {}).get("__name__", "").startswith("torchvision.") for part in parts):
        return
    to_tensor, normalize, image_class = module.ToTensor, module.Normalize, sys.modules["PIL.Image"].Image

    def call(self: Any, img: Any) -> Any:
        steps, done = self.transforms, -1
        for place, step in enumerate(steps):
            if place == done:
                continue
            if type(step) is to_tensor and type(steps) is list and isinstance(img, image_class):
                after: Any = steps[place + 1] if place + 1 < len(steps) else None
                if type(after) is normalize and _can_shorten(img, after):
                    img, done = _normalised(img, after.mean, after.std), place + 1
                    continue
            img = step(img)
        return img

    module.Compose.__call__ = functools.wraps(module.Compose.__call__)(call)


def _can_shorten(image: Any, normalize: Any) -> bool:
    mean, std = normalize.mean, normalize.std
    if image.mode not in ("L", "RGB") or type(mean) not in (list, tuple) or type(std) not in (list, tuple):
        return False
    if not all(type(value) in (float, int) for value in (*mean, *std)) or image.width < 2 or image.height < 2:
        return False
    if torch.get_default_dtype() is not torch.float32 or _torch.has_default_device() or _torch.is_hooked(normalize):
        return False
    return _gives_the_same_bits(image.mode, tuple(mean), tuple(std), bool(normalize.inplace))


@functools.lru_cache(maxsize=16)
def _gives_the_same_bits(mode: str, mean: tuple[float, ...], std: tuple[float, ...], inplace: bool) -> bool:
    functional = sys.modules["torchvision.transforms.functional"]
    ramp = sys.modules["PIL.Image"].frombytes("L", (16, 16), bytes(range(256))).convert(mode)
    try:
        theirs = functional.normalize(functional.to_tensor(ramp), list(mean), list(std), inplace)
        with np.errstate(all="raise"):
            ours = _normalised(ramp, mean, std)
    except Exception:
        return False
    return bool(ours.stride() == theirs.stride() and ours.numpy().tobytes() == theirs.numpy().tobytes())


def _normalised(image: Any, mean: Sequence[float], std: Sequence[float]) -> torch.Tensor:
    bands, height, width = len(image.mode), image.height, image.width
    out = torch.empty_strided((bands, height, width), (height * width if bands > 1 else 1, width, 1))
    for band, plane in enumerate(out.numpy().reshape(bands, -1)):
        np.divide(np.frombuffer(image.tobytes("raw", image.mode[band]), np.uint8), 255, out=plane, dtype=np.float32)
        plane -= np.float32(mean[band])
        plane /= np.float32(std[band])
    return out
