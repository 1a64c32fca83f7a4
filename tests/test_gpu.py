"""``device="cuda"`` on a real GPU. Streams are kept busy, so that a missing synchronisation shows as wrong values."""

import pytest
import torch
from torch.nn.utils import rnn

import unstall
from unstall._device import cuda

from toys import Apply

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA GPU")

STEPS = 24


def keep_busy():
    """Queue some milliseconds of work on the current stream."""
    square = torch.ones(2048, 2048, device="cuda")
    for _ in range(10):
        square @ square


def extremes(batches, before_step=lambda: None):
    """The least and greatest value of each batch, with no wait for the GPU until the end."""
    seen = []
    for batch in batches:
        before_step()
        seen.append(torch.stack(batch.aminmax()))
    return torch.stack(seen).tolist()


RIGHT = [[step, step] for step in range(STEPS)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("length", [1000, 4_000_000], ids=["small", "large"])
@pytest.mark.parametrize("slow", ["step", "copy"])
def test_values_are_right_whichever_stream_lags(workers, length, slow):
    def delay():
        with torch.cuda.stream(cuda.link_to(torch.device("cuda"))._side if slow == "copy" else None):
            keep_busy()

    dataset = Apply(STEPS, lambda index: torch.full((length,), index))
    with unstall.DataLoader(dataset, num_workers=workers, device="cuda") as loader:
        assert extremes(loader, delay) == RIGHT
        next(iter(loader))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert extremes(loader, delay) == RIGHT


def test_an_objects_own_to_is_followed():
    def pack(samples):
        return rnn.pack_sequence(samples, enforce_sorted=False)

    samples = [torch.arange(length) for length in range(1, 9)]
    loader = unstall.DataLoader(samples, 2, collate_fn=pack, num_workers=1, device="cuda")
    for batch, expected in zip(loader, unstall.DataLoader(samples, 2, collate_fn=pack), strict=True):
        assert [part.is_cuda for part in batch] == [True, False, True, True]
        assert [part.tolist() for part in batch] == [part.tolist() for part in expected]


def test_prefetch_copies_a_reused_host_buffer():
    buffer = torch.empty(2_000_000)
    assert extremes(unstall.prefetch((buffer.fill_(step) for step in range(STEPS)), 3, "cuda"), keep_busy) == RIGHT


def test_prefetch_hands_over_batches_made_on_the_gpu():
    def source():
        buffer = torch.empty(2_000_000, device="cuda")
        for step in range(STEPS):
            keep_busy()
            yield buffer.fill_(step)

    with torch.cuda.stream(torch.cuda.Stream()):
        assert extremes(unstall.prefetch(source())) == RIGHT


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_without_an_index_is_the_current_one():
    loader = unstall.DataLoader(range(4), device="cuda")
    with torch.cuda.device(1):
        assert [(batch.device.index, batch.item()) for batch in loader] == [(1, step) for step in range(4)]
