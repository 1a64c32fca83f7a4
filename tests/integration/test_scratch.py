"""Pins each library attribute that counts as scratch: nothing else changes, and no result depends on it."""

import copy
import functools
import random
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from unstall._inspect import scratch
from unstall._inspect.scratch import scratch_attributes
from unstall._inspect.shallow import FORKED_LIMITS, fingerprint_shallow
from unstall._inspect.snapshot import Snapshot

import pipelines

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = 8  # enough for a transform with a chance of one half to be both applied and skipped
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


class Case(NamedTuple):
    build: Callable[[], Any]
    call: Callable[[Any, int], Any]  # gives the object an input that differs with the number


# ---- Comparing ----


def contents(value, omit=lambda _: (), path="", parents=()):
    """Yields the path and a comparable form of all that a value reaches, less the attributes that `omit` names."""
    if isinstance(value, GENERATORS) or id(value) in parents:
        return
    children = {}
    if isinstance(value, torch.Tensor | np.ndarray):
        array = np.asarray(value)
        yield path, (type(value), array.dtype, array.shape, array.tobytes())
    elif isinstance(value, dict):
        yield path, type(value)
        children = {f"[{key!r}]": item for key, item in value.items() if key != "id"}  # MONAI records addresses
    elif isinstance(value, list | tuple):
        yield path, type(value)
        children = {f"[{index}]": item for index, item in enumerate(value)}
    elif isinstance(value, CODE) or not hasattr(value, "__dict__"):
        yield path, copy.copy(value) if isinstance(value, set) else repr(value).partition(" at 0x")[0]
        return
    else:
        yield path, type(value)
    attributes = getattr(value, "__dict__", {})
    children |= {f".{name}": item for name, item in attributes.items() if name not in omit(type(value))}
    for step, child in children.items():
        yield from contents(child, omit, path + step, (*parents, id(value)))


def differences(first, second):
    return sorted(path for path in first.keys() | second.keys() if first.get(path) != second.get(path))


def changed_by_calls(case, omit=scratch_attributes):
    subject = seeded(case.build(), 0)
    before = dict(contents(subject, omit))
    changed = set()
    for number in range(CALLS):
        case.call(subject, number)
        changed.update(differences(before, dict(contents(subject, omit))))
    return sorted(changed)


