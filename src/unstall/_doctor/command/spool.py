"""A private folder, in which the processes of one run leave their stats for the one that reports.

It holds these files::

    PID.records    the pickled records of a process, which it writes as PID.draft and then renames
    PID.finished   that process has saved for the last time
    PID.ended      the script of that command has ended; under torchrun there is a command for each rank
    stopped        a process has reached --steps
    claimed/       one of the commands has taken on the report
"""

import contextlib
import os
import pickle
import shutil
import stat
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from unstall._doctor.recording.records import Setup
from unstall._doctor.recording.stats import Stats

_FOLDER_VARIABLE = "UNSTALL_DOCTOR_FOLDER"
_STEPS_VARIABLE = "UNSTALL_DOCTOR_STEPS"
_POLL_SECONDS = 0.05


class LoaderRecord(NamedTuple):
    """All that a process saves of one loader."""

    setup: Setup
    stats: Stats


class Spool:
    """One process's access to the folder.

    The command creates the folder, and the observers find it through the environment. Whoever reports removes it.
    """

    def __init__(self, folder: Path, max_steps: int | None, commands: int = 1) -> None:
        self._folder = folder
        self.max_steps = max_steps  # from ``--steps``
        self._commands = commands  # that share the folder

    @classmethod
    def create(cls, max_steps: int | None) -> "Spool":
        """Makes the folder, and names it in the environment. Under ``torchrun``, all local ranks get the same one."""
        commands = _torchrun_local_ranks()
        folder = _folder_shared_by_ranks() if commands > 1 else None
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="unstall-doctor-")).absolute()
            commands = 1
        os.environ[_FOLDER_VARIABLE] = str(folder)
        os.environ[_STEPS_VARIABLE] = str(max_steps or "")
        return cls(folder, max_steps, commands)

    @classmethod
    def inherited(cls) -> "Spool | None":
        """The spool that the environment names, if any."""
        folder = os.environ.get(_FOLDER_VARIABLE)
        if not folder:
            return None
        steps = os.environ.get(_STEPS_VARIABLE)
        return cls(Path(folder), int(steps) if steps else None)

    @property
    def exists(self) -> bool:
        return self._folder.exists()

    @property
    def reached_max_steps(self) -> bool:
        """Whether any process has called `note_max_steps`."""
        return (self._folder / "stopped").exists()

    def note_max_steps(self) -> None:
        """Tells the command that the script is being stopped for ``--steps``, and has not failed."""
        with contextlib.suppress(OSError):
            (self._folder / "stopped").touch()

    def save(self, records: list[LoaderRecord], finished: bool) -> None:
        """Replaces this process's records, in one step. With `finished`, `collect` does not wait for the process."""
        draft = self._folder / f"{os.getpid()}.draft"
        draft.write_bytes(pickle.dumps(records))
        draft.replace(draft.with_suffix(".records"))
        if finished:
            draft.with_suffix(".finished").touch()

    def claim_report(self, command_pid: int, failed: bool) -> bool:
        """Notes that a command's script has ended, and returns whether that command is to report.

        The last to end reports, or else the first to fail, since the rest are then killed.
        """
        try:
            (self._folder / f"{command_pid}.ended").touch()
            if not failed and len(list(self._folder.glob("*.ended"))) < self._commands:
                return False
            (self._folder / "claimed").mkdir()  # which only one can do
        except OSError:
            return self._commands == 1  # a lone command may have nothing to say, but must say that
        return True

    def collect(self, timeout: float) -> list[LoaderRecord]:
        """Reads the records of every process. It first waits up to `timeout` seconds for those that still run."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(map(_may_be_saved_again, self._folder.glob("*.records"))):
            time.sleep(_POLL_SECONDS)
        records = []
        for file in sorted(self._folder.glob("*.records")):
            records += pickle.loads(file.read_bytes())
        return records

    def remove(self) -> None:
        """Deletes the folder. It is renamed first, or a process that saves meanwhile would leave a file in it."""
        folder = self._folder
        with contextlib.suppress(OSError):
            folder = folder.rename(f"{folder}-removed")
        shutil.rmtree(folder, ignore_errors=True)


def is_alive(pid: int) -> bool:
    """Whether a process exists, and is no zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _may_be_saved_again(file: Path) -> bool:
    return not file.with_suffix(".finished").exists() and is_alive(int(file.stem))


def _torchrun_local_ranks() -> int:
    """How many ranks ``torchrun`` has started on this machine. It is 1 without ``torchrun``."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    if "TORCHELASTIC_RUN_ID" in os.environ and ranks.isdecimal():
        return int(ranks)
    return 1


def _folder_shared_by_ranks() -> Path | None:
    """Makes or finds the folder that is named after this process's launcher.

    Its name can be foreseen, and pickles are read from it. So the result is None unless it is this user's alone.
    """
    if not hasattr(os, "getuid"):
        return None
    launcher_pid = os.getppid()
    launched_at = psutil.Process(launcher_pid).create_time() - psutil.boot_time()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    folder = Path(tempfile.gettempdir(), f"unstall-doctor-{launcher_pid}-{launched_at:.0f}-{attempt}").absolute()
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return folder if is_private else None
