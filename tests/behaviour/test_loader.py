"""The surface: arguments, attributes and iterators."""

import copy
import doctest
import inspect
import io
import pickle
import threading
import time

import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply, Diary, Shards, descendants, draws, epoch, pid, slowly, starts, values


def test_public_names():
    functions = ["cache", "install", "pack", "prefetch", "report", "shard", "uninstall"]
    assert unstall.__all__ == ["BadSample", "DataLoader", "DataWarning", "Finding", "PackedList", "Report", *functions]
    assert [name for name in dir(unstall) if not name.startswith("_") and name != "integrations"] == unstall.__all__
    added = {name for name in dir(unstall.DataLoader) if not name.startswith("_")} - set(dir(data.DataLoader))
    assert {name for name in added if callable(getattr(unstall.DataLoader, name))} == {
        "close",
        "load_state_dict",
        "refresh",
        "report",
        "state_dict",
    }


@pytest.mark.parametrize("name", ["DataLoader", "PackedList", "cache"])
def test_the_docstrings_are_true(name):
    public = getattr(unstall, name)
    examples = doctest.DocTestParser().get_doctest(public.__doc__, {name: public}, name, None, None)
    assert doctest.DocTestRunner().run(examples) == (0, 2)


def test_public_objects_name_no_private_module():
    assert {getattr(unstall, name).__module__ for name in unstall.__all__} == {"unstall"}


def test_torchs_arguments_keep_their_order_and_defaults():
    ours, theirs = (inspect.signature(make).parameters for make in (unstall.DataLoader, data.DataLoader))
    assert list(ours)[: len(theirs)] == list(theirs)
    differing = [
        name for name in theirs if (ours[name].default, ours[name].kind) != (theirs[name].default, theirs[name].kind)
    ]
    assert differing == ["persistent_workers"]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
        {"num_workers": 1, "multiprocessing_context": "thread"},
    ],
    ids=str,
)
def test_a_bad_argument_gets_torchs_error(options):
    with pytest.raises(ValueError) as expected:  # noqa: PT011
        data.DataLoader(Apply(4), **options)
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        unstall.DataLoader(Apply(4), **options)
    assert str(caught.value) == str(expected.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", "fast"),
        *[("steps_per_epoch", value) for value in (0, -1, 2.5, "3")],
        *[("max_buffer_bytes", value) for value in (0, -1, "1GB", 0.5, float("nan"))],
        *[("num_workers", value) for value in ("many", 1.5, None)],
        ("prefetch_factor", 0),
    ],
)
def test_other_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        iter(unstall.DataLoader(Apply(4), **{"num_workers": 1, name: value}))
    loader = unstall.DataLoader(Apply(4), num_workers=1)
    setattr(loader, name, value)
    with pytest.raises(ValueError, match=name):
        iter(loader)


def test_a_timeout_needs_workers():
    with pytest.raises(ValueError, match="timeout"):
        iter(unstall.DataLoader(Apply(4), timeout=1))


def test_writable_attributes_are_read_at_each_epoch():
    loader = unstall.DataLoader(Apply(4), 2, num_workers=1)
    assert values(loader) == [0, 1, 2, 3]
    loader.collate_fn = sum
    assert list(loader) == [1, 5]
    loader.collate_fn, loader.num_workers = lambda _: data.get_worker_info().num_workers, 3
    assert list(loader) == [3, 3]
    loader.collate_fn, loader.num_workers = lambda _: data.get_worker_info(), 0
    assert list(loader) == [None, None]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_running_loader_can_be_copied(duplicate):
    loader = unstall.DataLoader(Apply(6), 2, num_workers=1, steps_per_epoch=3)
    running = iter(loader)
    assert values(duplicate(loader)) == values(running) == list(range(6))


@pytest.mark.parametrize("workers", [1, "auto"])
def test_settings_survive_torch_save_and_a_default_load(workers):
    loader = unstall.DataLoader(Apply(6), num_workers=workers)
    torch.save([loader.num_workers, loader.prefetch_factor], file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())) == [loader.num_workers, 2]


@pytest.mark.parametrize("make", [data.DataLoader, unstall.DataLoader], ids=["torch", "unstall"])
@pytest.mark.parametrize("persistent", [False, True])
def test_shutdown_workers_stops_them(make, persistent):
    loader = make(Apply(20, pid), num_workers=1, persistent_workers=persistent)
    batches = iter(loader)
    worker = next(batches).item()
    (loader._iterator if persistent else batches)._shutdown_workers()
    assert worker not in descendants()


@pytest.mark.parametrize("make", [data.DataLoader, unstall.DataLoader])
def test_shutdown_workers_ends_that_iterator_and_no_other(make):
    loader = make(Shards(6), None, num_workers=1)
    older, newer = iter(loader), iter(loader)
    next(newer)
    newer._shutdown_workers()
    assert (len(list(older)), list(newer)) == (6, [])


