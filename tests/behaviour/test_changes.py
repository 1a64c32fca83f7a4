"""Changes between epochs are seen, and workers stay when there are none."""

import collections
import dataclasses
import functools
import importlib
import itertools
import logging
import os
import pathlib
import re
import sqlite3
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision.transforms import v2

import unstall
from unstall._inspect.fingerprint import fingerprint_main

import toys
from toys import Apply, decisions, slowly, starts, values

OFFSET = 0
labels = "a global that shares its name with an attribute"


class Slotted:
    __slots__ = ("value",)


@dataclasses.dataclass
class Settings:
    size: int = 1


def put(container, key, value=9):
    container[key] = value


# Each is something that a dataset may hold, and a change to it.
HOLDINGS = {
    "list": (lambda: [1, 2], lambda it: put(it, 0)),
    "int to float": (lambda: [1, 2], lambda it: put(it, 0, 1.0)),
    "long list": (lambda: [f"{n}.jpg" for n in range(5000)], lambda it: put(it, 4321, "x")),
    "long list of arrays": (lambda: [np.zeros(2) for _ in range(500)], lambda it: put(it[321], 1)),
    "long list of paths": (lambda: [pathlib.Path(str(n)) for n in range(500)], lambda it: put(it, 3, pathlib.Path())),
    "long dict": (lambda: {n: [n] for n in range(5000)}, lambda it: it[77].append(1)),
    "long text": (lambda: ["a" * 9000], lambda it: put(it, 0, "a" * 8999 + "b")),
    "ordered dict": (lambda: collections.OrderedDict(a=1, b=2), lambda it: it.move_to_end("a")),
    "default dict": (lambda: collections.defaultdict(int), lambda it: setattr(it, "default_factory", float)),
    "set": (lambda: {1}, lambda it: it.add(2)),
    "deque": (lambda: collections.deque([1, 2]), lambda it: it.rotate()),
    "bytearray": (lambda: bytearray(4), lambda it: put(it, 2)),
    "array": (lambda: np.zeros((50, 50)), lambda it: put(it, (31, 7))),
    "strided array": (lambda: np.zeros((50, 50))[::2, ::3], lambda it: put(it, (3, 7))),
    "object array": (lambda: np.array([[1], [1, 2]], object), lambda it: it[0].append(1)),
    "tensor": (lambda: torch.zeros(50, dtype=torch.bfloat16), lambda it: put(it, 7)),
    "tensor through numpy": (lambda: torch.zeros(50, 4)[:, 1], lambda it: put(it.numpy(), 49)),
    "slots": (Slotted, lambda it: setattr(it, "value", 1)),
    "dataclass": (Settings, lambda it: setattr(it, "size", 2)),
    "namespace": (types.SimpleNamespace, lambda it: setattr(it, "size", 2)),
    "partial": (lambda: functools.partial(max, key=[1]), lambda it: put(it.keywords["key"], 0)),
    "bound method": (lambda: [1].count, lambda it: it.__self__.append(1)),
    "closure": (lambda: (lambda box: lambda: box)([1]), lambda it: put(it(), 0)),
    "default argument": (lambda: lambda size=1: size, lambda it: setattr(it, "__defaults__", (2,))),
    "class attribute": (lambda: type("Local", (), {"size": 1})(), lambda it: setattr(type(it), "size", 2)),
    "method": (lambda: type("Local", (), {"f": lambda _: 1})(), lambda it: setattr(type(it), "f", lambda _: 2)),
    "module": (lambda: torch.nn.Linear(2, 2), lambda it: it.weight.data.zero_()),
    "transform": (lambda: v2.Compose([v2.Resize(8)]), lambda it: setattr(it.transforms[0], "size", [9])),
    "data frame": (lambda: pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), lambda it: put(it.loc, (1, "b"), "z")),
    "image": (lambda: Image.new("L", (99, 99)), lambda it: it.putpixel((1, 1), 5)),
    "cycle": (lambda: (it := [0], it.append(it))[0], lambda it: put(it, 0)),
}


@pytest.mark.parametrize("name", HOLDINGS)
def test_the_digest_is_stable_until_something_changes(name):
    make, change = HOLDINGS[name]
    dataset = Apply(1)
    dataset.held = make()
    first, second = fingerprint_main([dataset], 1), fingerprint_main([dataset], 1)
    assert (first.digest, first.unverifiable_reason, first.has_shared_memory) == (second.digest, None, False)
    change(dataset.held)
    assert fingerprint_main([dataset], 1).digest != first.digest


def test_a_database_connection_keeps_the_workers_until_it_is_written_through():
    database = sqlite3.connect(":memory:")
    database.execute("create table rows as select 1 as value")
    loader = unstall.DataLoader(Apply(1, lambda _: database.execute("select * from rows").fetchone()[0]), num_workers=1)
    assert (values(loader), values(loader), starts(loader)) == ([1], [1], 1)
    database.execute("update rows set value = 2")
    assert values(loader) == [2]
    loader.close()
    database.close()


