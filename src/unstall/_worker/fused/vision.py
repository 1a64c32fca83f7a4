"""Recognises the transforms and the datasets of torchvision and timm, and holds every use of their private names.

An object is known only if its class is exactly the library's, and no code that fusing would pass by has been patched.
Nothing here imports either library.
"""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from unstall import _torch
from unstall._worker.fused.log import LOG
from unstall._worker.fused.patches import is_written_in

V1 = "torchvision.transforms.transforms"
V1_FUNCTIONAL = "torchvision.transforms.functional"
V1_FOR_PILLOW = "torchvision.transforms._functional_pil"
V2 = "torchvision.transforms.v2"
V2_FUNCTIONAL = "torchvision.transforms.v2.functional"

_LIBRARIES = {V1: "v1", V2: "v2", "timm.data.transforms": "timm", "timm.data.random_erasing": "timm"}
_PACKAGES = ("torchvision", "timm", "torch")
# Of a transform. ``_transform`` and ``_get_params`` are the names before torchvision 0.21.
_METHODS = ("__call__", "forward", "transform", "_transform", "make_params", "_get_params", "get_params")
_PIXEL_FUNCTIONS = (
    "normalize",
    "convert_image_dtype",
    "get_dimensions",
    "pad",
    "crop",
    "center_crop",
    "hflip",
    "vflip",
    "resize",
    "resized_crop",
)
# The functions beneath the transforms that are fused, by module. Not every module has all.
_FUNCTIONS = {
    V1_FUNCTIONAL: ("to_tensor", "pil_to_tensor", *_PIXEL_FUNCTIONS),
    V1_FOR_PILLOW: _PIXEL_FUNCTIONS,
    "torchvision.transforms._functional_tensor": _PIXEL_FUNCTIONS,
    V2_FUNCTIONAL: ("to_image", "pil_to_tensor", "to_dtype", "horizontal_flip", "vertical_flip", *_PIXEL_FUNCTIONS),
}


# For each module and class that has been looked at: what reads its functions, and what those were.
_seen: list[tuple[Any, Callable[[Any], Any], Any]] = []


def notice_patches() -> None:
    """Forget what is known if a function has been replaced meanwhile. It is quick enough to call for each sample."""
    for owner, read, functions in _seen:
        if read(owner) != functions:
            forget()
            return


def forget() -> None:
    _seen.clear()
    _patched_function.cache_clear()
    name_of_class.cache_clear()


def _find_patched(owner: Any, names: Sequence[str], *packages: str) -> str | None:
    """Return the name of a function that is not the packages' own, and watch all of them from here on."""
    present = [name for name in names if hasattr(owner, name)]
    if present:
        read = operator.attrgetter(*present)
        _seen.append((owner, read, read(owner)))
    patched = (name for name in present if not is_written_in(getattr(owner, name), *packages))
    return next((f"{owner.__name__}.{name}" for name in patched), None)


@functools.cache
def _patched_function() -> str | None:
    """Return the name of a function beneath the fused transforms that the user has replaced."""
    patched = [_find_patched(sys.modules.get(module), names, "torchvision") for module, names in _FUNCTIONS.items()]
    return next(filter(None, patched), None)


@functools.lru_cache(maxsize=256)
def name_of_class(kind: Any) -> str | None:
    """Return a name such as "v2.Normalize", or None unless the class is as one of these libraries wrote it."""
    module = str(kind.__module__)
    library = _LIBRARIES.get(V2 if module.startswith(f"{V2}.") else module)
    name = str(kind.__name__)
    if library is None or getattr(sys.modules.get(module), name, None) is not kind:
        return None
    patched = _patched_function() or _find_patched(kind, _METHODS, *_PACKAGES)
    if patched is not None:
        LOG.not_fused(f"{patched} has been patched")
        return None
    return f"{library}.{name}"


def name_of_transform(transform: Any) -> str | None:
    """Like `name_of_class`, but None too if the object itself has a hook or a method of its own."""
    name = name_of_class(cast(Any, type(transform)))
    if name is None or not vars(transform).keys().isdisjoint(_METHODS):
        return None
    if isinstance(transform, torch.nn.Module) and _torch.is_hooked(transform):
        return None
    return name


def name_of_dataset(dataset: Any) -> str | None:
    """Return the name of torchvision's class whose ``__getitem__`` this dataset has, such as "CIFAR10" for CIFAR100."""
    kind = type(dataset)
    method: Any = getattr(kind, "__getitem__", None)
    if not is_written_in(method, "torchvision") or hasattr(kind, "__getitems__") or "__getitems__" in vars(dataset):
        return None
    if any("__getattribute__" in vars(base) for base in kind.__mro__[:-1]):
        return None
    return str(method.__qualname__).partition(".")[0]


def is_image_tensor(value: Any) -> bool:
    """Whether this is a ``tv_tensors.Image``, which v2 transforms keep as one."""
    return type(value) is getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def stored_log_ratio(crop: Any) -> list[float] | None:
    """Return the range that v2's ``RandomResizedCrop`` has worked out from its `ratio`. v1 does that at each call."""
    stored = vars(crop).get("_log_ratio")
    return None if stored is None else stored.tolist()


def hue_kernels() -> dict[type, Any] | None:
    """Return the table from which v2 takes its ``adjust_hue`` for each type of input, if v2 has been imported."""
    registry = getattr(sys.modules.get(f"{V2_FUNCTIONAL}._utils"), "_KERNEL_REGISTRY", None)
    if registry is None:
        return None
    kernels: dict[type, Any] | None = registry.get(sys.modules[V2_FUNCTIONAL].adjust_hue)
    return kernels
