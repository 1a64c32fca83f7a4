"""Batches are torch's in every detail, and belong to the user."""

import collections
import dataclasses
import gc
import io
import multiprocessing
import os
import platform
import sys

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import tv_tensors

import unstall
from unstall import _torch
from unstall._executor.scheduling.sizing import Sizing
from unstall._transport.memory import Mapping

from toys import Apply, decisions, epoch, plain, slowly

Point = collections.namedtuple("Point", "x y")
BIG = 40_000  # elements: rows of this size are written in place, and their batches are lent


def ramp(index, size=BIG, dtype=torch.float32):
    return (torch.arange(size) % 7 + index).to(dtype)


SAMPLES = {
    "numbers": lambda i: (i, i / 2, i % 2 == 0, np.float32(i), np.int8(i)),
    "text": lambda i: {"name": f"n{i}", "raw": b"x" * i, "long": "y" * 3000},
    "nested": lambda i: collections.OrderedDict(point=Point(ramp(i), [ramp(i, 3), i]), empty=torch.zeros(0, 3)),
    "dtypes": lambda i: [ramp(i, 9000, dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex64, torch.uint8)],
    "arrays": lambda i: (ramp(i).numpy(), np.asfortranarray(ramp(i).view(200, 200).numpy()), np.array(i)),
    "views": lambda i: (
        ramp(i).view(200, 200).t(),
        ramp(i)[::2],
        torch.tensor(i).expand(5000),
    ),
    "mixed dtypes": lambda i: ramp(i, dtype=torch.int32 if i % 4 else torch.float32),
    "same bytes, other shape": lambda i: ramp(i).view((200, 200) if i // 4 % 2 else (100, 400)),
    "size by batch": lambda i: ramp(i, 5000 * (1 + i // 4 % 3)),
    "subclass": lambda i: tv_tensors.Image(ramp(i).view(1, 200, 200)),
    "channels last": lambda i: {"image": tv_tensors.Image(ramp(i).view(100, 100, 4).permute(2, 0, 1))},
    "boxes": lambda i: [tv_tensors.BoundingBoxes(ramp(i, 8).view(2, 4), format="XYXY", canvas_size=(9, 9))],
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("seconds", [0, 0.003], ids=["whole", "shared"])
def test_default_collation_is_torchs(system, name, seconds):
    expected = list(data.DataLoader(Apply(22, SAMPLES[name]), 4, num_workers=1))
    loader = unstall.DataLoader(Apply(22, slowly(SAMPLES[name], seconds)), 4, num_workers=2)
    for _ in range(2):
        for ours, theirs in zip(loader, expected, strict=True):
            assert_same(ours, theirs)


@pytest.mark.parametrize("seconds", [0, 0.003], ids=["whole", "shared"])
def test_torchvisions_types_stay_if_it_is_asked_to_keep_them(seconds):
    dataset = Apply(8, slowly(SAMPLES["subclass"], seconds))
    with tv_tensors.set_return_type("TVTensor"):
        ours, theirs = (list(make(dataset, 4, num_workers=2)) for make in (unstall.DataLoader, data.DataLoader))
    assert type(ours[0]) is tv_tensors.Image
    assert_same(ours, theirs)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert torch.equal(ours, theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@dataclasses.dataclass
class Holder:
    value: object


@pytest.mark.parametrize(
    "value",
    [
        torch.arange(2.0 * 3 * 90 * 90).view(2, 3, 90, 90).contiguous(memory_format=torch.channels_last),
        torch.eye(3).to_sparse(),
        torch.tensor([1j]).conj(),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
        tv_tensors.Mask(torch.ones(300, 300)),
        np.arange(90_000).reshape(300, 300).T,
        np.array(["a", "bc"]),
        np.array([(1, 2.0)], [("a", "i4"), ("b", ">f8")]),
        np.array([{"a": 1}, None]),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.frombuffer(bytes(200_000), np.uint8),
        np.zeros((0, 2)),
    ],
    ids=lambda value: f"{type(value).__name__}{tuple(value.shape)}",
)
def test_whatever_collate_fn_returns_arrives_as_it_was(value):
    (batch,) = unstall.DataLoader(Apply(1), num_workers=1, collate_fn=lambda _: Holder(value))
    assert plain(batch.value) == plain(value)
    if isinstance(value, np.ndarray):
        assert batch.value.flags.writeable
        assert batch.value.flags.f_contiguous == value.flags.f_contiguous
    elif not value.is_sparse:
        assert (batch.value.stride(), batch.value.requires_grad) == (value.stride(), value.requires_grad)


def test_samples_reach_collate_fn_as_they_were():
    class Local(Holder):
        pass

    def load(index):
        return Local(np.full(BIG, index)), Image.new("L", (4, 4), index).convert("P"), (ramp(index).view(200, 200).t(),)

    def describe(samples):
        return [(type(a) is Local, a.value.sum(), b.mode, b.getpixel((0, 0)), c[0].stride()) for a, b, c in samples]

    loader = unstall.DataLoader(Apply(24, slowly(load)), 8, num_workers=2, collate_fn=describe)
    assert list(loader) == list(data.DataLoader(Apply(24, load), 8, collate_fn=describe))
    assert not decisions(loader, "whole-batches")


SKIP = object()


@pytest.mark.parametrize(
    ("load", "collate_fn"),
    [
        (lambda i: (n for n in range(i)), lambda samples: [sum(sample) for sample in samples]),
        (lambda i: SKIP if i % 2 else i, lambda samples: [sample for sample in samples if sample is not SKIP]),
    ],
    ids=["unpicklable", "marker"],
)
def test_samples_that_cannot_be_copied_make_batches_travel_whole(system, load, collate_fn):
    loader = unstall.DataLoader(Apply(24, slowly(load)), 8, num_workers=2, collate_fn=collate_fn)
    assert list(loader) == list(loader) == list(data.DataLoader(Apply(24, load), 8, collate_fn=collate_fn))


def test_collate_fn_may_keep_its_samples():
    kept = []

    def keep(samples):
        kept.extend((sample[0].item(), sample) for sample in [*samples, data.default_collate(samples)[0]])
        return all(sample[0] == first for first, sample in kept)

    assert all(unstall.DataLoader(Apply(200, slowly(ramp, 0.001)), 8, num_workers=2, collate_fn=keep))


@pytest.mark.parametrize(("size", "seconds"), [(BIG, 0.002), (BIG, 0), (3, 0), (8191, 0), (8192, 0)])
def test_one_tensor_in_two_fields_becomes_two(size, seconds):
    dataset = Apply(64, slowly(lambda i: (torch.zeros(size),) * 2, seconds))
    for noisy, clean in unstall.DataLoader(dataset, 4, num_workers=2):
        noisy += 1
        assert not clean.any()


@pytest.mark.many_cases
@pytest.mark.parametrize("seconds", [0, 0.002], ids=["whole", "shared"])
@pytest.mark.parametrize(
    "keep", [lambda b: b, lambda b: b[:, :3], lambda b: b.numpy()[:, 5:]], ids=["all", "view", "numpy"]
)
def test_kept_batches_are_never_overwritten_and_hold_no_descriptors(system, seconds, keep):
    with unstall.DataLoader(Apply(240, slowly(lambda i: torch.full((BIG,), i), seconds)), 4, num_workers=2) as loader:
        list(loader)
        before = psutil.Process().num_fds()
        kept = [keep(batch) for batch in loader]
        list(loader)
        assert psutil.Process().num_fds() <= before + 1
    assert [int(row[-1]) for batch in kept for row in batch] == list(range(240))


def test_a_batch_that_the_collector_frees_leaves_its_buffer_fit_for_reuse(system):
    for index, batch in enumerate(unstall.DataLoader(Apply(30, lambda i: torch.full((50_000,), i)), num_workers=1)):
        assert (batch == index).all()
        cycle = [batch.untyped_storage()._unstall_source.base.slot]
        cycle.append(cycle)
        del batch, cycle
        gc.collect()


def test_a_view_survives_the_batch_moving_to_torchs_shared_memory():
    kept = []
    for batch in unstall.DataLoader(Apply(40, lambda i: torch.full((BIG,), i)), num_workers=1):
        kept.append(batch.numpy())
        batch.share_memory_()
    assert [int(view[0, 0]) for view in kept] == list(range(40))


def test_batches_can_be_edited_saved_and_differentiated():
    for big, small in unstall.DataLoader(Apply(8, lambda i: (ramp(i), float(i))), 4, num_workers=1):
        for tensor in (big, small):
            assert tensor.untyped_storage().nbytes() == tensor.nbytes
            assert tensor.data_ptr() % 64 == 0
            file = io.BytesIO()
            torch.save(tensor.mul_(2).detach_().requires_grad_(), file)
            assert torch.equal(torch.load(io.BytesIO(file.getvalue())), tensor)


def test_a_batch_loaded_under_inference_mode_can_be_trained_on_later():
    loader = unstall.DataLoader(Apply(4, ramp), 2, True, num_workers=1)
    with torch.inference_mode():
        list(loader)
    assert not any(batch.is_inference() for batch in loader)


def test_a_batch_larger_than_its_slot_still_arrives(system):
    sizes = [10] * 40 + [2_000_000] + [10] * 5
    loader = unstall.DataLoader(Apply(len(sizes), lambda i: torch.full((sizes[i],), i)), num_workers=1)
    assert [batch.sum().item() for batch in loader] == [index * size for index, size in enumerate(sizes)]


def shared_megabytes(loader):
    return os.fstat(loader._iterators().state.worker_manager._arena.store.memfd).st_blocks * 512 / 1e6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
@pytest.mark.parametrize("seconds", [0, 0.002], ids=["whole", "shared"])
def test_buffers_are_recycled_and_a_kept_field_costs_its_own_size(seconds):
    dataset = Apply(800, slowly(lambda i: (torch.full((250_000,), 1.0), torch.full((BIG,), float(i))), seconds))
    loader = unstall.DataLoader(dataset, 4, num_workers=2, max_buffer_bytes=20e6)
    assert sum(1 for _ in loader) == 200
    assert shared_megabytes(loader) < 60  # of 928
    kept = [mask for _, mask in loader]
    assert shared_megabytes(loader) < 60 + 128
    assert torch.cat(kept)[:, -1].tolist() == list(range(800))
    del kept
    gc.collect()
    assert shared_megabytes(loader) < 60


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_keeps_the_batch_that_it_inherited():
    batches = iter(unstall.DataLoader(Apply(80, lambda i: torch.full((BIG,), i)), num_workers=1))
    held = [next(batches) for _ in range(20)][-1:]
    context = multiprocessing.get_context("fork")
    go = context.Event()
    child = context.Process(target=lambda: go.wait() and sys.exit(int(held[0][0, -1])))
    child.start()
    held.clear()
    assert sum(1 for _ in batches) == 60
    go.set()
    child.join()
    assert child.exitcode == 19


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "dataset",
    [
        *[np.arange(12).astype(dtype) for dtype in ("?", "u1", "i2", "i8", "f2", "f4", "f8", "c8")],
        np.arange(60.0).reshape(12, 5),
        torch.arange(60.0).view(5, 12).t(),
        data.TensorDataset(torch.arange(24).view(12, 2), torch.arange(12.0).bfloat16()),
        data.Subset(data.Subset(torch.arange(24), torch.arange(23, 3, -1)), np.array([5, 1, 7, 7, 2])),
        data.Subset(torch.arange(24), [-1, 3, -4]),
        data.Subset(np.arange(24), range(3, 20, 2)),
        data.TensorDataset(torch.arange(12.0 * BIG).view(12, BIG)),
        np.arange(12.0 * BIG).reshape(12, BIG),
    ],
    ids=lambda dataset: f"{type(dataset).__name__}-{getattr(dataset, 'dtype', '')}",
)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "worker_init_fn": int}], ids=str)
def test_in_memory_datasets_give_torchs_batches(dataset, options):
    def batches(make):
        torch.manual_seed(0)
        return list(make(dataset, 5, True, **options))

    assert_same(batches(unstall.DataLoader), batches(data.DataLoader))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "worker_init_fn": int}], ids=str)
