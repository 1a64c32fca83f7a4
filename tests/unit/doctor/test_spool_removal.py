import contextlib
import os

from unstall._doctor.command.spool import Spool


def test_a_late_save_does_not_keep_the_folder(tmp_path, monkeypatch):
    (tmp_path / "spool").mkdir()
    spool = Spool(tmp_path / "spool", max_steps=None)
    spool.save([], finished=True)
    rmdir = os.rmdir

    def save_and_rmdir(*args, **kwargs):
        with contextlib.suppress(OSError):
            spool.save([], finished=True)
        rmdir(*args, **kwargs)

    monkeypatch.setattr(os, "rmdir", save_and_rmdir)
    spool.remove()
    assert not list(tmp_path.iterdir())
