"""The CUDA stream protocol, on a simulated GPU: it gives the right values, and each synchronisation is needed."""

import contextlib
import threading

import pytest
import torch

import unstall
from unstall._transport.device import cuda, staging, uploads
from unstall._transport.device.transfer import Transfers

import gpu_simulator
from toys import Apply, wait_until

STEPS = 12


@pytest.fixture
def gpu(monkeypatch):
    return gpu_simulator.Gpu().install(monkeypatch)


@pytest.fixture(params=["link", "torch.cuda"])
def either_gpu(request, monkeypatch):
    """The simulator in place of the CUDA adapter, and beneath the real one."""
    return gpu_simulator.Gpu().install(monkeypatch, request.param)


@pytest.fixture(params=["staged at once", "staged by the thread"])
def size(request, monkeypatch):
    if request.param == "staged by the thread":
        monkeypatch.setattr(uploads, "_MAX_BYTES_STAGED_AT_ONCE", 0)


def sample(index):
    return {"x": torch.full((3,), float(index)), "y": torch.tensor(-index)}


def right(indices=range(STEPS)):
    return [[sample(index)["x"].tolist(), -index] for index in indices]


def train(gpu, batches, waits=False):
    """What each step's kernels saw. If it `waits`, the loop asks for its loss at each step; if not, it runs ahead."""
    seen = []
    for batch in batches:
        seen.append([gpu.read(batch["x"]), gpu.read(batch["y"])])
        del batch
        if waits:
            gpu.current_stream().synchronize()
        gpu.reuse_freed_memory()
    gpu.current_stream().synchronize()
    return [[x, y] for (x,), (y,) in seen]


def one_ahead(transfer, indices=range(STEPS), dropped=()):
    """Drives a transfer as a loader does when the next batch is always ready."""
    started = []
    for index in indices:
        started.append(transfer.start(sample(index)))
        if index in dropped:
            started.pop()
        if len(started) > 1:
            yield started.pop(0)()
    yield started.pop()()


def new_transfer(device="cuda"):
    return Transfers().get(device, pin_memory=False, pin_memory_device="")


def is_right_at_any_pace(gpu):
    return all(train(gpu, one_ahead(new_transfer()), waits) == right() for waits in (False, True))


def test_the_protocol_gives_the_right_values(either_gpu, size):
    assert is_right_at_any_pace(either_gpu)
    assert (either_gpu.side_copies, either_gpu.blocking_copies) == (4 * STEPS, 0)


@pytest.mark.parametrize("removed", ["wait", "record_stream"])
def test_values_are_wrong_without_a_synchronisation_at_delivery(either_gpu, size, monkeypatch, removed):
    for link in (cuda.CudaLink, gpu_simulator.Link):
        monkeypatch.setattr(link, removed, lambda *_: None)
    assert not is_right_at_any_pace(either_gpu)


@pytest.mark.parametrize("removed", ["query", "synchronize"])
def test_values_are_wrong_without_the_host_check(either_gpu, size, monkeypatch, removed):
    class Unchecked:
        def __init__(self, event):
            self.query, self.synchronize = event.query, event.synchronize
            setattr(self, removed, lambda: True)

    release = staging.StagingBuffer.release_after
    monkeypatch.setattr(staging.StagingBuffer, "release_after", lambda buffer, event: release(buffer, Unchecked(event)))
    assert not is_right_at_any_pace(either_gpu)


def what_a_dropped_batchs_copy_reads(gpu):
    transfer = new_transfer()
    transfer.start(sample(7))
    block = next(iter(gpu.blocks.values()))
    gpu.value(transfer.move(sample(8))["x"])
    return block.bytes.view("float32")[:3].tolist()


def test_a_dropped_batchs_buffer_is_left_alone_until_its_copy_has_run(either_gpu):
    assert what_a_dropped_batchs_copy_reads(either_gpu) == [7, 7, 7]


def test_a_dropped_batchs_buffer_is_overwritten_without_its_event(either_gpu, monkeypatch):
    monkeypatch.setattr(staging.StagingBuffer, "release_after", lambda *_: None)
    assert what_a_dropped_batchs_copy_reads(either_gpu) == [8, 8, 8]


