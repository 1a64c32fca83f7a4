"""Workers are replaced when they grow, are not kept when they are old, and stop when they are idle."""

import ctypes
import math
import os
import random
import sys
import time

import psutil
import pytest

import unstall
from unstall._executor import dispatcher, inspection, lifetime
from unstall._executor.scheduling import memory_growth

from toys import Apply, decisions, descendants, pid, values, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's pool replaces workers that are alive")


def leak(_index):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    ctypes.memset(libc.malloc(1 << 20), 1, 1 << 20)
    time.sleep(0.005)
    return os.getpid()


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_worker_that_keeps_growing_is_replaced_and_no_sample_is_lost(monkeypatch, threads):
    monkeypatch.setattr(memory_growth, "_AGE_PER_START", 1)
    dataset = Apply(600, lambda index: (index, leak(index)))
    loader = unstall.DataLoader(dataset, 4, num_workers=1, threads_per_worker=threads)
    batches = list(loader)
    assert values(indices for indices, _ in batches) == list(range(600))
    assert len(set(values(pids for _, pids in batches))) > 1
    assert set(decisions(loader, "worker-replaced")) == {"its private memory kept growing"}


@linux_only
@pytest.mark.slow
def test_a_growing_worker_that_keeps_state_stays_and_the_warning_names_the_records():
    def load(index):
        dataset.last = index
        return leak(index)

    dataset = Apply(700, load)
    dataset.records = [{"path": f"{index:0200}.jpg"} for index in range(100_000)]
    with pytest.warns(UserWarning, match=r"because loading changes dataset\.last.*dataset\.records.*unstall\.pack"):
        assert len(set(values(unstall.DataLoader(dataset, 4, num_workers=1)))) == 1


@linux_only
def test_a_worker_copies_no_records_that_it_does_not_read():
    def private_bytes(records):
        dataset = Apply(4, lambda index: (records[index]["id"], os.getpid()))
        loader = unstall.DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
        [(_, pids)], _ = list(loader), list(loader)
        return psutil.Process(pids[0].item()).memory_full_info().uss

    records = [{"id": index + 1000, "file": f"cars/{index:09}.jpg"} for index in range(100_000)]
    assert private_bytes(records) < private_bytes(records[:4]) + 10e6  # the records take 30 MB


@pytest.fixture
def short_lives(monkeypatch):
    monkeypatch.setattr(lifetime, "_MAX_AGE_PER_RESTART", 0)
    monkeypatch.setattr(dispatcher, "IDLE_MARGIN_SECONDS", 0.1)


@pytest.mark.usefixtures("short_lives")
def test_old_workers_are_not_kept_so_a_rewritten_file_is_seen(system, tmp_path):
    file = tmp_path / "value"
    loader = unstall.DataLoader(Apply(4, lambda _: int(file.read_text() or 0)), 2, num_workers=1)
    for value in (1, 2):
        file.write_text(str(value))
        assert values(loader) == [value] * 4
    assert "old enough" in decisions(loader, "workers-started")[-1]


def running(pids):
    def is_running(number):
        try:
            return psutil.Process(number).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return set(filter(is_running, pids))


@pytest.mark.slow
@pytest.mark.usefixtures("short_lives")
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}, {"threads_per_worker": 2}], ids=str)
def test_an_idle_loader_gives_its_processes_back_and_can_go_on(system, options):
    before = descendants()
    loader = unstall.DataLoader(Apply(12), 2, num_workers=2, **options)
    first = values(loader)
    wait_until(lambda: not running(descendants() - before))
    assert (first + values(loader))[:12] == list(range(12))


@pytest.mark.slow
@pytest.mark.usefixtures("short_lives")
def test_workers_wait_for_an_epoch_that_is_under_way_and_persistent_ones_for_ever():
    paused = unstall.DataLoader(Apply(40, pid), num_workers=1)
    persistent = unstall.DataLoader(Apply(2, pid), num_workers=1, persistent_workers=True)
    batches = iter(paused)
    first = next(batches).item()
    kept = values(persistent)
    time.sleep(3)
    assert (set(values(batches)), values(persistent)) == ({first}, kept)


@linux_only
def test_slow_data_is_checked_only_once_epochs_have_proved_short():
    paths = [f"{index:040}.jpg" for index in range(100_000)]
    loader = unstall.DataLoader(Apply(2, lambda index: len(paths[index])), num_workers=1)
    assert [values(loader) for _ in range(4)] == [[44, 44]] * 4
    assert ["proved short" in reason for reason in decisions(loader, "workers-started")] == [True, True]
    paths[1] = "x"
    assert values(loader) == [44, 1]


@linux_only
@pytest.mark.parametrize(("restart_per_price", "is_read"), [(0, True), (math.inf, False)])
def test_editable_records_are_read_only_if_a_restart_takes_far_longer(monkeypatch, restart_per_price, is_read):
    monkeypatch.setattr(inspection, "_MIN_RESTART_PER_RECORD_PRICE", restart_per_price)
    monkeypatch.setattr(lifetime.Lifetime, "is_reading_slower_than_restart", lambda _: False)
    records = [{"path": f"{index:040}.jpg"} for index in range(60_000)]
    loader = unstall.DataLoader(Apply(2, lambda index: len(records[index]["path"])), num_workers=1)
    assert [values(loader) for _ in range(3)] == [[44, 44]] * 3
    assert (inspection.TOO_SLOW_TO_CHECK in decisions(loader, "workers-started")) != is_read
    records[1]["path"] = "x"
    assert values(loader) == [44, 1]


def test_a_generator_in_one_record_of_many_is_found_and_seeded():
    class Record:
        pass

    records = [Record() for _ in range(2000)]
    records[1001].generator = random.Random(0)
    loader = unstall.DataLoader(Apply(8, lambda _: records[1001].generator.random()), 2, True, num_workers=2)
    assert len({*values(loader), *values(loader)}) == 16
