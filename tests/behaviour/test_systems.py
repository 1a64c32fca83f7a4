"""Other builds of Python, other kernels and other systems, each simulated on Linux."""

import contextlib
import ctypes
import gc
import os
import pathlib
import re
import select
import signal
import sys
import tempfile
import textwrap
import types

import psutil
import pytest
import torch

import unstall
from unstall._pool.linux import pool
from unstall._pool.monitoring import WorkerStatuses
from unstall._system import kernel, limits
from unstall._transport.arena import Arena
from unstall._transport.memory import view_of

import paths
import seccomp
from toys import Apply, descendants, kill_descendant, pid, slowly, values, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulates them on Linux")
needs_seccomp = pytest.mark.skipif(not seccomp.IS_AVAILABLE, reason="needs the numbers of this machine's system calls")
HEADER = f"""
import logging, os, sys, threading, warnings
sys.path.insert(0, {str(paths.SUPPORT)!r})
import seccomp
warnings.filterwarnings("ignore", "This DataLoader will create")
"""
# What Python has only if the headers that it was built with had it.
OPTIONAL_NAMES = r"""
    os\.(memfd_create|pidfd_open|eventfd|MFD_\w+|O_TMPFILE|SCHED_BATCH|P_PIDFD) | signal\.pidfd_send_signal
    | select\.(EPOLLEXCLUSIVE|E?POLLRDHUP) | fcntl\.F_(\w+_SEALS|SEAL_\w+|OFD_\w+) | mmap\.MADV_\w+
    | socket\.MSG_CMSG_CLOEXEC | time\.CLOCK_BOOTTIME
"""


def program(source):
    return HEADER + textwrap.dedent(source)


# Builds of Python


def test_the_source_uses_no_name_that_a_build_may_lack():
    files = pathlib.Path(unstall.__file__).parent.rglob("*.py")
    assert [file.name for file in files if re.search(OPTIONAL_NAMES, file.read_text(), re.VERBOSE)] == []


@pytest.mark.slow
def test_a_python_built_on_old_headers_gets_all_of_linuxs_features(run):
    done = run(
        program("""
        import fcntl, select, torch
        for module in (os, select, fcntl):
            for name in list(vars(module)):
                if name.startswith(("memfd_", "pidfd_", "MFD_", "EPOLLEXCLUSIVE")) or "SEAL" in name:
                    delattr(module, name)
        import unstall
        one, other = (unstall.PackedList(str(number) * 20 for number in range(9000)) for _ in range(2))
        print(os.path.sameopenfile(*(packed._column.parts[0]._file.descriptor for packed in (one, other))))
        loader = unstall.DataLoader(unstall.cache(one), 900, num_workers=2)
        print([name for batch in loader for name in batch] == list(other), threading.active_count())
        """)
    )
    assert (done.stdout, done.stderr) == ("True\nTrue 1\n", "")


