import subprocess
import sys

import pytest
from PIL import Image

from unstall._cli import main
from unstall._demo import pictures, show


def test_the_demo_runs_without_torchvision():
    program = "import runpy, sys; sys.modules['torchvision'] = None; runpy.run_module('unstall', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", program, "demo"], capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(words in done.stdout for words in ("steps/s", "waiting for data", "The weights match"))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "[red]my\x1b[2J pictures"
    kinds = {"cats/a.JPG": "CMYK", "cats/deep/b.png": "RGBA", "dögs/c.gif": "P", "d.tiff": "I;16", ".hidden/e.png": "L"}
    for name, mode in kinds.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (50, 20)).save(folder / name)
    (folder / "cats/empty.jpg").touch()
    (folder / "cats/notes.txt").write_text("not a picture")
    (folder / "cats/loop").symlink_to(folder)
    return folder


def test_a_folder_of_all_sorts_is_read(folder):
    selection = pictures.select(folder)
    assert (len(selection.pictures), selection.classes) == (4, 3)
    assert selection.unreadable == [str(folder / "cats/empty.jpg")]
    assert {selection.pictures[index][0].shape for index in range(4)} == {(3, 32, 32)}


def test_the_users_images_are_used_and_their_names_stay_text(folder, capsys, monkeypatch):
    monkeypatch.setattr(show, "_MAX_EPOCHS", 2)
    monkeypatch.setattr(show.torch, "set_num_threads", int)
    monkeypatch.setenv("COLUMNS", "500")
    assert main(["demo", str(folder)]) == 0
    printed = capsys.readouterr().out
    assert "4 of the 5 images" in printed
    assert "[red]my\\x1b[2J pictures" in printed
    assert "empty.jpg" in printed


@pytest.mark.parametrize(("name", "words"), [("missing", "not a folder"), (".", "no readable images")])
def test_a_useless_folder_gets_a_plain_message(tmp_path, capsys, name, words):
    with pytest.raises(SystemExit) as caught:
        main(["demo", str(tmp_path / name)])
    assert caught.value.code == 2
    assert words in capsys.readouterr().err
