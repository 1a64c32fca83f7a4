"""The loader on the CUDA build of torch: on a real GPU, or on the stand-in, where ``test_cuda_stand_in.py`` runs it.

Kernels do nothing on the stand-in, so no check may rest on one: values are made on the host, and only copied.
On a real GPU the streams are kept busy, so that a missing synchronisation shows as wrong values.
"""

import gc
import os
import signal
import threading

import pytest
import torch
from torch.nn.utils import rnn
from torch.utils import data

import unstall
from unstall._transport.device import cuda

from toys import Apply, slowly

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() == 0, reason="needs a CUDA GPU; test_cuda_stand_in.py runs it without one"
)
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

STEPS = 12
SMALL = 1000
LARGE = 1_200_000  # float32 values: enough for a thread to stage the batch
BUSY_CYCLES = 10_000_000  # some milliseconds


def keep_busy():
    """Queue a kernel that only takes time on the current stream."""
    torch.cuda._sleep(BUSY_CYCLES)


def filled(step, length):
    return torch.full((length,), float(step))


def extremes(batches, length, before_step=lambda: None):
    """The least and greatest value of each batch. A step copies its batch on the GPU, and the host waits last."""
    seen = torch.full((STEPS, length), -1.0).cuda()
    for row, batch in zip(seen, batches, strict=True):
        assert batch.is_cuda
        before_step()
        row.copy_(batch.view(length))
    return [[row.min().item(), row.max().item()] for row in seen.cpu()]


RIGHT = [[step, step] for step in range(STEPS)]


