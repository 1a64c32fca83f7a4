"""Damaged files get Pillow's result or Pillow's error, and no argument makes a kernel crash.

``scripts/sanitize`` runs these with the address and undefined-behaviour sanitizers. FUZZ_ROUNDS sets their length.
"""

import os
import random
import warnings

import pytest
from PIL import ImageFile

from unstall._worker.fused.extensions import jpeg, kernels

from photos import encoded, fusing, needs_extensions, noise, opened, photo

pytestmark = needs_extensions
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))
MARKERS = [
    b"\xff\xd9",
    b"\xff\xd8",
    b"\xff\xd0",
    b"\xff\xd3",
    b"\xff\xff",
    b"\xff\0",
    b"\xff\xc4\0\1",
    b"\xff\xda",
    b"\xff",
]
EDGES = [0, 1, 2, 3, 4, 7, 8, 9, 16, 31, 64, 255, 256, -1, -4, 65535, 65536, 65537, 2**31 - 1, -(2**31), 2**62]


def sound_files():
    image = photo((70, 50))
    files = [encoded(image, subsampling=kind, restart_marker_blocks=blocks) for kind in (0, 1, 2) for blocks in (0, 2)]
    return [*files, encoded(image.convert("L")), encoded(image, optimize=True), encoded(image, progressive=True)]


def damage(generator, file):
    data = bytearray(file)
    scan = file.index(b"\xff\xda") + 14
    frame = max(file.find(b"\xff\xc0"), 0)
    for _ in range(generator.choice([1, 1, 1, 2, 6])):
        start, stop = generator.choice([(0, scan), (frame, frame + 19), (scan - 14, scan), (scan, len(file))])
        at = generator.randrange(start, stop)
        kind = generator.randrange(6)
        if kind < 2:
            data[at : at + 1] = generator.randbytes(1)
        elif kind == 2:
            data[at : at + 1] = bytes([generator.choice([0, 1, 2, 3, 0x11, 0x12, 0x21, 0x22, 0x41])])
        elif kind == 3:
            data[at:at] = generator.choice(MARKERS)
        elif kind == 4:
            del data[at : at + generator.randrange(1, 40)]
        else:
            data[at:] = generator.choice([b"", b"\xff", b"\xff\xd9"])
    return bytes(data)


def outcome(file, shares):
    """What a dataset would see. Only opening and converting may raise."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            image = opened(file)
            if image.width * image.height > 500_000:
                return "large"
            image = image.convert("RGB")
        except Exception as error:
            return type(error), str(error).partition(" <_io")[0]
        left, right = sorted(int(share * image.width) for share in shares[:2])
        top, bottom = sorted(int(share * image.height) for share in shares[2:])
        return image.crop((left, top, right + 1, bottom + 1)).tobytes(), [str(one.message) for one in caught]


@pytest.mark.parametrize("tolerant", [False, True])
def test_a_damaged_file_gets_pillows_result_or_error(tolerant, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    generator = random.Random(tolerant)
    # libjpeg has a quicker way through long data, and Pillow feeds it 64 kB at a time.
    files = sound_files() + [encoded(noise("RGB", (200, 190)), quality=100, subsampling=kind) for kind in (0, 2)]
    cases = [(damage(generator, generator.choice(files)), [generator.random() for _ in "ltrb"]) for _ in range(ROUNDS)]
    expected = [outcome(*case) for case in cases]
    with fusing() as decided:
        wrong = [number for number, case in enumerate(cases) if outcome(*case) != expected[number]]
        assert wrong == []
        assert "Pillow decodes damaged JPEG files" in decided("not-fused")


def test_the_decoder_survives_damage_that_it_was_not_warned_of():
    generator = random.Random(0)
    files = sound_files()
    decoded = 0
    for _ in range(ROUNDS):
        file = damage(generator, generator.choice(files))
        left, top = generator.randrange(70), generator.randrange(50)
        box = (left, top, generator.randrange(left, 70) + 1, generator.randrange(top, 50) + 1)
        for bands in (1, 3):
            jpeg.is_whole(file[: generator.randrange(len(file) + 1)], (70, 50), bands)
            pixels = jpeg.decode(file, (70, 50), bands, box)
            decoded += pixels is not None and len(kernels.pack(pixels, 1)) == (box[2] - left) * (box[3] - top)
    assert decoded > ROUNDS / 20


@pytest.mark.parametrize("size", [(65500, 65500), (65535, 2), (20000, 3000)])
def test_a_header_that_claims_a_huge_image(size):
    file = bytearray(encoded(photo()))
    frame = file.index(b"\xff\xc0")
    file[frame + 5 : frame + 9] = size[1].to_bytes(2, "big") + size[0].to_bytes(2, "big")

    def corner():
        try:
            return opened(bytes(file)).convert("RGB").crop((0, 0, 900, 2)).tobytes()
        except Exception as error:
            return repr(error)

    expected = corner()
    with fusing():
        assert corner() == expected


@pytest.mark.parametrize("uses_avx2", [True, False])
def test_any_arguments_give_a_result_or_an_error(uses_avx2):
    generator = random.Random(0)

    def number(low=1, high=40):
        return generator.choice(EDGES) if generator.random() < 0.03 else generator.randint(low, high)

    def fraction():
        return generator.choice([float("nan"), float("inf"), 1e6, -1e6, 1e300, *[generator.uniform(-3, 3)] * 30])

    def pixels(width=None, height=None):
        width, height = width or number(), height or number()
        stride = 4 * generator.choice([width, width + 3, 0])
        length = stride * (height - 1) + 4 * width - generator.choice([0] * 20 + [1])
        return (
            generator.randbytes(min(max(length, 0), 1 << 19)),
            generator.choice([0] * 20 + EDGES),
            width,
            height,
            stride,
        )

    def axis():
        length = number()
        start = number(0, max(0, min(length - 1, 40)))
        return number(), length, start, start + number(1, max(1, min(length - start, 40)))

    def resample():
        x, y, resampling = axis(), axis(), number(1, 5)
        (left, right), (top, bottom) = kernels.source_span(x, resampling), kernels.source_span(y, resampling)
        return kernels.resample(pixels(right - left, bottom - top), x, y, resampling, number(0, 1))

    def unpack():
        bands, width, height = generator.choice([1, 3]), number(), number()
        data = bytes(min(max(bands * width * height, 0), 1 << 16))
        return kernels.unpack((data, number(0, 0), (bands, height, width), (1, bands * width, bands)))

    calls = [
        resample,
        resample,
        unpack,
        lambda: kernels.flip(pixels(), number(0, 1), number(0, 1)),
        lambda: kernels.pack(pixels(), number(1, 3)),
        lambda: kernels.to_grey(pixels()),
        lambda: kernels.smooth(pixels()),
        lambda: kernels.look_up(pixels(), bytes(generator.choice([768, 768, 767]))),
        lambda: kernels.blend(pixels(9, 5), pixels(9, number(5, 5)), fraction()),
        lambda: kernels.shift_hue(pixels(), number(0, 255)),
        lambda: kernels.count_levels(pixels(), number(1, 3)),
        lambda: kernels.affine(pixels(), (number(), 9), [fraction() for _ in range(6)], number(0, 3), number()),
        lambda: kernels.first_words(generator.randbytes(generator.randrange(600)), number()),
    ]
    results = 0
    kernels.set_avx2(uses_avx2)
    try:
        for _ in range(10 * ROUNDS):
            try:
                results += type(generator.choice(calls)()) is bytes
            except (ValueError, OverflowError):
                continue
    finally:
        kernels.set_avx2(True)
    assert results > ROUNDS
