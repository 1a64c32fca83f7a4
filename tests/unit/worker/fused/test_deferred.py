"""A deferred image cannot be told from Pillow's own, and nothing is fused that has not been proved."""

import copy
import gc
import io
import pickle
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from torchvision import transforms
from torchvision.transforms import functional, v2

from unstall._worker.fused import deferred, extensions, proofs
from unstall._worker.fused.extensions import jpeg, kernels

from photos import encoded, fusing, needs_extensions, opened, photo, scraped_files

pytestmark = needs_extensions
FILES = scraped_files()
JPEG = FILES[0]


def drawn_on(image):
    ImageDraw.Draw(image).line((0, 0, 30, 20), fill=200, width=3)
    return image


def written_through_load(image):
    pixels = image.load()
    pixels[1, 1] = pixels[0, 0]
    return image


def with_palette(image):
    image = image.convert("L").copy()
    image.putpalette(list(range(255, -1, -1)) * 3, "BGR")
    return image.convert("RGB")


def loaded(image):
    image.load()
    return image


def shrunk(image):
    image.thumbnail((50, 50))
    return image


def closed_after_copying(image):
    duplicate = image.copy()
    image.close()
    return duplicate


def source_changed_afterwards(image):
    result = image.resize((70, 60))
    image.paste(0, (0, 0, 9, 9))
    return result


STEPS = [
    drawn_on,
    written_through_load,
    with_palette,
    loaded,
    shrunk,
    closed_after_copying,
    source_changed_afterwards,
    copy.deepcopy,
    ImageOps.exif_transpose,
    ImageOps.autocontrast,
    ImageOps.equalize,
    ImageOps.mirror,
    lambda image: pickle.loads(pickle.dumps(image)),
    lambda image: image.convert("L"),
    lambda image: image.convert(mode="RGB"),
    lambda image: image.convert("RGBA"),
    lambda image: image.convert("L", dither=None),
    lambda image: image.crop((2.5, 1.5, image.width - 0.5, image.height)),
    lambda image: image.crop(np.array([1, 2, 9, 11]).tolist()),
    lambda image: image.crop((-3, 0, 80, 70)),
    lambda image: image.crop((5, 5, 2, 2)),
    lambda image: ImageOps.expand(image.crop((5, 5, 5, 9)), 6),
    lambda image: image.crop(),
    lambda image: image.resize((80, 66)),
    lambda image: image.resize([np.int64(55), 90], resample=Image.Resampling.LANCZOS),
    lambda image: image.resize((64, 64), Image.Resampling.NEAREST),
    lambda image: image.resize((30, 30), reducing_gap=1.5),
    lambda image: image.resize((0, 5)),
    lambda image: image.resize((5, 5), 99),
    lambda image: image.resize(),
    lambda image: image.rotate(17, Image.Resampling.BICUBIC, expand=True, fillcolor=40),
    lambda image: image.rotate(-100),
    lambda image: image.rotate(180),
    lambda image: image.rotate(5, fillcolor="teal"),
    lambda image: image.transpose(Image.Transpose.ROTATE_90),
    lambda image: image.point(lambda level: level * 1.5),
    lambda image: image.point(lambda level: 300 - level),
    lambda image: image.point([1, 2]),
    lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    lambda image: ImageEnhance.Color(image).enhance(1.4),
    lambda image: ImageEnhance.Contrast(image).enhance(0.6),
    lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    lambda image: ImageEnhance.Sharpness(image).enhance(1.9),
    lambda image: ImageChops.difference(image, Image.new(image.mode, image.size, 77)),
    lambda image: Image.blend(image, Image.new("L", (60, 60)), 0.5),
    lambda image: functional.adjust_hue(image, 0.2),
    lambda image: v2.functional.adjust_hue(image, hue_factor=-0.4),
    lambda image: functional.adjust_hue(image, 0.7),
]


def described(image):
    facts = type(image), image.mode, image.size, image.format, dict(image.info), getattr(image, "fp", None) is None
    return facts, np.asarray(image).tobytes(), image.histogram(), bool(image.readonly), image.getpixel((0, 0))


