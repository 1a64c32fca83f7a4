"""The ``state_dict`` of a sampler, a batch sampler or a map-style dataset is saved and loaded."""

import collections
import dataclasses
import enum
import itertools
import pathlib
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall
from unstall._util import typed_json

import streams
from streams import assert_resumes, load, save
from toys import Apply, epoch, values


class Rotating(streams.Position):
    """Its passes go on through a large dataset."""

    def __iter__(self):
        for _ in range(12 - self.at % 12):
            self.at += 1
            yield self.at - 1


class RotatingBatches(Rotating):
    def __iter__(self):
        return ([row, row + 100] for row in super().__iter__())


class SavesOnlyItsEpoch:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(12), 12)
        self.passes += 1

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class DrawsEachIndex(streams.Position):
    def __iter__(self):
        while self.at < 12:
            self.at += 1
            yield random.randrange(200)
        self.at = 0


class Pairs:
    """A batch sampler with no state, around a sampler that has one."""

    def __init__(self):
        self.sampler = Rotating()

    def __iter__(self):
        rows = list(self.sampler)
        return iter([rows[start::3] for start in range(3)])


SAMPLING = {
    "rotating": lambda: {"sampler": Rotating(), "batch_size": 3},
    "not batched": lambda: {"sampler": Rotating(), "batch_size": None},
    "batch sampler": lambda: {"batch_sampler": RotatingBatches()},
    "inside a batch sampler": lambda: {"batch_sampler": Pairs()},
    "only its epoch": lambda: {"sampler": SavesOnlyItsEpoch(), "batch_size": 3},
    "draws": lambda: {"sampler": DrawsEachIndex(), "batch_size": 3},
    "state kept aside": lambda: {"sampler": streams.KeepsStateAside(), "batch_size": 5},
    "resumed flag": lambda: {"sampler": streams.HasResumedFlag(), "batch_size": 5},
    "state on its iterator": lambda: {"sampler": streams.StateOnIterator(), "batch_size": 5},
    "its own iterator": lambda: {"sampler": streams.OwnIterator(), "batch_size": 5},
}


@pytest.mark.many_cases
@pytest.mark.parametrize("stops", [(0, 1), (2, 3), (9, 4), (12, 6)], ids=str)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("sampling", SAMPLING)
def test_a_sampler_resumes(sampling, workers, stops):
    assert_resumes(lambda: unstall.DataLoader(Apply(300), num_workers=workers, **SAMPLING[sampling]()), stops)


class KeepsItsOrder(streams.Position):
    """Only its state can give its order again."""

    def __iter__(self):
        if not self.at:
            self.order = random.SystemRandom().sample(range(99), 20)
        while self.at < 20:
            self.at += 1
            yield self.order[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at, "order": getattr(self, "order", None)}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_order_that_only_the_state_holds(workers):
    loader = unstall.DataLoader(Apply(99), 2, sampler=KeepsItsOrder(), num_workers=workers)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    resumed = load(unstall.DataLoader(Apply(99), 2, sampler=KeepsItsOrder(), num_workers=workers), save(loader))
    assert epoch(resumed) == epoch(batches)


class Counts(streams.Position, Apply):
    """Loading changes its state."""

    def __getitem__(self, index):
        self.at += 1
        return 100 * self.at + index


@pytest.mark.many_cases
@pytest.mark.parametrize("stops", [(1, 2), (5, 2), (6, 3)], ids=str)
@pytest.mark.parametrize("persistent", [None, True])
@pytest.mark.parametrize("mode", ["shared", "torch"])
def test_each_workers_copy_of_a_dataset_resumes(mode, persistent, stops):
    options = {"num_workers": 2, "mode": mode, "persistent_workers": persistent, "snapshot_every_n_steps": 1}
    assert_resumes(lambda: unstall.DataLoader(Counts(12), 2, **options), stops)


def test_the_main_processs_dataset_resumes():
    assert_resumes(lambda: unstall.DataLoader(Counts(12), 2), [2, 7])


class CostlyCounts(Counts):
    def state_dict(self):
        time.sleep(0.05)
        return super().state_dict()


