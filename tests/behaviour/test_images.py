"""Image datasets give the same batches through the fused path as through torch's loader."""

import json
import re
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, PngImagePlugin
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

import unstall
from unstall._worker.fused.extensions import kernels

import photos
from photos import MEAN, STD, encoded, needs_extensions, opened, photo, small_dataset
from toys import Apply, decisions, epoch, starts

pytestmark = needs_extensions
TAIL = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
V2_TAIL = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
RECIPES = {
    "train": v1.Compose([v1.RandomResizedCrop(56), v1.RandomHorizontalFlip(), *TAIL]),
    "evaluate": v1.Compose([v1.Resize(64), v1.CenterCrop(56), *TAIL]),
    "jitter": v1.Compose([v1.RandomResizedCrop(56), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.RandomGrayscale(), *TAIL]),
    "erase": v1.Compose([v1.Resize((56, 56)), v1.RandAugment(), *TAIL, v1.RandomErasing()]),
    "v2": v2.Compose(
        [
            v2.RandomResizedCrop(56),
            v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR),
            *V2_TAIL,
            v2.RandomErasing(),
        ]
    ),
    "blur": v1.Compose([v1.RandomResizedCrop(56), v1.GaussianBlur(3), *TAIL, v1.Lambda(torch.neg)]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return photos.write_folder(tmp_path_factory.mktemp("photos"), photos.scraped_files())


def load(make, dataset, epochs=2, **options):
    """Returns the loader, and its batches."""
    torch.manual_seed(0)
    loader = make(dataset, **{"batch_size": 4, "shuffle": True, "num_workers": 2, **options})
    return loader, [batch for _ in range(epochs) for batch in loader]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


def assert_as_torch(dataset, shared=None, **options):
    """`shared` are options for both loaders. Returns unstall's."""
    shared = shared or {}
    loader, batches = load(unstall.DataLoader, dataset, mode="torch", **shared, **options)
    assert_same(batches, load(data.DataLoader, dataset, **shared)[1])
    return loader


def assert_as_unfused(dataset, **options):
    loader, batches = load(unstall.DataLoader, dataset, **options)
    assert_same(batches, load(unstall.DataLoader, dataset, **{**options, "fuse": False, "image_cache_bytes": 0})[1])
    return loader


@pytest.mark.parametrize("recipe", RECIPES)
def test_both_modes_give_the_same_bits(folder, recipe):
    dataset = ImageFolder(folder, RECIPES[recipe])
    for loader in (assert_as_torch(dataset), assert_as_unfused(dataset)):
        assert {"JPEG decoding", "bilinear resize"} < set(decisions(loader, "fused"))
        assert [reason for reason in decisions(loader, "not-fused") if "result" in reason or "differ" in reason] == []


def test_a_stream_of_bytes_is_fused():
    files = photos.scraped_files()

    class Stream(data.IterableDataset):
        def __iter__(self):
            return (RECIPES["train"](opened(file).convert("RGB")) for file in files)

    assert "JPEG decoding" in decisions(assert_as_torch(Stream(), {"shuffle": False}), "fused")


def test_threads_are_fused(folder):
    loader = assert_as_unfused(ImageFolder(folder, RECIPES["evaluate"]), threads_per_worker=3, image_cache_bytes=1e7)
    assert "JPEG decoding" in decisions(loader, "fused")


def test_images_may_be_the_samples(folder):
    def collate(samples):
        return torch.stack([RECIPES["evaluate"](image) for image, _ in samples])

    assert_as_torch(ImageFolder(folder), {"collate_fn": collate})
    assert_as_unfused(ImageFolder(folder), collate_fn=collate)


def test_the_workers_stay_and_the_main_process_is_left_alone(folder):
    def watched():
        return (
            dict(vars(Image.Image)),
            ImageFile.ImageFile.load,
            Image.new,
            v1.Compose.__call__,
            v1.functional.to_tensor,
        )

    before = watched()
    loader, _ = load(unstall.DataLoader, ImageFolder(folder, RECIPES["jitter"]), epochs=3, image_cache_bytes=1e7)
    assert (starts(loader), watched()) == (1, before)


def test_without_fuse_a_worker_is_not_patched():
    def is_patched(_index):
        return hasattr(Image.Image.resize, "__wrapped__") or hasattr(v1.Compose.__call__, "__wrapped__")

    loader = unstall.DataLoader(Apply(1, is_patched), num_workers=1, fuse=False)
    assert next(iter(loader)).tolist() == [False]
    loader.fuse = True
    assert next(iter(loader)).tolist() == [True]


def test_a_dataset_may_import_pillow_as_it_loads(run, folder):
    program = """
        import sys, unstall

        class Lazy:
            def __len__(self):
                return 40

            def __getitem__(self, index):
                from PIL import Image
                return Image.open(sys.argv[1]).resize((9, 9)).getpixel((0, 0))

        loader = unstall.DataLoader(Lazy(), 2, num_workers=1)
        print(len(list(loader)), "PIL" in sys.modules, loader.report())
    """
    done = run(program, folder / "0" / "0.jpg")
    assert done.stdout.startswith("20 False"), done.stderr
    assert "Fused: JPEG decoding, bicubic resize" in done.stdout


def test_the_report_says_what_was_fused_and_why_the_rest_was_not(folder):
    loader, _ = load(unstall.DataLoader, ImageFolder(folder, v1.Compose([v1.Pad(2), RECIPES["train"]])))
    report = loader.report()
    for text in (repr(report), report._repr_html_()):
        assert "Fused: " in text
        assert "Not fused: Pillow decodes progressive JPEG files" in text
        assert "Not fused: ImageOps.expand has no kernel" in text
    assert {"kind": "not-fused", "reason": "Pillow decodes CMYK files", "count": 1} in report.to_dict()["decisions"]


def test_the_report_names_the_fused_step_that_takes_the_time(tmp_path):
    steps = [v1.Resize((900, 900)), v1.RandomRotation(30, InterpolationMode.BICUBIC), v1.CenterCrop(8), *TAIL]
    dataset = ImageFolder(photos.write_folder(tmp_path, [encoded(photo())] * 24), v1.Compose(steps))
    loader, _ = load(unstall.DataLoader, dataset, num_workers=1)
    ((location, _),) = loader._iterators().state.events.stats().tasks.locations.most_common(1)
    assert location.transform == "fused bicubic affine transform"


# Rows of the batch


def slowly_opened(path):
    time.sleep(0.003)  # so that batches are split
    return Image.open(path).convert("RGB")


@pytest.mark.parametrize("recipe", ["train", "v2", "blur"])
def test_split_batches_of_joined_datasets(folder, recipe):
    parts = [ImageFolder(folder, RECIPES[name], loader=slowly_opened) for name in (recipe, "evaluate")]
    assert_as_unfused(data.Subset(data.ConcatDataset(parts), range(1, 32)), batch_size=8)


@pytest.mark.filterwarnings("ignore:A bad sample")
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_files_leave_no_gap(tmp_path, on_error):
    files = [encoded(photo(seed=seed))[: 900 if seed % 5 == 0 else None] for seed in range(24)]
    dataset = ImageFolder(photos.write_folder(tmp_path, files), RECIPES["train"], loader=slowly_opened)
    loader = assert_as_unfused(dataset, on_error=on_error, max_errors=50, batch_size=8)
    assert len(loader.bad_samples) == 5


def test_a_tensor_that_the_user_keeps_is_never_a_row(folder):
    class Keeping(ImageFolder):
        def __getitem__(self, index):
            self.kept = [*getattr(self, "kept", []), super().__getitem__(index)[0]]
            return self.kept[-1], sum(float(image.sum()) for image in self.kept)

    assert_as_torch(Keeping(folder, RECIPES["train"]), {"num_workers": 1, "batch_size": 2, "persistent_workers": True})


def test_images_of_two_sizes_still_cannot_be_stacked(folder):
    with pytest.raises(RuntimeError, match="shape"):
        load(unstall.DataLoader, ImageFolder(folder, v1.Compose([v1.Resize(60), *TAIL])), batch_size=16, mode="torch")


# The image cache


def decoding_of(loader):
    return loader._iterators().state.events.stats().decoding


@pytest.mark.parametrize("fuse", [True, False])
def test_the_cache_outlasts_the_workers_and_changes_no_batch(folder, system, fuse):
    options = {"persistent_workers": False}
    loader = assert_as_torch(ImageFolder(folder, RECIPES["train"]), options, image_cache_bytes=1e7, fuse=fuse)
    decoding = decoding_of(loader)
    assert (starts(loader), decoding.files, decoding.cached_files) == (2, 28, 14)
    assert "Image cache: it gave 14 of 28 images; it does not hold" in repr(loader.report())


@pytest.mark.slow
def test_spawned_workers_share_the_cache(folder, system):
    options = {"multiprocessing_context": "spawn", "persistent_workers": False, "image_cache_bytes": 1e7}
    loader = assert_as_unfused(ImageFolder(folder, RECIPES["train"]), **options)
    assert decoding_of(loader).cached_files == 14


def test_a_small_cache_holds_what_fits(folder):
    loader = assert_as_torch(ImageFolder(folder, RECIPES["jitter"]), image_cache_bytes=200_000)
    assert 0 < decoding_of(loader).cached_files < 14
    assert "it is full" in decisions(loader, "image-cache")


def test_the_cache_follows_a_files_content_and_the_decoders_settings(tmp_path):
    path = tmp_path / "photo"

    def read(index):
        image = Image.open(path)
        if index:
            image.draft("L", (40, 30))
        return np.array(image)

    loader = unstall.DataLoader(Apply(2, read), None, num_workers=1, persistent_workers=False, image_cache_bytes=1e7)
    for seed in (0, 1, 0):
        path.write_bytes(encoded(photo(seed=seed)))
        assert_same(list(loader), [torch.from_numpy(read(index)) for index in (0, 1)])
    assert decoding_of(loader).cached_files == 2


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA", "1", "I;16"])
def test_a_cached_png_keeps_its_palette_and_its_last_chunks(mode):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"laTe", b"after the pixels", after_idat=True)
    file = encoded(photos.noise("L" if mode == "I;16" else "RGB", (301, 250)).convert(mode), "PNG", pnginfo=chunks)

    def read(_index):
        image = opened(file)
        return repr((image.tobytes(), image.mode, image.getpalette(), image.private_chunks, image.text))

    loader = unstall.DataLoader(Apply(3, read), None, num_workers=1, mode="torch", image_cache_bytes=1e7)
    assert [sample == read(0) for sample in loader] == [True] * 3
    assert decoding_of(loader).cached_files == 2


