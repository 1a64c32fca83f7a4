"""torchvision's ``ToTensor``, and a ``Normalize`` that follows it, with the same arithmetic but in place.

The two copy an image five times, which is a fifth of the time of a JPEG pipeline and most of that of a small image.
Both work pixel by pixel, so comparing the results for all 256 values proves that the bits are the same.
"""

import functools
import sys
from typing import Any

import numpy as np
import torch

from unstall import _torch
from unstall._transport.memory import view_of

_Scaling = tuple[tuple[np.float32, np.float32], ...]  # a mean and a deviation for each band; or none at all


def shorten_transforms() -> None:
    """In this worker, if the user has imported torchvision and has replaced no part of these transforms."""
    module = sys.modules.get("torchvision.transforms.transforms")
    if module is None:
        return
    parts: tuple[Any, ...] = module.Compose.__call__, module.ToTensor.__call__, module.Normalize.forward
    parts += module.F.to_tensor, module.F.normalize, module.F.F_t.normalize
    if not all(getattr(part, "__globals__", {}).get("__name__", "").startswith("torchvision.") for part in parts):
        return
    to_tensor, normalize, stock = module.ToTensor, module.Normalize, module.ToTensor.__call__

    @functools.wraps(module.Compose.__call__)
    def compose(self: Any, img: Any) -> Any:
        steps, done = self.transforms, -1
        for place, step in enumerate(steps):
            if place == done:
                continue
            after: Any = steps[place + 1] if type(steps) is list and place + 1 < len(steps) else None
            if type(step) is to_tensor and type(after) is normalize and (scaling := _scaling(img, after)):
                img, done = _as_tensor(img, scaling), place + 1
            else:
                img = step(img)
        return img

    @functools.wraps(stock)
    def convert(self: Any, pic: Any) -> Any:
        return _as_tensor(pic, ()) if _is_usual(pic) and _prove(pic.mode) is not None else stock(self, pic)

    module.Compose.__call__, to_tensor.__call__ = compose, convert


def _is_usual(image: Any) -> bool:
    if not isinstance(image, sys.modules["PIL.Image"].Image):
        return False
    image.load()  # until then, the size and the mode are only what the file's header says
    return (
        image.mode in ("L", "RGB")
        and min(image.size) > 1  # or the strides would differ
        and torch.get_default_dtype() is torch.float32
        and not _torch.has_default_device()
    )


def _scaling(image: Any, normalize: Any) -> _Scaling | None:
    mean, std = _numbers(normalize.mean), _numbers(normalize.std)
    if not (mean and std and _is_usual(image)) or _torch.is_hooked(normalize):
        return None
    return _prove(image.mode, mean, std, bool(normalize.inplace))


def _numbers(given: Any) -> tuple[float, ...]:
    values = tuple(given) if type(given) in (list, tuple) else (given,)
    return values if {float, int}.issuperset(map(type, values)) else ()


@functools.lru_cache(maxsize=16)
def _prove(
    mode: str, mean: tuple[float, ...] = (), std: tuple[float, ...] = (), inplace: bool = False
) -> _Scaling | None:
    """What `_as_tensor` needs to give torchvision's bits, if it can."""
    functional = sys.modules["torchvision.transforms.functional"]
    ramp = sys.modules["PIL.Image"].frombytes("L", (16, 16), bytes(range(256))).convert(mode)
    try:
        theirs, scaling = functional.to_tensor(ramp), _Scaling()
        with np.errstate(all="raise"):
            if mean:
                theirs = functional.normalize(theirs, list(mean), list(std), inplace)
                means, deviations = (np.broadcast_to(np.array(one, np.float32), len(mode)) for one in (mean, std))
                scaling = tuple(zip(means, deviations, strict=True))
            ours = _as_tensor(ramp, scaling)
    except Exception:
        return None
    return scaling if ours.stride() == theirs.stride() and ours.numpy().tobytes() == theirs.numpy().tobytes() else None


def _as_tensor(image: Any, scaling: _Scaling) -> torch.Tensor:
    mode, (width, height) = image.mode, image.size
    out = torch.empty_strided((len(mode), height, width), (height * width if len(mode) > 1 else 1, width, 1))
    values = np.frombuffer(view_of(out.data_ptr(), out.nbytes), np.float32)  # after numpy(), it could not be resized
    for band, plane in enumerate(values.reshape(len(mode), -1)):
        np.divide(np.frombuffer(image.tobytes("raw", mode[band]), np.uint8), 255, out=plane, dtype=np.float32)
        if scaling:
            plane -= scaling[band][0]
            plane /= scaling[band][1]
    return out
