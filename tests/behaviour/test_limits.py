"""Resource limits: small jobs run under them, and a limit that stops the loader is named."""

import errno
import os
import re
import sys
import textwrap
import threading

import pytest

import unstall
from unstall._pool.linux import fork_server
from unstall._system import cgroups

import paths
import seccomp
from toys import Apply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's limits")
HEADER = f"""
import os, resource, signal, sys, warnings
sys.path.insert(0, {str(paths.SUPPORT)!r})
import psutil, seccomp, torch, unstall
from toys import Apply, slowly
warnings.simplefilter("ignore")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
torch.set_num_threads(1)

def limit(name, value):
    resource.setrlimit(getattr(resource, name), (value, value))

def spare_address_space(size):
    limit("RLIMIT_AS", psutil.Process().memory_info().vms + size)

def attempt(dataset, **options):
    try:
        with unstall.DataLoader(dataset, **{{"num_workers": 2, "timeout": 60, **options}}) as loader:
            list(loader)
        print("ran", flush=True)
    except Exception as error:
        print(type(error).__name__, repr(str(error)), flush=True)
"""
FILE_SIZE = "limited to 8,388,608 bytes (RLIMIT_FSIZE): raise it with `ulimit -f`"
ADDRESS_SPACE = r"limited to [\d,]+ bytes \(RLIMIT_AS\): raise it with `ulimit -v`"
ORDINARY = {"file size": 'limit("RLIMIT_FSIZE", 100 << 20)', "address space": "spare_address_space(512 << 20)"}


@pytest.fixture
def output(run):
    """The lines that a program prints."""

    def run_program(source):
        done = run(HEADER + textwrap.dedent(source))
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run_program


@pytest.mark.slow
@pytest.mark.parametrize("limit", ORDINARY)
def test_a_small_job_runs_for_many_epochs(system, output, limit):
    lines = output(f"""
        {ORDINARY[limit]}

        def load(index):  # batches of 1 to 4 MB
            return torch.full((62_500 + index // 4 * 12_500,), float(index))

        for seconds, options in [
            (0, {{}}),
            (0.002, {{"shuffle": True, "batch_size": 1}}),
            (0.002, {{"persistent_workers": False}}),
            (0.002, {{"threads_per_worker": 4}}),
            (0, {{"mode": "torch", "num_workers": 6, "persistent_workers": True}}),
        ]:
            options = {{"num_workers": 3, "batch_size": 4, **options}}
            with unstall.DataLoader(Apply(64, slowly(load, seconds)), **options) as loader:
                print({{sum(batch[:, -1].sum().item() for batch in list(loader)) for _ in range(8)}})
    """)
    assert lines == ["{2016.0}"] * 5


@pytest.mark.slow
def test_workers_let_go_of_outgrown_slots_when_address_space_is_short(output):
    lines = output("""
        spare_address_space(512 << 20)
        dataset = Apply(240, lambda index: torch.ones(int(1e6 * 1.012**index), dtype=torch.uint8))
        for options in [{}, {"max_buffer_bytes": 1 << 40}]:
            print(sum(batch[0, -1].item() for batch in unstall.DataLoader(dataset, num_workers=2, **options)))
    """)
    assert lines == ["240", "240"]


@pytest.mark.slow
def test_the_portable_pools_threads_fit_in_little_address_space(output):
    lines = output("""
        os.environ["UNSTALL_PORTABLE"] = "1"
        spare_address_space(512 << 20)
        loader = unstall.DataLoader(Apply(80), num_workers=8)
        print(len(list(loader)), len(bytearray(200 << 20)) >> 20)
    """)
    assert lines == ["80 200"]


@pytest.mark.slow
def test_the_batches_in_flight_may_exceed_the_file_size_and_leave_nothing_behind(output):
    lines = output("""
        import pathlib
        def segments():
            rows = [line.split() for line in pathlib.Path("/proc/sysvipc/shm").read_text().splitlines()]
            return sum(row[4] == str(os.getpid()) for row in rows)
        limit("RLIMIT_FSIZE", 8 << 20)
        with unstall.DataLoader(Apply(60, lambda index: torch.full((500_000,), index)), num_workers=2) as loader:
            print([batch.float().mean().item() for batch in list(loader)] == list(range(60)), segments() > 0)
        print(segments())
    """)
    assert lines == ["True True", "0"]


@pytest.mark.slow
def test_lists_and_caches_beyond_the_file_size_still_work_and_say_so(output):
    lines = output("""
        import logging
        logging.basicConfig(stream=sys.stdout)
        limit("RLIMIT_FSIZE", 8 << 20)
        packed = unstall.PackedList(f"{number:1000}" for number in range(12_000))
        loader = unstall.DataLoader(packed, 100, num_workers=2)
        print([int(text) for batch in loader for text in batch] == [*range(12_000)])
        cached = unstall.cache(Apply(12, lambda index: torch.full((125_000,), index)))
        print([cached[index % 12][-1].item() for index in range(24)] == [*range(12)] * 2)
    """)
    assert lines[1::2] == ["True", "True"]
    assert [FILE_SIZE in line for line in lines[::2]] == [True, True]


