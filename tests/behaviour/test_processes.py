"""Starting and stopping workers."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import unstall

from toys import Apply, Diary, Shards, descendants, draws, epoch, pid, starts, values, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def newcomers():
    gc.collect()
    before = descendants()
    return lambda: descendants() - before


def test_nothing_starts_before_iter_and_close_stops_everything(system, newcomers):
    descriptors = psutil.Process().num_fds()
    with unstall.DataLoader(Apply(8), 2, num_workers=2) as loader:
        assert not newcomers()
        batches = iter(loader)
        next(batches)
        assert len(newcomers()) >= 2
    assert not newcomers()
    assert psutil.Process().num_fds() <= descriptors
    assert values(batches) == [2, 3, 4, 5, 6, 7]
    assert values(loader) == list(range(8))


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True, "mode": "torch"}, {"steps_per_epoch": 3}], ids=str
)
def test_a_dropped_loader_stops_its_workers_without_the_collector(system, newcomers, options):
    loader = unstall.DataLoader(Apply(8), 2, num_workers=2, **options)
    list(loader)
    assert newcomers()
    del loader
    assert not newcomers()


@pytest.mark.many_cases
@pytest.mark.parametrize("options", [{"persistent_workers": False}, {"mode": "torch"}], ids=str)
def test_workers_that_do_not_stay_end_with_their_epoch(system, newcomers, options):
    loader = unstall.DataLoader(Apply(8, pid), 2, num_workers=2, **options)
    batches = iter(loader)
    first = set(values(batches))
    assert not newcomers()
    assert next(iter(loader))[0].item() not in first
    assert not newcomers()


def test_clearing_the_iterator_attribute_releases_the_workers(newcomers):
    loader = unstall.DataLoader(Apply(8), 2, num_workers=1)
    list(loader)
    loader._iterator = None
    assert not newcomers()


def test_a_stream_cannot_go_on_after_close_but_does_after_refresh():
    loader = unstall.DataLoader(Shards(9), num_workers=1)
    batches = iter(loader)
    loader.refresh()
    assert len(epoch(batches)) == 9
    batches = iter(loader)
    loader.close()
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(batches)


def test_close_ends_a_stuck_worker(system, newcomers, tmp_path):
    diary = Diary(tmp_path / "stuck")
    with unstall.DataLoader(Apply(8, lambda index: time.sleep(600 + diary.write(index))), num_workers=1) as loader:
        iter(loader)
        diary.wait_for(1)
    assert not newcomers()


def test_an_interrupted_wait_loses_nothing(system, tmp_path):
    main_pid = os.getpid()

    def load(index):
        if index == 0 and not (tmp_path / "sent").exists():
            (tmp_path / "sent").touch()
            time.sleep(0.3)
            os.kill(main_pid, signal.SIGUSR1)
            time.sleep(600)
        return index

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        # With a short epoch, index 0 might first be loaded for the next one.
        batches = iter(unstall.DataLoader(Apply(800, load), 2, num_workers=2))
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert values(batches) == list(range(800))


@linux_only
def test_a_forked_daemon_can_use_a_loader_that_its_parent_is_using(system):
    loader = unstall.DataLoader(Apply(8), 2, num_workers=1)
    batches = iter(loader)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(sum(values(loader))), daemon=True)
    child.start()
    child.join()
    assert (child.exitcode, values(batches), starts(loader)) == (28, list(range(8)), 1)


@linux_only
def test_more_tasks_than_the_sockets_hold():
    dataset = Apply(0, len)
    keys = ["k" * 20_000] * 600 + ["k" * 100_000]
    loader = unstall.DataLoader(dataset, 1, sampler=keys, num_workers=2, prefetch_factor=300, mode="torch")
    assert values(loader) == list(map(len, keys))


STUCK = """
    import sys, time, unstall
    class Stuck:
        def __len__(self): return 100
        def __getitem__(self, index): return index if index < 4 else time.sleep(600)
    loader = unstall.DataLoader(Stuck(), 4, num_workers=2)
    batches = iter(loader)
    print(next(batches).tolist(), flush=True)
    time.sleep(float(sys.argv[1]))
