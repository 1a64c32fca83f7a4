"""What earlier versions stored still opens, and a seeded run still gives the same draws."""

import importlib.util
import json
import pickle
import sys

import pytest
import torch

import unstall

import released
from paths import SAVED

PICKLES = SAVED / "pickles-1"
SEEDS = json.loads((SAVED / "seeds.json").read_text())
BATCHES = [[0, 1], [2, 3]]


def opened(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def shown(things):
    return [released.show(things[index]) for index in range(len(things))]


def test_packed_lists():
    assert shown(opened("packed-list")) == shown(released.things())
    assert opened("packed-strings") == ["a", "bc"]


@pytest.mark.parametrize("from_pickle", [True, False])
def test_a_cache_serves_every_sample_from_its_directory(monkeypatch, from_pickle):
    monkeypatch.chdir(PICKLES)
    if from_pickle:
        cached = opened("cache")
    else:
        cached = unstall.cache(released.Things(), max_bytes=0, directory="cache", key="things")
    monkeypatch.setattr(released.Things, "loads", 0)
    assert shown(cached) == shown(released.things())
    assert released.Things.loads == 0


@pytest.mark.parametrize("name", ["loader", "auto-loader", "installed-loader"])
def test_loaders(name):
    assert [batch.tolist() for batch in opened(name)] == BATCHES


def test_a_loader_keeps_the_marks_of_its_defaults():
    today = unstall.DataLoader(range(4), 2, num_workers="auto")
    for name in ("num_workers", "prefetch_factor"):
        assert type(vars(opened("auto-loader"))[name]) is type(vars(today)[name]) is not int


@pytest.mark.slow
@pytest.mark.parametrize("name", ["accelerate-shard", "accelerate-dispatcher"])
def test_loaders_that_accelerate_prepared(run, name):
    program = """
        import pathlib, pickle, sys
        from accelerate import Accelerator

        Accelerator(cpu=True)
        loader = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        print([batch.tolist() for batch in loader])
    """
    assert run(program, PICKLES / f"{name}.pickle").stdout == f"{BATCHES}\n"


def test_prefetchers():
    assert list(opened("prefetch")) == list(opened("sized-prefetch")) == [1, 2]
    assert len(opened("sized-prefetch")) == 2


def test_a_bad_sample():
    sample = opened("bad-sample")
    assert type(sample) is unstall.BadSample
    assert (sample.index, repr(sample.error)) == (3, "ValueError('bad')")


def test_a_bad_sample_from_a_worker():
    (sample,) = opened("workers-bad-samples")
    assert sample.index == 2
    assert "dataset index 2" in str(sample.error)


def test_the_public_functions():
    assert opened("functions") == [getattr(unstall, name) for name in released.FUNCTIONS]


def test_every_loaded_module_can_be_looked_up():
    names = [name for name in sys.modules if name.startswith("unstall.")]
    assert [importlib.util.find_spec(name).name for name in names] == names


@pytest.mark.parametrize("name", released.SEEDED)
def test_a_seeded_run_repeats_the_saved_one(name):
    torch.manual_seed(0)
    assert released.SEEDED[name]() == SEEDS[name]
