"""torchvision's ``ToTensor``, and a ``Normalize`` that follows it, with the same arithmetic but in place.

The two copy an image five times, which is a fifth of the time of a JPEG pipeline and most of that of a small image.
Both work pixel by pixel, so comparing the results for all 256 values proves that the bits are the same.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from unstall import _torch
from unstall._transport.memory import view_of

# A mean and a standard deviation for each band of an image. It is empty for ``ToTensor`` alone.
_Scaling = tuple[tuple[np.float32, np.float32], ...]


def patch_transforms() -> None:
    """Replace ``Compose.__call__`` and ``ToTensor.__call__`` in this process with the quicker ones.

    It does nothing unless the user has imported torchvision, and has replaced no part of these transforms.
    """
    transforms = sys.modules.get("torchvision.transforms.transforms")
    if transforms is None or not _is_unmodified(transforms):
        return
    transforms.Compose.__call__ = _quick_compose(transforms)
    transforms.ToTensor.__call__ = _quick_to_tensor(transforms)


def _is_unmodified(transforms: Any) -> bool:
    """Whether each function that the patch passes by is still the one that torchvision defines."""
    functions = (
        transforms.Compose.__call__,
        transforms.ToTensor.__call__,
        transforms.Normalize.forward,
        transforms.F.to_tensor,
        transforms.F.normalize,
        transforms.F.F_t.normalize,
    )
    # A wrapper may have copied ``__module__``, but its globals are those of the module that it was written in.
    modules = (getattr(function, "__globals__", {}).get("__name__", "") for function in functions)
    return all(module.startswith("torchvision.") for module in modules)


def _quick_compose(transforms: Any) -> Callable[..., Any]:
    """Return a ``Compose.__call__`` that does a ``ToTensor`` and the ``Normalize`` after it as one step."""
    to_tensor_type = transforms.ToTensor
    normalize_type = transforms.Normalize

    @functools.wraps(transforms.Compose.__call__)
    def compose(self: Any, img: Any) -> Any:  # torchvision's name for the argument
        steps = self.transforms
        merged_position = -1  # of a ``Normalize`` that was done with the step before it
        for position, step in enumerate(steps):
            if position == merged_position:
                continue
            scaling = None
            if type(step) is to_tensor_type and type(steps) is list and position + 1 < len(steps):
                next_step = steps[position + 1]
                if type(next_step) is normalize_type:
                    scaling = _scaling_for(img, next_step)
            if scaling:
                img = _as_tensor(img, scaling)
                merged_position = position + 1
            else:
                img = step(img)
        return img

    return compose


def _quick_to_tensor(transforms: Any) -> Callable[..., Any]:
    """Return a ``ToTensor.__call__`` that converts usual images itself, and leaves the rest to torchvision's."""
    original = transforms.ToTensor.__call__

    @functools.wraps(original)
    def convert(self: Any, pic: Any) -> Any:  # torchvision's name for the argument
        if _is_usual(pic) and _proven_scaling(pic.mode) is not None:
            return _as_tensor(pic, ())
        return original(self, pic)

    return convert


def _is_usual(image: Any) -> bool:
    """Whether this is a grey or RGB image of PIL's, which torchvision would make a float32 tensor of on the CPU."""
    if not isinstance(image, sys.modules["PIL.Image"].Image):
        return False
    image.load()  # until then, the size and the mode are only what the file's header says
    return (
        image.mode in ("L", "RGB")
        and min(image.size) > 1  # or the strides would differ
        and torch.get_default_dtype() is torch.float32
        and not _torch.has_default_device()
    )


def _scaling_for(image: Any, normalize: Any) -> _Scaling | None:
    """Return the scaling that does the work of a ``Normalize`` on this image, or None if torchvision must do it."""
    mean = _plain_numbers(normalize.mean)
    std = _plain_numbers(normalize.std)
    if not mean or not std:
        return None
    if not _is_usual(image) or _torch.is_hooked(normalize):
        return None
    return _proven_scaling(image.mode, mean, std, bool(normalize.inplace))


def _plain_numbers(argument: Any) -> tuple[float, ...]:
    """Return a ``mean`` or ``std`` as a tuple. It is empty unless they are all Python's own floats and integers."""
    values = (argument,)
    if type(argument) in (list, tuple):
        values = tuple(argument)
    if {float, int}.issuperset(map(type, values)):
        return values
    return ()


@functools.lru_cache(maxsize=16)
def _proven_scaling(
    mode: str, mean: tuple[float, ...] = (), std: tuple[float, ...] = (), inplace: bool = False
) -> _Scaling | None:
    """Return the scaling with which `_as_tensor` gives torchvision's bits for every pixel value, if it does."""
    functional = sys.modules["torchvision.transforms.functional"]
    every_value = sys.modules["PIL.Image"].frombytes("L", (16, 16), bytes(range(256))).convert(mode)
    band_count = len(mode)
    scaling: _Scaling = ()
    try:
        expected = functional.to_tensor(every_value)
        with np.errstate(all="raise"):
            if mean:
                expected = functional.normalize(expected, list(mean), list(std), inplace)
                means = np.broadcast_to(np.array(mean, np.float32), band_count)
                deviations = np.broadcast_to(np.array(std, np.float32), band_count)
                scaling = tuple(zip(means, deviations, strict=True))
            actual = _as_tensor(every_value, scaling)
    except Exception:
        return None
    if actual.stride() != expected.stride() or actual.numpy().tobytes() != expected.numpy().tobytes():
        return None
    return scaling


def _as_tensor(image: Any, scaling: _Scaling) -> torch.Tensor:
    """Convert and normalise an image one band at a time, straight into the tensor that is returned."""
    mode = image.mode  # it has a letter for each band
    width, height = image.size
    band_count = len(mode)
    band_stride = height * width if band_count > 1 else 1  # as in torchvision's result
    out = torch.empty_strided((band_count, height, width), (band_stride, width, 1))
    values = np.frombuffer(view_of(out.data_ptr(), out.nbytes), np.float32)  # after numpy(), it could not be resized
    for band, plane in enumerate(values.reshape(band_count, -1)):
        np.divide(np.frombuffer(image.tobytes("raw", mode[band]), np.uint8), 255, out=plane, dtype=np.float32)
        if scaling:
            mean, deviation = scaling[band]
            plane -= mean
            plane /= deviation
    return out