"""


@pytest.mark.slow
def test_exit_in_mid_epoch_is_silent(system, run, tmp_path):
    (tmp_path / "temporary").mkdir()
    done = run(STUCK, 0, TMPDIR=str(tmp_path / "temporary"), PYTHONWARNINGS="error::ResourceWarning")
    assert (done.returncode, done.stdout) == (0, "[0, 1, 2, 3]\n")
    assert [line for line in done.stderr.splitlines() if "worker processes" not in line and "warn" not in line] == []
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.slow
def test_workers_end_when_the_main_process_is_killed(system, tmp_path):
    command = [sys.executable, "-c", "if 1:" + STUCK, "600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "TMPDIR": str(tmp_path)}) as main_process:
        try:
            main_process.stdout.readline()
            family = psutil.Process(main_process.pid).children(recursive=True)
        finally:
            main_process.kill()
    assert len(family) >= 2
    wait_until(lambda: not any(map(unstall._worker.process.is_running, family)))
    assert not list(tmp_path.iterdir())


THREADS = """
    import cv2, numpy, sys, threadpoolctl, torch, unstall
    cv2.GaussianBlur(numpy.zeros((999, 999), "f"), (9, 9), 2)
    def count(_):
        cv2.GaussianBlur(numpy.zeros((999, 999), "f"), (9, 9), 2)
        blas = {one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas"}
        return max(blas), cv2.getNumThreads(), torch.get_num_threads()
    print(*unstall.DataLoader([0], num_workers=1, collate_fn=count))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_workers_get_one_thread_unless_the_user_chose(run, monkeypatch):
    pytest.importorskip("cv2")
    for name in [name for name in os.environ if name.endswith("NUM_THREADS")]:
        monkeypatch.delenv(name)
    assert run(THREADS).stdout == "(1, 1, 1)\n"
    assert run(THREADS, OPENBLAS_NUM_THREADS="2").stdout == "(2, 1, 1)\n"


SPAWNED = """
    import collections, multiprocessing, os, sys, threading, time
    import numpy as np, torch, unstall
    with open("imports", "a") as log:
        log.write(".")
    LOCK = threading.Lock()  # cannot be pickled, so the class that names it must travel by name
    class Rows:
        pickled = 0
        def __init__(self, context):
            self.rows, self.array = torch.arange(5000), np.arange(5000)
            self.shared, self.value = torch.zeros(1, dtype=torch.int64).share_memory_(), context.Value("i", 0)
        def __len__(self): return 6
        def __getitem__(self, index):
            with LOCK:
                time.sleep(0.005)
                return int(self.rows[index] + self.array[index] + self.shared) + self.value.value
        def __getstate__(self):
            with open("pickles", "a") as log:
                log.write(".")
            return vars(self)
    if __name__ == "__main__":
        Total = collections.namedtuple("Total", "value")
        rows = Rows(context := multiprocessing.get_context(sys.argv[1]))
        loader = unstall.DataLoader(rows, 3, num_workers=2, collate_fn=lambda b: Total(sum(b)),
                                    multiprocessing_context=context)
        show = lambda: print([batch.value for batch in loader if type(batch) is Total], end=" ")
        show()
        rows.shared += 10
        rows.value.value = 100
        show()
        rows.rows[0] = 1000
        show()
        print(rows.rows.is_shared(), len(open("pickles").read()), len(open("imports").read()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_without_fork_the_dataset_is_pickled_once_for_each_change(system, run, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {method}")
    done = run(SPAWNED, method)
    *results, imports = done.stdout.rsplit(maxsplit=1)
    assert results == ["[6, 24] [336, 354] [1336, 354] False 2"], done.stderr
    if system == "linux":
        assert imports == "2", "the main process's, and one for all workers and epochs"


@pytest.mark.slow
def test_spawned_workers_give_the_batches_of_forked_ones(system):
    def history(**options):
        torch.manual_seed(0)
        with unstall.DataLoader(Apply(12, draws), 4, True, num_workers=2, **options) as loader:
            return epoch(loader), epoch(loader)

    assert history(multiprocessing_context="spawn") == history()


@pytest.mark.slow
def test_classes_from_a_notebook_work_with_spawn():
    source = """if 1:
        import unstall
        class Oops(Exception): pass
        class Rows:
            def __len__(self): return 3
            def __getitem__(self, index):
                if index == 2: raise Oops()
                return SCALE * index
        SCALE = 2
        try:
            for batch in unstall.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn"):
                print(batch.item())
        except Oops:
            print("caught")
    """
    done = subprocess.run([sys.executable, "-"], input=source, capture_output=True, text=True, timeout=150)
    assert done.stdout.split() == ["0", "2", "caught"], done.stderr


@pytest.mark.slow
def test_spawned_workers_do_not_share_a_generator_made_on_import(run):
    done = run("""
        import numpy as np, unstall
        RANDOM = np.random.default_rng()
        def draw(_): return RANDOM.random()
        if __name__ == "__main__":
            options = dict(num_workers=2, collate_fn=draw, mode="torch", multiprocessing_context="spawn")
            print(len(set(unstall.DataLoader([0, 1], **options))))
    """)
    assert done.stdout == "2\n", done.stderr


@pytest.mark.slow
def test_a_missing_main_guard_is_named(system, run):
    done = run("""
        import unstall
        list(unstall.DataLoader([0], num_workers=1, multiprocessing_context="spawn"))
    """)
    assert '__name__ == "__main__"' in done.stderr.splitlines()[-1]


def test_a_dataset_that_cannot_be_pickled_is_an_error_at_iter(system):
    dataset = Apply(2)
    dataset.rows = (row for row in range(2))
    with pytest.raises(TypeError, match=r"pickl.*generator"):
        iter(unstall.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