@pytest.mark.parametrize(
    ("kind", "workers", "words"), [(CostlyCounts, 1, "some batches old"), (Counts, 2, "num_workers=1")]
)
def test_copies_that_cannot_go_on_exactly_are_warned_of(kind, workers, words):
    loader = unstall.DataLoader(kind(12), 2, num_workers=1)
    list(itertools.islice(loader, 3))
    with pytest.warns(UserWarning, match=words):
        load(unstall.DataLoader(kind(12), 2, num_workers=workers), save(loader))


class Grows(streams.Position):
    def __len__(self):
        return 8 + self.at

    def __getitem__(self, index):
        return index


def test_the_length_may_follow_from_the_state_and_a_refusal_takes_the_state_back():
    loader = unstall.DataLoader(Grows(), 2, num_workers=1)
    loader.dataset.at = 4
    next(iter(loader))
    assert values(load(unstall.DataLoader(Grows(), 2, num_workers=1), save(loader))) == list(range(2, 12))
    other = unstall.DataLoader(Grows(), 3)
    with pytest.raises(ValueError, match="batch size was 2 and is 3"):
        load(other, save(loader))
    assert other.dataset.at == 0


def test_a_state_that_cannot_be_saved_is_named_when_it_is_missed():
    class Unsaveable(Grows):
        def state_dict(self):
            raise OSError("no disk")

    with pytest.warns(UserWarning, match="dataset's state_dict could not be saved.*no disk"):
        load(unstall.DataLoader(Unsaveable()), save(unstall.DataLoader(Unsaveable())))


class Phase(enum.Enum):
    WARM_UP = 1


@dataclasses.dataclass(frozen=True)
class Progress:
    phase: Phase
    files: list


Place = collections.namedtuple("Place", "shard offset")


def test_common_objects_keep_their_types():
    value = [
        Progress(Phase.WARM_UP, [pathlib.Path("a/b"), Place(1, 2)]),
        *(range(1, 9, 2), collections.Counter("aab"), collections.defaultdict(list, a=[1])),
    ]
    assert repr(typed_json.read(typed_json.write(value))) == repr(value)
    generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    copies = typed_json.read(typed_json.write(generators))
    assert [generator.random() for generator in copies] == [generator.random() for generator in generators]
    generator = torch.Generator().manual_seed(1)
    assert torch.equal(typed_json.read(typed_json.write(generator)).get_state(), generator.get_state())


def test_reading_makes_only_records_of_imported_modules():
    for names in ['"dataclass","subprocess","Popen"', '"namedtuple","not_imported","Row"', '"enum","os","getcwd"']:
        with pytest.raises(TypeError, match="this program has no such"):
            typed_json.read(f'["object",{names},["dict"]]')


SHUFFLES = {
    "in memory": lambda: unstall.DataLoader(torch.arange(12), 4, True),
    "workers": lambda: unstall.DataLoader(Apply(12), 4, True, num_workers=1),
    "weighted": lambda: unstall.DataLoader(Apply(12), 4, sampler=data.WeightedRandomSampler([1] * 12, 12)),
    "own sampler": lambda: unstall.DataLoader(Apply(26), 4, sampler=streams.ShuffledAtOnce()),
    "stream": lambda: unstall.DataLoader(streams.Shuffled(), 4, num_workers=1),
}


@pytest.mark.parametrize("taken", [0, 1])
@pytest.mark.parametrize("name", SHUFFLES)
def test_a_script_that_seeds_at_its_start_is_warned_of_repeated_shuffles(name, taken):
    streams.seed_all(0)
    loader = SHUFFLES[name]()
    list(loader), list(itertools.islice(loader, taken or None))
    state = loader.state_dict()
    streams.seed_all(0)
    resumed = SHUFFLES[name]()
    resumed.load_state_dict(state)
    if taken:
        list(resumed)
    with pytest.warns(UserWarning, match="same shuffle as one from before.*Save and restore"):
        list(resumed)


@pytest.mark.parametrize("passes_in_epoch", [1, 2])
def test_an_epoch_that_is_run_again_is_warned_of_unless_that_was_the_habit(passes_in_epoch, recwarn):
    def build():
        return unstall.DataLoader(range(8), 2, sampler=data.DistributedSampler(range(8), 2, 0))

    loader = build()
    for _ in range(passes_in_epoch):
        list(loader)
    list(load(build(), save(loader)))
    assert ["save the number of the next epoch" in str(one.message) for one in recwarn] == [True] * (
        2 - passes_in_epoch
    )