def test_in_memory_datasets_are_not_read_sample_by_sample(monkeypatch, options):
    monkeypatch.setattr(data.TensorDataset, "__getitem__", None)
    dataset = data.Subset(data.TensorDataset(torch.arange(9)), [4, 2, 8])
    assert epoch(unstall.DataLoader(dataset, 3, **options)) == [plain([torch.tensor([4, 2, 8])])]


def test_a_subclass_of_a_torch_dataset_is_read_sample_by_sample():
    class Negated(data.TensorDataset):
        def __getitem__(self, index):
            return -self.tensors[0][index]

    assert next(iter(unstall.DataLoader(Negated(torch.arange(3)), 3))).tolist() == [0, -1, -2]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "mode": "torch"}], ids=str)
@pytest.mark.parametrize("dataset", [Apply(30), torch.arange(30)], ids=["objects", "tensor"])
def test_each_batch_is_pinned_once(monkeypatch, dataset, options):
    monkeypatch.setattr(_torch, "pinner", lambda _device: Holder)
    batches = list(unstall.DataLoader(dataset, 2, pin_memory=True, **options))
    assert torch.cat([batch.value for batch in batches]).tolist() == list(range(30))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_pin_memory_without_an_accelerator_warns():
    with pytest.warns(UserWarning, match="pin_memory"):
        assert len(list(unstall.DataLoader(Apply(4), pin_memory=True, num_workers=1))) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_batches_are_pinned_for_cuda():
    loader = unstall.DataLoader(Apply(40, lambda i: {"x": ramp(i)}), 4, pin_memory=True, num_workers=2)
    assert [batch["x"].is_pinned() for batch in loader] == [True] * 10