def outcome(file, steps):
    """Describes every image on the way, the last first, so that the earlier ones are still deferred then."""
    images = [opened(file)]
    results = []
    for step in steps:
        try:
            images.append(step(images[-1]))
        except Exception as error:
            results.append((len(images), repr(error)))
    for image in reversed(images):
        try:
            results.append(described(image))
        except Exception as error:
            results.append(repr(error))
    return results


@pytest.mark.filterwarnings("ignore:Palette images")
@settings(max_examples=20 * settings().max_examples)
@given(st.sampled_from(FILES[:7]) | st.sampled_from(FILES), st.lists(st.sampled_from(STEPS), max_size=6))
def test_any_sequence_of_steps_gives_pillows_images_and_errors(file, steps):
    expected = outcome(file, steps)
    with fusing():
        assert outcome(file, steps) == expected


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("file", FILES, ids=range(len(FILES)))
def test_each_step_by_itself(file):
    expected = [outcome(file, [step]) for step in STEPS]
    with fusing():
        assert [outcome(file, [step]) for step in STEPS] == expected


def test_a_large_file():
    file = encoded(photo((1100, 1000)))
    cases = [[loaded], [ImageOps.mirror], [ImageOps.autocontrast], [lambda image: image.resize((900, 1300))]]
    expected = [outcome(file, steps) for steps in cases]
    with fusing():
        assert [outcome(file, steps) == one for steps, one in zip(cases, expected, strict=True)] == [True] * 4


@pytest.fixture
def decoded_boxes(monkeypatch):
    """The parts that are decoded of files as large as `JPEG`."""
    boxes = []
    decode = jpeg.decode

    def record(data, size, bands, box):
        if size == (160, 120):
            boxes.append(box)
        return decode(data, size, bands, box)

    monkeypatch.setattr(jpeg, "decode", record)
    return boxes


def test_only_the_part_that_is_needed_is_decoded(decoded_boxes):
    with fusing():
        image = loaded(opened(JPEG)).convert("RGB").resize((80, 60), Image.Resampling.BILINEAR).crop((20, 10, 40, 30))
        assert decoded_boxes == []
        np.asarray(image)
        image.getpixel((0, 0))
    assert decoded_boxes == [(39, 19, 81, 61)]


def test_files_are_decoded_whole_once_several_crops_have_been_taken_of_one(decoded_boxes):
    with fusing():
        for _ in range(3):
            image = opened(JPEG).convert("RGB")
            for left in (0, 30, 60):
                image.crop((left, 0, left + 9, 9)).tobytes()
    assert decoded_boxes == [(0, 0, 9, 9), *[(0, 0, 160, 120)] * 3]


