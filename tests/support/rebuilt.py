"""Helpers for the tests of trainers, which rebuild loaders and launch ranks."""

import inspect
import os
import socket
import subprocess
import sys
import textwrap

import unstall

_SAMPLING = {"self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
_PARAMETERS = [name for name in inspect.signature(unstall.DataLoader.__init__).parameters if name not in _SAMPLING]
_VALUES = {
    "num_workers": "auto",
    "prefetch_factor": 3,
    "persistent_workers": False,
    "in_order": False,
    "timeout": 60,
    "device": "meta",
    "steps_per_epoch": 3,
    "mode": "torch",
    "max_buffer_bytes": 1 << 20,
    "threads_per_worker": 2,
    "on_error": "skip",
    "max_errors": 7,
    "fuse": False,
    "image_cache_bytes": 1 << 20,
    "resume": "replay",
    "snapshot_every_n_steps": 5,
    "uneven": "stop",
}
# Each is given to a loader by itself, since some exclude others. Every parameter is compared each time.
CHOICES = [{"num_workers": 1, name: value} for name, value in _VALUES.items()]


def stored(loader, name):
    return vars(loader).get(name, getattr(loader, name))


def options_of(loader):
    """With the types, by which defaults are told from choices."""
    return {name: (type(stored(loader, name)), stored(loader, name)) for name in _PARAMETERS}


def torchrun(ranks=2):
    """The arguments of Python that launch a script on this machine's loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def python(*arguments, folder, **environment):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1", **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=170, cwd=folder, env=environment)


def launch(folder, source, *arguments, launcher=(), **environment):
    """Runs a program that must succeed, and returns what it printed."""
    (folder / "program.py").write_text(textwrap.dedent(source))
    done = python(*launcher, "program.py", *arguments, folder=folder, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout
