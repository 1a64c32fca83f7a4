"""The workers' quicker ways to transform and collate give the bits of the usual ones."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, features
from torch.utils import data
from torchvision import transforms

import unstall
from unstall import _torch
from unstall._worker.fetching import normalising

from toys import Apply, epoch


def picture(mode, size=(37, 23)):
    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def hooked():
    normalize = transforms.Normalize([0.5], [0.5])
    normalize.register_forward_hook(lambda _module, _inputs, output: output + 1)
    return normalize


class Subclass(transforms.Normalize):
    def forward(self, tensor):
        return -super().forward(tensor)


IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.mark.parametrize(
    ("image", "normalize", "shortened"),
    [
        (picture("RGB"), transforms.Normalize(*IMAGENET), True),
        (picture("L"), transforms.Normalize([0.1307], [0.3081], inplace=True), True),
        (picture("L"), transforms.Normalize([0.1307], [0.3081]), True),
        (picture("RGB"), transforms.Normalize([0, 1, 2], [1, 3, 1e-3]), True),
        (picture("RGB"), transforms.Normalize([0.5], [0.5]), True),
        (picture("RGB"), transforms.Normalize(0.4, (0.1, 0.2, 0.3)), True),
        (picture("L"), transforms.Normalize(0.5, 0.5), True),
        (picture("L"), transforms.Normalize(torch.tensor([0.5]), 0.5), False),
        (picture("RGB", (1, 1)), transforms.Normalize(*IMAGENET), False),
        (picture("RGBA"), transforms.Normalize([0.5] * 4, [0.2] * 4), False),
        (picture("P"), transforms.Normalize([0.5], [0.2]), False),
        (picture("F"), transforms.Normalize([0.5], [0.2]), False),
        (np.array(picture("RGB")), transforms.Normalize(*IMAGENET), False),
        (picture("L"), hooked(), False),
        (picture("L"), Subclass([0.5], [0.2]), False),
    ],
)
def test_to_tensor_and_normalize_give_torchvisions_bits(monkeypatch, image, normalize, shortened):
    compose = transforms.Compose([lambda one: one, transforms.ToTensor(), normalize, lambda tensor: tensor * 3])
    assert any(shortcuts_taken(monkeypatch, compose, image)) == shortened


@pytest.mark.parametrize(("mode", "taken"), [("RGB", [()]), ("L", [()]), ("1", []), ("I", []), ("CMYK", [])])
def test_to_tensor_alone_gives_torchvisions_bits(monkeypatch, mode, taken):
    assert shortcuts_taken(monkeypatch, transforms.ToTensor(), picture(mode)) == taken


@pytest.mark.skipif(not features.check("jpg_2000"), reason="needs JPEG 2000")
@pytest.mark.parametrize("after", [[], [transforms.Normalize(*IMAGENET)]], ids=["alone", "normalised"])
def test_an_image_may_change_its_size_as_it_loads(after):
    picture("RGB", (32, 24)).save(file := io.BytesIO(), "JPEG2000")

    def load(_index):
        image = Image.open(io.BytesIO(file.getvalue()))
        image.reduce = 1
        return transforms.Compose([transforms.ToTensor(), *after])(image)

    assert epoch(unstall.DataLoader(Apply(2, load), num_workers=1)) == epoch(data.DataLoader(Apply(2, load)))


def test_what_to_tensor_gives_can_be_resized():
    image = picture("RGB")
    dataset = Apply(2, lambda _: transforms.ToTensor()(image).resize_(4, 23, 37)[:3])
    assert epoch(unstall.DataLoader(dataset, num_workers=1)) == epoch(data.DataLoader(dataset))


def shortcuts_taken(monkeypatch, transform, image):
    """Checks the result, and returns the scaling of each conversion that was shortened."""
    expected, calls, original = transform(image), [], normalising._as_tensor
    for kind in (transforms.Compose, transforms.ToTensor):
        monkeypatch.setattr(kind, "__call__", kind.__call__)
    monkeypatch.setattr(normalising, "_as_tensor", lambda *given: calls.append(given) or original(*given))
    normalising.patch_transforms()
    found = transform(image)
    assert (found.numpy().tobytes(), found.stride()) == (expected.numpy().tobytes(), expected.stride())
    return [scaling for one, scaling in calls if one is image]


@pytest.mark.parametrize(("mean", "std", "error"), [(*IMAGENET, RuntimeError), ([0.5], [0], ValueError)])
def test_their_errors_are_still_raised(mean, std, error):
    compose = transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])
    with pytest.raises(error):
        list(unstall.DataLoader(Apply(1, lambda _: compose(picture("L"))), num_workers=1))


def test_a_replaced_function_is_still_called_and_the_main_process_is_left_alone(monkeypatch):
    monkeypatch.setattr(transforms.functional, "normalize", lambda tensor, *_: tensor * 0 + 7)
    compose, call = (
        transforms.Compose([transforms.ToTensor(), transforms.Normalize([0], [1])]),
        transforms.Compose.__call__,
    )
    (batch,) = unstall.DataLoader(Apply(1, lambda _: compose(picture("L"))), num_workers=1)
    assert (batch.unique().tolist(), transforms.Compose.__call__) == ([7], call)


def test_hooks_of_every_kind_are_seen():
    module, everywhere = torch.nn.Identity(), torch.nn.modules.module
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        everywhere.register_module_forward_hook,
        everywhere.register_module_forward_pre_hook,
    ):
        with register(print):
            assert _torch.is_hooked(module)
        assert not _torch.is_hooked(module)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "samples",
    [
        [1, 2.5],
        [2.5, 1, True],
        [1, True],
        [True, 2],
        [1, np.int32(2)],
        [2**62, -(2**63)],
        [torch.ones(2), torch.arange(2)],
        [torch.tensor(1), torch.tensor(2)],
        [torch.ones(0, 2)] * 2,
        [torch.ones(2, 3).T, torch.ones(3, 2)],
        [torch.ones(1, 2, dtype=torch.bfloat16)] * 2,
        [np.ones(2, np.float32), np.ones(2)],
        [np.eye(2, dtype=np.uint8).T, np.eye(2, dtype=np.uint8)],
        [np.array([True]), np.array([False])],
        [np.array(1.5), np.array(2.5)],
        [("a", 1), ["b", 2]],
        [(torch.ones(2),) * 2, (torch.ones(2), torch.zeros(2))],
        [{"a": ["x", (1, b"y")], "b": ()}, {"a": ["z", (2, b"w")], "b": (), "extra": 1}],
    ],
    ids=str,
)
def test_fields_are_collated_as_in_torchs_workers(samples):
    ours, theirs = (make(samples * 3, len(samples), num_workers=1) for make in (unstall.DataLoader, data.DataLoader))
    assert epoch(ours) == epoch(theirs)