# ---- The streams ----


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("length", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("slow", ["step", "copy"])
def test_values_are_right_whichever_stream_lags(workers, length, slow):
    def delay():
        with torch.cuda.stream(cuda.link_to(torch.device("cuda"))._side_stream if slow == "copy" else None):
            keep_busy()

    dataset = Apply(STEPS, lambda index: filled(index, length))
    with unstall.DataLoader(dataset, num_workers=workers, device="cuda") as loader:
        assert extremes(loader, length, delay) == RIGHT
        next(iter(loader))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert extremes(loader, length, delay) == RIGHT


def test_an_objects_own_to_is_followed():
    def pack(samples):
        return rnn.pack_sequence(samples, enforce_sorted=False)

    samples = [torch.arange(length) for length in range(1, 9)]
    loader = unstall.DataLoader(samples, 2, collate_fn=pack, num_workers=1, device="cuda")
    for batch, expected in zip(loader, unstall.DataLoader(samples, 2, collate_fn=pack), strict=True):
        assert [part.is_cuda for part in batch] == [True, False, True, True]
        assert [part.tolist() for part in batch] == [part.tolist() for part in expected]


@pytest.mark.parametrize("pinned", [False, True])
def test_prefetch_copies_a_reused_host_buffer(pinned):
    buffer = torch.empty(LARGE, pin_memory=pinned)
    source = (buffer.fill_(step) for step in range(STEPS))
    assert extremes(unstall.prefetch(source, 3, "cuda"), LARGE, keep_busy) == RIGHT


def test_prefetch_hands_over_batches_made_on_the_gpu():
    rows = [filled(step, LARGE).cuda() for step in range(STEPS)]

    def source():
        buffer = torch.empty(LARGE, device="cuda")
        for row in rows:
            keep_busy()
            yield buffer.copy_(row)

    with torch.cuda.stream(torch.cuda.Stream()):
        assert extremes(unstall.prefetch(source()), LARGE) == RIGHT


# ---- The current GPU ----


def current_gpu(_index=None):
    return torch.cuda.current_device()


class NotesItsGpu:
    """A batch whose pinning gives the GPU that was current for it."""

    def __init__(self, _samples):
        pass

    def pin_memory(self):
        return current_gpu()


@needs_two_gpus
def test_a_device_without_an_index_is_the_current_one():
    loader = unstall.DataLoader(range(4), device="cuda")
    with torch.cuda.device(1):
        assert [(batch.device.index, batch.item()) for batch in loader] == [(1, step) for step in range(4)]


@needs_two_gpus
@pytest.mark.parametrize("make", [data.DataLoader, unstall.DataLoader], ids=["torch", "unstall"])
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_leaves_the_current_gpu_alone(make, workers):
    batches = iter(make(Apply(8), pin_memory=True, num_workers=workers))
    with torch.cuda.device(1):
        assert [(batch.is_pinned(), current_gpu()) for batch in batches] == [(True, 1)] * 8


@needs_two_gpus
@pytest.mark.parametrize("make", [data.DataLoader, unstall.DataLoader], ids=["torch", "unstall"])
def test_batches_are_pinned_with_the_main_process_gpu(make):
    loader = make(Apply(8), collate_fn=NotesItsGpu, pin_memory=True, num_workers=1)
    for gpu in (1, 0):
        with torch.cuda.device(gpu):
            assert list(map(slowly(seconds=0.02), loader)) == [gpu] * 8  # slow steps leave the pinning to a thread


@needs_two_gpus
def test_threads_in_the_main_process_load_with_its_gpu():
    with unstall.DataLoader(Apply(8, current_gpu), None, threads_per_worker=3) as loader:
        for gpu in (1, 0):
            with torch.cuda.device(gpu):
                assert list(loader) == list(data.DataLoader(loader.dataset, None)) == [gpu] * 8


@needs_two_gpus
def test_threads_in_a_worker_load_with_the_gpu_that_worker_init_fn_chose():
    def choose(_worker_id):
        torch.cuda.set_device(1)

    options = {"num_workers": 1, "threads_per_worker": 3, "worker_init_fn": choose, "multiprocessing_context": "spawn"}
    with unstall.DataLoader(Apply(8, lambda _: torch.cuda.current_device()), None, **options) as loader:
        assert list(loader) == [1] * 8


@needs_two_gpus
def test_a_prefetched_source_runs_with_the_main_process_gpu():
    with torch.cuda.device(1):
        assert list(unstall.prefetch(map(current_gpu, range(3)))) == [1] * 3


# ---- Pinned batches in prefetch ----


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(4.0).pin_memory(),
        lambda: torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last).pin_memory(),
        lambda: torch.arange(8).pin_memory()[::2],
        lambda: torch.arange(4.0).pin_memory().requires_grad_(),
        lambda: torch.arange(4.0).pin_memory().as_subclass(Tagged),
        lambda: torch.arange(4.0),
    ],
    ids=["plain", "channels last", "slice", "requires grad", "subclass", "not pinned"],
)
def test_prefetch_pins_its_copy_of_a_pinned_tensor(make):
    def traits(tensor):
        return type(tensor), tensor.tolist(), tensor.is_pinned(), tensor.requires_grad, tensor.is_leaf

    original = make()
    (batch,) = unstall.prefetch([{"x": original}])
    assert traits(batch["x"]) == traits(original)
    assert batch["x"].stride() == original.clone().stride()
    assert batch["x"].data_ptr() != original.data_ptr()


def test_prefetch_works_in_a_fork_that_cannot_call_cuda():
    torch.ones(1).pin_memory()
    dataset = Apply(1, lambda _: list(unstall.prefetch([torch.tensor(7)])))
    assert list(data.DataLoader(dataset, None, num_workers=1)) == [[7]]


# ---- Forks ----


def delivered_batch():
    (batch,) = unstall.DataLoader([torch.ones(4)], device="cuda")
    return batch


def view_of_a_delivered_batch():
    return delivered_batch().detach()[0]


def batch_made_on_the_gpu():
    with torch.cuda.stream(torch.cuda.Stream()):
        (batch,) = unstall.prefetch([torch.ones(4).cuda()])
    return batch


def iterator_in_mid_epoch():
    """It holds a pinned buffer that a copy has read, and that copy's event."""
    batches = iter(unstall.DataLoader([torch.ones(4)] * 4, device="cuda"))
    next(batches)
    return batches


def exit_code_of_a_fork(action):
    child = os.fork()
    if child == 0:
        code = 1
        try:
            action()
            code = 0
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "make", [delivered_batch, view_of_a_delivered_batch, batch_made_on_the_gpu, iterator_in_mid_epoch]
)
def test_a_fork_may_drop_what_it_inherits(make, capfd):
    held = [make()]
    assert exit_code_of_a_fork(lambda: (held.clear(), gc.collect())) == 0
    assert capfd.readouterr().err == ""