def seeded(subject, number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
    if hasattr(subject, "set_random_seed"):
        subject.set_random_seed(number)
    elif hasattr(subject, "set_random_state"):
        subject.set_random_state(number)
    return subject


def changed_by_history(case):
    """Where the results of an object that is used throughout differ from those of new ones."""
    used = case.build()
    changed = set()
    for number in [*range(CALLS), 0]:
        expected = dict(contents(case.call(seeded(case.build(), number), number)))
        changed.update(differences(expected, dict(contents(case.call(seeded(used, number), number)))))
    return sorted(changed)


def assert_scratch(case):
    assert changed_by_calls(case) == []
    assert changed_by_history(case) == []


def derived_from(base):
    """The classes in a base's own package that derive from it."""
    found = {cls for child in base.__subclasses__() for cls in (child, *derived_from(child))}
    return {cls for cls in found if scratch._is_in_its_module(cls) and package(cls) == package(base)}


def package(cls):
    return cls.__module__.partition(".")[0]


def listed(library):
    modules = [module for module in scratch._BY_EXACT_TYPE if module.startswith(f"{library}.")]
    return {name for module in modules for name in scratch._BY_EXACT_TYPE[module]}


# ---- albumentations ----

CROP = {"height": 16, "width": 16}
ALBUMENTATIONS_ARGUMENTS = {
    **dict.fromkeys(["AtLeastOneBBoxRandomCrop", "CenterCrop", "CropNonEmptyMaskIfExists", "RandomCrop"], CROP),
    **dict.fromkeys(["RandomSizedBBoxSafeCrop", "Resize"], CROP),
    **{name: {"size": (2, 8, 8)} for name in ["CenterCrop3D", "RandomCrop3D"]},
    "ConstrainedCoarseDropout": {"mask_indices": [1]},
    "Crop": {"x_max": 16, "y_max": 16},
    "CropAndPad": {"px": (-4, 4)},
    "GridElasticDeform": {"num_grid_xy": (2, 2), "magnitude": 2},
    "LongestMaxSize": {"max_size": [16, 24]},
    "Pad3D": {"padding": 1},
    "PadIfNeeded": {"min_height": 48, "min_width": 48, "position": "random"},
    "PadIfNeeded3D": {"min_zyx": (6, 48, 48), "position": "random"},
    "RandomResizedCrop": {"size": (16, 16)},
    "RandomSizedCrop": {"min_max_height": (8, 16), "size": (16, 16)},
    "SmallestMaxSize": {"max_size": [16, 24]},
    "TimeMasking": {"time_mask_param": 8},
    "XYMasking": {"num_masks_x": (1, 3), "mask_x_length": (2, 4)},
}
ALBUMENTATIONS_NOT_CALLED = {
    *("BaseCrop", "BaseCropAndPad", "BaseCropAndPad3D", "BaseDistortion", "BaseDomainAdaptation", "BaseDropout"),
    *("BasePad3D", "DualTransform", "ImageOnlyTransform", "MaxSizeTransform", "Transform3D", "_BaseRandomSizedCrop"),
    "TextImage",  # needs a font file
}


def call_albumentation(transform, number):
    image = pipelines.pixels(number, 32 + 4 * (number % 3))
    name = type(transform).__name__
    if name.endswith("3D") or name == "CubicSymmetry":
        return transform(volume=np.stack([image] * 4))
    extras = {
        "AtLeastOneBBoxRandomCrop": {"bboxes": np.array([[0.2, 0.2, 0.6, 0.6]], np.float32)},
        "FDA": {"fda_metadata": [pipelines.pixels(number + 1)]},
        "FromFloat": {"image": image.astype(np.float32) / 255},
        "HistogramMatching": {"hm_metadata": [pipelines.pixels(number + 1)]},
        "Mosaic": {"mosaic_metadata": [{"image": image[::-1].copy(), "mask": image[:, :, 0] % 2}] * 3},
        "OverlayElements": {"overlay_metadata": [{"image": pipelines.pixels(number + 1, 8)}]},
        "PixelDistributionAdaptation": {"pda_metadata": [pipelines.pixels(number + 1)]},
        "RandomCropNearBBox": {"cropping_bbox": [4, 4, 20, 20]},
    }
    extras["BBoxSafeRandomCrop"] = extras["RandomSizedBBoxSafeCrop"] = extras["AtLeastOneBBoxRandomCrop"]
    return transform(**{"image": image, "mask": image[:, :, 0] % 2, **extras.get(name, {})})


def test_every_transform_of_albumentations():
    import albumentations

    faults = {}
    for cls in derived_from(albumentations.BasicTransform):
        assert scratch_attributes(cls) == {"params"}
        if cls.__name__ not in ALBUMENTATIONS_NOT_CALLED:
            arguments = ALBUMENTATIONS_ARGUMENTS.get(cls.__name__, {})
            case = Case(functools.partial(cls, p=0.5, **arguments), call_albumentation)
            faults[cls.__name__] = changed_by_calls(case) + changed_by_history(case)
    assert len(faults) > 100
    assert {name: paths for name, paths in faults.items() if paths} == {}


def composition(name="Compose", **box_options):
    import albumentations

    def steps():
        return [albumentations.HorizontalFlip(), albumentations.RandomBrightnessContrast(), albumentations.Rotate()]

    groups = [getattr(albumentations, group)(steps(), p=0.5) for group in ["OneOf", "Sequential", "Compose"]]
    groups += [getattr(albumentations, group)(steps(), n=2) for group in ["SomeOf", "RandomOrder"]]
    groups += [albumentations.OneOrOther(*steps()[:2])]
    options = {
        "bbox_params": albumentations.BboxParams("pascal_voc", **box_options),
        "keypoint_params": albumentations.KeypointParams("xy"),
    }
    if name == "Compose":
        options["save_applied_params"] = True
    return getattr(albumentations, name)(groups, **options)


def call_composition(transform, number):
    """Lists and arrays take turns, since that is what a composition and its processors note."""
    image = pipelines.pixels(number)
    targets = {"images": [image], "masks": [image[:, :, 0]], "bboxes": [[9, 9, 30, 30]], "keypoints": [[20, 24]]}
    return transform(image=image, **{key: np.array(item) if number % 2 else item for key, item in targets.items()})


COMPOSITIONS = ["Compose", "ReplayCompose"]
PROCESSORS = ["BboxProcessor", "KeypointsProcessor"]  # each composition has both


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_a_composition_of_albumentations(name):
    assert_scratch(Case(functools.partial(composition, name), call_composition))


def test_the_labels_of_boxes_are_not_scratch():
    def call(transform, number):
        labels = np.array([3]) if number % 2 else [3]
        return transform(image=pipelines.pixels(number), bboxes=[[9, 9, 30, 30]], labels=labels)

    case = Case(functools.partial(composition, label_fields=["labels"]), call)
    assert "['labels']" in changed_by_history(case)
    assert changed_by_calls(case)


# ---- MONAI ----

HALF = {"prob": 0.5}
HOLES = {"holes": 1, "max_holes": 3, "spatial_size": 2, **HALF}
PATCHES = {"spatial_size": (3, 3, 3), "num_samples": 2}
# The arguments of each array form, and of its dictionary form.
MONAI_ARGUMENTS = {
    "RandAdjustContrast": HALF,
    "RandBiasField": HALF,
    "RandCoarseDropout": HOLES,
    "RandCoarseShuffle": HOLES,
    "RandCropByLabelClasses": {"num_classes": 2, **PATCHES},
    "RandCropByPosNegLabel": PATCHES,
    "RandFlip": HALF,
    "RandGaussianNoise": HALF,
    "RandGaussianSharpen": HALF,
    "RandGaussianSmooth": HALF,
    "RandGibbsNoise": HALF,
    "RandGridDistortion": {"num_cells": 2, **HALF},
    "RandHistogramShift": {"num_control_points": (3, 8), **HALF},
    "RandRicianNoise": HALF,
    "RandRotate": {"range_x": 1, "range_y": 1, "range_z": 1, **HALF},
    "RandRotate90": HALF,
    "RandScaleCrop": {"roi_scale": 0.4, "max_roi_scale": 0.8, "random_size": True},
    "RandScaleIntensity": {"factors": 0.5, **HALF},
    "RandScaleIntensityFixedMean": {"factors": 0.5, **HALF},
    "RandShiftIntensity": {"offsets": 0.5, **HALF},
    "RandSimulateLowResolution": HALF,
    "RandSpatialCrop": {"roi_size": 3, "random_size": True},
    "RandSpatialCropSamples": {"roi_size": 3, "num_samples": 2},
    "RandStdShiftIntensity": {"factors": 0.5, **HALF},
    "RandWeightedCrop": PATCHES,
    "RandZoom": {"min_zoom": 0.6, "max_zoom": 1.4, **HALF},
    # These draw nothing.
    "CenterSpatialCrop": {"roi_size": 3},
    "CropForeground": {},
    "DivisiblePad": {"k": 4},
    "EnsureChannelFirst": {"channel_dim": 0},
    "EnsureType": {},
    "NormalizeIntensity": {},
    "Resize": {"spatial_size": (4, 4, 4)},
    "ResizeWithPadOrCrop": {"spatial_size": 7},
    "ScaleIntensity": {},
    "ScaleIntensityRange": {"a_min": 0, "a_max": 1, "b_min": -1, "b_max": 1},
    "Spacing": {"pixdim": 1.5},
    "SpatialPad": {"spatial_size": 9},
    "ToTensor": {},
}
# What some of them read besides the image: the array form's argument in a call, and the dictionary form's key.
MONAI_GUIDES = {
    "CropForeground": (None, "source_key"),
    "RandCropByLabelClasses": ("label", "label_key"),
    "RandCropByPosNegLabel": ("label", "label_key"),
    "RandWeightedCrop": ("weight_map", "w_key"),
}
MONAI_NAMES = [name + suffix for name in MONAI_ARGUMENTS for suffix in ("", "d")]


def volume(number):
    from monai.data import MetaTensor

    side = 6 + number % 3
    values = np.random.default_rng(number).random((1, side, side + 1, side), np.float32)
    image = MetaTensor(values, affine=torch.diag(torch.tensor([1.0 + number % 2, 1, 1, 1])))
    return {"image": image, "label": (image > 0.5).float()}


def monai_case(name):
    from monai import transforms

    cls = getattr(transforms, name)
    array_form = name if name in MONAI_ARGUMENTS else name.removesuffix("d")
    arguments = MONAI_ARGUMENTS[array_form]
    argument, key = MONAI_GUIDES.get(array_form, (None, None))

    def call_with_array(transform, number):
        sample = volume(number)
        return transform(sample["image"], **({argument: sample["label"]} if argument else {}))

    if name == array_form:
        return Case(functools.partial(cls, **arguments), call_with_array)
    build = functools.partial(cls, ["image", "label"], **arguments, **({key: "label"} if key else {}))
    return Case(build, lambda transform, number: transform(volume(number)))


@pytest.mark.parametrize("name", MONAI_NAMES)
def test_a_transform_of_monai(name):
    assert_scratch(monai_case(name))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", ["Compose", "OneOf", "RandomOrder", "SomeOf"])
def test_a_composition_of_monai(name, lazy):
    from monai import transforms

    def build():
        steps = ["Spacingd", "RandFlipd", "RandRotate90d", "RandRotated", "RandZoomd", "RandSpatialCropd"]
        return getattr(transforms, name)([monai_case(step).build() for step in steps], lazy=lazy)

    assert_scratch(Case(build, lambda transform, number: transform(volume(number))))


def test_loading_files_with_monai(tmp_path):
    from monai import transforms

    def call(transform, number):
        path = tmp_path / f"{number}.npy"
        np.save(path, volume(number)["image"].numpy())
        return transform({"image": path})

    assert_scratch(Case(lambda: transforms.LoadImaged("image"), call))


def test_every_class_of_monai_leaves_its_tracing_flag_to_the_base():
    from monai.transforms import TraceableTransform

    members = {"tracing", "trace_transform", "_init_trace_threadlocal"}
    assert members <= vars(TraceableTransform).keys()
    assert [cls for cls in derived_from(TraceableTransform) if members & vars(cls).keys()] == []


def test_the_matrix_of_a_random_affine_is_not_scratch():
    from monai.transforms import RandAffined

    build = functools.partial(RandAffined, "image", spatial_size=(4, 4, 4), rotate_range=1, **HALF)
    case = Case(build, lambda transform, number: transform(volume(number)))
    assert "['image']._meta[affine]" in changed_by_history(case)
    assert ".rand_affine.rand_affine_grid.affine" in changed_by_calls(case)


# ---- PyG ----


def graph_dataset(transform=None):
    from torch_geometric.data import InMemoryDataset

    class Graphs(InMemoryDataset):
        def __init__(self):
            super().__init__(transform=transform)
            self.data, self.slices = self.collate(pipelines.graphs())

    return Graphs()


def collate_graphs(dataset, number):
    from torch_geometric.loader.dataloader import Collater

    return Collater(dataset)([dataset[number], dataset[number + 1]]).to_dict()


@pytest.mark.parametrize("name", [None, "AddSelfLoops", "Constant", "NormalizeFeatures", "ToUndirected"])
def test_a_subclass_of_pygs_dataset(name):
    from torch_geometric import transforms

    assert_scratch(Case(lambda: graph_dataset(name and getattr(transforms, name)()), collate_graphs))


def test_a_transform_that_edits_a_cached_graph_in_place_changes_the_collated_tensors():
    def double(graph):
        graph.x *= 2
        return graph

    assert changed_by_calls(Case(lambda: graph_dataset(double), collate_graphs)) == ["._data._store._mapping['x']"]


def test_a_transform_that_reshapes_a_cached_graph_in_place_shows_only_in_the_version_of_the_collated_tensor():
    def add_axis(graph):
        graph.y.unsqueeze_(0)
        return graph

    assert changed_by_calls(Case(lambda: graph_dataset(add_axis), lambda dataset, number: dataset[number])) == []
    dataset = graph_dataset(add_axis)
    version = dataset._data.y._version
    assert [dataset[0].y.dim() for _ in range(2)] == [2, 3]
    assert dataset._data.y._version > version


@pytest.mark.parametrize("method", ["get", "__getitem__"])
def test_a_subclass_of_pygs_dataset_that_loads_in_its_own_way_has_no_scratch(method):
    from torch_geometric.data import InMemoryDataset

    assert scratch_attributes(type("Mine", (InMemoryDataset,), {method: lambda _self, _index: None})) == frozenset()


# ---- transformers ----


def tokenizer_named(name):
    import transformers

    if name == "PreTrainedTokenizerFast":
        tokenizer = pipelines.fast_tokenizer()
    else:
        tokenizer = getattr(transformers, name)()
        tokenizer.add_tokens(pipelines.WORDS[:100])
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.model_max_length = 4  # a longer text is warned of once
    return tokenizer


@pytest.mark.parametrize("collator", ["DataCollatorWithPadding", "DataCollatorForSeq2Seq"])
@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "BertTokenizer", "GPT2Tokenizer", "ByT5Tokenizer"])
def test_a_tokenizer_and_its_collator(name, collator):
    import transformers

    def call(collate, number):
        return dict(collate([collate.tokenizer(pipelines.sentence(index)) for index in (number, number + 1)]))

    def omit(cls):
        return {"_tokenizer", *scratch_attributes(cls)}  # the compiled tokenizer has settings of its own

    case = Case(lambda: getattr(transformers, collator)(tokenizer_named(name)), call)
    assert changed_by_calls(case, omit) == []
    assert changed_by_history(case) == []