def test_a_loader_serves_again_after_shutdown_workers():
    loader = unstall.DataLoader(Apply(6), num_workers=1)
    older, newer = iter(loader), iter(loader)
    older._shutdown_workers()
    assert values(newer) == list(range(6))
    newer._shutdown_workers()
    assert values(loader) == list(range(6))


def test_a_loader_rebuilt_from_its_attributes_has_no_prefetch_cap():
    loader = unstall.DataLoader(Apply(6), num_workers=1)
    assert loader.prefetch_factor == 2
    rebuilt = unstall.DataLoader(loader.dataset, num_workers=1, prefetch_factor=loader.prefetch_factor)
    assert rebuilt._current_settings(rebuilt._iterators()).prefetch_factor is None


@pytest.mark.many_cases
@pytest.mark.parametrize("persistent", [None, False, True])
def test_live_iterators_each_give_a_whole_pass(system, persistent):
    loader = unstall.DataLoader(Apply(40), 2, num_workers=2, persistent_workers=persistent)
    first = iter(loader)
    head = next(first).tolist()
    for a, b in zip(loader, loader, strict=True):
        assert torch.equal(a, b)
    assert head + values(first) == values(loader) == list(range(40))


def test_an_older_iterator_keeps_the_dataset_that_it_began_with():
    dataset = Apply(40)
    loader = unstall.DataLoader(dataset, 2, num_workers=2)
    first, second = iter(loader), iter(loader)
    dataset.function = lambda index: -index
    assert values(loader) == [-index for index in range(40)]
    assert values(first) == values(second) == list(range(40))


def test_threads_may_each_iterate():
    loader, results = unstall.DataLoader(Apply(200), 2, num_workers=1), []
    iterators = [iter(loader) for _ in range(3)]
    threads = [threading.Thread(target=lambda it=it: results.append(values(it))) for it in iterators]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [list(range(200))] * 3


def test_an_iterator_has_a_length_and_stays_exhausted():
    batches = iter(unstall.DataLoader(Apply(5), 2, num_workers=1))
    assert (len(batches), len(list(batches)), list(batches)) == (3, 3, [])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "mode": "torch"}], ids=str)
@pytest.mark.parametrize("batch_size", [None, 4])
def test_set_epoch_before_the_first_batch_takes_effect(options, batch_size):
    def history(late):
        torch.manual_seed(0)
        dataset = Apply(16, draws if options else int)
        loader = unstall.DataLoader(dataset, batch_size, sampler=data.DistributedSampler(dataset, 1, 0), **options)
        loader.sampler.set_epoch(0 if late else 3)
        batches = iter(loader)
        loader.sampler.set_epoch(3)
        return epoch(batches), torch.rand(()).item()

    assert history(late=True) == history(late=False)


@pytest.mark.parametrize("mode", ["shared", "torch"])
def test_out_of_order_batches_overtake_a_slow_one(system, tmp_path, mode):
    def load(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(unstall.DataLoader(Apply(12, load), 1, num_workers=2, in_order=False, mode=mode))
    early = [next(batches).item() for _ in range(4)]
    (tmp_path / "go").touch()
    assert 0 not in early
    assert sorted(early + values(batches)) == list(range(12))


def test_workers_are_told_who_they_are_and_initialised_once(system, tmp_path):
    diary = Diary(tmp_path / "ids")

    def initialise(worker):
        info = data.get_worker_info()
        assert (info.id, info.num_workers, info.seed) == (worker, 3, torch.initial_seed())
        diary.write(worker)

    loader = unstall.DataLoader(
        Apply(4, lambda _: data.get_worker_info().id), 2, num_workers=3, worker_init_fn=initialise
    )
    for _ in range(3):
        assert set(values(loader)) <= {0, 1, 2}
        assert sorted(diary.read()) == [0, 1, 2]


def test_an_iterable_dataset_is_not_read_across_the_boundary(tmp_path):
    diary = Diary(tmp_path / "reads")

    class Logged(data.IterableDataset):
        def __iter__(self):
            return map(diary.write, range(3))

    loader = unstall.DataLoader(Logged(), num_workers=1, persistent_workers=True)
    assert values(loader) == diary.settled() == [0, 1, 2]
    assert starts(loader) == 1


@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_an_iterable_dataset_that_outruns_its_length_warns():
    class Short(Shards):
        def __len__(self):
            return 3

    loader = unstall.DataLoader(Short(3), num_workers=2)
    assert len(loader) == 3
    with pytest.warns(UserWarning, match="length of 3"):
        assert len(epoch(loader)) == 6


def test_the_profiler_sees_the_loader():
    with torch.autograd.profiler.profile() as profile:
        list(unstall.DataLoader(Apply(2, slowly())))
    assert any("DataLoader" in event.name for event in profile.function_events)