def test_a_c_library_without_the_functions_is_enough(monkeypatch):
    monkeypatch.setattr(kernel, "_libc", types.SimpleNamespace(syscall=ctypes.CDLL(None, use_errno=True).syscall))
    with open(kernel.memfd_create("a label"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:a label (deleted)"
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(ProcessLookupError):
        kernel.pidfd_open(2**31 - 1)


# Kernels that refuse


@pytest.mark.slow
@needs_seccomp
@pytest.mark.parametrize(("call", "has_threads"), [("memfd_create", True), ("pidfd_open", False)])
def test_a_call_that_the_kernel_refuses_is_logged_and_done_without(run, call, has_threads):
    done = run(
        program(f"""
        seccomp.refuse("{call}")
        import unstall
        logging.basicConfig(format="%(name)s: %(message)s", level=logging.INFO)
        loader = unstall.DataLoader(unstall.PackedList(range(20_000)), 2000, num_workers=2)
        print(sum(batch.sum().item() for batch in loader), threading.active_count() > 1)
        """)
    )
    assert done.stdout == f"199990000 {has_threads}\n", done.stderr
    assert done.stderr.count(f"unstall: The kernel refuses {call} (Function not implemented)") == 1


# Children that multiprocessing cannot reap


@pytest.fixture
def sigchld_ignored():
    former = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGCHLD, former)


@pytest.mark.parametrize("reaper", ["kernel", "program"])
def test_a_killed_fork_server_is_noticed_whoever_reaps_it(request, reaper):
    if reaper == "kernel":
        request.getfixturevalue("sigchld_ignored")
    dataset = Apply(200, slowly(lambda index: (index, os.getppid())))
    with unstall.DataLoader(dataset, 4, num_workers=2, timeout=30) as loader:
        batches = iter(loader)
        fork_server = next(batches)[1][0].item()
        kill_descendant(fork_server, os.getpid())
        with contextlib.suppress(ChildProcessError):
            os.waitpid(fork_server, 0)
        with pytest.warns(UserWarning, match="New workers go on"):
            assert values(indices for indices, _ in batches) == list(range(4, 200))


@pytest.mark.usefixtures("sigchld_ignored")
def test_workers_are_replaced_and_closed_while_sigchld_is_ignored(system):
    before = descendants()
    with unstall.DataLoader(Apply(200, slowly(pid)), 4, num_workers=2, timeout=30) as loader:
        batches = iter(loader)
        os.kill(next(batches)[0].item(), signal.SIGKILL)
        with pytest.warns(UserWarning, match="has been replaced"):
            assert len(list(batches)) == 49
    assert descendants() <= before


@pytest.mark.usefixtures("sigchld_ignored")
def test_pack_tries_samples_out_while_sigchld_is_ignored():
    assert list(unstall.pack(torch.utils.data.Subset(Apply(5000), list(range(5000))))) == ["indices"]


# gVisor


class PollForDataOnly:
    """Reports nothing of a descriptor that was not registered for POLLIN, and notes each wait that ran out."""

    real = select.poll

    def __init__(self, expired):
        self.poller = self.real()
        self.expired = expired

    def register(self, descriptor, events):
        if events & select.POLLIN:
            self.poller.register(descriptor, select.POLLIN)

    def poll(self, milliseconds):
        ready = [(descriptor, select.POLLIN) for descriptor, _ in self.poller.poll(milliseconds)]
        if not ready:
            self.expired.append(milliseconds)
        return ready


@pytest.mark.parametrize("is_stuck", [False, True])
def test_closing_needs_no_poll_for_a_hang_up_alone(monkeypatch, is_stuck):
    expired = []
    monkeypatch.setattr(select, "poll", lambda: PollForDataOnly(expired))
    dataset = Apply(8, lambda index: slowly(pid, 600 if is_stuck and index else 0)(index))
    loader = unstall.DataLoader(dataset, num_workers=1, mode="torch", persistent_workers=True)
    batches = iter(loader)
    worker = next(batches).item()
    expired.clear()
    loader._iterators().state.worker_manager._supervisor.close()  # the fork server stays, as a shared one does
    assert expired == []
    assert not psutil.pid_exists(worker)
    loader.close()


@pytest.mark.slow
@needs_seccomp
def test_memory_stays_bounded_where_pages_cannot_be_given_back(run):
    done = run(
        program("""
        seccomp.refuse("madvise", third_argument=9)  # MADV_REMOVE
        import torch, unstall
        from toys import Apply
        dataset = Apply(60, lambda index: torch.full((125_000,), index))
        # Without prefetch_factor, any delay on a busy machine would deepen the buffer.
        loader = unstall.DataLoader(dataset, num_workers=2, persistent_workers=False, prefetch_factor=2)
        for _ in range(10):
            kept = list(loader)
            assert all((batch == index).all() for index, batch in enumerate(kept))
        print(os.fstat(loader._iterators().state.worker_manager._arena.store.memfd).st_blocks * 512)
        """)
    )
    assert int(done.stdout or -1) in range(1, 50_000_000), done.stderr  # of 600 MB


@pytest.fixture
def arena_without_holes(monkeypatch):
    monkeypatch.setattr(kernel, "MADV_REMOVE", -1)
    arena = Arena()
    yield arena
    arena.close()


def test_statuses_in_a_used_block_begin_empty(arena_without_holes):
    used = arena_without_holes.take(1, reusable=False)
    block = used.block
    view_of(used.address, block.size)[:] = b"\1" * block.size
    del used
    config = types.SimpleNamespace(threads=1, max_workers=2)
    config._replace = lambda status: types.SimpleNamespace(threads=1, status=status)
    statuses = WorkerStatuses(arena_without_holes, config)
    assert statuses.config.status == block
    assert statuses.of(1).activity() == ([], [])


@pytest.mark.parametrize("have_ended", [True, False])
def test_the_status_block_serves_again_only_if_all_workers_have_ended(monkeypatch, have_ended):
    monkeypatch.setattr(kernel, "MADV_REMOVE", -1)
    wait = pool._wait_for_hang_up
    monkeypatch.setattr(pool, "_wait_for_hang_up", lambda *arguments: wait(*arguments) and have_ended)
    with unstall.DataLoader(Apply(4), num_workers=1) as loader:
        list(loader)
        workers = loader._iterators().state.worker_manager
        status_block = workers._dispatcher.supervisor._pool._statuses.config.status
        loader.refresh()
        gc.collect()
        slots = [workers._arena.take(status_block.size, reusable=False) for _ in range(100)]
        assert (status_block in [slot.block for slot in slots]) == have_ended


# Windows


def is_mapped(path):
    for process in [os.getpid(), *descendants()]:
        with contextlib.suppress(OSError):
            if f" {path}\n" in pathlib.Path(f"/proc/{process}/maps").read_text():
                return True
    return False


@pytest.fixture
def windows_files(monkeypatch, tmp_path):
    """Lists the files of the portable pool, which cannot be deleted while they are mapped."""

    def unlink(path, *, dir_fd=None, real=os.unlink):
        folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        if is_mapped(os.path.join(folder, path)):
            raise PermissionError(13, "The file is in use")
        real(path, dir_fd=dir_fd)

    monkeypatch.setenv("UNSTALL_PORTABLE", "1")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "unlink", unlink)
    return lambda: list(tmp_path.glob("unstall-*/*"))


