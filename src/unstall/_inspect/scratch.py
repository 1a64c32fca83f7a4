"""Names the attributes in which libraries keep scratch values, which change detection leaves out.

An attribute is *scratch* if each call writes it before reading it, or if it is a cache. A sample then does not depend
on what was loaded before it. Only the libraries' own classes are listed, since a subclass may read the attribute at
any time. None of the libraries is imported here.

These look like scratch and are not, so they are left out on purpose:

- albumentations' ``LabelManager.metadata``: the first sample fixes the type in which all later labels come back.
- MONAI's ``RandAffineGrid.affine``: a sample that ``RandAffine`` skips gets the previous matrix in its metadata.
- MONAI's ``Flip.spatial_axis``: ``RandAxisFlip`` overwrites it, but in any other ``Flip`` it is the user's setting.
"""

import functools
import sys
from collections.abc import Hashable, Iterable
from typing import Any

from unstall._util.package import package_of

# By module and class, the attributes with spaces between them. `_do_transform` is whether MONAI applied the last call.
_BY_EXACT_TYPE: dict[str, dict[str, str]] = {
    "albumentations.core.bbox_utils": {"BboxProcessor": "is_sequence_input"},
    "albumentations.core.keypoints_utils": {"KeypointsProcessor": "is_sequence_input"},
    "albumentations.core.composition": {
        "Compose": "_images_was_list _masks_was_list",
        "ReplayCompose": "_images_was_list _masks_was_list",
    },
    "monai.transforms.croppad.array": {
        "RandCropByLabelClasses": "centers",
        "RandCropByPosNegLabel": "centers",
        "RandScaleCrop": "_size _slices roi_size max_roi_size",  # its settings are `roi_scale` and `max_roi_scale`
        "RandSpatialCrop": "_size _slices",
        "RandWeightedCrop": "centers",
    },
    "monai.transforms.croppad.dictionary": {"RandSpatialCropSamplesd": "sub_seed"},
    "monai.transforms.intensity.array": {
        "RandAdjustContrast": "_do_transform gamma_value",
        "RandBiasField": "_do_transform _coeff",
        "RandCoarseDropout": "_do_transform hole_coords",
        "RandCoarseShuffle": "_do_transform hole_coords",
        "RandGaussianNoise": "_do_transform noise",
        "RandGaussianSharpen": "_do_transform a x1 y1 z1 x2 y2 z2",
        "RandGaussianSmooth": "_do_transform x y z",
        "RandGibbsNoise": "_do_transform sampled_alpha",
        "RandHistogramShift": "_do_transform floating_control_points reference_control_points",
        "RandRicianNoise": "_do_transform _noise1 _noise2",
        "RandScaleIntensity": "_do_transform factor",
        "RandScaleIntensityFixedMean": "_do_transform factor",
        "RandShiftIntensity": "_do_transform _offset",
        "RandStdShiftIntensity": "_do_transform factor",
    },
    # Most dictionary forms hold an array form, which keeps the other draws.
    "monai.transforms.intensity.dictionary": {
        "RandAdjustContrastd": "_do_transform",
        "RandBiasFieldd": "_do_transform",
        "RandCoarseDropoutd": "_do_transform",
        "RandCoarseShuffled": "_do_transform",
        "RandGaussianNoised": "_do_transform",
        "RandGaussianSharpend": "_do_transform",
        "RandGaussianSmoothd": "_do_transform",
        "RandGibbsNoised": "_do_transform",
        "RandHistogramShiftd": "_do_transform",
        "RandRicianNoised": "_do_transform",
        "RandScaleIntensityd": "_do_transform",
        "RandScaleIntensityFixedMeand": "_do_transform",
        "RandShiftIntensityd": "_do_transform",
        "RandStdShiftIntensityd": "_do_transform",
    },
    "monai.transforms.spatial.array": {
        "RandFlip": "_do_transform",
        "RandGridDistortion": "_do_transform distort_steps",
        "RandRotate": "_do_transform x y z",
        "RandRotate90": "_do_transform _rand_k",
        "RandSimulateLowResolution": "_do_transform zoom_factor",
        "RandZoom": "_do_transform _zoom",
    },
    "monai.transforms.spatial.dictionary": {
        "RandFlipd": "_do_transform",
        "RandGridDistortiond": "_do_transform",
        "RandRotate90d": "_do_transform _rand_k",
        "RandRotated": "_do_transform",
        "RandSimulateLowResolutiond": "_do_transform",
        "RandZoomd": "_do_transform",
    },
}

