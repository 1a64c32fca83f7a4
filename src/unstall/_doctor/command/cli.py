"""The arguments and the main function of ``unstall doctor``.

Neither this module nor any that it imports may import torch, since the script may have to prepare the environment
for that.
"""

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
from unstall._doctor.command.standby import start_standby
from unstall._startup.script import INTERRUPTED, run_script
from unstall._startup.script_arguments import add_script_arguments

_OBSERVER_MODULE = "unstall._doctor.command.observer"  # which imports torch

# One of these is not zero where a launcher has started this command on other machines too, or once for each rank.
_PEER_VARIABLES = ("GROUP_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")

_FORMAT_HELP = {
    "json": "write the findings as JSON",
    "html": "write one page with the findings and a timeline",
    "trace": "write a Chrome trace, for Perfetto",
}

# How long to wait for other ranks. After a failure they may never end, and their last saved records will do.
_TIMEOUT_SECONDS = 10.0
_TIMEOUT_AFTER_FAILURE_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to its parser."""
    for name, help_text in _FORMAT_HELP.items():
        parser.add_argument(f"--{name}", type=_writable_path, metavar="FILE", help=help_text)
    parser.add_argument(
        "--steps", type=_positive_int, metavar="N", help="stop the script once a loader has given N batches"
    )
    add_script_arguments(parser)
    parser.set_defaults(usage_error=parser.error)


def main(options: argparse.Namespace) -> int:
    """Runs the script and reports on it. Returns its exit status, or 1 if that is 0 and a file could not be written."""
    files = _output_files(options)
    spool = Spool.create(options.steps)
    reporter = _Reporter(options.script, files, spool)
    stop_standby = start_standby(reporter.report_from_standby)
    # These are registered before the script's own exit handlers, and so run after them.
    atexit.register(stop_standby)
    atexit.register(reporter.report)

    status = run_script(options.script, options.arguments, f"{_OBSERVER_MODULE}:start", options.is_module)
    if status == INTERRUPTED and spool.reached_max_steps:  # the observer sent the signal, and not the user
        status = 0
    if status == 0 and _has_work_left():
        return 0  # the exit handler reports
    wrote_all = reporter.report(failed=status != 0)
    if status == 0 and not wrote_all:
        return 1
    return status


class _Reporter:
    """Reads the spool and writes the report, once. `main` makes it, and it lasts until the process exits.

    The standby process has its own copy.
    """

    def __init__(self, script: str, files: dict[str, Path], spool: Spool) -> None:
        self._script = script
        self._files = files
        self._spool = spool
        self._pid = os.getpid()
        self._reported = False
        self._has_peers = any(os.environ.get(name, "0") != "0" for name in _PEER_VARIABLES)

    def report(self, failed: bool = False) -> bool:
        """Reports, unless it has already or this is a fork. Returns False if a file could not be written."""
        if self._reported or os.getpid() != self._pid:
            return True
        self._reported = True
        if _OBSERVER_MODULE in sys.modules:
            sys.modules[_OBSERVER_MODULE].finish()
        return self._collect_and_write(failed)

    def report_from_standby(self) -> None:
        """Reports for a script that has died, unless the report was made before that."""
        if self._spool.exists:
            preface = "unstall doctor: the script ended abruptly. This is what was last saved of it."
            self._collect_and_write(failed=True, preface=preface)

    def _collect_and_write(self, failed: bool, preface: str = "") -> bool:
        if not self._spool.claim_report(self._pid, failed):
            return True
        ended = perf_counter()
        reached_max_steps = self._spool.reached_max_steps
        timeout = _TIMEOUT_AFTER_FAILURE_SECONDS if failed else _TIMEOUT_SECONDS
        try:
            diagnoses = outputs.diagnose_all(self._spool.collect(timeout))
        finally:
            self._spool.remove()
        if failed and not reached_max_steps:
            for remark in (preface, text.unrecorded_time_note(diagnoses, failed_at=ended)):
                if remark:
                    outputs.print_to_stderr(f"\n{remark}")
        first_rank = min((diagnosis.rank for diagnosis in diagnoses), default=0)
        return outputs.write(diagnoses, self._script, self._files_for(first_rank))

    def _files_for(self, first_rank: int) -> dict[str, Path]:
        """Each machine of a job reports its own ranks, perhaps into a shared folder, so the names have to differ."""
        if not self._has_peers or first_rank == 0:
            return self._files
        return {name: path.with_stem(f"{path.stem}.rank{first_rank}") for name, path in self._files.items()}


def _output_files(options: argparse.Namespace) -> dict[str, Path]:
    """The files that were asked for, by format. It exits if one would overwrite the script or another."""
    files = {name: getattr(options, name) for name in _FORMAT_HELP if getattr(options, name) is not None}
    real_paths = [os.path.realpath(path) for path in (options.script, *files.values())]
    if len(set(real_paths)) < len(real_paths):
        options.usage_error("the script and each output need a file of their own")
    return files


def _has_work_left() -> bool:
    """Whether Python will wait, as it exits, for a thread or a process that may be training."""
    other_threads = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    if any(not thread.daemon for thread in other_threads):
        return True
    return any(not child.daemon for child in multiprocessing.active_children())


def _positive_int(argument: str) -> int:
    if not argument.isdecimal() or int(argument) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number of at least 1, but got {argument!r}")
    return int(argument)


def _writable_path(argument: str) -> Path:
    """Checks an output before the run, which may take hours."""
    path = Path(argument).absolute()  # the script may change the working folder
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif path.is_file() or path.is_dir():
            path.open("a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {argument!r}: {error.strerror}") from None
    return path
