"""``threads_per_worker``."""

import concurrent.futures
import contextlib
import http.server
import itertools
import multiprocessing
import threading
import time
import urllib.request

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply, Diary, draws, epoch, slowly, starts, values, wait_until


@contextlib.contextmanager
def slow_server():
    """Answers /N with N after a delay, and notes the most requests that it had at once."""
    lock, counts = threading.Lock(), {"now": 0, "most": 0}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with lock:
                counts["now"] += 1
                counts["most"] = max(counts.values())
            time.sleep(0.1)
            with lock:
                counts["now"] -= 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path[1:].encode())

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, counts
        finally:
            server.shutdown()


@pytest.mark.many_cases
@pytest.mark.parametrize("batch_size", [2, 48])
@pytest.mark.parametrize(("workers", "threads"), [(0, 16), (2, 8)])
def test_many_requests_are_in_flight_and_the_order_holds(system, workers, threads, batch_size):
    with slow_server() as (port, counts):

        def fetch(index):
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/{index}"
            ) as response:
                return int(response.read())

        loader = unstall.DataLoader(Apply(96, fetch), batch_size, num_workers=workers, threads_per_worker=threads)
        assert values(loader) == list(range(96))
    assert 8 < counts["most"] <= 16


class Backwards(data.Sampler):
    def __iter__(self):
        return iter(range(29, -1, -1))


class AtOnce(Apply):
    def __getitems__(self, indices):
        return [-index for index in indices]


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", [Apply, AtOnce])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options", [{"batch_size": 5, "shuffle": True}, {"batch_size": None}, {"batch_size": 4, "sampler": Backwards()}]
)
def test_batches_and_generators_are_torchs(kind, workers, options):
    def history(make, **more):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1)
        loader = make(kind(30, slowly(int, 0.001)), num_workers=workers, generator=generator, **options, **more)
        found = [epoch(itertools.islice(loader, count)) for count in (None, 5, 6, None)]
        return found, generator.get_state().tolist(), torch.rand(()).item()

    assert history(unstall.DataLoader, threads_per_worker=4) == history(data.DataLoader)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_at_its_turn_and_iteration_goes_on(workers):
    dataset = Apply(12, lambda index: 12 // (index - 5) and index)
    batches = iter(unstall.DataLoader(dataset, 4, num_workers=workers, threads_per_worker=8))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError, match="dataset index 5"):
        next(batches)
    assert values(batches) == [8, 9, 10, 11]


def test_draws_differ_between_workers_and_epochs_and_collation_is_seeded():
    rng = np.random.default_rng(0)
    dataset = Apply(32, slowly(lambda index: [*draws(index).tolist()[1:], rng.random()]))
    loader = unstall.DataLoader(dataset, 4, True, num_workers=2, threads_per_worker=4, collate_fn=torch.tensor)
    assert len(torch.cat([*loader, *loader]).double().unique()) > 250

    def collated(threads):
        torch.manual_seed(0)
        options = {"num_workers": 2, "threads_per_worker": threads, "collate_fn": lambda _: torch.rand(1)}
        return values(unstall.DataLoader(Apply(32, slowly()), 4, **options))

    assert collated(4) == collated(1)


def test_fixed_noise_turns_threads_off_with_a_warning():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="to keep the noise fixed"):
        list(unstall.DataLoader(Apply(4, lambda _: rng.random()), num_workers=1, threads_per_worker=2))


def test_workers_stay_unless_loading_edits_the_dataset():
    boxes = [[1] for _ in range(16)]

    def double(index):
        boxes[index][0] *= 2
        return boxes[index][0]

    editing, plain = (
        unstall.DataLoader(Apply(16, slowly(load)), 4, num_workers=2, threads_per_worker=4) for load in (double, int)
    )
    assert [values(editing) for _ in range(4)] == [[2] * 16] * 4
    assert ([values(plain) for _ in range(4)], starts(plain)) == ([list(range(16))] * 4, 1)


def test_the_main_process_threads_stop_with_the_iterator_and_never_cross_the_boundary(tmp_path):
    diary, before = Diary(tmp_path / "loads"), threading.active_count()
    loader = unstall.DataLoader(Apply(12, diary.write), 4, threads_per_worker=32)
    assert values(loader) == sorted(diary.settled())
    next(iter(loader))
    wait_until(lambda: threading.active_count() <= before)
    held = iter(loader)
    next(held)
    loader.close()
    wait_until(lambda: threading.active_count() <= before)
    assert values(held) == list(range(4, 12))


def test_the_main_process_threads_keep_to_the_byte_bound(tmp_path):
    diary = Diary(tmp_path / "loads")
    dataset = Apply(100, lambda index: torch.zeros(250_000) + diary.write(index))
    batches = iter(unstall.DataLoader(dataset, 2, threads_per_worker=16, max_buffer_bytes=4_500_000))
    next(batches), next(batches)
    assert len(diary.settled()) == 6


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"threads_per_worker": 0}, "threads_per_worker should be"),
        ({"num_workers": "many"}, "or 'auto'"),
        ({"on_error": "ignore"}, "'raise', 'skip' or 'replace'"),
        ({"max_errors": -1}, "max_errors should be"),
        ({"threads_per_worker": 2, "mode": "torch"}, "threads_per_worker cannot be used with mode='torch'"),
        ({"num_workers": "auto", "mode": "torch"}, "'auto' cannot be used with mode='torch'"),
        ({"threads_per_worker": 2, "stream": True}, "IterableDataset: its iterator gives one"),
        ({"num_workers": "auto", "stream": True}, "IterableDataset: its shards"),
        ({"on_error": "skip", "stream": True}, "IterableDataset: its iterator cannot go on"),
    ],
)
def test_what_cannot_work_says_why(options, words):
    dataset = data.ChainDataset([]) if options.get("stream") else Apply(4)
    with pytest.raises(ValueError, match=words):
        unstall.DataLoader(dataset, **{name: value for name, value in options.items() if name != "stream"})


def fill_together(barrier):
    """The tensor is large enough for torch to ask for its thread pool."""
    barrier.wait(10)
    return torch.ones(60_000).sum().item()


@pytest.mark.slow
def test_a_datasets_own_threads_may_all_use_torch_first():
    def load(_):
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            return sum(pool.map(fill_together, [threading.Barrier(8)] * 8))

    for _ in range(15):
        assert values(unstall.DataLoader(Apply(1, load), num_workers=1)) == [8 * 60_000]


def load_on_threads(workers):
    barrier = threading.Barrier(8)
    loader = unstall.DataLoader(
        Apply(8, lambda _: fill_together(barrier)), 8, num_workers=workers, threads_per_worker=8
    )
    assert values(loader) == [60_000] * 8


@pytest.mark.slow
def test_a_workers_threads_may_all_use_torch_first():
    for _ in range(15):
        load_on_threads(1)


def test_the_threads_of_a_forked_main_process_may_all_use_torch_first():
    def train():
        torch.set_num_threads(1)
        for _ in range(15):
            process = fork.Process(target=load_on_threads, args=(0,))
            process.start()
            process.join()
            assert process.exitcode == 0

    fork = multiprocessing.get_context("fork")
    parent = fork.Process(target=train)
    parent.start()
    parent.join()
    assert parent.exitcode == 0