@pytest.mark.slow
def test_files_that_cannot_be_deleted_while_mapped_do_not_pile_up(windows_files, tmp_path):
    dataset = Apply(12, lambda index: torch.full((50_000,), index))
    loader = unstall.DataLoader(dataset, num_workers=1, mode="torch", persistent_workers=True)
    for _ in range(12):
        kept = list(loader)
        assert [batch[0, -1].item() for batch in kept] == list(range(12))
        last = kept[1]
        del kept
    assert len(windows_files()) <= 16
    loader.close()
    assert (last == 1).all()
    del last
    assert list(tmp_path.glob("unstall-*")) == []


def test_a_dropped_loader_leaves_no_mapped_files_behind(windows_files, tmp_path):
    assert len(list(unstall.DataLoader(Apply(12, lambda index: torch.ones(50_000)), num_workers=1))) == 12
    wait_until(lambda: gc.collect() >= 0 and not list(tmp_path.glob("unstall-*")), 5)


def test_first_slots_are_small_where_files_are_not_sparse(windows_files, monkeypatch):
    monkeypatch.setattr(limits, "has_sparse_files", lambda: False)
    dataset = Apply(40, slowly(lambda index: torch.full((100_000,), index)))
    with unstall.DataLoader(dataset, 4, num_workers=2) as loader:
        batches = iter(loader)
        assert 0 < sum(file.stat().st_size for file in windows_files()) < 16 << 20
        assert values(batch[:, -1] for batch in batches) == list(range(40))
