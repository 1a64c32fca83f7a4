"""``loader.report()``, on real loaders."""

import _thread
import gc
import os
import pickle
import random
import sys
import time
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils import data

import unstall
from unstall._doctor.recording.digests import digest_of
from unstall._doctor.recording.events import Events
from unstall._doctor.recording.records import Trace
from unstall._inspect.python_objects import heaviest_attribute
from unstall._system import usable_cores
from unstall._transport.messages import Cost
from unstall._worker.profiler import Profiler

from toys import Apply, Shards, slowly, wait_until

DATA_FAULTS = {"short-epoch", "same-shuffle", "duplicate-stream"}


def train(loader, epochs=1, step=0.0):
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step)
    return loader.report()


def kinds(report):
    return [finding.kind for finding in report.findings]


def faults(report):
    return [kind for kind in kinds(report) if kind in DATA_FAULTS]


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Blur:
    def __call__(self, index):
        for _ in range(100_000):
            index += 0
        torch.zeros(1)  # releases the GIL, and must not get the blame
        return index


def test_an_unused_loader_has_an_empty_report():
    report = unstall.DataLoader(range(4)).report()
    assert isinstance(report, unstall.Report)
    assert (report.wait_share, report.findings, report.to_dict()["steps"]) == (0, [], 0)
    assert "no batch" in str(report)
    assert "no batch" in report._repr_html_()


@pytest.mark.slow
def test_a_healthy_loader_has_no_finding_and_says_what_it_decided():
    rows = list(range(10))
    with unstall.DataLoader(rows, num_workers=1) as loader:
        train(loader, step=0.2)
        rows.append(10)
        report = train(loader, step=0.2)
    assert report.findings == []
    assert (report.to_dict()["steps"], report.to_dict()["epochs"]) == (21, 2)
    assert "workers-started: the dataset changed" in str(report)
    assert "test_report.py:" in report.to_dict()["made_at"]


def test_a_report_stands_still_while_the_loader_goes_on():
    loader = unstall.DataLoader(Apply(4))
    report = train(loader)
    before = report.to_dict(), str(report), report._repr_html_()
    train(loader)
    assert (report.to_dict(), str(report), report._repr_html_()) == before
    assert pickle.loads(pickle.dumps(report)).to_dict() == before[0]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"num_workers": 0}, "num_workers=2, threads_per_worker="),
        ({"num_workers": 2}, "Set threads_per_worker="),
        ({"num_workers": 1, "threads_per_worker": 2}, "Set threads_per_worker="),
        ({"num_workers": 0, "threads_per_worker": 2}, "threads_per_worker="),
        ({"num_workers": 2, "mode": "torch"}, "num_workers="),
    ],
)
def test_waiting_for_storage_is_io_bound(options, advice):
    with unstall.DataLoader(Apply(64, slowly(seconds=0.025)), 4, **options) as loader:
        report = train(loader, step=0.005)
    assert (kinds(report)[0], report.wait_share > 0.5) == ("io-bound", True)
    assert advice in report.findings[0].advice


@pytest.mark.slow
def test_computing_is_cpu_bound_and_the_line_is_named():
    with unstall.DataLoader(Apply(640, Blur()), 8, num_workers=1) as loader:
        for _ in range(4):  # on a busy core, one epoch may give too few looks at the stack
            if "The time goes to" in (finding := train(loader).findings[0]).evidence:
                break
    assert finding.kind == "cpu-bound"
    assert "By transform: Blur" in finding.evidence
    first = Blur.__call__.__code__.co_firstlineno
    assert int(finding.evidence.split("test_report.py:")[1].split()[0]) in (first + 1, first + 2)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 4])
def test_the_slow_index_is_named(threads):
    dataset = Apply(400, lambda index: time.sleep(1.5 if index == 207 else 0.001) or index)
    with unstall.DataLoader(dataset, 8, num_workers=2, threads_per_worker=threads, prefetch_factor=2) as loader:
        finding = train(loader, step=0.02).findings[0]
    assert finding.kind == "stragglers"
    assert "indices: 207 (1." in finding.evidence


