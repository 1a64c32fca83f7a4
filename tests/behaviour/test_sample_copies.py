"""In a shared batch, collate_fn gets copies of the samples. It must give what it gives in torch's loader."""

import collections
import dataclasses
import math
import pathlib
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import unstall

from toys import Apply, decisions, epoch, slowly

UNREADABLE = "could not be read"
NO_BOXES = torch.zeros(0, 4)
NO_PAIR = (None, None)
MISSING = [np.nan]
DOCUMENTS = [torch.zeros(2), torch.ones(2), {"text": "a"}]


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Tagged(np.ndarray):
    def __array_finalize__(self, other):
        self.tag = getattr(other, "tag", None)


class Forgetful:
    def __getstate__(self):
        return {}


class Field:
    """Names a key of the samples, as collators often do."""

    key = "value"

    def __call__(self, samples):
        return [sample[self.key] for sample in samples]


def tagged(value, tag):
    value.tag = tag
    return value


def tags(samples):
    return [getattr(sample, "tag", None) for sample in samples]


def shifted(tokens):
    return {"inputs": tokens[:-1], "labels": tokens[1:]}


def mask_inputs(samples):
    for sample in samples:
        sample["inputs"][1] = -1
    return [sample["labels"].tolist() for sample in samples]


def count_distinct(samples):
    return len(set(map(id, samples)))


def thinned_set(index):
    """Its table is larger than that of a copy."""
    members = set(range(index, index + 640, 10))
    members -= set(range(index + 30, index + 640, 10))
    return members


def without(marker):
    return (lambda i: marker if i % 2 else i), (lambda samples: [sample is marker for sample in samples])


# Each is a function that loads a sample, and a collate_fn.
DIFFERENT = {
    "np.nan": (lambda i: [np.nan if i % 2 else i], lambda samples: [sample[0] is np.nan for sample in samples]),
    "a list that holds nan": (lambda i: math.nan, lambda samples: [sample in [math.nan, None] for sample in samples]),
    "a global string": (lambda i: UNREADABLE, lambda samples: [sample is UNREADABLE for sample in samples]),
    "a string in an attribute": (
        lambda i: types.SimpleNamespace(text=UNREADABLE),
        lambda samples: [sample.text is UNREADABLE for sample in samples],
    ),
    "a slot": (lambda i: Slotted(np.nan), lambda samples: [sample.value is np.nan for sample in samples]),
    "a deque": (lambda i: collections.deque([np.nan]), lambda samples: [one[0] is np.nan for one in samples]),
    "an object array": (lambda i: np.array([np.nan], object), lambda samples: [one[0] is np.nan for one in samples]),
    "a global list of markers": (lambda i: np.nan, lambda samples: [sample in MISSING for sample in samples]),
    "one tensor in several samples": (lambda i: DOCUMENTS[i % 2], count_distinct),
    "one dict in several samples": (lambda i: DOCUMENTS[2], count_distinct),
    "a set's order": (thinned_set, lambda samples: list(map(list, samples))),
    "a large integer": without(-100),
    "a tensor": without(NO_BOXES),
    "a tuple": without(NO_PAIR),
    "a dict": without({}),
    "an array's attribute": (lambda i: tagged(np.zeros(3).view(Tagged), i), tags),
    "an image's attribute": (lambda i: tagged(Image.new("L", (2, 2)), i), tags),
    "an attribute that pickling leaves out": (lambda i: tagged(Forgetful(), i), tags),
    "views of a tensor": (lambda i: shifted(torch.arange(5) + i), mask_inputs),
    "views of an array": (lambda i: shifted(np.arange(5) + i), mask_inputs),
    "an array and its tensor": (lambda i: {"inputs": (a := np.arange(5)), "labels": torch.from_numpy(a)}, mask_inputs),
}
ALIKE = {
    "a key that collate_fn names": (lambda i: {"value": i, "flag": None, "text": f"n{i}"}, Field()),
    "one tensor twice": (lambda i: dict.fromkeys(["inputs", "labels"], torch.arange(5)), mask_inputs),
    "plain slots": (Slotted, lambda samples: [sample.value for sample in samples]),
    "a plain set": (lambda i: {i}, lambda samples: list(map(list, samples))),
    "a path": (lambda i: pathlib.Path(f"a/{i}.jpg"), list),
    "empty tensors": (lambda i: (torch.zeros(0), torch.zeros(0), np.zeros(0), ()), list),
    "a tensor's attribute": (lambda i: tagged(torch.zeros(3), i), tags),
    "a transposed array": (
        lambda i: np.arange(i, i + 60.0).reshape(4, 5, 3).transpose(2, 0, 1),
        lambda samples: (batch := np.stack(samples), batch.strides),
    ),
    "a transposed crop": (
        lambda i: np.arange(i, i + 60.0).reshape(4, 5, 3)[1:3, ::-1].transpose(2, 0, 1),
        lambda samples: (batch := np.stack(samples), batch.strides),
    ),
}


def run_beside_torch(load, collate_fn):
    loader = unstall.DataLoader(Apply(24, slowly(load)), 8, num_workers=2, collate_fn=collate_fn)
    expected = epoch(data.DataLoader(Apply(24, load), 8, collate_fn=collate_fn))
    assert epoch(loader) == epoch(loader) == epoch(loader) == expected  # the first batches are never split
    return loader


@pytest.mark.many_cases
@pytest.mark.parametrize("name", DIFFERENT)
def test_batches_stay_whole_if_a_copy_would_differ(name):
    assert decisions(run_beside_torch(*DIFFERENT[name]), "whole-batches")


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ALIKE)
def test_batches_are_shared_if_a_copy_will_do(name):
    assert not decisions(run_beside_torch(*ALIKE[name]), "whole-batches")


class Padded(data.Dataset):
    def __init__(self, has_gaps):
        self.missing = torch.zeros(1)
        self.rows = [self.missing if has_gaps and index % 2 else torch.ones(1) for index in range(24)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return slowly(self.rows.__getitem__)(index)

    def collate(self, samples):
        return sum(sample is not self.missing for sample in samples)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_datasets_attribute_may_be_a_marker_but_its_rows_are_not(has_gaps):
    dataset = Padded(has_gaps)
    loader = unstall.DataLoader(dataset, 8, num_workers=2, collate_fn=dataset.collate)
    assert list(loader) == [4 if has_gaps else 8] * 3
    assert bool(decisions(loader, "whole-batches")) == has_gaps


def test_the_default_collation_shares_views():
    assert not decisions(run_beside_torch(lambda i: shifted(torch.arange(5) + i), None), "whole-batches")
