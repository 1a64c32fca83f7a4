"""Signals, forks and tight limits, each in a program of its own."""

import contextlib
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

import unstall
from unstall._worker.process import is_running

import paths
from toys import Apply, descendants, slowly, starts, values, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses process groups and /proc")
HEADER = """
import os, signal, sys, time, warnings, torch, unstall
warnings.filterwarnings("ignore", "This DataLoader will create")
class Rows:
    def __init__(self, stuck_from=10**9, width=1): self.stuck_from, self.width = stuck_from, width
    def __len__(self): return 400
    def __getitem__(self, index):
        time.sleep(600 if index >= self.stuck_from else 0.001)
        return torch.full((self.width,), index)
"""


@contextlib.contextmanager
def main_process(tmp_path, source):
    """Runs until it has printed a line, in a process group of its own."""
    (tmp_path / "temporary").mkdir()
    (tmp_path / "train.py").write_text(HEADER + textwrap.dedent(source))
    with subprocess.Popen(
        [sys.executable, tmp_path / "train.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env={**os.environ, "TMPDIR": str(tmp_path / "temporary")},
    ) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "exception"])
def test_nothing_is_left_even_with_a_stuck_worker(system, tmp_path, ending):
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
        for batch in unstall.DataLoader(Rows(stuck_from=4), 4, num_workers=3):
            print("started", flush=True)
    """
    with main_process(tmp_path, source) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, getattr(signal, ending, signal.SIGUSR1))
        errors = process.communicate(timeout=30)[1]
    wait_until(lambda: not any(map(is_running, family)))
    assert errors.count("Traceback") == (ending != "SIGTERM"), errors
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.slow
def test_a_main_process_that_handles_sigterm_to_its_group_can_take_batches_and_save(system, tmp_path):
    source = """
        loaders = [unstall.DataLoader(Rows(), 4, num_workers=2, mode=mode) for mode in ("shared", "torch")]
        epochs = [iter(loader) for loader in loaders]
        seen, told = [[next(epoch)] for epoch in epochs], []
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        print("started", flush=True)
        while not told: time.sleep(0.01)
        for loader, epoch, batches in zip(loaders, epochs, seen):
            batches += [next(epoch) for _ in range(60)]
            loader.load_state_dict(loader.state_dict())
            print(torch.cat([*batches, *loader]).flatten().tolist() == list(range(400)))
    """
    with main_process(tmp_path, source) as process:
        os.killpg(process.pid, signal.SIGTERM)
        assert process.communicate(timeout=60) == ("True\nTrue\n", "")


@pytest.mark.many_cases
@pytest.mark.parametrize("method", ["close", "refresh"])
def test_a_signals_handler_may_stop_the_workers_during_a_wait(system, method):
    loader = unstall.DataLoader(Apply(12, slowly(seconds=0.15)), 4, num_workers=2)
    previous = signal.signal(signal.SIGUSR1, lambda *_: getattr(loader, method)())
    try:
        batches = iter(loader)
        timer = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
        timer.start()
        first = next(batches)
        timer.join()
        assert first.tolist() + values(batches) == list(range(12))
        assert starts(loader) == 2
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("options", [{}, {"mode": "torch"}, {"steps_per_epoch": 3}], ids=str)
@pytest.mark.parametrize("method", ["close", "refresh"])
def test_a_signals_handler_may_stop_the_workers_as_they_start(method, options):
    class Signalling(list):
        def __iter__(self):
            if not handled:
                signal.raise_signal(signal.SIGUSR1)
            yield from super().__iter__()

    handled, loader = [], unstall.DataLoader(Apply(12), 4, sampler=Signalling(range(12)), num_workers=2, **options)
    previous = signal.signal(signal.SIGUSR1, lambda *_: handled.append(getattr(loader, method)()))
    try:
        assert values(loader) == list(range(12))
        assert starts(loader) == 2
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.slow
def test_the_users_own_forks_and_clean_up_do_no_harm(system, run):
    done = run(
        HEADER
        + """