# A base class keeps these. They hold for the classes that derive from it in its own package.
_BY_BASE = {
    "albumentations.core.transforms_interface.BasicTransform": "params",
    "monai.transforms.inverse.TraceableTransform": "_tracing",  # a thread-local flag, made on first use
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": "deprecation_warnings",  # those already given
}

# PyG's `InMemoryDataset` is made to be subclassed, so its cache of graphs goes by who defines the methods that use it.
# The cached tensors are views of the collated ones, where an edit of their values still shows. An edit of a
# cached tensor's shape, such as `unsqueeze_`, shows only in the collated tensor's version counter.
_PYG_CACHE = frozenset({"_data_list"})
_PYG_METHODS = {
    "get": "torch_geometric.data.in_memory_dataset.InMemoryDataset",
    "__getitem__": "torch_geometric.data.dataset.Dataset",
}

# Each of albumentations' transforms draws a number to compare with its ``p``. These draw nothing else.
_FIXED_TRANSFORMS = (
    "CenterCrop Compose Crop FromFloat LongestMaxSize NoOp Normalize PadIfNeeded Resize Sequential SmallestMaxSize "
    "ToFloat ToGray ToRGB ToTensor3D ToTensorV2"
)


def draws_in_vain(holders: list[Any], objects: Iterable[Any]) -> bool:
    """Whether a generator's draws are known to change no sample. It is reached through `holders`, among `objects`."""

    def is_transform(value: Any) -> bool:
        return package_of(type(value).__module__) == "albumentations" and "p" in getattr(value, "__dict__", {})

    def is_users_transform(value: Any) -> bool:
        is_derived = any(package_of(base.__module__) == "albumentations" for base in type(value).__mro__[1:])
        return is_derived and package_of(type(value).__module__) != "albumentations"

    if not any(map(is_transform, holders)):
        return False
    steps = [value for value in objects if is_transform(value) or is_users_transform(value)]
    fixed = _FIXED_TRANSFORMS.split()
    return all(is_transform(step) and type(step).__name__ in fixed and step.p in (0, 1) for step in steps)


def scratch_attributes(cls: type) -> frozenset[str]:
    """The entries of an instance's ``__dict__`` that are scratch. An instance need not have them all."""
    if isinstance(cls, Hashable):
        return _cached_look_up(cls)
    return _look_up(cls)  # its metaclass has made it unhashable


def _look_up(cls: type) -> frozenset[str]:
    if all(_class_that_defines(method, cls) == owner for method, owner in _PYG_METHODS.items()):
        return _PYG_CACHE
    if not _is_in_its_module(cls):
        return frozenset()
    names = _BY_EXACT_TYPE.get(cls.__module__, {}).get(cls.__qualname__, "").split()
    for base in map(_full_name, cls.__mro__):
        if base in _BY_BASE and package_of(base) == package_of(cls.__module__):
            names.append(_BY_BASE[base])
    return frozenset(names)


_cached_look_up = functools.lru_cache(maxsize=1024)(_look_up)


def _is_in_its_module(cls: type) -> bool:
    """A subclass that is made by calling ``type`` claims the module of its metaclass, which may be the library's."""
    name = getattr(cls, "__module__", None)
    module = sys.modules.get(name) if isinstance(name, str) else None
    return getattr(module, "__dict__", {}).get(cls.__qualname__) is cls


def _class_that_defines(method: str, cls: type) -> str | None:
    return next((_full_name(base) for base in cls.__mro__ if method in vars(base)), None)


def _full_name(cls: type) -> str:
    return f"{getattr(cls, '__module__', None)}.{cls.__qualname__}"
