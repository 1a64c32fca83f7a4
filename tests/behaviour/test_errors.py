import errno
import os
import signal
import sys
import time
import traceback

import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply, kill_descendant, slowly, values

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "mode": "torch"}]


def failing(error, at=77):
    def load(index):
        if index == at:
            raise error()
        return index

    return load


def printed(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.many_cases
@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.parametrize("seconds", [0, 0.001])
def test_an_error_comes_at_its_turn_and_iteration_goes_on(system, options, seconds):
    loader = unstall.DataLoader(Apply(100, slowly(failing(lambda: ValueError("torn")), seconds)), 10, **options)
    for _ in range(2):
        batches = iter(loader)
        assert [next(batches)[0].item() for _ in range(7)] == list(range(0, 70, 10))
        with pytest.raises(ValueError, match=r"(?s)torn.*dataset index 77") as caught:
            next(batches)
        assert "in load" in printed(caught.value)
        assert values(batches) == list(range(80, 100))


class TwoArgumentsError(Exception):
    def __init__(self, path, code):
        super().__init__(f"{path}: {code}")
        self.code, self.unpicklable = code, lambda: None


class FixedTextError(Exception):
    def __str__(self):
        return "always this"


@pytest.mark.parametrize(
    "error",
    [
        lambda: KeyError("label"),
        lambda: FileNotFoundError(errno.ENOENT, "No such file", "a.jpg"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        lambda: TwoArgumentsError("a.jpg", 5),
        FixedTextError,
        MemoryError,
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_any_exception_keeps_its_type_and_names_the_index(error, workers):
    original = error()
    with pytest.raises(type(original)) as caught:
        list(unstall.DataLoader(Apply(100, failing(error)), 10, num_workers=workers))
    assert type(caught.value) is type(original)
    assert "dataset index 77" in printed(caught.value)
    for name in ("errno", "filename", "code", "object"):
        assert getattr(caught.value, name, None) == getattr(original, name, None)


def test_a_local_exception_class_keeps_its_type():
    class LocalError(Exception):
        pass

    with pytest.raises(LocalError, match="77"):
        list(unstall.DataLoader(Apply(100, failing(LocalError)), 10, num_workers=1))


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_stop_iteration_from_a_sample_does_not_end_the_epoch(options):
    with pytest.raises(RuntimeError, match=r"(?s)StopIteration.*77"):
        list(unstall.DataLoader(Apply(100, failing(StopIteration)), 10, **options))


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_an_index_beyond_a_tensor_is_named(options):
    with pytest.raises(IndexError, match="dataset index 50"):
        list(unstall.DataLoader(data.Subset(torch.arange(60), [*range(50), 99]), 10, **options))


@pytest.mark.parametrize("seconds", [0, 0.003])
def test_rows_of_another_shape_are_not_broadcast(seconds):
    dataset = Apply(40, slowly(lambda index: torch.zeros((1, 9000) if index == 33 else (9000, 1)), seconds))
    with pytest.raises(RuntimeError, match=r"(?s)equal size.*32, 33, 34, 35"):
        list(unstall.DataLoader(dataset, 4, num_workers=2))


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match=r"pickling batch \(a builtins.generator\) from dataset indices \[0\]"):
        list(unstall.DataLoader(Apply(2), num_workers=1, collate_fn=lambda samples: (one for one in samples)))


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_samplers_error_comes_after_the_batches_before_it(options):
    batches = iter(unstall.DataLoader(Apply(0), sampler=map(failing(OSError, 9), range(12)), **options))
    assert [next(batches).item() for _ in range(9)] == list(range(9))
    with pytest.raises(OSError):  # noqa: PT011
        next(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_datasets_error_keeps_its_type(workers):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(failing(KeyError, 1), range(3))

    batches = iter(unstall.DataLoader(Stream(), num_workers=workers))
    next(batches)
    with pytest.raises(KeyError):
        next(batches)
    assert values(batches) == [2]


@pytest.mark.parametrize("mode", ["shared", "torch"])
def test_an_error_in_one_workers_init_fn_is_raised(system, mode):
    with pytest.raises(KeyError, match="worker_init_fn"):
        list(unstall.DataLoader(Apply(2), num_workers=3, worker_init_fn=failing(KeyError, 2), mode=mode))


@pytest.mark.parametrize(
    ("die", "words"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"), (lambda: sys.exit(3), "status 3")],
    ids=["killed", "exit"],
)
def test_in_torchs_mode_a_dead_worker_is_an_error_that_loses_no_batch(system, tmp_path, die, words):
    def load(index):
        if index == 30 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return index

    batches, seen = iter(unstall.DataLoader(Apply(60, load), 2, num_workers=2, mode="torch")), []
    with pytest.raises(RuntimeError, match=f"dataset index 30.*{words}"):
        seen.extend(batches)
    assert values(seen) + values(batches) == list(range(60))


def test_a_stream_whose_worker_died_never_ends_as_if_whole(system):
    class Dies(data.IterableDataset):
        def __iter__(self):
            os._exit(1)

    batches = iter(unstall.DataLoader(Dies(), num_workers=1))
    for words in ("exited unexpectedly", "cannot go on"):
        with pytest.raises(RuntimeError, match=words):
            next(batches)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs the fork server")
def test_a_fork_server_that_dies_twice_is_an_error():
    main_pid = os.getpid()
    dataset = Apply(100, lambda index: kill_descendant(os.getppid(), main_pid) or time.sleep(60))
    with pytest.raises(RuntimeError, match="SIGKILL"), pytest.warns(UserWarning, match="New workers go on"):
        list(unstall.DataLoader(dataset, num_workers=1))


@pytest.mark.many_cases
@pytest.mark.parametrize("mode", ["shared", "torch"])
def test_a_timeout_names_the_indices_and_iteration_goes_on(system, tmp_path, mode):
    def load(index):
        while index == 5 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches, seen = iter(unstall.DataLoader(Apply(8, load), 2, num_workers=2, timeout=1, mode=mode)), []
    with pytest.raises(RuntimeError, match=r"timed out after 1 seconds.*\[4, 5\]"):
        seen.extend(batches)
    (tmp_path / "go").touch()
    assert values(seen) + values(batches) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 500_000])
def test_later_samples_that_hang_do_not_hold_up_a_loaded_batch(system, size):
    dataset = Apply(40, lambda index: torch.full((size,), index) if index < 8 else time.sleep(600))
    batches = iter(unstall.DataLoader(dataset, 4, num_workers=2))
    time.sleep(0.5)
    assert [next(batches)[:, 0].tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("seconds", [0, 0.002])
def test_an_error_is_not_loaded_ahead_into_the_epoch_after_its_repair(tmp_path, seconds):
    file = tmp_path / "missing"
    load = slowly(lambda index: int(file.read_text()) if index == 7 else index, seconds)
    loader = unstall.DataLoader(Apply(8, load), 4, num_workers=2)
    for _ in range(2):
        with pytest.raises(FileNotFoundError):
            list(loader)
    time.sleep(0.2)
    file.write_text("7")
    assert values(loader) == list(range(8))