import multiprocessing
loader = unstall.DataLoader(Rows(width=20_000), 4, num_workers=2)
seen = []
for step, batch in enumerate(loader):
    if step in (3, 50) and os.fork() == 0:
        time.sleep(0.2 * (step == 3))
        sys.exit(int((batch != torch.arange(4 * step, 4 * step + 4)[:, None]).any()))
    for child in multiprocessing.active_children():
        child.terminate(), child.join()
    seen += batch[:, -1].tolist()
print(seen == list(range(400)), len(list(loader)), os.wait()[1], os.wait()[1])
"""
    )
    assert (done.stdout, "Traceback" in done.stderr) == ("True 100 0 0\n", False), done.stderr


@pytest.mark.slow
def test_few_descriptors_are_enough_and_missing_memory_is_named(run):
    done = run(
        HEADER
        + """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
loaders = [unstall.DataLoader(Rows(width=20_000), 2, num_workers=workers) for workers in (32, 4, 4)]
print([len(list(loader)) for loader in loaders])
"""
    )
    assert done.stdout == "[200, 200, 200]\n", done.stderr


def can_mount():
    return shutil.which("unshare") and subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(not can_mount(), reason="needs a private mount")
def test_a_small_dev_shm_is_enough_and_a_full_disk_is_named(tmp_path):
    source = """
rows = Rows(width=200_000)
print(sum(len(batch) for batch in unstall.DataLoader(rows, 40, num_workers=2)))
os.environ.update(UNSTALL_PORTABLE="1", TMPDIR="/dev/shm")
import tempfile; tempfile.tempdir = None
try:
    list(unstall.DataLoader(rows, 40, num_workers=1))
except MemoryError as error:
    print(str(error).split(":")[0])
"""
    mount = 'mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", mount, "-", sys.executable, "-c", HEADER + source]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.stdout == "400\nCould not get 64,000,000 more bytes of shared memory for a batch\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 4])
def test_an_idle_loader_never_wakes(threads):
    def switches():
        tasks = [task for pid in workers for task in pathlib.Path(f"/proc/{pid}/task").iterdir()]
        return [line for task in tasks for line in (task / "status").read_text().splitlines() if "ctxt" in line]

    def sleeps():
        before = switches()
        time.sleep(1.5)
        return switches() == before

    before, loader = (
        descendants(),
        unstall.DataLoader(Apply(40, slowly()), 4, num_workers=2, threads_per_worker=threads),
    )
    values(loader)
    workers = descendants() - before
    assert len(workers) == 3
    wait_until(sleeps)


@pytest.mark.slow
def test_a_short_soak_loses_nothing_and_stays_flat():
    soak = paths.ROOT / "benchmarks" / "soak.py"
    command = [sys.executable, soak, "--epochs", "300", "--kills", "20"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        """
        class Owner:
            def __del__(self): self.batches._shutdown_workers()
        owner = Owner()
        owner.batches = iter(unstall.DataLoader(Rows(), 4, num_workers=2))
        next(owner.batches)
        """,
        """
        import atexit, multiprocessing.util, threading
        atexit.unregister(multiprocessing.util._exit_function)
        atexit.register(time.sleep, 0.3)  # so that the thread runs on after the workers have stopped
        atexit.register(multiprocessing.util._exit_function)
        loader, has_begun = unstall.DataLoader(Rows(), 4, num_workers=2), threading.Event()
        threading.Thread(target=lambda: [has_begun.set() for _ in range(99) for _ in loader], daemon=True).start()
        has_begun.wait()
        """,
    ],
    ids=["workers shut down by a finalizer", "a daemon thread that still iterates"],
)
def test_a_program_ends_without_a_traceback(source):
    done = subprocess.run([sys.executable, "-c", HEADER + textwrap.dedent(source)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
