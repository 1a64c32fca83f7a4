"""Errors and warnings lead to the sample's file."""

import os
import threading
import time

import numpy as np
import pytest
from PIL import Image
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import unstall

from toys import Apply, slowly


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "cats").mkdir()
    for number in range(8):
        Image.effect_noise((64, 48), 60).convert("RGB").save(tmp_path / "cats" / f"photo-{number}.jpg")
    return tmp_path


def behind_wrappers(dataset):
    """Index 1 of the result is index 5 of `dataset`."""
    return data.Subset(data.ConcatDataset([data.Subset(dataset, [0, 1]), dataset]), np.array([0, 7, 3]))


def message_of(dataset, **options):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        list(unstall.DataLoader(dataset, 3, **options))
    return " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "threads_per_worker": 2}])
def test_a_damaged_file_is_named_beneath_every_wrapper(photos, options):
    os.truncate(path := photos / "cats" / "photo-5.jpg", 1200)
    message = message_of(behind_wrappers(ImageFolder(photos, ToTensor())), **options)
    assert f"dataset index 1 (index 5 of ImageFolder, file '{path}')" in message


class Files:
    def __init__(self, folder, position=int, then=np.array):
        self.folder, self.position, self.then = folder, position, then
        self.names = [f"photo-{number}.jpg" for number in range(8)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with Image.open(self.folder / "cats" / self.names[self.position(index)]) as image:
            return self.then(image)


def test_the_file_in_use_is_named_where_the_list_would_mislead(photos):
    os.truncate(photos / "cats" / "photo-5.jpg", 1200)
    dataset = Files(photos, position=lambda index: 7 - index, then=lambda image: np.array(image.convert("L")))
    assert f"dataset index 2 (file '{photos}/cats/photo-5.jpg')" in message_of(dataset)


def test_of_a_samples_two_files_the_one_that_failed_is_named_or_else_both(photos):
    class Pairs(list):
        def __getitem__(self, index):
            image, mask = self.pairs[index]
            return os.path.getsize(image) // os.path.getsize(mask)

    dataset = Pairs([0])
    dataset.pairs = [(str(photos / "cats" / "photo-0.jpg"), str(mask := photos / "mask.png"))]
    assert f"(file '{mask}')" in message_of(dataset)
    mask.touch()
    assert f"photo-0.jpg' and '{mask}')" in message_of(dataset)


def test_text_is_no_file_and_a_bad_index_is_still_named():
    dataset = Apply(2, lambda index: 1 // index)
    dataset.texts = ["amazon.com", "version 1.5"]
    assert "dataset index 0)" in message_of(dataset)
    assert "dataset index 9)" in message_of(data.Subset(range(3), [0]), sampler=[9])


def test_a_batch_that_is_loaded_at_once_names_the_indices_beneath():
    class AtOnce(Apply):
        def __getitems__(self, indices):
            raise ValueError("no")

    assert "indices [0, 1] (indices [5, 3] of AtOnce)" in message_of(data.Subset(AtOnce(8), [5, 3]))


@pytest.mark.parametrize(("workers", "seconds"), [(0, 0), (1, 0), (2, 0.002)], ids=["inline", "whole", "parts"])
def test_a_sample_of_another_size_names_its_file(photos, workers, seconds):
    Image.new("RGB", (9, 9)).save(photos / "cats" / "photo-5.jpg")
    message = message_of(behind_wrappers(Files(photos, then=slowly(np.array, seconds))), num_workers=workers)
    assert "[9, 9, 3] at dataset index 1 (index 5 of Files, file 'photo-5.jpg')" in message


@pytest.mark.parametrize(
    ("value", "words"), [(Image.new("L", (2, 2)), "Image"), (None, "None"), (np.array(["a"]), "an array of <U1")]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_field_that_cannot_be_collated_is_named(value, words, workers):
    dataset = Apply(2, lambda index: {"label": index, "views": [1.0, value]})
    with pytest.raises(TypeError, match=rf"sample\['views'\]\[1\] cannot be collated: it is .*{words}"):
        list(unstall.DataLoader(dataset, 2, num_workers=workers))


def test_a_skipped_sample_a_crash_and_a_timeout_name_the_file(photos):
    def at_five(action):
        return behind_wrappers(Files(photos, position=lambda index: action() if index == 5 else index))

    named = r"index 5 of Files, file 'photo-5.jpg'"
    with pytest.warns(UserWarning, match=named):
        list(unstall.DataLoader(at_five(lambda: 1 / 0), 3, on_error="skip"))
    assert named in message_of(at_five(lambda: os._exit(1)), num_workers=1, mode="torch")
    message = message_of(at_five(lambda: time.sleep(9)), num_workers=1, timeout=1)
    assert (named in message, "spawn" in message) == (True, False)


def test_a_lock_that_was_held_at_the_fork_suggests_spawn(system):
    def load(_index):
        with guard:
            return 0

    guard = threading.Lock()
    with guard:
        message = message_of(Apply(3, load), num_workers=1, timeout=1, multiprocessing_context="fork")
    assert 'multiprocessing_context="spawn"' in message


def test_a_workers_warning_names_its_sample_and_a_breakpoint_its_cure(run):
    done = run("""
        import warnings, torch, unstall
        class Rows:
            def __init__(self): self.paths = [f"{number}.png" for number in range(8)]
            def __len__(self): return 8
            def __getitem__(self, index):
                if index in (5, 6):
                    warnings.warn("Corrupt EXIF data")
                if index == 7:
                    breakpoint()
                return index
        dataset = torch.utils.data.Subset(Rows(), [0, 5, 6, 7])
        list(unstall.DataLoader(dataset, 2, num_workers=1, on_error="skip"))
    """)
    assert done.stderr.count("UserWarning: Corrupt EXIF data") == 1
    assert "EXIF data (while loading dataset index 1 (index 5 of Rows, file '5.png'))" in done.stderr
    assert (done.returncode, "set num_workers=0" in done.stderr) == (1, True)
