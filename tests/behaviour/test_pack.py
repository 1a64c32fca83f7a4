import collections
import copy
import dataclasses
import json
import logging
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import unstall

from toys import Diary, epoch, plain

SIZE = 1200


def records():
    return [{"path": f"{number}.jpg", "box": [number, 1]} for number in range(SIZE)]


class Rows(data.Dataset):
    def __init__(self, rows=None, read=lambda row: row):
        self.rows, self.read = records() if rows is None else rows, read

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.read(self.rows[index])


def twice(dataset):
    return [copy.deepcopy(plain(dataset[index])) for index in [0, 7, SIZE - 1] * 2]


def test_an_image_folder_is_packed_with_its_alias(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    Image.new("RGB", (2, 2), "red").save(tmp_path / "one.png")
    for number in range(SIZE):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        (tmp_path / str(number % 2) / f"{number}.png").write_bytes((tmp_path / "one.png").read_bytes())
    folder = torchvision.datasets.ImageFolder(tmp_path, torchvision.transforms.ToTensor())
    train, _ = data.random_split(folder, [1100, 100])
    before = epoch(data.DataLoader(train, 100))
    packed = unstall.pack(train)
    assert sorted(packed) == ["dataset.imgs", "dataset.samples", "dataset.targets", "indices"]
    assert folder.imgs is folder.samples is packed["dataset.samples"]
    assert type(folder.classes) is list
    assert epoch(unstall.DataLoader(train, 100, num_workers=2)) == before
    assert unstall.pack(train) == {}


def test_lists_are_found_wherever_they_are_held():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Notes:
        words: list

    dataset = Rows()
    dataset.notes, dataset.me = Notes(["word"] * SIZE), dataset
    dataset.more = types.SimpleNamespace(by_split={"train": [[0.5] * SIZE, [1]]})
    dataset.videos = [[0] * 5000 for _ in range(2)]
    whole = data.ConcatDataset([dataset, data.Subset(dataset, [0, 1])])
    paths = ["more.by_split['train'][0]", "notes.words", "rows", "videos[0]", "videos[1]"]
    assert sorted(unstall.pack(whole)) == [f"datasets[0].{path}" for path in paths]
    assert (type(dataset.notes.words), whole[SIZE + 1]) == (unstall.PackedList, records()[1])


def test_a_packed_subset_of_tensors_gives_the_same_batches():
    subset = data.Subset(data.TensorDataset(torch.arange(3000)), random.sample(range(3000), SIZE))
    before = epoch(data.DataLoader(subset, 100))
    assert list(unstall.pack(subset)) == ["indices"]
    assert epoch(unstall.DataLoader(subset, 100, num_workers=1)) == before


class Builds(Rows):
    """Edits only copies, and its list only while it is made."""

    def __init__(self):
        super().__init__([])
        self._scan()

    def _scan(self):
        for row in records():
            self.rows.append(row)

    def __getitem__(self, index):
        row = self.rows[index]
        target = {}
        target["boxes"] = [row["box"]]
        target["boxes"].append(torch.rand(1).item() < 2)
        row = dict(row)
        row["target"] = target
        return row


Pair = collections.namedtuple("Pair", "path label")


@pytest.mark.parametrize(
    "make",
    [
        Builds,
        lambda: Rows(list(torch.arange(SIZE * 4).view(SIZE, 4))),
        lambda: Rows([np.arange(number % 5) for number in range(SIZE)]),
        lambda: Rows([Pair("a", (1, 2))] * SIZE),
        lambda: Rows([types.SimpleNamespace(label=number) for number in range(SIZE)]),
    ],
)
def test_what_is_only_read_is_packed(make):
    dataset = make()
    assert list(unstall.pack(dataset)) == ["rows"]
    assert twice(dataset) == twice(make())


class EditsOneItem(Rows):
    def __getitem__(self, index):
        box = self.rows[index]["box"]
        if index == 7:
            box[0] += 1
        return box


class ReplacesBadItems(Rows):
    def __getitem__(self, index):
        if index == 7:
            self.rows[index] = self.rows[0]
        return self.rows[index]


class Shuffles(Rows):
    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.rows)


class Relabels(Rows):
    def relabel(self):
        for _, row in enumerate(self.rows):
            row.update(label=1)


def set_label(row, label):
    row["label"] = label


class Indirect(Rows):
    """Each list but the last is edited by a way of its own."""

    NAMES = ("_shown", "got", "yielded", "passed", "named", "kept", "chosen", "ordered", "copied")

    def __init__(self):
        super().__init__()
        vars(self).update({name: records() for name in self.NAMES})

    def __getitem__(self, index):
        return self.rows[index]

    @property
    def shown(self):
        return self._shown

    def _get(self, index):
        return self.got[index]

    def _each(self):
        yield from self.yielded

    def _mark(self, source, target):
        target["label"] = source["box"]

    def select(self):
        self.current = self.kept[0]

    def relabel(self):
        self[0]["label"] = self.shown[0]["label"] = self._get(0)["label"] = self.current["label"] = 1
        [row.clear() for row in self._each()]
        self._mark(self.copied[0], self.passed[0])
        set_label(row=self.named[0], label=self.copied[0])
        some = sorted(self.ordered, key=str)
        for first, second in zip(some, [one for one in self.chosen if one["box"]], strict=True):
            first["label"] = second["label"] = 1
        box = list(self.copied[0]["box"])
        box[0] += 1


