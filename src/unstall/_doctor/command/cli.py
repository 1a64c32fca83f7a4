"""``unstall doctor``. It imports no torch, since the script may have to prepare the environment for that."""

import argparse
import atexit
import multiprocessing
import os
import sys
import tempfile
import threading
from pathlib import Path
from time import perf_counter

from unstall._doctor import text
from unstall._doctor.command import outputs
from unstall._doctor.command.spool import Spool
from unstall._doctor.command.standby import stand_by
from unstall._startup.script import INTERRUPTED, add_script_arguments, run_script

_OBSERVER = "unstall._doctor.command.observer"
# Not zero where a launcher has started this command on other machines too, or once for each rank.
_PEER_NUMBERS = ("GROUP_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_FILES = {
    "json": "write the findings as JSON",
    "html": "write one page with the findings and a timeline",
    "trace": "write a Chrome trace, for Perfetto",
}
# How long to wait for other ranks. After a failure they may never end, and their last saved records will do.
_PATIENCE_SECONDS, _PATIENCE_AFTER_FAILURE = 10.0, 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, about in _FILES.items():
        parser.add_argument(f"--{name}", type=_writable, metavar="FILE", help=about)
    about = "stop the script once a loader has given N batches"
    parser.add_argument("--steps", type=_positive, metavar="N", help=about)
    add_script_arguments(parser)
    parser.set_defaults(refuse=parser.error)


def main(options: argparse.Namespace) -> int:
    """Returns the script's exit status."""
    files = {name: path for name in _FILES if (path := getattr(options, name)) is not None}
    if len({os.path.realpath(path) for path in (options.script, *files.values())}) <= len(files):
        options.refuse("the script and each output need a file of their own")
    visit = _Visit(options.script, files, Spool.create(options.steps))
    dismiss = stand_by(visit.report_for_the_dead)
    atexit.register(dismiss)
    atexit.register(visit.report)  # before the script's own handlers, and so run after them
    status = run_script(options.script, options.arguments, setup=f"{_OBSERVER}:start")
    if status == INTERRUPTED and visit.spool.stopped:
        status = 0
    if status == 0 and _has_work_left():
        return 0
    return status if visit.report(failed=status != 0) else status or 1


class _Visit:
    def __init__(self, script: str, files: dict[str, Path], spool: Spool) -> None:
        self.spool, self._script, self._files = spool, script, files
        self._process = os.getpid()
        self._reported = False
        self._has_peers = any(os.environ.get(name, "0") != "0" for name in _PEER_NUMBERS)

    def report(self, failed: bool = False) -> bool:
        """Once, and not in a fork of the script. Returns False if a file could not be written."""
        if self._reported or os.getpid() != self._process:
            return True
        self._reported = True
        if _OBSERVER in sys.modules:
            sys.modules[_OBSERVER].finish()
        return self._publish(failed)

    def report_for_the_dead(self) -> None:
        if self.spool.exists:
            self._publish(True, "unstall doctor: the script ended abruptly. This is what was last saved of it.")

    def _publish(self, failed: bool, preface: str = "") -> bool:
        if not self.spool.claim(self._process, failed):
            return True
        ended, stopped = perf_counter(), self.spool.stopped
        try:
            cases = outputs.cases_of(self.spool.collect(_PATIENCE_AFTER_FAILURE if failed else _PATIENCE_SECONDS))
        finally:
            self.spool.remove()
        if failed and not stopped:
            for remark in filter(None, [preface, text.unrecorded(cases, ended)]):
                outputs.say(f"\n{remark}")
        files = self._files
        # Each machine of a job reports its own ranks, perhaps into a folder that they all see.
        if self._has_peers and (first := min((case.measures.setup.rank for case in cases), default=0)):
            files = {name: path.with_stem(f"{path.stem}.rank{first}") for name, path in files.items()}
        return outputs.write(cases, self._script, files)


def _has_work_left() -> bool:
    """Whether Python will wait, as it exits, for a thread or a process that may be training."""
    threads = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    return not all(one.daemon for one in threads) or not all(one.daemon for one in multiprocessing.active_children())


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number of at least 1, but got {word!r}")
    return int(word)


def _writable(word: str) -> Path:
    """Checked before the run, which may take hours. Absolute, since the script may change the working folder."""
    path = Path(word).absolute()
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif path.is_file() or path.is_dir():
            path.open("a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {word!r}: {error.strerror}") from None
    return path