@pytest.mark.slow
def test_a_slow_key_that_is_a_path_is_named_whole():
    paths = [f"/data/train/images/{number}/a_picture_of_a_cat.jpg" for number in range(200)]
    dataset = Apply(1, lambda path: time.sleep(1.5 if path == paths[107] else 0.001))
    with unstall.DataLoader(dataset, 4, sampler=paths, num_workers=1, collate_fn=len) as loader:
        assert f"indices: {paths[107]!r} (1." in train(loader, step=0.02).findings[0].evidence


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_collation_of_a_stream(workers):
    with unstall.DataLoader(Shards(20), num_workers=workers, collate_fn=lambda samples: burn(0.04)) as loader:
        assert kinds(train(loader))[0] == "slow-collate"


class Whole(data.IterableDataset):
    def __init__(self, length=40):
        self.length = length

    def __len__(self):
        random.random(), np.random.random(), torch.rand(1)
        return self.length

    def __iter__(self):
        return ({"x": torch.full((3,), number), "name": str(number)} for number in range(40))


class Sharded(Whole):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, 40, info.num_workers))


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        (Whole(), {"num_workers": 2}, ["duplicate-stream"]),
        (Whole(), {"num_workers": 1}, []),
        (Sharded(), {"num_workers": 2}, []),
        (Sharded(), {"num_workers": 3, "drop_last": True}, []),
        (Whole(60), {}, ["short-epoch"]),
        (range(3), {"drop_last": True}, ["short-epoch"]),
        (Whole(60), {"steps_per_epoch": 4}, []),
    ],
)
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_what_is_wrong_with_the_data(dataset, options, expected):
    with unstall.DataLoader(dataset, 8, **options) as loader:
        assert faults(train(loader, 2)) == expected


def test_an_epoch_that_is_left_or_resumed_is_not_short():
    class Sampler:
        def __len__(self):
            return 6

        def __iter__(self):
            return iter(range(6))

    loader = unstall.DataLoader(range(6), sampler=Sampler())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 5
    assert faults(train(loader)) == []


@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_a_source_that_runs_dry_is_short():
    class Once:
        items = iter(range(3))

        def __iter__(self):
            yield from self.items

    with unstall.prefetch(Once()) as source:
        (finding,) = train(source, 2).findings
    assert (finding.kind, "Pass 2 over Once was empty" in finding.evidence) == ("short-epoch", True)


def test_asking_for_a_length_leaves_no_draw():
    def next_draws(make):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        for _ in make(Whole(), 8):
            pass
        return random.random(), np.random.random(), torch.rand(1).item()

    assert next_draws(unstall.DataLoader) == next_draws(data.DataLoader)


@pytest.mark.parametrize(
    ("shuffle", "sets_epoch", "trains", "expected"),
    [(True, False, True, ["same-shuffle"]), (True, True, True, []), (False, False, True, []), (True, False, False, [])],
)
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_a_shuffle_that_repeats(shuffle, sets_epoch, trains, expected):
    sampler = data.DistributedSampler(range(20), 1, 0, shuffle=shuffle)
    loader = unstall.DataLoader(range(20), 4, sampler=sampler)
    next(iter(loader))  # a look at the data
    for epoch in range(3):
        batches = iter(loader)
        sampler.set_epoch(epoch * sets_epoch)
        with torch.set_grad_enabled(trains):
            for _ in range(len(loader)):  # as Lightning does
                next(batches)
    assert faults(loader.report()) == expected