# ---- The table ----


def test_a_snapshot_sees_a_new_attribute_beside_the_scratch():
    import albumentations

    flip = albumentations.HorizontalFlip(p=1)
    snapshot = Snapshot(fingerprint_shallow([flip], FORKED_LIMITS, hashing=False))
    flip(image=pipelines.pixels(0))
    assert not snapshot.changes()
    flip.calls = 1
    assert [change.key for change in snapshot.changes()] == ["calls"]


def test_every_listed_type_has_a_case():
    assert listed("albumentations") == {*COMPOSITIONS, *PROCESSORS}
    assert listed("monai") <= set(MONAI_NAMES)
    assert {module.partition(".")[0] for module in scratch._BY_EXACT_TYPE} == {"albumentations", "monai"}
    bases = {name.rpartition(".")[2] for name in scratch._BY_BASE}
    assert bases == {"BasicTransform", "TraceableTransform", "PreTrainedTokenizerBase"}


def listed_classes():
    names = [(module, name) for module, classes in scratch._BY_EXACT_TYPE.items() for name in classes]
    names += [name.rsplit(".", 1) for name in scratch._BY_BASE]
    return [getattr(pytest.importorskip(module), name) for module, name in names]


def test_a_listed_type_has_scratch_and_a_users_subclass_has_none():
    for cls in listed_classes():

        class Mine(cls):
            pass

        assert scratch_attributes(cls)
        assert scratch_attributes(Mine) == frozenset()
        assert scratch_attributes(type(cls.__name__, (cls,), {})) == frozenset()


def test_other_classes_have_no_scratch():
    class Unhashable(type):
        __hash__ = None

    for cls in [int, type, Unhashable("Odd", (), {}), type("Odd", (), {"__module__": []})]:
        assert scratch_attributes(cls) == frozenset()