def test_harmless_holdings_keep_the_workers():
    dataset = Apply(4, lambda index: int(dataset.frame["a"].iloc[0]) + len(str(dataset.path / "x")) * 0 + index)
    dataset.frame, dataset.path = pd.DataFrame({"a": [0]}), pathlib.Path("a")
    dataset.others = threading.Lock(), logging.getLogger("x"), re.compile("x"), torch.float32, np.dtype("f"), np.add
    dataset.loader = loader = unstall.DataLoader(dataset, 2, num_workers=2)
    for _ in range(4):
        assert values(loader) == [0, 1, 2, 3]
    assert decisions(loader, "workers-started") == ["the first epoch"]


def reads_surroundings(index):
    return index + OFFSET + toys.OFFSET + int(os.environ.get("UNSTALL_TEST_OFFSET", 0))


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "OFFSET", 10),
        lambda patch: patch.setattr(toys, "OFFSET", 10),
        lambda patch: patch.setenv("UNSTALL_TEST_OFFSET", "10"),
    ],
    ids=["global", "global of another module", "environment"],
)
def test_a_change_to_the_surroundings_is_noticed(system, monkeypatch, change):
    monkeypatch.setattr(toys, "OFFSET", 0, raising=False)
    loader = unstall.DataLoader(Apply(2, reads_surroundings), num_workers=1)
    assert values(loader) == values(loader) == [0, 1]
    change(monkeypatch)
    assert values(loader) == values(loader) == [10, 11]
    assert starts(loader) == 2


def test_an_attribute_is_not_taken_for_the_global_of_its_name(monkeypatch):
    dataset = Apply(2, lambda index: dataset.labels[index])
    dataset.labels = [5, 6]
    loader = unstall.DataLoader(dataset, num_workers=1)
    for number in range(3):
        monkeypatch.setitem(globals(), "labels", number)
        assert values(loader) == [5, 6]
    assert starts(loader) == 1


@pytest.mark.many_cases
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("seconds", [0, 0.002])
@pytest.mark.parametrize("steps", [None, 5])
def test_a_dataset_that_edits_itself_starts_clean_each_pass(system, shuffle, seconds, steps):
    boxes = np.ones(12)

    def double(index):
        boxes[index] *= 2
        return boxes[index]

    loader = unstall.DataLoader(Apply(12, slowly(double, seconds)), 4, shuffle, num_workers=2, steps_per_epoch=steps)
    for count in (1, 2, 2, 2, 2):
        assert set(values(loader)) == {2}
        torch.rand(count)


def test_persistent_workers_keep_their_state_and_see_the_main_process_changes():
    calls = []
    dataset = Apply(2, lambda _: calls.append(0) or len(calls))
    loader = unstall.DataLoader(dataset, num_workers=1, persistent_workers=True)
    assert values(loader) + values(loader) == [1, 2, 3, 4]
    dataset.function = int
    assert values(loader) == [0, 1]


def test_persistent_workers_state_is_not_moved_by_loading_in_vain():
    def history(make):
        torch.manual_seed(0)
        boxes = np.ones(6)
        dataset = Apply(6, lambda index: put(boxes, index, boxes[index] * 2) or boxes[index])
        loader = make(dataset, 2, True, num_workers=1, persistent_workers=True)
        return [(values(loader), torch.rand(1).item()) for _ in range(4)]

    assert history(unstall.DataLoader) == history(data.DataLoader)


class Lazy(data.Dataset):
    def __init__(self, path):
        self.path, self.file, self.files = path, None, {}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path, "rb")  # noqa: SIM115
            self.database = sqlite3.connect(":memory:")
            self.files["map"] = np.memmap(self.path, mode="r")
        self.file.seek(index)
        return self.file.read(1)[0]


def test_handles_opened_lazily_keep_the_workers(tmp_path):
    (tmp_path / "rows").write_bytes(bytes([4, 5, 6, 7]))
    loader = unstall.DataLoader(Lazy(tmp_path / "rows"), 2, num_workers=2)
    for _ in range(4):
        assert values(loader) == [4, 5, 6, 7]
    assert starts(loader) == 1


@pytest.mark.parametrize(
    ("held", "reason"),
    [(lambda: itertools.chain([1]), "cannot be checked"), (lambda: [0] * 5_000_000, "too large")],
    ids=["opaque", "large"],
)
def test_what_cannot_be_verified_gets_new_workers(held, reason):
    dataset = Apply(2)
    dataset.held = held()
    loader = unstall.DataLoader(dataset, num_workers=1)
    assert values(loader) == values(loader) == [0, 1]
    assert reason in decisions(loader, "workers-started")[1]