@pytest.mark.filterwarnings("ignore:A bad sample")
def test_a_truncated_file_raises_each_time():
    file = encoded(photo())[:-200]
    dataset = Apply(4, lambda index: opened(file).convert("RGB").size if index else (0, 0))
    loader = unstall.DataLoader(dataset, 4, num_workers=1, on_error="skip", max_errors=3, image_cache_bytes=1e7)
    assert (len(list(loader)), len(loader.bad_samples)) == (1, 3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fuse": "no"}, "fuse should be True or False"),
        ({"image_cache_bytes": -1}, "image_cache_bytes should be a whole number"),
        ({"image_cache_bytes": "2GB"}, "image_cache_bytes should be a whole number"),
        ({"image_cache_bytes": 1, "backend": "ray", "num_workers": 1}, "share no memory"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        unstall.DataLoader(range(4), **options)


def test_a_cache_without_workers_gets_a_warning():
    with pytest.warns(UserWarning, match="no effect with num_workers=0"):
        list(unstall.DataLoader(range(4), image_cache_bytes=1000))


@pytest.mark.slow
@pytest.mark.parametrize("module", ["torch.utils.data", "unstall"])
def test_the_doctor_advises_the_cache_and_its_size(run, tmp_path, module):
    (tmp_path / "photo.jpg").write_bytes(encoded(photo((1000, 1000)), quality=95))
    (tmp_path / "train.py").write_text(
        f"import os; from PIL import Image; from {module} import DataLoader\n"
        "class Photos:\n"
        "    def __len__(self): return 300\n"
        "    def __getitem__(self, index): return Image.open('photo.jpg').convert('RGB').getpixel((0, 0))\n"
        "os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])\n"
        "list(DataLoader(Photos(), 4, num_workers=1))\n"
    )
    run(f"import os; os.system('{sys.executable} -m unstall doctor --json report.json train.py')")
    findings = json.loads((tmp_path / "report.json").read_text())["loaders"][0]["findings"]
    assert re.findall(r"image_cache_bytes=\w+", findings[0]["advice"]) == ["image_cache_bytes=950_000_000"]


# Small images

WHOLE_BATCHES = "whole batches of small images"
SMALL_RECIPES = [
    v1.ToTensor(),
    v1.Compose([v1.RandomCrop(16, padding=4), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.2)]),
    v1.Compose([v1.RandomCrop((14, 16), (1, 2, 3, 4), padding_mode="reflect"), v1.ToTensor(), v1.RandomVerticalFlip()]),
    v1.Compose([v1.Pad((3, 1), fill=128), v1.Pad(2, padding_mode="edge"), v1.CenterCrop(15), v1.ToTensor()]),
    v1.Compose([v1.CenterCrop(16), v1.Resize(16), v1.RandomCrop((16, 12)), v1.Compose([v1.ToTensor()])]),
    v2.Compose([v2.ToImage(), v2.RandomCrop(16, (1, 2, 3, 4), fill=9), v2.RandomHorizontalFlip(0.3), V2_TAIL[1]]),
    v2.Compose([v2.CenterCrop(16), v2.RandomCrop((16, 12), 0), v2.Pad(3, padding_mode="symmetric"), *V2_TAIL[:2]]),
]


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ["CIFAR100", "FashionMNIST", "SVHN", "STL10", "USPS", "KMNIST"])
@pytest.mark.parametrize("recipe", range(len(SMALL_RECIPES)))
def test_small_images_are_made_a_batch_at_a_time(name, recipe):
    dataset = small_dataset(name, SMALL_RECIPES[recipe], length=70)
    subset = data.Subset(data.Subset(dataset, torch.arange(69, 0, -1)), list(range(0, 69, 2)))
    shared = {"batch_size": 12, "num_workers": 1}
    loaders = assert_as_torch(dataset, shared), assert_as_unfused(subset, **shared, shuffle=recipe % 2 == 0)
    for loader in loaders:
        assert (WHOLE_BATCHES in decisions(loader, "fused"), decisions(loader, "not-fused")) == (True, [])


