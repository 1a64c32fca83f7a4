"""Runs one measurement in a forked process, so that its threads, its memory, a crash or a hang affect no other."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from pathlib import Path

import psutil

GRACE_SECONDS = 10  # for multiprocessing's resource tracker to remove what the ended processes left in /dev/shm


class Failed(Exception):
    """The work raised, died or took too long."""


@contextlib.contextmanager
def running(work, timeout):
    """`work()` returns a result and an object to keep. Gives the result, while that and its processes still live."""
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ours, theirs:
        log = Path(folder, "log")
        log.touch()
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(work, theirs, ours, log))
        process.start()
        try:
            deadline = time.monotonic() + timeout
            while not ours.poll(0.25):  # its workers hold the pipe too, so its death does not close that
                if not process.is_alive():
                    last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise Failed(f"ended with status {process.exitcode}. {last_words}".strip())
                if time.monotonic() > deadline:
                    raise Failed(f"no result in {timeout:g} s")
            if isinstance(result := ours.recv(), Failed):
                raise result
            yield result
        finally:
            _end(process)


def _serve(work, pipe, other_end, log):
    os.setsid()
    other_end.close()
    tempfile.tempdir = os.environ["TMPDIR"] = str(log.parent)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        result, _kept = work()
    except Exception as error:
        result = Failed("".join(traceback.format_exception_only(error)).strip())
    with contextlib.suppress(EOFError, OSError):
        pipe.send(result)
        pipe.recv()
    os.killpg(0, signal.SIGTERM)  # reached only if the benchmark itself was killed


def _end(process):
    """Ends the process group that `_serve` began, and waits until none of it can take time from the next."""
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, ending)
        deadline = time.monotonic() + GRACE_SECONDS
        while _has_members(process.pid) and time.monotonic() < deadline:
            time.sleep(0.01)
    process.kill()  # in case it had not yet begun its group
    process.join()


def _has_members(group):
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False
