"""Workers that die or hang."""

import contextlib
import ctypes
import faulthandler
import logging
import os
import random
import signal
import sys
import time

import psutil
import pytest
import torch

import unstall
from unstall._pool import waits

from toys import Apply, Diary, decisions, draws, epoch, kill_descendant, pid, slowly, values

pytestmark = pytest.mark.filterwarnings("ignore:DataLoader worker .* has been replaced")
SHAPES = {
    "whole": (0, {}),
    "parts": (0.002, {}),
    "threads": (0.002, {"threads_per_worker": 3}),
}


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def once(marker, action):
    with contextlib.suppress(FileExistsError):
        marker.touch(exist_ok=False)
        action()


def build(load, size=40, **options):
    generator = torch.Generator().manual_seed(0)
    return unstall.DataLoader(Apply(size, load), 8, True, num_workers=2, generator=generator, **options)


@pytest.mark.many_cases
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("die", [kill_self, segfault, sys.exit])
def test_a_dead_worker_is_replaced_and_no_batch_changes(system, tmp_path, shape, die):
    seconds, options = SHAPES[shape]
    sample = int if options else draws

    def load(index):
        if index == 17:
            once(tmp_path / "died", die)
        return sample(index)

    loader = build(slowly(load, seconds), **options)
    with pytest.warns(UserWarning, match="has been replaced"):
        disturbed = [epoch(loader), epoch(loader)]
    assert len(decisions(loader, "worker-replaced")) == len(decisions(loader, "workers-started")) == 1
    loader = build(sample)
    assert disturbed == [epoch(loader), epoch(loader)]


def test_only_the_dead_worker_is_replaced(tmp_path):
    diary = Diary(tmp_path / "starts")
    loader = build(slowly(pid), worker_init_fn=diary.write)
    os.kill(values(loader)[0], signal.SIGKILL)
    assert [len(values(loader)) for _ in range(3)] == [40] * 3
    diary.wait_for(3)
    assert len(diary.settled()) == 3


@pytest.mark.many_cases
@pytest.mark.parametrize("size", [1, 60_000])
@pytest.mark.parametrize("shape", SHAPES)
def test_kills_at_any_instant_lose_nothing(system, shape, size):
    seconds, options = SHAPES[shape]
    loader, draw = (
        build(slowly(lambda index: torch.full((size,), index), seconds / 4), 400, **options),
        random.Random(0),
    )
    expected, seen = values(build(int, 400)), []
    for step, batch in enumerate(loader):
        assert (batch == batch[:, :1]).all()
        seen += batch[:, 0].tolist()
        if step % 7 == 3 and (
            pids := list(loader._iterators().state.worker_manager._dispatcher.supervisor.pids.values())
        ):
            time.sleep(draw.random() / 500)
            with contextlib.suppress(ProcessLookupError):
                os.kill(draw.choice(pids), signal.SIGKILL)
    assert seen == expected


@pytest.mark.parametrize("shape", SHAPES)
def test_a_sample_that_kills_twice_is_named_at_its_turn(system, shape):
    seconds, options = SHAPES[shape]
    load = slowly(lambda index: segfault() if index == 21 else index, seconds)
    batches, seen = iter(unstall.DataLoader(Apply(40, load), 8, num_workers=2, **options)), []
    with pytest.raises(RuntimeError, match=r"died 2 times while loading dataset index 21\. .*SIGSEGV"):
        seen.extend(batches)
    assert (values(seen), values(batches)) == (list(range(16)), list(range(24, 40)))


@pytest.mark.parametrize("shape", SHAPES)
def test_samples_that_kill_are_bad_samples(shape):
    seconds, options = SHAPES[shape]
    load = slowly(lambda index: kill_self() if index in (3, 5, 30) else index, seconds)
    loader = unstall.DataLoader(Apply(40, load), 8, num_workers=2, on_error="skip", max_errors=3, **options)
    with pytest.warns(UserWarning, match="bad sample|has been replaced"):
        assert values(loader) == sorted(set(range(40)) - {3, 5, 30})
    assert [(bad.index, "SIGKILL" in str(bad.error)) for bad in loader.bad_samples] == [
        (3, True),
        (5, True),
        (30, True),
    ]


@pytest.mark.parametrize("seconds", [0, 0.002])
def test_a_collation_that_kills_names_the_batch(seconds):
    def collate(samples):
        return kill_self() if 9 in samples else samples

    batches = iter(unstall.DataLoader(Apply(12, slowly(int, seconds)), 4, num_workers=2, collate_fn=collate))
    with pytest.raises(RuntimeError, match=r"making the batch of dataset indices \[8, 9, 10, 11\].*SIGKILL"):
        list(batches)


def test_deaths_at_changing_places_in_one_batch_end_in_an_error(tmp_path):
    def load(index):
        once(tmp_path / str(index), kill_self)
        return index

    with pytest.raises(RuntimeError, match=r"died 4 times while making the batch of dataset indices \[0, 1, 2"):
        list(unstall.DataLoader(Apply(16, load), 16, num_workers=1))


def test_workers_that_die_at_the_start_are_not_started_for_ever(system):
    with pytest.raises(RuntimeError, match=r"while starting.*SIGKILL.*3 times in a row"):
        list(build(int, worker_init_fn=lambda _: kill_self()))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs the fork server")
def test_the_loss_of_all_workers_and_their_parent_changes_no_batch():
    def history(kill):
        seen = []
        for step, (rows, pids) in enumerate(build(slowly(lambda index: (draws(index), os.getpid())), 200)):
            seen.append(rows.tolist())
            if kill and step == 2:
                kill_descendant(psutil.Process(pids[0].item()).ppid(), os.getpid())
        return seen

    with pytest.warns(UserWarning, match="New workers go on"):
        assert history(kill=True) == history(kill=False)


def wait_for_storage(gate):
    while not gate.exists():
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mode": "torch"}, {"threads_per_worker": 3}])
def test_a_timeout_names_the_sample_and_shows_the_stack(system, tmp_path, options):
    dataset = Apply(40, lambda index: index == 13 and wait_for_storage(tmp_path / "open"))
    with pytest.raises(RuntimeError, match=r"(?s)is loading dataset index 13:.*in __getitem__.*in wait_for_storage"):
        list(unstall.DataLoader(dataset, 8, num_workers=2, timeout=1.5, **options))


@pytest.mark.slow
def test_a_timeout_shows_the_stack_of_a_stuck_worker_init_fn(system, tmp_path):
    loader = unstall.DataLoader(
        Apply(4), num_workers=1, timeout=1.5, worker_init_fn=lambda _: wait_for_storage(tmp_path / "open")
    )
    with pytest.raises(RuntimeError, match=r"(?s)is starting:.*in wait_for_storage"):
        list(loader)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the stack needs the GIL")
def test_the_stack_is_shown_from_code_that_holds_the_gil():
    def decode(_index):
        ctypes.PyDLL(None).sleep(5)
        ctypes.PyDLL(None).sleep(5)

    with pytest.raises(RuntimeError, match=r"(?s)index 0:.*in decode"):
        list(unstall.DataLoader(Apply(1, decode), num_workers=1, timeout=1))


@pytest.mark.slow
def test_without_a_timeout_a_long_wait_is_logged_once_and_goes_on(monkeypatch, caplog, tmp_path):
    class Opener(logging.Handler):
        def emit(self, record):
            time.sleep(1.2)
            (tmp_path / "open").touch()

    monkeypatch.setattr(waits, "LONG_WAIT_SECONDS", 1.0)
    monkeypatch.setattr(logging.getLogger("unstall"), "handlers", [Opener()])
    dataset = Apply(8, lambda index: wait_for_storage(tmp_path / "open") or 5 if index == 5 else index)
    assert values(unstall.DataLoader(dataset, 4, num_workers=2)) == list(range(8))
    (message,) = caplog.messages
    assert all(words in message for words in ("dataset index 5", "wait_for_storage", "goes on waiting"))