def test_a_split_batch_of_small_images_with_repeated_indices():
    dataset = small_dataset("CIFAR100", SMALL_RECIPES[1])
    assert_as_unfused(dataset, batch_size=64, shuffle=False, sampler=[3, 5] * 100)


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (v1.Compose([v1.RandAugment(), v1.ToTensor()]), "its transform has RandAugment"),
        (v1.Compose([v1.ToTensor(), v1.RandomCrop(32, 4, fill=1)]), "its transform pads with a float"),
        (v1.Compose([v1.RandomCrop(36, pad_if_needed=True), v1.ToTensor()]), "its crop is larger than the image"),
        (v1.PILToTensor(), "its transform does not end in float32"),
    ],
)
def test_other_transforms_of_small_images_go_one_by_one(transform, reason):
    loader = assert_as_torch(small_dataset("CIFAR100", transform))
    assert f"small images are loaded one by one, since {reason}" in decisions(loader, "not-fused")


@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_the_types_in_a_batch_of_small_images_are_torchs(return_type):
    dataset = small_dataset("CIFAR100", v2.Compose(V2_TAIL))
    dataset.targets = list(map(str, dataset.targets))
    with tv_tensors.set_return_type(return_type):
        ours, theirs = (epoch(make(dataset, 20, num_workers=1)) for make in (unstall.DataLoader, data.DataLoader))
    assert ours == theirs