def test_a_file_may_be_closed_and_rewritten_once_it_has_been_converted(tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(JPEG)
    with fusing():
        with Image.open(path) as image:
            file = image.fp
            converted = image.convert("L")
            assert file.closed
        path.write_bytes(b"")
        assert (converted.tobytes(), image.tobytes()) == (opened(JPEG).convert("L").tobytes(), opened(JPEG).tobytes())


def test_a_file_that_was_closed_too_soon_raises_as_it_would():
    file = io.BytesIO(JPEG)
    with fusing():
        image = Image.open(file)
        file.close()
        with pytest.raises(ValueError, match="closed file"):
            image.convert("RGB")


def test_a_draft_and_the_limit_on_pixels_hold(monkeypatch):
    def drafted():
        image = opened(JPEG)
        image.draft("L", (40, 30))
        return described(image.resize((60, 60)))

    expected = drafted()
    with fusing():
        assert drafted() == expected
        image = opened(JPEG).convert("RGB")
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        with pytest.raises(Image.DecompressionBombError):
            image.crop((0, 0, 50, 50))


def test_an_image_that_is_kept_lets_go_of_its_file():
    with fusing():
        kept = opened(JPEG).resize((9, 9))
        operation = weakref.ref(deferred.operation_of(kept))
        for _ in range(300):
            Image.new("L", (60, 60))
        gc.collect()
        assert operation() is None
        assert kept.tobytes() == opened(JPEG).resize((9, 9)).tobytes()


def test_small_results_do_not_keep_many_large_sources():
    source = Image.new("RGB", (2000, 1000))
    with fusing():
        results = [source.resize((9, 9)) for _ in range(20)]
        assert 0 < sum(deferred.operation_of(result) is not None for result in results) <= 5


@pytest.mark.parametrize(
    "step",
    [
        lambda: opened(FILES[6]).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        lambda: opened(FILES[6]).rotate(5, Image.Resampling.BILINEAR),
        lambda: opened(FILES[8]).transform((20, 20), Image.Transform.AFFINE, (1, 1, 0, 0, 1, 0), 2),
    ],
    ids=["grey flip", "grey rotation", "small patch"],
)
def test_what_pillow_does_more_cheaply_is_left_to_it(step):
    with fusing() as decided:
        step()
        assert decided("fused") == []


def test_a_very_long_chain_of_steps():
    def enhanced():
        image = opened(JPEG).resize((50, 50))
        for _ in range(600):
            image = ImageEnhance.Color(ImageOps.mirror(image)).enhance(1.01)
        return image.tobytes()

    expected = enhanced()
    with fusing():
        assert enhanced() == expected


def test_threads_may_share_a_deferred_image():
    expected = ImageStat.Stat(opened(JPEG).crop((9, 9, 99, 99))).sum, opened(JPEG).getpixel((5, 5))
    results = []

    def read(images):
        results.extend((ImageStat.Stat(image.crop((9, 9, 99, 99))).sum, image.getpixel((5, 5))) for image in images)

    with fusing():
        images = [opened(JPEG).convert("RGB") for _ in range(100)]
        threads = [threading.Thread(target=read, args=(images,)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == [expected] * 400


def resized():
    return opened(JPEG).resize((50, 40), Image.Resampling.BILINEAR).transpose(Image.Transpose.FLIP_LEFT_RIGHT).tobytes()


def break_resampling(monkeypatch):
    resample = kernels.resample
    monkeypatch.setattr(kernels, "resample", lambda *given: bytes(byte ^ 1 for byte in resample(*given)))


def test_a_kernel_that_fails_its_proof_is_not_used(monkeypatch):
    expected = resized()
    proofs.pass_order()
    break_resampling(monkeypatch)
    with fusing() as decided:
        assert [resized() for _ in range(5)] == [expected] * 5
        assert decided("not-fused")[0].startswith("bilinear resize does not give the results of Pillow")


def test_a_real_sample_that_differs_gets_pillows_result_and_stops_that_step(monkeypatch):
    expected = resized()
    with fusing() as decided:
        for _ in range(3):
            resized()
        break_resampling(monkeypatch)
        with pytest.warns(RuntimeWarning, match="fused bilinear resize differed") as caught:
            are_right = [resized() == expected for _ in range(300)]
        assert len(caught) == 1
        assert are_right == sorted(are_right)
        assert are_right.count(True) > 45
        assert "bilinear resize differed for a real sample, and was stopped" in decided("not-fused")


def test_proofs_leave_the_global_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    with fusing():
        assert all(prove() for prove in proofs.PROOFS.values())
    assert states() == before


def test_a_patched_pillow_runs_as_written(monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", lambda image, *_: Image.new("RGB", (1, 1), 5))
    with fusing() as decided:
        assert resized() == b"\5\0\0"
        assert (decided("fused"), decided("not-fused")) == ([], ["Image.resize has been patched"])


@pytest.mark.parametrize(
    ("missing", "fused", "words"),
    [("HAS_DECODER", 3, "apt install libjpeg-dev"), ("HAS_KERNELS", 1, "a C compiler")],
)
def test_without_an_extension_the_rest_is_fused_and_the_cure_is_named(monkeypatch, missing, fused, words):
    steps = [transforms.Resize(60), transforms.CenterCrop(50), transforms.ToTensor(), transforms.Normalize(0.4, 0.2)]
    expected = transforms.Compose(steps)(opened(JPEG))
    monkeypatch.setattr(extensions, missing, False)
    with fusing() as decided:
        assert all(torch.equal(transforms.Compose(steps)(opened(JPEG)), expected) for _ in range(4))
        assert len(decided("fused")) == fused
        assert words in decided("not-fused")[0]
