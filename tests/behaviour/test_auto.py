"""``num_workers="auto"``, and what it knows of the machine."""

import os
import pickle
import time

import pytest
import torch
from torch.utils import data

import unstall
from unstall import _system
from unstall._executor.scheduling.autoscaler import Autoscaler, Capacity
from unstall._transport.messages import Cost

from toys import Apply, draws, epoch, slowly, starts


def simulate(waiting, computing, step, cores, storage_rate=1e9, fit=1000, autoscaler=None):
    """The number of workers that it settles on, when a batch takes so many seconds of each kind."""
    autoscaler, now = autoscaler or Autoscaler(2, 32), 0.0
    for _ in range(3000):
        workers = autoscaler.workers
        supply = min(workers / (waiting + computing), cores / (computing or 1e-9), storage_rate)
        interval = max(step, 1 / supply)
        now += interval
        autoscaler.observe_wait(interval - step)
        autoscaler.observe_work(Cost(total=workers / supply, cpu=computing), 1)
        autoscaler.observe_delivery(now, False, lambda workers=workers: Capacity(cores, fit - workers))
    return autoscaler.workers


@pytest.mark.parametrize(
    ("load", "least", "most"),
    [
        ({"waiting": 0.01, "computing": 0, "step": 0.02, "cores": 2}, 2, 2),
        ({"waiting": 0.16, "computing": 0.001, "step": 0.02, "cores": 2}, 8, 10),
        ({"waiting": 0, "computing": 0.16, "step": 0.02, "cores": 2}, 2, 2),
        ({"waiting": 0, "computing": 0.5, "step": 0.02, "cores": 12}, 12, 12),
        ({"waiting": 0, "computing": 0.1, "step": 0.02, "cores": 64}, 5, 6),
        ({"waiting": 0.1, "computing": 0.1, "step": 0.001, "cores": 2}, 4, 4),
        ({"waiting": 0.16, "computing": 0, "step": 0.001, "cores": 2, "storage_rate": 25}, 4, 8),
        ({"waiting": 0.16, "computing": 0, "step": 0.001, "cores": 2, "fit": 5}, 5, 5),
        ({"waiting": 1, "computing": 0, "step": 0.001, "cores": 2}, 32, 32),
    ],
    ids=["fed", "storage", "no cores", "all cores", "some cores", "mixed", "bandwidth", "memory", "ceiling"],
)
def test_workers_are_added_while_they_help(load, least, most):
    assert least <= simulate(**load) <= most


def test_it_grows_again_when_the_data_slows_down():
    autoscaler = Autoscaler(2, 32)
    before = simulate(0.16, 0, 0.001, 2, storage_rate=25, autoscaler=autoscaler)
    autoscaler.observe_delivery(0.0, True, None)
    assert simulate(1.0, 0, 0.001, 2, storage_rate=25, autoscaler=autoscaler) > before


@pytest.mark.slow
def test_real_workers_are_added_and_no_batch_changes(system):
    def load(index):
        info = data.get_worker_info()
        assert info.id < info.num_workers
        return draws(index)

    def history(workers, seconds):
        torch.manual_seed(0)
        loader = unstall.DataLoader(Apply(480, slowly(load, seconds)), 16, True, num_workers=workers)
        return loader, [epoch(time.sleep(seconds) or batch for batch in loader) for _ in range(2)]

    loader, batches = history("auto", 0.01)
    assert (loader.num_workers > 2, starts(loader), batches) == (True, 1, history(1, 0)[1])
    for copy in (pickle.loads(pickle.dumps(vars(loader)["num_workers"])), vars(loader)["num_workers"]):
        rebuilt = unstall.DataLoader(Apply(4), num_workers=copy)
        iter(rebuilt)
        assert rebuilt._iterators().settings.auto_workers


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(own, files):
        (tmp_path / "own").write_text(own)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(_system.cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(_system.cgroups, "_OWN", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return lay_out


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        ("0::/job/step\n", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/pod\n", {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ("3:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_cores_follow_the_quota_and_are_shared_between_ranks(cgroups, monkeypatch, own, files, cores):
    cgroups(own, files)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (_system.usable_cores(), _system.cores_of_this_rank()) == (cores, cores / 2)


def test_a_rank_that_is_bound_to_its_own_cores_keeps_them(cgroups, monkeypatch):
    cgroups("0::/\n", {})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16 if pid else 4)))
    assert _system.cores_of_this_rank() == 4


def test_free_memory_is_what_the_cgroup_has_left(cgroups):
    files = {"memory.max": "9000\n", "memory.current": "5000\n", "memory.stat": "anon 3000\ninactive_file 1500\n"}
    cgroups("0::/job\n", {f"job/{name}": text for name, text in files.items()})
    assert _system.free_bytes() == 5500


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/\n",
            {
                "memory.max": "9000",
                "memory.current": "8000",
                "memory.stat": "active_file 4000\ninactive_file 1500\nfile_dirty 300\nfile_writeback 200\nshmem 900\n",
            },
        ),
        (
            "4:memory:/\n",
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "8000",
                "memory/memory.stat": "dirty 9\ntotal_active_file 4000\ntotal_inactive_file 1500\ntotal_dirty 500\n",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_clean_cached_files_count_as_free_memory(cgroups, own, files):
    cgroups(own, files)
    assert _system.free_bytes() == 6000