def test_a_fork_of_a_fork_may_drop_a_batch():
    def fork_again():
        assert exit_code_of_a_fork(held.clear) == 0
        held.clear()

    held = [delivered_batch()]
    assert exit_code_of_a_fork(fork_again) == 0


def test_a_fork_survives_a_batch_that_only_another_thread_holds():
    """Python clears the other threads' locals in the child, before any hook of the fork runs there."""

    def hold():
        local.batch = delivered_batch()
        holding.set()
        forked.wait()

    local = threading.local()
    holding = threading.Event()
    forked = threading.Event()
    thread = threading.Thread(target=hold)
    thread.start()
    holding.wait()
    code = exit_code_of_a_fork(lambda: None)
    forked.set()
    thread.join()
    assert code == 0


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("make", [data.DataLoader, unstall.DataLoader], ids=["torch", "unstall"])
def test_workers_may_collect_a_batch_that_is_garbage(make):
    def collect(index):
        gc.unfreeze()
        gc.collect()
        return index

    cycle = [delivered_batch()]
    cycle.append(cycle)
    del cycle
    assert list(make(Apply(2, collect), None, num_workers=1)) == [0, 1]


def test_the_parent_of_a_fork_still_frees_its_batches():
    gc.collect()
    before = torch.cuda.memory_allocated()
    batch = delivered_batch()
    assert exit_code_of_a_fork(lambda: None) == 0
    assert torch.cuda.memory_allocated() > before
    del batch
    assert torch.cuda.memory_allocated() == before


# ---- A dataset that lies on the GPU ----


class Table(data.Dataset):
    """Sample i is row i of a tensor on the GPU, as a list. The first worker to load the row `poisoned` is killed."""

    def __init__(self, rows, poisoned=None, mark=None):
        self.rows = rows
        self.poisoned = poisoned
        self.mark = mark

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if index == self.poisoned and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        assert self.rows.is_cuda
        return self.rows[index].tolist()


def table_rows(start=0):
    return torch.arange(start, start + 12).view(6, 2)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_read_a_dataset_on_the_gpu_in_each_epoch(method):
    dataset = Table(table_rows().cuda())
    with unstall.DataLoader(dataset, None, num_workers=2, multiprocessing_context=method) as loader:
        assert list(loader) == list(loader) == table_rows().tolist()
        dataset.rows.copy_(table_rows(100))
        assert list(loader) == table_rows(100).tolist()


def test_a_replaced_worker_reads_a_dataset_on_the_gpu(system, tmp_path):
    dataset = Table(table_rows().cuda(), poisoned=3, mark=tmp_path / "killed")
    loader = unstall.DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    with loader, pytest.warns(Warning, match="SIGKILL"):
        assert list(loader) == table_rows().tolist()


def test_workers_share_the_main_process_gpu_memory_whatever_tensor_shows_it():
    def write(_index):
        shown = type(tagged).__name__, tagged.tolist(), weight.tolist(), weight.requires_grad, empty.device.type
        row.copy_(torch.tensor([-1, -2]))
        torch.cuda.synchronize()
        return shown

    rows = table_rows().cuda()
    row = rows[1]
    tagged = rows[2].as_subclass(Tagged)
    weight = torch.nn.Parameter(torch.ones(1).cuda())
    empty = torch.empty(0, device="cuda")
    with unstall.DataLoader(Apply(1, write), None, num_workers=1, multiprocessing_context="spawn") as loader:
        assert list(loader) == [["Tagged", [4, 5], [1.0], True, "cuda"]]
    assert rows[:2].tolist() == [[0, 1], [-1, -2]]


def test_gpu_memory_stays_while_workers_use_it_and_no_longer():
    gc.collect()
    before = torch.cuda.memory_allocated()
    dataset = Table(table_rows().cuda())
    with unstall.DataLoader(dataset, None, num_workers=2, multiprocessing_context="spawn") as loader:
        batches = iter(loader)
        dataset.rows = table_rows(100).cuda()
        table_rows(200).cuda()  # it would take the memory of the first rows, if that were free
        assert list(batches) == table_rows().tolist()
    del dataset, loader, batches
    gc.collect()
    assert torch.cuda.memory_allocated() == before