@pytest.mark.slow
def test_the_file_size_is_named(system, output):
    lines = output("""
        import numpy as np
        limit("RLIMIT_FSIZE", 8 << 20)
        if __name__ == "__main__":
            attempt(Apply(9, lambda index: torch.ones(3_000_000)))
            for dataset in [np.ones(2_000_000), ["x" * 9_000_000]]:
                attempt(dataset, multiprocessing_context="spawn", worker_init_fn=int)
    """)
    assert [FILE_SIZE in line for line in lines] == [True] * 3, lines
    assert "pickled" not in "".join(lines)


@pytest.mark.slow
@pytest.mark.skipif(not seccomp.IS_AVAILABLE, reason="needs the numbers of this machine's system calls")
def test_without_segments_a_file_serves_many_epochs_and_then_its_limit_is_named(output):
    lines = output("""
        seccomp.refuse("shmget")
        limit("RLIMIT_FSIZE", 8 << 20)
        loader = unstall.DataLoader(Apply(2), num_workers=1, persistent_workers=False)
        print(sum(len(list(loader)) for _ in range(20)))
        attempt(Apply(40, lambda index: torch.ones(1_000_000)))
    """)
    assert lines[0] == "40"
    assert lines[1].startswith("MemoryError")
    assert FILE_SIZE in lines[1]


@pytest.mark.slow
def test_the_address_space_is_named(system, output):
    lines = output("""
        spare_address_space(300 << 20)
        attempt(Apply(4, lambda index: torch.empty(1 << 30)), on_error="skip")
        attempt(Apply(4, lambda index: bytes(1 << 30)), num_workers=0, timeout=0)
        attempt(Apply(400, slowly()), threads_per_worker=200)
        attempt(Apply(4, lambda index: os.abort()))  # as native code does
        attempt(Apply(40, lambda index: torch.ones(10_000_000)))  # more than the main process can keep
    """)
    assert [bool(re.search(ADDRESS_SPACE, line)) for line in lines] == [True] * 5, lines


@pytest.mark.slow
def test_a_spawned_process_without_room_for_its_imports_is_not_blamed_on_the_guard(system, output):
    lines = output("""
        if __name__ != "__main__":
            bytes(1 << 34)
        spare_address_space(512 << 20)
        attempt(Apply(4), multiprocessing_context="spawn", num_workers=1)
    """)
    assert re.search(ADDRESS_SPACE, lines[0])
    assert "__main__" not in lines[0]


@pytest.mark.slow
def test_every_shortage_of_descriptors_is_named(system, output):
    lines = output("""
        attempt(Apply(4))  # for the imports
        for spare in range(0, 36):
            if os.fork() == 0:
                limit("RLIMIT_NOFILE", psutil.Process().num_fds() + spare)
                attempt(Apply(4, lambda index: "x" * 40_000))
                os._exit(0)
            os.wait()
    """)
    failures = [line for line in lines if line != "ran"]
    assert len(lines) == 37
    assert lines[-1] == "ran"
    assert len(failures) > 8
    assert [line for line in failures if not re.search(r"limited to \d+ \(RLIMIT_NOFILE\).*ulimit -n", line)] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="becomes a user who has no other processes")
def test_every_shortage_of_processes_and_threads_is_named(system, output):
    lines = output("""
        attempt(Apply(4), threads_per_worker=2)  # for the imports
        for most in [*range(1, 11), 30]:
            if os.fork() == 0:
                os.setuid(2_000_000 + os.getpid())
                limit("RLIMIT_NPROC", most)
                attempt(Apply(4), threads_per_worker=2)
                os._exit(0)
            os.wait()
    """)
    assert len(lines) == 12
    assert lines[-1] == "ran"
    assert "ran" not in lines[1:8]
    for most, line in enumerate(lines[1:-1], 1):
        assert line == "ran" or f"limited to {most} (RLIMIT_NPROC): raise it with `ulimit -u`" in line


@pytest.mark.parametrize("refused", ["the main process's fork", "the fork server's fork", "a worker's thread"])
def test_a_cgroups_limit_on_processes_is_named(monkeypatch, tmp_path, refused):
    def no_fork(*_):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    def no_thread(_):
        raise RuntimeError("can't start new thread")

    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "pids.max").write_text("300\n")
    (tmp_path / "pids.current").write_text("300\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    if refused == "the main process's fork":
        monkeypatch.setattr(os, "fork", no_fork)
    elif refused == "the fork server's fork":
        monkeypatch.setattr(fork_server, "start_process", no_fork)
    else:
        monkeypatch.setattr(threading.Thread, "start", no_thread)
    with pytest.raises((OSError, RuntimeError), match=r"limited to 300 \(.*pids\.max\)") as caught:
        list(unstall.DataLoader(Apply(8), num_workers=2, threads_per_worker=2, timeout=60))
    assert "RLIMIT_NPROC" not in str(caught.value)
