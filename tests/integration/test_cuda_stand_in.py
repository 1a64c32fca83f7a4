"""The CUDA build of torch on ``cuda_stand_in``: ``test_gpu.py``, and what needs a process of its own."""

import os
import pathlib
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import cuda_stand_in

GPU_TESTS = pathlib.Path(__file__).with_name("test_gpu.py")


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The environment variables that put a process on the stand-in."""
    if reason := cuda_stand_in.why_unavailable():
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI must not skip the CUDA code, but {reason}")
        pytest.skip(reason)
    return cuda_stand_in.build(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def printed(run, stand_in):
    """Runs a program on the stand-in. It must end well and in silence, but for the lines that it prints."""

    def run_on_stand_in(source, **environment):
        done = run(source, PYTHONWARNINGS="ignore:This DataLoader will create", **(stand_in | environment))
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run_on_stand_in


@pytest.mark.timeout(600)
def test_every_gpu_test_passes(stand_in, tmp_path):
    report = tmp_path / "report.xml"
    options = ["-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}", f"--junitxml={report}"]
    command = [sys.executable, "-m", "pytest", *options, GPU_TESTS]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **stand_in})
    assert done.returncode == 0, done.stdout + done.stderr
    assert ElementTree.parse(report).find("testsuite").get("skipped") == "0", done.stdout


@pytest.mark.parametrize(
    ("method", "at_import"),
    [
        ("spawn", "torch.cuda.is_available()"),
        ("forkserver", "torch.cuda.is_available()"),
        ("spawn", "ctypes.CDLL('libcuda.so.1').cuInit(0)"),
    ],
)
def test_workers_use_the_gpu_though_importing_the_script_starts_the_driver(printed, method, at_import):
    source = f"""
        import ctypes, torch, unstall

        {at_import}

        class Rows:
            def __len__(self):
                return 2
            def __getitem__(self, index):
                return torch.tensor(index).cuda().item()

        if __name__ == "__main__":
            for make in (torch.utils.data.DataLoader, unstall.DataLoader):
                print(list(make(Rows(), None, num_workers=1, multiprocessing_context="{method}")))
    """
    assert printed(source) == ["[0, 1]"] * 2


def test_a_fork_server_may_fork_until_the_driver_has_started(printed):
    source = """
        import torch, unstall
        from unstall._pool.linux.fork_safety import is_safe_to_fork

        unstall.DataLoader([0], device="cuda")
        list(unstall.prefetch([torch.ones(1)]))
        print(torch.cuda.device_count(), is_safe_to_fork())
        print(torch.cuda.is_available(), torch.cuda.is_initialized(), is_safe_to_fork())
    """
    assert printed(source) == ["2 True", "True False False"]


@pytest.mark.parametrize("library", ["torch.utils.data", "unstall"])
def test_pinning_starts_cuda_only_after_the_workers_are_forked(printed, library):
    source = f"""
        import torch
        from {library} import DataLoader

        class Rows:
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return torch.tensor(7).cuda().cpu()

        print([(row.item(), row.is_pinned()) for row in DataLoader(Rows(), None, num_workers=1, pin_memory=True)])
    """
    assert printed(source, PYTORCH_NVML_BASED_CUDA_CHECK="1") == ["[(7, True)]"]


def test_a_rank_makes_no_context_on_the_first_gpu(printed):
    source = """
        import time, torch, unstall

        rows = [torch.zeros(1 << 21) for _ in range(6)]

        def train(batches):
            for _ in batches:
                time.sleep(0.02)

        train(unstall.DataLoader(rows, None, num_workers=1, device="cuda:1"))
        torch.cuda.set_device(1)
        train(unstall.DataLoader(rows, None, num_workers=1, pin_memory=True))
        train(unstall.DataLoader(range(4), None, threads_per_worker=2, collate_fn=torch.tensor, device="cuda"))
        train(unstall.prefetch(row.pin_memory() for row in rows))
        print([torch._C._cuda_hasPrimaryContext(gpu) for gpu in (0, 1)])
    """
    assert printed(source) == ["[False, True]"]


def test_copying_batches_starts_no_openmp_threads_and_leaves_the_users_number(printed):
    source = """
        import os, threading, time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, torch, unstall

        TEAM = 16
        torch.set_num_threads(TEAM)
        rows = [torch.from_numpy(np.zeros(1 << 21, np.float32))] * 6

        def native_threads():
            return len(os.listdir("/proc/self/task")) - threading.active_count()

        def starts_a_team(loader):
            batches = iter(loader)  # a fork ends the threads of NumPy's BLAS, so count after it
            before = native_threads()
            counts = []
            for _ in batches:
                time.sleep(0.05)
                counts.append(native_threads())
            return max(counts) - before >= TEAM // 2

        def steps_first(rows):
            yield None
            time.sleep(0.2)
            yield from rows

        print(starts_a_team(unstall.DataLoader(rows, None, num_workers=1, pin_memory=True)))
        print(starts_a_team(unstall.DataLoader(rows, None, num_workers=1, device="cuda")))
        print(starts_a_team(unstall.prefetch(steps_first(rows))))
        print(torch.get_num_threads(), ThreadPoolExecutor().submit(torch.get_num_threads).result())
        print(starts_a_team(row.clone() for row in rows))
        print(starts_a_team(torch.utils.data.DataLoader(rows, None, num_workers=1, pin_memory=True)))
    """
    assert printed(source) == ["False", "False", "False", "16 16", "True", "False"]


def test_a_fork_that_holds_a_batch_may_exit_in_the_ordinary_way(printed):
    source = """
        import os, sys, torch, unstall

        (batch,) = loader = unstall.DataLoader([torch.ones(4)], device="cuda")
        if os.fork() == 0:
            sys.exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert printed(source) == ["0"]


def test_a_dropped_loader_gives_back_the_gpu_memory_that_it_shared(printed):
    """torch warns at exit of GPU memory that it has shared and not got back."""
    source = """
        import torch, unstall

        class Rows:
            def __init__(self):
                self.table = torch.arange(4).cuda()
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return self.table[index]

        if __name__ == "__main__":
            loader = unstall.DataLoader(Rows(), None, num_workers=2, multiprocessing_context="spawn")
            for _ in range(2):
                print([(row.item(), row.is_cuda) for row in loader])
            del loader
    """
    assert printed(source) == [str([(index, True) for index in range(4)])] * 2