@pytest.mark.slow
def test_recording_is_bounded():
    events, loader = Events(), unstall.DataLoader(range(4))

    def record(epochs):
        for epoch in range(epochs):
            events.decide("workers-started", f"reason {epoch}")
            events.started(loader, epoch, epoch + 0.1)
            events.worked(Cost(4, total=0.1), None)
            events.delivered(epoch + 0.2, epoch + 0.3)
            events.ended(epoch + 0.6, epoch + 0.7)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        full = record(5000)
        assert record(10_000) < full + 200_000
    finally:
        tracemalloc.stop()
    assert events.stats().steps.batches == 15_000


def test_a_report_keeps_nothing_of_the_loader_alive():
    loader = unstall.DataLoader(dataset := Whole())
    report, reference = train(loader), weakref.ref(dataset)
    del loader, dataset
    gc.collect()
    assert (reference(), report.to_dict()["steps"]) == (None, 40)


def test_the_profiler_leaves_no_thread_and_no_setting_behind():
    threads, interval, profiler = _thread._count(), sys.getswitchinterval(), Profiler(0)
    profiler.begin()
    time.sleep(0.05)
    profiler.begin()
    time.sleep(0.3)
    inner, outer = Trace(*profiler.end()), Trace(*profiler.end())
    assert outer.seconds < 0.3 <= inner.seconds
    wait_until(lambda: _thread._count() <= threads and sys.getswitchinterval() == interval)


def test_digests_follow_the_contents():
    def sample(value):
        return {"x": torch.full((300, 300), value, dtype=torch.bfloat16), "y": [np.arange(3), "cat"]}

    assert digest_of(sample(1)) == digest_of(sample(1)) != digest_of(sample(2))
    assert digest_of((object(), 1)) is None


def test_the_heaviest_attribute_is_found_at_any_depth():
    dataset = Apply(1)
    dataset.pixels, dataset.names = np.zeros(10**7), ["same"] * 50_000
    dataset.splits = {"train": [{"path": f"image_{i}", "box": [i + 999, i + 1000]} for i in range(20_000)]}
    holding = heaviest_attribute(data.Subset(dataset, [0]))
    assert holding.name == "dataset.dataset.splits['train']"
    assert (holding.objects, holding.bytes) == (pytest.approx(100_000, rel=0.1), pytest.approx(7.5e6, rel=0.3))

    dataset.frame = pd.DataFrame({"text": pd.Series([f"{i:500}" for i in range(20_000)], dtype=object)})
    assert heaviest_attribute(dataset).name == "dataset.frame['text']"
    assert heaviest_attribute(data.TensorDataset(torch.zeros(10_000))) is None


def test_a_stream_with_fewer_shards_than_workers_is_not_told_to_add_any():
    class Slow(Shards):
        def __iter__(self):
            return map(slowly(tuple, 0.02), super().__iter__())

    (finding,) = train(unstall.DataLoader(Slow(40, 0, 0, 0), 4, num_workers=4)).findings
    assert "3 of 4 workers had no share" in finding.evidence
    assert ("only 1 shard" in finding.advice, finding.predicted_rate) == (True, None)


class Chunks(Apply):
    kept = None

    def __getitem__(self, index):
        if index // 64 != self.kept:
            self.kept = index // 64
            time.sleep(0.3)
        return index


@pytest.mark.slow
def test_reading_in_chunks_is_no_straggler():
    (finding,) = train(unstall.DataLoader(Chunks(640), 8, num_workers=2), step=0.005).findings
    assert (finding.kind, "reads in chunks" in finding.evidence) == ("io-bound", True)
    assert "multiple of the chunk" in finding.advice


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="needs an affinity of several cores")
@pytest.mark.parametrize("workers", [1, 2])
def test_an_affinity_of_one_core_is_named(workers):
    def confine(_worker):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    loader = unstall.DataLoader(Apply(400, lambda _: burn(0.005) or 0), 8, num_workers=workers, worker_init_fn=confine)
    finding = train(loader).findings[0]
    assert "affinity confines them to 1 core" in finding.evidence
    assert "os.sched_setaffinity" in finding.advice
