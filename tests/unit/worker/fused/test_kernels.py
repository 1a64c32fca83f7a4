"""Each kernel gives the bits of the installed Pillow, with AVX2 and without, for any size, part, filter and mode."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.functional import adjust_hue

from unstall._worker.fused import arguments, operations, proofs
from unstall._worker.fused.extensions import jpeg, kernels
from unstall._worker.fused.jpeg_files import Decode
from unstall._worker.fused.pixels import ByteImage, from_pillow, packed, to_pillow
from unstall._worker.fused.small.draws import FRACTION, SeededDraws, StreamDraws

from photos import encoded, needs_extensions, noise, opened, photo

pytestmark = needs_extensions
many = settings(max_examples=10 * settings().max_examples)  # the cases are cheap
modes = st.sampled_from(["RGB", "L"])
lengths = st.integers(1, 40) | st.integers(1, 300)
sizes = st.tuples(lengths, lengths)
images = st.builds(noise, modes, sizes, st.integers(0, 9))


@pytest.fixture(autouse=True, params=["avx2", "portable"], scope="module")
def processor(request):
    wants_avx2 = request.param == "avx2"
    if kernels.set_avx2(wants_avx2) != wants_avx2:
        pytest.skip("needs AVX2")
    yield
    kernels.set_avx2(True)


def stored(image):
    return operations.Stored(image.mode, from_pillow(image))


def box_in(data, size):
    left, top = (data.draw(st.integers(0, length - 1)) for length in size)
    return left, top, data.draw(st.integers(left + 1, size[0])), data.draw(st.integers(top + 1, size[1]))


def assert_gives(operation, expected, data):
    """Compares a part first, since what has been made whole is not made again."""
    for box in (box_in(data, expected.size), operation.whole):
        assert to_pillow(operation.render(box), operation.mode).tobytes() == expected.crop(box).tobytes()


def test_every_proof_holds_for_this_pillow():
    assert [step for step, prove in proofs.PROOFS.items() if not prove()] == []
    assert proofs.prove_hue(adjust_hue)


@many
@given(images, sizes, st.sampled_from(proofs.RESIZE_FILTERS), st.data())
def test_resizing(image, size, resampling, data):
    box = box_in(data, image.size)
    source = operations.Crop(stored(image), box)
    if source.size[1] <= 100 * source.size[0]:
        resize = operations.Resize(source, size, resampling, proofs.pass_order()(source.size, size))
        assert_gives(resize, image.crop(box).resize(size, resampling), data)


@pytest.mark.parametrize("resampling", proofs.RESIZE_FILTERS)
@pytest.mark.parametrize(("old", "new"), [((2900, 300), (9, 8)), ((30, 2900), (20, 3)), ((3, 5), (1500, 700))])
def test_resizing_black_and_white_by_a_large_factor(old, new, resampling):
    image = noise("RGB", old).point(lambda level: 255 * (level > 127))
    resize = operations.Resize(stored(image), new, resampling, proofs.pass_order()(old, new))
    assert to_pillow(resize.render(resize.whole), "RGB").tobytes() == image.resize(new, resampling).tobytes()


@many
@given(modes, sizes, st.integers(0, 2), st.integers(5, 100), st.booleans(), st.integers(0, 3), st.data())
def test_decoding_a_region(mode, size, subsampling, quality, optimize, restarts, data):
    options = {"subsampling": subsampling, "quality": quality, "restart_marker_blocks": restarts}
    file = encoded(photo(size).convert(mode), optimize=optimize and quality < 90, **options)
    assert jpeg.is_whole(file, size, len(mode))
    assert jpeg.decode(file, size, len(mode), box_in(data, size)) is not None
    assert_gives(Decode(mode, size, file), opened(file), data)


@pytest.mark.parametrize("subsampling", [1, 2])
def test_decoding_from_and_to_every_row_and_column(subsampling):
    size = (51, 35)
    file = encoded(noise("RGB", size), subsampling=subsampling)
    expected = opened(file)
    boxes = [(left, 3, right, 20) for right in range(1, 52) for left in range(right)]
    boxes += [(18, top, 40, bottom) for bottom in range(1, 36) for top in range(bottom)]
    wrong = [box for box in boxes if kernels.pack(jpeg.decode(file, size, 3, box), 3) != expected.crop(box).tobytes()]
    assert wrong == []


@many
@given(images, st.sampled_from(list(operations.Flip.SWAPS)), st.data())
def test_flipping(image, method, data):
    assert_gives(operations.Flip(stored(image), method), image.transpose(method), data)


@many
@given(images, st.data())
def test_packing_converting_and_counting(image, data):
    other_mode = "L" if image.mode == "RGB" else "RGB"
    assert_gives(operations.Convert(stored(image), other_mode), image.convert(other_mode), data)
    box = box_in(data, image.size)
    part = image.crop(box)
    unpacked = kernels.unpack(packed(image.tobytes(), image.mode, image.size, box))
    assert kernels.pack((unpacked, 0, *part.size, 4 * part.width), len(image.mode)) == part.tobytes()
    assert operations.histogram_of(from_pillow(image).region(box), image.mode) == part.histogram()


@many
@given(images, st.randoms(use_true_random=True), st.data())
def test_looking_up(image, generator, data):
    levels = generator.choices(range(-20, 300), k=256 * len(image.mode))
    assert_gives(operations.Point(stored(image), levels), image.point(levels), data)


@many
@given(st.floats(-1, 3) | st.floats(-1000, 1000) | st.integers(0, 20).map(lambda tenths: tenths / 10), st.data())
def test_blending_every_pair_of_levels(share, data):
    first = Image.linear_gradient("L")
    second = first.transpose(Image.Transpose.TRANSPOSE)
    assert_gives(operations.Blend(stored(first), stored(second), share), Image.blend(first, second, share), data)


@many
@given(images, st.data())
def test_smoothing(image, data):
    smooth = operations.Smooth(stored(image))
    assert_gives(smooth, smooth.run_pillow(image), data)


@many
@given(sizes, st.floats(-0.5, 0.5), st.data())
def test_shifting_the_hue(size, factor, data):
    image = noise("RGB", size)
    assert_gives(operations.Hue(stored(image), factor, adjust_hue), adjust_hue(image, factor), data)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.0, 0.004, -0.3])
def test_shifting_the_hue_of_every_colour(factor):
    image = Image.frombytes("RGB", (4096, 4096), np.arange(1 << 24, dtype="<u4").tobytes(), "raw", "RGBX")
    hue = operations.Hue(stored(image), factor, adjust_hue)
    is_same = kernels.pack(hue.render(hue.whole), 3) == adjust_hue(image, factor).tobytes()
    assert is_same


factors = st.floats(-2, 2) | st.sampled_from([0, 1, -1, 0.5, 0.3])
shifts = st.floats(-60, 60) | st.integers(-20, 20)


@many
@given(images, sizes, st.tuples(*[factors, factors, shifts] * 2), st.sampled_from(proofs.AFFINE_FILTERS), st.data())
def test_affine_transforms(image, size, matrix, resampling, data):
    fill = (7, 99, 250) if image.mode == "RGB" else 99
    expected = image.transform(size, Image.Transform.AFFINE, matrix, resampling, fillcolor=fill)
    if arguments.read_matrix(matrix, size, resampling) is not None:
        colour = arguments.read_colour(fill, image.mode)
        assert_gives(operations.Affine(stored(image), size, matrix, resampling, colour), expected, data)


@many
@given(images, st.integers(0, 3))
def test_floats_in_each_layout(image, misalignment):
    bands = len(image.mode)
    tables = np.random.default_rng(0).random((bands, 256), np.float32)
    expected = tables[np.arange(bands), np.atleast_3d(image)]
    source = from_pillow(image).as_bytes(bands)
    out = np.empty(expected.size + misalignment, np.float32)[misalignment:]
    kernels.to_floats(source, tables.tobytes(), True, out.ctypes.data)
    assert out.tobytes() == expected.tobytes()
    kernels.stream_floats(source, tables.tobytes(), out.ctypes.data)
    assert out.tobytes() == expected.transpose(2, 0, 1).tobytes()
    out[:] = 0
    kernels.to_floats(source, tables.tobytes(), False, out.ctypes.data)
    assert out.tobytes() == expected.transpose(2, 0, 1).tobytes()


def test_gathering_rows_and_columns():
    pixels = np.arange(2 * 3 * 4, dtype=np.uint8).reshape(2, 3, 4)
    rows = np.array([[2, -1], [0, 0]], np.int32)
    columns = np.array([[3, 0, -1], [1, 2, 3]], np.int32)
    out = np.empty((2, 2, 3), np.float32)
    first_image = ByteImage(pixels.ctypes.data, 0, (1, 3, 4), (0, 4, 1))
    offsets = np.array([12, 0], np.int64)
    tables = np.arange(256, dtype=np.float32) / 2
    lists = (offsets.tobytes(), rows.tobytes(), columns.tobytes())
    kernels.gather_floats(first_image, *lists, bytes([100]), tables.tobytes(), out.ctypes.data)
    assert (out * 2).tolist() == [[[23, 20, 100], [100, 100, 100]], [[1, 2, 3], [1, 2, 3]]]


limit_lists = st.lists(st.sampled_from([FRACTION, 1, 2, 9, 1025]), min_size=1, max_size=64)


def draw_as_torchvision(limits):
    return [(torch.rand(1) if limit == FRACTION else torch.randint(0, limit, (1,))).item() for limit in limits]


@given(st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=70), limit_lists)
def test_draws_from_each_samples_seed(seeds, limits):
    drawn = SeededDraws(lambda: np.array(seeds, np.uint64)).take(len(seeds), limits)
    with torch.random.fork_rng(devices=[]):
        for position, seed in enumerate(seeds):
            torch.default_generator.manual_seed(seed)
            assert [column[position] for column in drawn] == draw_as_torchvision(limits)


@given(st.integers(1, 70), limit_lists)
def test_draws_from_one_stream(samples, limits):
    with torch.random.fork_rng(devices=[]):
        draws = StreamDraws()
        drawn = draws.take(samples, limits)
        end = torch.get_rng_state()
        draws.rewind()
        assert np.array(drawn).T.tolist() == [draw_as_torchvision(limits) for _ in range(samples)]
        assert torch.equal(torch.get_rng_state(), end)
