"""``on_error``, ``max_errors`` and ``bad_samples``."""

import io
import itertools

import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

import unstall
from unstall._errors import UsageError

from toys import Apply, draws, epoch, slowly, values

pytestmark = pytest.mark.filterwarnings("ignore:A bad sample was")
WAYS = {
    "inline": (0, {}),
    "inline threads": (0, {"threads_per_worker": 3}),
    "whole": (0, {"num_workers": 1}),
    "parts": (0.002, {"num_workers": 3}),
    "threads": (0.001, {"num_workers": 2, "threads_per_worker": 2}),
    "torch": (0, {"num_workers": 2, "mode": "torch"}),
}


def failing(bad, sample=int, error=OSError):
    def load(index):
        if index in bad:
            raise error(f"cannot read {index}")
        return sample(index)

    return load


class AtOnce(Apply):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def build(way, bad, policy, size=40, batch_size=8, kind=Apply, max_errors=100, **more):
    seconds, options = WAYS[way]
    dataset = kind(size, slowly(failing(bad), seconds))
    return unstall.DataLoader(dataset, batch_size, on_error=policy, max_errors=max_errors, **options, **more)


@pytest.mark.parametrize("kind", [Apply, AtOnce])
@pytest.mark.parametrize("way", WAYS)
def test_skip_leaves_bad_samples_out_and_lists_them_for_each_epoch(way, kind):
    loader = build(way, {0, 13, 14}, "skip", kind=kind)
    for _ in range(2):
        with pytest.warns(UserWarning, match="skipped: dataset index 0 raised OSError") as caught:
            assert values(loader) == sorted(set(range(40)) - {0, 13, 14})
        assert len([warning for warning in caught if "bad sample" in str(warning.message)]) == 1
        assert [(bad.index, type(bad.error)) for bad in loader.bad_samples] == [(i, OSError) for i in (0, 13, 14)]


@pytest.mark.parametrize("kind", [Apply, AtOnce])
@pytest.mark.parametrize("way", WAYS)
def test_replacements_take_the_bad_places_and_come_from_this_ranks_pass(way, kind):
    bad, sampler = {1, 27, 29}, data.DistributedSampler(range(80), 2, 1, shuffle=False)
    seen = values(build(way, bad, "replace", 80, kind=kind, sampler=sampler))
    assert [index for index, asked in zip(seen, sampler, strict=True) if index != asked and asked not in bad] == []
    assert set(seen) == set(sampler) - bad


@pytest.mark.many_cases
@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize(("batch_size", "bad"), [(4, range(9)), (4, range(8, 32)), (None, range(3))])
@pytest.mark.parametrize("way", WAYS)
def test_wholly_bad_batches_are_replaced(way, batch_size, bad, policy):
    loader = build(way, bad, policy, batch_size=batch_size)
    batches = [torch.as_tensor(batch).view(-1) for batch in loader]
    assert len(batches) == len(loader)
    assert set(values(batches)) == set(range(40)) - set(bad)
    assert [sample.index for sample in loader.bad_samples] == list(bad)


@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_batches_are_the_same_for_any_workers_and_after_a_resume(policy):
    def make(workers, seconds, seed=0):
        dataset = Apply(48, slowly(failing({*range(0, 48, 3), *range(1, 48, 3)}, draws), seconds))
        generator = torch.Generator().manual_seed(seed)
        return unstall.DataLoader(
            dataset, 3, True, num_workers=workers, generator=generator, on_error=policy, max_errors=32
        )

    first, second, third = make(1, 0), make(3, 0.003), make(2, 0, seed=7)
    expected = [epoch(first), epoch(first)]
    assert [epoch(second), epoch(second)] == expected
    second = make(2, 0)
    list(itertools.islice(second, 5))
    third.load_state_dict(second.state_dict())
    assert [epoch(third), epoch(third)] == [expected[0][5:], expected[1]]


def test_replacements_are_the_same_with_and_without_workers():
    def history(way):
        loader = build(way, {3, 20, 39}, "replace", shuffle=True, generator=torch.Generator().manual_seed(0))
        return values(loader), values(loader)

    assert all(history(way) == history("inline") for way in WAYS)


@pytest.mark.parametrize("way", ["inline", "whole"])
def test_the_replacement_follows_the_seed(way):
    loader = build(way, {39}, "replace")
    assert len({values(loader)[-1] for _ in range(8)}) > 2


@pytest.mark.parametrize("way", WAYS)
def test_a_dataset_with_no_good_sample_is_an_error(way):
    with pytest.raises(RuntimeError, match=r"No good sample.*cannot read 0"):
        list(build(way, range(40), "skip"))


@pytest.mark.parametrize(
    ("size", "options", "most"),
    [(250, {}, 3), (50_000, {}, 100), (250, {"max_errors": 0}, 0), (5000, {"steps_per_epoch": 40}, 4)],
)
def test_too_many_bad_samples_are_an_error(size, options, most):
    def run(count):
        return list(unstall.DataLoader(Apply(size, failing(range(1, 2 * count, 2))), 10, on_error="skip", **options))

    run(most)
    with pytest.raises(RuntimeError, match=f"{most + 1} bad samples, and max_errors is {most}") as caught:
        run(most + 1)
    assert isinstance(caught.value.__cause__, OSError)


@pytest.mark.parametrize("error", [MemoryError, UsageError])
@pytest.mark.parametrize("way", WAYS)
def test_what_is_no_fault_of_the_sample_is_never_skipped(way, error):
    seconds, options = WAYS[way]
    with pytest.raises(error, match="cannot read 9"):
        list(unstall.DataLoader(Apply(40, slowly(failing({9}, error=error), seconds)), 8, on_error="skip", **options))


@pytest.mark.parametrize("workers", [0, 2])
def test_truncated_and_empty_jpegs(tmp_path, workers):
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).convert("RGB").save(file, "JPEG")
    (tmp_path / "class").mkdir()
    for number in range(12):
        (tmp_path / "class" / f"{number:02}.jpg").write_bytes(file.getvalue()[: {2: 0, 7: 900}.get(number)])
    folder = datasets.ImageFolder(tmp_path, transforms.ToTensor())
    loader = unstall.DataLoader(folder, 4, num_workers=workers, on_error="replace", max_errors=2)
    assert [len(images) for images, _ in loader] == [4, 4, 4]
    (empty, cut) = loader.bad_samples
    assert (empty.index, cut.index) == (2, 7)
    assert ("02.jpg" in str(empty.error), "truncated" in str(cut.error).lower()) == (True, True)