@pytest.mark.parametrize("waits", [False, True])
def test_dropped_batches_spoil_no_others(gpu, size, waits):
    kept = [index for index in range(40) if index % 3]
    assert train(gpu, one_ahead(new_transfer(), range(40), dropped=range(0, 40, 3)), waits) == right(kept)


def test_a_buffer_is_not_reused_while_the_thread_fills_it(gpu, monkeypatch):
    monkeypatch.setattr(uploads, "_MAX_BYTES_STAGED_AT_ONCE", 0)
    go, fill, transfers = threading.Event(), uploads.Upload.fill, Transfers()
    transfer = transfers.get("cuda", False, "")
    with monkeypatch.context() as patch:
        patch.setattr(uploads.Upload, "fill", lambda upload: (go.wait(), fill(upload)))
        transfer.start(sample(1))
    batch = transfer.move(sample(2))
    go.set()
    transfers.close()
    assert gpu.value(batch["x"]) == [2, 2, 2]


@pytest.mark.parametrize("waits", [False, True])
def test_pinned_memory_is_bounded_and_kept_between_epochs(gpu, size, waits):
    transfers = Transfers()
    for _ in range(5):
        assert train(gpu, one_ahead(transfers.get("cuda", False, "")), waits) == right()
    assert len(gpu.pinned) <= 5


def test_buffers_grow_with_the_batches(gpu):
    transfer = new_transfer()
    for length in (10, 300_000, 5, 700_000):
        assert gpu.value(transfer.move(torch.arange(length))[-3:]) == [length - 3, length - 2, length - 1]


def test_the_next_batchs_copy_is_queued_before_the_step_and_not_waited_for(gpu):
    batches = one_ahead(new_transfer())
    gpu.value(next(batches)["x"])
    assert gpu.side_copies == 4
    assert len(gpu.streams[-1].queued) == 2


def test_a_large_batch_is_staged_on_a_thread_that_never_calls_cuda(gpu, monkeypatch):
    fillers, fill = [], uploads.Upload.fill
    monkeypatch.setattr(uploads.Upload, "fill", lambda it: (fill(it), fillers.append(threading.current_thread())))
    transfers = Transfers()
    transfer = transfers.get("cuda", False, "")
    finish = transfer.start(torch.arange(1 << 20))
    wait_until(lambda: [upload.filling.done() for upload in transfers._uploader._filling] == [True])
    assert gpu.side_copies == 0
    transfer.start([])
    assert gpu.side_copies == 1
    assert gpu.value(finish()[-1]) == (1 << 20) - 1
    assert fillers != [threading.current_thread()]
    assert gpu.threads == {threading.current_thread()}
    transfers.close()
    assert not fillers[0].is_alive()


def test_it_is_the_stream_current_at_delivery_that_waits(gpu):
    finish = new_transfer().start(sample(4))
    with gpu.stream(gpu_simulator.Stream(gpu, torch.device("cuda", 0))):
        assert gpu.value(finish()["x"]) == [4, 4, 4]


def test_running_out_of_memory_in_a_batch_spoils_no_other(gpu, size):
    transfer = new_transfer()
    gpu.copies_until_full = 1
    with pytest.raises(torch.OutOfMemoryError):
        transfer.start(sample(7))()
    block = next(iter(gpu.blocks.values()))
    assert gpu.value(transfer.move(sample(8))["x"]) == [8, 8, 8]
    assert block.bytes.view("float32")[:3].tolist() == [7, 7, 7]


def test_a_tensor_subclass_goes_by_the_side_stream_unless_it_holds_more(gpu):
    simple, holding = (torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {})) for _ in range(2))
    simple.tag, holding.affine = "a", torch.eye(2)
    arrived = new_transfer().move([simple, holding])
    assert (list(map(type, arrived)), arrived[0].tag) == ([type(simple), type(holding)], "a")
    assert [gpu.value(tensor) for tensor in arrived] == [[1, 1]] * 2
    assert (gpu.side_copies, gpu.blocking_copies) == (1, 1)


