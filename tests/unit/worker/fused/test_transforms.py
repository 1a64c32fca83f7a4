"""Fused transforms give torchvision's bits, layouts, types, draws and errors."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, features
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from unstall._worker.fused import conversion, geometry
from unstall._worker.fused.extensions import kernels

from photos import MEAN, STD, encoded, fusing, needs_extensions, noise, opened, photo

pytestmark = [needs_extensions, pytest.mark.filterwarnings("ignore:The transform `ToTensor")]
JPEG = encoded(photo())
CALLS = 4  # the first two are also run as written, and that result is returned


def described(result):
    if isinstance(result, Image.Image):
        return result.mode, result.size, result.info, result.tobytes()
    return type(result), result.dtype, result.shape, result.stride(), result.numpy().tobytes()


def outcomes(transform, make_input):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return [described(transform(make_input())) for _ in range(CALLS)], torch.get_rng_state().tolist()


def fused_steps(transform, make_input):
    """Checks the results, and returns the names of the steps that were fused."""
    expected = outcomes(transform, make_input)
    with fusing() as decided:
        assert outcomes(transform, make_input) == expected
        return decided("fused")


def hooked():
    normalize = v1.Normalize([0.5], [0.5])
    normalize.register_forward_hook(lambda _module, _inputs, output: output + 1)
    return normalize


class Subclass(v1.Normalize):
    def forward(self, tensor):
        return -super().forward(tensor)


@pytest.mark.parametrize(
    ("image", "normalize", "is_fused"),
    [
        (noise("RGB"), v1.Normalize(MEAN, STD), True),
        (noise("L"), v1.Normalize([0.1307], [0.3081], inplace=True), True),
        (noise("L"), v1.Normalize([0.1307], [0.3081]), True),
        (noise("RGB"), v1.Normalize([0, 1, 2], [1, 3, 1e-3]), True),
        (noise("RGB"), v1.Normalize([0.5], [0.5]), True),
        (noise("RGB"), v1.Normalize(0.4, np.array(STD)), True),
        (noise("L"), v1.Normalize(torch.tensor([0.5]), 0.5), True),
        (noise("RGB"), v2.Normalize(MEAN, STD), True),
        (noise("L"), v1.Normalize(torch.linspace(0, 1, 61).view(1, 1, 61), 0.5), False),
        (noise("RGB", (1, 1)), v1.Normalize(MEAN, STD), False),
        (noise("RGBA"), v1.Normalize([0.5] * 4, [0.2] * 4), False),
        (noise("P"), v1.Normalize([0.5], [0.2]), False),
        (noise("F"), v1.Normalize([0.5], [0.2]), False),
        (np.array(noise("RGB")), v1.Normalize(MEAN, STD), False),
        (noise("L"), hooked(), False),
        (noise("L"), Subclass([0.5], [0.2]), False),
    ],
)
def test_to_tensor_and_normalize(image, normalize, is_fused):
    compose = v1.Compose([lambda one: one, v1.ToTensor(), normalize, lambda tensor: tensor])
    assert ("ToTensor + Normalize" in fused_steps(compose, image.copy)) == is_fused


@pytest.mark.parametrize(("mode", "fused"), [("RGB", ["ToTensor"]), ("L", ["ToTensor"]), ("1", []), ("CMYK", [])])
def test_to_tensor_alone(mode, fused):
    assert fused_steps(v1.ToTensor(), noise(mode).copy) == fused


def as_planes():
    return v1.functional.pil_to_tensor(noise()).contiguous()


FLOATS = v2.ToDtype(torch.float32, scale=True)


@pytest.mark.parametrize(
    ("steps", "make_input", "fused"),
    [
        ([v2.ToImage(), FLOATS, v2.Normalize(MEAN, STD)], noise, ["ToImage + ToDtype + Normalize"]),
        ([v2.ToImage(), FLOATS, v2.ToPureTensor()], lambda: noise("L"), ["ToImage + ToDtype + ToPureTensor"]),
        ([v2.ToImage(), FLOATS, v1.Normalize(MEAN, STD)], noise, ["ToImage + ToDtype"]),
        ([v2.PILToTensor(), v2.ToDtype(torch.float32)], noise, ["PILToTensor + ToDtype"]),
        ([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)], noise, ["PILToTensor + ConvertImageDtype"]),
        ([v2.PILToTensor(), v2.RandomVerticalFlip(), FLOATS], noise, ["ToDtype"]),
        ([FLOATS, v2.Normalize(MEAN, STD, inplace=True)], as_planes, ["ToDtype + Normalize"]),
        ([FLOATS], lambda: tv_tensors.Image(as_planes()), ["ToDtype"]),
        ([FLOATS], lambda: tv_tensors.Mask(as_planes()), []),
        ([FLOATS], lambda: as_planes()[:, ::2], []),
        ([FLOATS], lambda: as_planes().short(), []),
        ([FLOATS], noise, []),
        ([v2.PILToTensor(), v2.ToDtype(torch.float16, scale=True)], noise, []),
    ],
)
def test_conversions_of_v2(steps, make_input, fused):
    assert fused_steps(v2.Compose(steps), make_input) == fused


def test_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        compose = v1.Compose([v1.RandomResizedCrop(20), v1.RandomHorizontalFlip(), v1.ToTensor()])
        assert "ToTensor" not in fused_steps(compose, lambda: opened(JPEG).convert("RGB"))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_changed_mean_is_followed_and_endless_new_ones_are_left_to_torchvision(monkeypatch):
    derived = []
    derive = conversion._derive
    monkeypatch.setattr(conversion, "_derive", lambda *given: derived.append(given[0]) or derive(*given))
    normalize = v1.Normalize([0.0], [1.0])
    compose = v1.Compose([v1.ToTensor(), normalize])
    with fusing():
        for mean in range(100):
            normalize.mean[0] = float(mean)
            assert compose(Image.new("L", (2, 2))).unique().tolist() == [-mean]
    assert len(derived) == 64


@pytest.mark.skipif(not features.check("jpg_2000"), reason="needs JPEG 2000")
def test_an_image_may_change_its_size_as_it_loads():
    def reduced():
        image = Image.open(io.BytesIO(encoded(noise("RGB", (32, 24)), "JPEG2000")))
        image.reduce = 1
        return image

    assert fused_steps(v1.ToTensor(), reduced) == ["ToTensor"]


def test_what_to_tensor_gives_can_be_resized():
    assert fused_steps(lambda image: v1.ToTensor()(image).resize_(4, 53, 61)[:3], noise) == ["ToTensor"]


@pytest.mark.parametrize(("mean", "std", "error"), [(MEAN, STD, RuntimeError), ([0.5], [0], ValueError)])
def test_errors_are_still_raised(mean, std, error):
    with fusing(), pytest.raises(error):
        v1.Compose([v1.ToTensor(), v1.Normalize(mean, std)])(noise("L"))


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (v1.functional, "normalize", lambda tensor, *_: tensor + torch.rand(1)),
        (v1.Normalize, "forward", lambda _, tensor: tensor + torch.rand(1)),
        (v1.functional, "hflip", lambda image: image.rotate(torch.rand(1).item())),
        (v1.RandomResizedCrop, "get_params", staticmethod(lambda *_: (1, 2, 30, 40))),
    ],
)
def test_a_patched_function_is_still_called(monkeypatch, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    steps = [v1.RandomResizedCrop(20), v1.RandomHorizontalFlip(1.0), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    assert "JPEG decoding" in fused_steps(v1.Compose(steps), lambda: opened(JPEG).convert("RGB"))


@pytest.mark.parametrize(("owner", "name"), [(v1.functional, "hflip"), (v1.Normalize, "forward")])
def test_a_patch_may_come_after_the_first_samples(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)
    compose = v1.Compose([v1.RandomHorizontalFlip(1.0), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    with fusing() as decided:
        for number in range(8):
            if number == 5:
                monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or original(*given))
            compose(opened(JPEG).convert("RGB"))
        assert (len(calls), decided("not-fused")) == (3, [f"{owner.__name__}.{name} has been patched"])


def test_a_conversion_that_differs_for_a_real_sample_is_stopped(monkeypatch):
    to_floats = kernels.to_floats

    def wrong_for_real_samples(source, tables, *rest):
        to_floats(source, tables[::-1] if source.shape[1] == 53 else tables, *rest)

    expected = outcomes(v1.ToTensor(), noise)
    monkeypatch.setattr(kernels, "to_floats", wrong_for_real_samples)
    with fusing(), pytest.warns(RuntimeWarning, match="fused ToTensor differed"):
        assert outcomes(v1.ToTensor(), noise) == expected


ranges = st.tuples(st.floats(0.05, 2), st.floats(0.05, 2)).map(sorted)


@settings(max_examples=5 * settings().max_examples)
@given(
    st.sampled_from([v1, v2]),
    st.tuples(st.integers(20, 200), st.integers(20, 200)),
    ranges,
    ranges,
    st.sampled_from([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.NEAREST]),
    st.floats(0, 1),
)
def test_random_crops_and_flips_draw_as_torchvision_does(library, size, scale, ratio, interpolation, probability):
    file = encoded(photo(size))
    steps = [
        library.RandomResizedCrop((14, 19), scale, ratio, interpolation),
        library.RandomHorizontalFlip(probability),
    ]
    fused = fused_steps(library.Compose(steps), lambda: opened(file).convert("RGB"))
    assert any(step.endswith(".RandomResizedCrop") for step in fused)


@pytest.mark.parametrize("interpolation", [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
@pytest.mark.parametrize("make_input", [as_planes, lambda: v1.functional.pil_to_tensor(noise())])
def test_v2_draws_for_tensors_too(make_input, interpolation):
    steps = [v2.RandomResizedCrop((150, 170), interpolation=interpolation), v2.RandomHorizontalFlip(0.9)]
    fused = fused_steps(v2.Compose([*steps, FLOATS, v2.Normalize(MEAN, STD)]), make_input)
    assert "drawing for v2.RandomResizedCrop" in fused


def test_drawing_that_differs_is_not_used(monkeypatch):
    monkeypatch.setattr(geometry, "_CROP_ATTEMPTS", 9)
    fused = fused_steps(v1.Compose([v1.RandomResizedCrop(20)]), lambda: opened(JPEG).convert("RGB"))
    assert fused == ["JPEG decoding", "crop", "bilinear resize"]