def test_views_of_a_subclass_travel_without_their_base_and_can_be_shared():
    images = torch.rand(40, 1, 8, 8)
    loader = unstall.DataLoader(
        Apply(40, slowly(lambda i: tv_tensors.Image(images[i]))), 8, num_workers=2, collate_fn=list
    )
    samples = [sample for batch in loader for sample in batch]
    assert {(type(one), one.untyped_storage().nbytes()) for one in samples} == {(tv_tensors.Image, 256)}
    assert torch.equal(torch.stack(samples), images)
    assert not decisions(loader, "whole-batches")


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
@pytest.mark.parametrize(("budget", "is_reused"), [(1 << 30, True), (100 << 20, False)])
def test_a_large_collation_reuses_its_memory_if_the_budget_allows(run, budget, is_reused):
    """In a process of its own, since this one's heap may have a free block that is large enough."""
    source = f"""
        import ctypes, torch, unstall

        def collate(_samples):
            heap_end = ctypes.CDLL(None).sbrk
            heap_end.restype = ctypes.c_void_p
            batch = torch.ones(40 << 20, dtype=torch.uint8)
            return batch, batch.data_ptr() < heap_end(0)  # on the heap, and not in a mapping of its own

        if __name__ == "__main__":
            loader = unstall.DataLoader(range(3), num_workers=1, collate_fn=collate, max_buffer_bytes={budget})
            print([on_heap for _, on_heap in loader][-1])
    """
    done = run(source)
    assert done.stdout.strip() == str(is_reused), done.stderr


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_freed_memory_goes_back_though_only_one_batch_was_large():
    kept = []

    def load(index):
        if index == 2:
            temporary = np.ones(300 << 20, np.uint8)
            while not kept or (len(kept) < 1000 and kept[-1].ctypes.data < temporary.ctypes.data):
                kept.append(np.empty(1 << 20, np.uint8))  # until one lies above it
        return torch.ones(1 if index else 20 << 20, dtype=torch.uint8), psutil.Process().memory_info().rss

    options = {"num_workers": 1, "mode": "torch", "max_buffer_bytes": 1 << 30}
    sizes = [size for _, size in unstall.DataLoader(Apply(80, load), collate_fn=lambda samples: samples[0], **options)]
    assert sizes[-1] - sizes[1] < 100 << 20


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_no_memory_for_a_samples_row_fails_its_batch_alone(monkeypatch, on_error):
    populate = Mapping.populate

    def load(index):
        os.environ["LATEST"] = str(index)  # a worker does not see this change
        return ramp(index)

    def populate_or_fail(*arguments):
        if os.environ.get("LATEST") == "81":  # late enough for the size of a row to be known
            del os.environ["LATEST"]
            raise MemoryError("used up")
        populate(*arguments)

    monkeypatch.setattr(Mapping, "populate", populate_or_fail)
    monkeypatch.setattr(Sizing, "should_split", lambda *_: True)  # whatever a busy machine measures
    monkeypatch.setattr(Sizing, "count_parts", lambda *_: 2)
    loader = unstall.DataLoader(Apply(92, load), 4, num_workers=2, prefetch_factor=2, on_error=on_error)
    batches = iter(loader)
    assert [len(next(batches)) for _ in range(20)] == [4] * 20
    with pytest.raises(MemoryError, match="used up"):
        next(batches)
    assert torch.equal(torch.cat(list(batches)), torch.stack([ramp(index) for index in range(84, 92)]))