def test_a_loader_serves_validation_under_inference_mode_and_then_training(gpu, size):
    transfer = new_transfer()
    with torch.inference_mode():
        assert train(gpu, one_ahead(transfer), waits=True) == right()
        finish = transfer.start(sample(1))
    assert not finish()["x"].is_inference()
    assert train(gpu, one_ahead(transfer), waits=True) == right()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "mode": "torch"}, {"num_workers": 1, "pin_memory": True}],
    ids=str,
)
def test_a_loaders_epochs_are_right_also_after_a_break_and_a_close(gpu, size, options):
    with unstall.DataLoader(Apply(STEPS, sample), None, device="cuda", **options) as loader:
        assert train(gpu, loader) == right()
        next(iter(loader))
        assert train(gpu, loader, waits=True) == right()
        kept = next(batches := iter(loader))
        loader.close()
        assert train(gpu, [kept, *batches]) == right()
    assert gpu.blocking_copies == 0
    assert gpu.threads == {threading.current_thread()}


def test_batches_outlive_the_shared_memory_that_they_came_in(gpu, size):
    dataset = Apply(30, lambda index: torch.full((50_000,), index))
    with unstall.DataLoader(dataset, 2, num_workers=2, device="cuda") as loader:
        assert [value for batch in list(loader) for value in gpu.value(batch[:, -1])] == list(range(30))


def test_cuda_is_not_touched_until_the_workers_have_started(gpu):
    with unstall.DataLoader(Apply(4, sample), num_workers=1, device="cuda") as loader:
        batches = iter(loader)
        assert not gpu.threads
        torch.cuda.set_device(1)
        assert next(batches)["x"].device == torch.device("cuda", 1)


def test_a_device_with_an_index_leaves_the_current_one_as_it_is(gpu):
    batch = new_transfer("cuda:1").move(sample(3))
    assert (batch["x"].device.index, gpu.value(batch["x"]), gpu.current_device()) == (1, [3, 3, 3], 0)


def test_a_gpu_beyond_the_last_is_refused(gpu):
    with pytest.raises(RuntimeError, match=r"'cuda:2' is not available.*only 2"):
        unstall.DataLoader([1], device="cuda:2")


@pytest.mark.parametrize("waits", [False, True])
def test_prefetch_gives_the_right_values_from_a_reused_buffer(gpu, size, waits):
    def source():
        batch = sample(0)
        for index in range(STEPS):
            yield {"x": batch["x"].fill_(index), "y": batch["y"].fill_(-index)}

    assert train(gpu, unstall.prefetch(source(), 3, "cuda"), waits) == right()
    assert (gpu.side_copies, gpu.blocking_copies) == (2 * STEPS, 0)
    assert gpu.threads == {threading.current_thread()}


def train_on_foreign_batches(gpu, waits, device=None):
    """The source makes its batches on the GPU, on a stream that is not the consumer's."""
    made = ({name: gpu.send(tensor) for name, tensor in sample(index).items()} for index in range(STEPS))
    with gpu.stream(gpu_simulator.Stream(gpu, torch.device("cuda", 0))):
        return train(gpu, unstall.prefetch(made, device=device, copy=False), waits)


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("waits", [False, True])
def test_batches_made_on_the_gpu_are_handed_over(gpu, waits, device):
    assert train_on_foreign_batches(gpu, waits, device) == right()


def test_batches_made_on_the_gpu_are_wrong_without_their_event(gpu, monkeypatch):
    monkeypatch.setattr(gpu_simulator.Stream, "wait_event", lambda *_: None)
    assert train_on_foreign_batches(gpu, waits=True) != right()


def test_batches_made_on_the_gpu_are_wrong_without_record_stream(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "record_stream", lambda *_: None)
    assert train_on_foreign_batches(gpu, waits=False) != right()


@pytest.mark.parametrize("chosen", [None, 1])
def test_the_source_runs_with_the_consumers_gpu(gpu, chosen):
    with contextlib.nullcontext() if chosen is None else gpu.device(chosen):
        assert list(unstall.prefetch(torch.cuda.current_device() for _ in range(2))) == [chosen or 0] * 2