def test_generators_and_shared_memory_are_found_behind_something_too_large():
    dataset = Apply(1)
    dataset.a, dataset.b = [0] * 5_000_000, [[np.random.default_rng(), torch.zeros(1).share_memory_()]]
    fingerprint = fingerprint_main([dataset], 0.1)
    assert (len(fingerprint.generators), fingerprint.has_shared_memory) == (1, True)


def test_refresh_shows_a_rewritten_file_even_in_mid_epoch(system, tmp_path):
    file = tmp_path / "value"
    file.write_text("1")
    loader = unstall.DataLoader(Apply(6, lambda _: int(file.read_text() or 0)), num_workers=2)
    assert values(loader) == [1] * 6
    file.write_text("2")
    loader.refresh()
    batches = iter(loader)
    assert next(batches).item() == 2
    file.write_text("3")
    loader.refresh()
    assert values(batches) == [3] * 5


@pytest.mark.parametrize("options", [{}, {"sampler": list(range(8))}], ids=["direct", "ordered"])
def test_an_edit_in_mid_epoch_reaches_an_in_memory_dataset_as_in_torch(options):
    for workers, expected in ((0, [1] * 6), (1, [0] * 6), (2, [0] * 6)):
        rows = torch.zeros(8)
        loader = unstall.DataLoader(rows, 2, num_workers=workers, **options)
        batches = iter(loader)
        next(batches)
        rows += 1
        assert values(batches) == expected
        assert values(loader) == [1] * 8


@pytest.mark.parametrize(
    "body",
    [
        "from .config import SCALE; return SCALE",
        "from . import config as local; return local.SCALE",
        "import project.config; return project.config.SCALE",
        "return getattr(config, 'SCALE')",
        "return helper(config)",
    ],
)
def test_a_config_module_is_checked_for_changes_however_it_is_reached(tmp_path, body):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.py").write_text("SCALE = 0")
    source = f"from . import config\ndef helper(module): return module.SCALE\ndef load(_): {body}"
    (tmp_path / "project/rows.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        rows = importlib.import_module("project.rows")
        loader = unstall.DataLoader(Apply(1, rows.load), num_workers=1)
        try:
            for scale in range(3):
                rows.config.SCALE = scale
                assert values(loader) == [scale]
        finally:
            for name in ("project", "project.rows", "project.config"):
                del sys.modules[name]


class Reader:
    def __init__(self, held):
        self.held = held

    def close(self):
        pass


def test_data_inside_a_lazily_made_reader_starts_clean():
    def load(index):
        reader = dataset.reader = dataset.reader or Reader(np.ones(4))
        reader.held[index] *= 2
        return reader.held[index]

    dataset = Apply(4, load)
    dataset.reader = None
    loader = unstall.DataLoader(dataset, 2, num_workers=1)
    assert [values(loader) for _ in range(3)] == [[2] * 4] * 3


def test_handles_inside_a_lazily_made_reader_keep_the_workers():
    def load(index):
        dataset.reader = dataset.reader or Reader({"rows": [open(__file__)]})  # noqa: SIM115
        return index + dataset.frame.iloc[0]["a"]

    dataset = Apply(4, load)
    dataset.reader, dataset.frame = None, pd.DataFrame({"a": [0], "when": pd.to_datetime(["2020-01-01"])})
    loader = unstall.DataLoader(dataset, 2, num_workers=1)
    assert ([values(loader) for _ in range(3)], starts(loader)) == ([[0, 1, 2, 3]] * 3, 1)


def test_change_detection_does_not_decode_an_image(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        dataset = Apply(1, lambda _: (image.draft("RGB", (16, 16)), image.width)[1])
        assert values(unstall.DataLoader(dataset, num_workers=1)) == [16]


@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: setattr(dataset, "tensors", (torch.arange(3),)),
        lambda dataset: dataset.tensors[0].resize_(2),
        lambda dataset: setattr(dataset.tensors[0], "data", torch.arange(40)),
    ],
)
def test_a_tiny_dataset_may_change_its_length(change):
    def history(make):
        torch.manual_seed(0)
        loader = make(dataset := data.TensorDataset(torch.arange(6)), 4, True, num_workers=1)
        return toys.epoch(loader), change(dataset) is None, toys.epoch(loader), toys.epoch(loader)

    assert history(unstall.DataLoader) == history(data.DataLoader)


@pytest.mark.parametrize("workers", [1, 2])
def test_refresh_reaches_an_in_memory_dataset_in_mid_epoch(workers):
    loader = unstall.DataLoader(rows := torch.arange(8), 2, num_workers=workers)
    batches = iter(loader)
    next(batches)
    rows *= 10
    loader.refresh()
    assert values(batches) == [20, 30, 40, 50, 60, 70]