def test_edits_are_followed_through_properties_helpers_and_loops():
    assert list(unstall.pack(Indirect())) == ["copied"]


class NeedsAList(Rows):
    def __getitem__(self, index):
        return self.rows[index] if isinstance(self.rows, list) else json.dumps(None)


def holding(dataset, **attributes):
    vars(dataset).update({name: make(dataset) for name, make in attributes.items()})
    return dataset


def with_one(odd):
    return Rows([*range(13), odd, *range(SIZE - 14)])


def by_identity():
    class Key:
        pass

    rows = [Key() for _ in range(SIZE)]
    return Rows(rows, {row: number for number, row in enumerate(rows)}.get)


def typed_at_a_prompt():
    space = {"Rows": Rows, "__name__": "__main__"}
    exec("class Typed(Rows):\n def forget(self): self.rows[0] = None", space)
    return space["Typed"]()


LEFT_ALONE = {
    "an item is edited": (EditsOneItem, "may edit"),
    "an item is replaced": (ReplacesBadItems, "may edit"),
    "set_epoch shuffles": (Shuffles, "may edit"),
    "a method relabels": (Relabels, "may edit"),
    "no source": (typed_at_a_prompt, "may edit"),
    "a transform edits": (lambda: Rows([torch.ones(1) for _ in range(SIZE)], lambda row: row.mul_(2)), "other samples"),
    "the type matters": (NeedsAList, "other samples"),
    "identity matters": (by_identity, "other samples"),
    "shared settings": (lambda: Rows(list(zip(range(SIZE), [{"size": 1}] * SIZE, strict=True))), "share parts"),
    "an index of the items": (lambda: holding(Rows(), by_id=lambda made: dict(enumerate(made.rows))), "share parts"),
    "in another order": (lambda: holding(Rows(), other=lambda made: made.rows[::-1]), "share parts"),
    "a tuple holds it": (lambda: holding(Rows(), both=lambda made: (made.rows, 1)), "a tuple"),
    "a lock": (lambda: with_one(threading.Lock()), "item 13"),
    "a generator": (lambda: with_one(random.Random()), "its Random"),
    "a marker": (lambda: with_one(object()), "its object"),
    "a shared tensor": (lambda: with_one(torch.ones(1).share_memory_()), "its Tensor"),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_a_list_is_left_alone_if_packing_could_show(case, caplog):
    make, reason = LEFT_ALONE[case]
    if reason == "other samples" and sys.platform == "win32":
        pytest.skip("needs fork")
    dataset = make()
    rows = dataset.rows
    with caplog.at_level(logging.INFO, "unstall"):
        assert unstall.pack(dataset) == {}
    assert dataset.rows is rows
    assert reason in caplog.messages[0]
    assert twice(dataset) == twice(make())


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_the_trial_leaves_no_trace_and_spares_the_other_lists():
    dataset = NeedsAList()
    dataset.names = [str(number) for number in range(SIZE)]
    outer = Rows(dataset, lambda row: (seen.append(row), random.random(), row))
    seen, state = [], random.getstate()
    assert list(unstall.pack(outer)) == ["rows.names"]
    assert (seen, random.getstate()) == ([], state)


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_the_trial_does_not_move_an_open_file(tmp_path, mode):
    (tmp_path / "bytes").write_bytes(bytes(range(100)))
    with open(tmp_path / "bytes", mode, buffering=0) as file:
        dataset = Rows(read=lambda _: file.read(1))
        assert (list(unstall.pack(dataset)), dataset[0]) == (["rows"], b"\0")


def test_a_long_list_inside_a_sample_stays_a_list():
    dataset = Rows([[0] * (SIZE if number == 1 else 3) for number in range(100)])
    assert (unstall.pack(dataset), type(dataset[1])) == ({}, list)


def test_large_tensors_stay_where_they_are():
    assert unstall.pack(Rows(list(torch.empty(SIZE, 100_000, dtype=torch.uint8)))) == {}


def test_a_plain_list_cannot_be_packed_in_place():
    with pytest.raises(TypeError, match="PackedList"):
        unstall.pack(records())


def test_packing_a_cached_dataset_keeps_its_samples(tmp_path):
    diary = Diary(tmp_path / "loads")
    cached = unstall.cache(Rows(list(range(SIZE)), diary.write), directory=tmp_path, key="rows")
    assert cached[3] == 3
    assert list(unstall.pack(cached)) == ["dataset.rows"]
    assert (cached[3], cached[3], diary.read().count(3)) == (3, 3, 1)
