"""A private folder, in which the processes of one run leave their records for the one that reports."""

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

_FOLDER, _STEPS = "UNSTALL_DOCTOR_FOLDER", "UNSTALL_DOCTOR_STEPS"
_POLL_SECONDS = 0.05


class Record(NamedTuple):
    setup: Setup
    stats: Stats


class Spool:
    def __init__(self, folder: Path, most_steps: int | None, commands: int = 1) -> None:
        self._folder, self.most_steps, self._commands = folder, most_steps, commands

    @classmethod
    def create(cls, most_steps: int | None) -> "Spool":
        """Also puts it in the environment. Under ``torchrun``, the commands of all local ranks get the same one."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "") if "TORCHELASTIC_RUN_ID" in os.environ else ""
        shared = _folder_of_siblings() if ranks.isdecimal() and int(ranks) > 1 else None
        folder = shared or Path(tempfile.mkdtemp(prefix="unstall-doctor-")).absolute()
        os.environ.update({_FOLDER: str(folder), _STEPS: str(most_steps or "")})
        return cls(folder, most_steps, int(ranks) if shared else 1)

    @classmethod
    def inherited(cls) -> "Spool | None":
        folder, steps = os.environ.get(_FOLDER), os.environ.get(_STEPS)
        return cls(Path(folder), int(steps) if steps else None) if folder else None

    def save(self, records: list[Record], finished: bool) -> None:
        draft = self._folder / f"{os.getpid()}.draft"
        draft.write_bytes(pickle.dumps(records))
        draft.replace(draft.with_suffix(".records"))
        if finished:
            draft.with_suffix(".finished").touch()

    @property
    def exists(self) -> bool:
        return self._folder.exists()

    def note_stop(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / "stopped").touch()

    @property
    def stopped(self) -> bool:
        """Whether a process has reached ``--steps``."""
        return (self._folder / "stopped").exists()

    def claim(self, command: int, failed: bool) -> bool:
        """Whether this command is to report: the last to end, or the first to fail, since the rest are then killed."""
        try:
            (self._folder / f"{command}.ended").touch()
            if not failed and len(list(self._folder.glob("*.ended"))) < self._commands:
                return False
            (self._folder / "claimed").mkdir()
        except OSError:
            return self._commands == 1  # which may have nothing to say, but must say that
        return True

    def collect(self, patience: float) -> list[Record]:
        """Waits that many seconds at most for processes that are still running."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and any(map(_is_being_written, self._folder.glob("*.records"))):
            time.sleep(_POLL_SECONDS)
        files = sorted(self._folder.glob("*.records"))
        return [record for file in files for record in pickle.loads(file.read_bytes())]

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_being_written(file: Path) -> bool:
    return not file.with_suffix(".finished").exists() and is_alive(int(file.stem))


def _folder_of_siblings() -> Path | None:
    """Its name can be foreseen, and pickles are read from it, so it is used only if it is this user's alone."""
    if not hasattr(os, "getuid"):
        return None
    launcher, attempt = os.getppid(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    name = f"unstall-doctor-{launcher}-{psutil.Process(launcher).create_time() - psutil.boot_time():.0f}-{attempt}"
    folder = Path(tempfile.gettempdir(), name).absolute()
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return folder if is_private else None