@pytest.mark.parametrize(("kind", "is_fused"), [(complex, True), (int, True), (tuple, False), (torch.Tensor, False)])
def test_small_images_respect_a_registered_collator(monkeypatch, kind, is_fused):
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, kind, lambda batch, **_: torch.tensor(len(batch)))
    dataset = small_dataset("CIFAR100", SMALL_RECIPES[1])
    for loader in (assert_as_torch(dataset, {"batch_size": 20}), assert_as_unfused(dataset, batch_size=10)):
        assert (WHOLE_BATCHES in decisions(loader, "fused")) == is_fused


def test_an_unusual_index_of_small_images_is_served_or_named():
    dataset = small_dataset("CIFAR100", SMALL_RECIPES[1])
    assert_as_torch(dataset, {"shuffle": False, "sampler": [*range(20), -1, 2, 3, 4, *range(8)]})
    with pytest.raises(IndexError, match="index 40"):
        load(unstall.DataLoader, dataset, shuffle=False, sampler=[1, 40])


@pytest.mark.filterwarnings("ignore:unstall's fused whole batches")
def test_small_images_that_differ_are_loaded_one_by_one(monkeypatch):
    gather = kernels.gather_floats
    monkeypatch.setattr(kernels, "gather_floats", lambda *given: gather(*given[:4], b"\1\1\1", *given[5:]))
    loader = assert_as_torch(small_dataset("CIFAR100", SMALL_RECIPES[1]), {"batch_size": 8})
    assert decisions(loader, "not-fused") == [f"{WHOLE_BATCHES} differed for a real sample, and was stopped"]
