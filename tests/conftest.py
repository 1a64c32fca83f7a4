import collections
import gc
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils.data._utils import collate

from unstall._worker.tasks.first_sample import FirstSample

import loopback

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, as would its children
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=6, suppress_health_check=list(HealthCheck)
)
settings.register_profile("slow", settings.get_profile("quick"), max_examples=40)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=500)

CASE_STEP = 5  # without --slow, a test that is marked `many_cases` runs every fifth of its cases


def pytest_addoption(parser):
    parser.addoption(
        "--slow",
        action="store_true",
        help="also run the tests of trainers, Ray, libraries and examples, the long tests, and every case of each test",
    )


def pytest_configure(config):
    default_profile = "slow" if config.getoption("--slow") else "quick"
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", default_profile))


def pytest_ignore_collect(collection_path, config):
    """Importing the trainers alone takes long. A file that is named on the command line runs all the same."""
    if collection_path.name == "integration" and not config.getoption("--slow"):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slow"):
        return
    cases_seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("many_cases"):
            if cases_seen[item.function] % CASE_STEP:
                item.add_marker("slow")
            cases_seen[item.function] += 1
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(autouse=True, scope="session")
def cheap_collections():
    gc.freeze()  # several tests collect, which takes long with all of torch to look through


@pytest.fixture(autouse=True)
def default_collation():
    """Importing DALI registers a collator, after which the loader rightly takes no shortcut with any collation."""
    for kind in [kind for kind in collate.default_collate_fn_map if "dali" in getattr(kind, "__module__", "")]:
        del collate.default_collate_fn_map[kind]


@pytest.fixture(autouse=True)
def splitting_despite_load(monkeypatch):
    """On a busy machine a first sample may be slow by chance, and batches that a test needs split would stay whole."""
    excess = FirstSample.excess

    def excess_in_bytes_only(*arguments):
        measured = excess(*arguments)
        return measured and (0.0, measured[1])

    monkeypatch.setattr(FirstSample, "excess", excess_in_bytes_only)


@pytest.fixture(params=["linux", "portable"])
def system(request, monkeypatch):
    """Runs a test on Linux's pool and transport, and on those for other systems."""
    if request.param == "portable":
        monkeypatch.setenv("UNSTALL_PORTABLE", "1")
    elif sys.platform != "linux":
        pytest.skip("needs Linux")
    return request.param


@pytest.fixture(scope="module")
def nodes():
    """A Ray cluster: a head with no CPUs, and two nodes with two each. No other test may see its processes."""
    with loopback.cluster(2, 2) as started:
        yield started


@pytest.fixture(params=["local", "ray"])
def backend(request):
    if request.param == "ray":
        request.getfixturevalue("nodes")
    return request.param


@pytest.fixture
def run(tmp_path):
    """Runs a program in a process of its own."""

    def run_program(source, *args, **environment):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(source))
        command = [sys.executable, str(path), *map(str, args)]
        environment = {**os.environ, **environment}
        return subprocess.run(command, capture_output=True, text=True, timeout=150, cwd=tmp_path, env=environment)

    return run_program
