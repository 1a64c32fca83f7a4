"""Findings are pure functions of a record, so these need no process and no clock."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstall._doctor.recording.audit.streams import is_same_stream
from unstall._doctor.recording.durations import DurationHistogram
from unstall._doctor.recording.records import DataFault, Decision
from unstall._inspect.python_objects import PythonObjects

from pretend import Run

STREAM = {"iterable": True, "by_sample": False}
RARE = dict.fromkeys(range(99, 800, 200), 0.5)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda: Run().epoch(cpu=0.01), id="workers keep up"),
        pytest.param(lambda: Run(0).epochs(50, batches=2), id="short epochs with no workers"),
        pytest.param(lambda: Run().epochs(3, batches=500), id="restarts between long epochs"),
        pytest.param(lambda: Run().epoch(pause={30: 5.0, 60: 5.0}), id="validation and checkpoints"),
        pytest.param(lambda: Run().epochs(3, between=9.0, ends=False), id="validation after Lightning's epochs"),
        pytest.param(lambda: Run().epoch(batches=2, start=0.3, ends=False), id="a sanity check"),
        pytest.param(lambda: Run().epochs(5, between=60.0, batches=10, blocked=0.1), id="a loader that is seldom used"),
        pytest.param(lambda: Run().epoch(imports=5.0), id="the only start"),
        pytest.param(lambda: Run().epoch(slow={403: 0.12}), id="one hiccup"),
        pytest.param(lambda: Run().epoch(handover=0.002), id="torch's usual handover"),
        pytest.param(lambda: Run(16, cores=2).epoch(blocked=0.1), id="many workers that sleep"),
        pytest.param(lambda: Run(0).epoch(step=0.0), id="a quick pass with no step"),
        pytest.param(lambda: Run(0).epoch(cpu=0.005, step=0.0, pause=dict.fromkeys(range(3, 100, 4), 1.0)), id="RL"),
        pytest.param(lambda: Run(), id="never used"),
    ],
)
def test_a_healthy_loader_has_no_finding(run):
    assert run().kinds() == []


@pytest.mark.parametrize(
    ("run", "kinds"),
    [
        (lambda: Run().epoch(blocked=0.064), ["io-bound"]),
        (lambda: Run(0).epochs(20, batches=3, blocked=0.064), ["io-bound"]),
        (lambda: Run().epoch(blocked=0.8), ["io-bound"]),  # every sample is long, so none straggles
        (lambda: Run().epoch(blocked=0.064, pause={50: 60.0}).epoch(blocked=0.064), ["io-bound"]),
        (lambda: Run().epochs(5, batches=20, blocked=0.1), ["io-bound"]),
        (lambda: Run().epoch(cpu=0.064), ["cpu-bound"]),
        (lambda: Run(2, cores=2).epoch(cpu=0.064, queued=0.2), ["cpu-bound"]),  # other programs hold the cores
        (lambda: Run().epoch(handover=0.02), ["cpu-bound"]),
        (lambda: Run(8, cores=2).epoch(cpu=0.064, queued=0.192), ["oversubscribed", "cpu-bound"]),
        (lambda: Run(2, cores=4, local_ranks=8).epoch(cpu=0.064, queued=0.192), ["oversubscribed", "cpu-bound"]),
        (lambda: Run(4, cores=2).epoch(cpu=0.018, blocked=0.07, queued=0.07), ["io-bound"]),
        (lambda: Run(12, cores=2).epoch(cpu=0.064, queued=0.9, handover=0.2), ["oversubscribed", "cpu-bound"]),
        (lambda: Run().epoch(slow=RARE), ["stragglers"]),
        (lambda: Run(by_sample=False).epoch(slow=RARE), ["stragglers"]),
        (lambda: Run().epoch(blocked=0.8, step=0.5, slow={99: 20.0, 499: 20.0}), ["stragglers"]),
        (lambda: Run(1).epoch(collate=0.04), ["slow-collate"]),
        (lambda: Run(1).epoch(collate=0.04, blocked=0.02), ["slow-collate", "io-bound"]),
        (lambda: Run().epoch(sampler=0.02), ["slow-sampler"]),
        (lambda: Run().epochs(30, batches=2), ["epoch-start"]),
        (lambda: Run().epochs(2, imports=5.0, blocked=0.064), ["epoch-start", "io-bound"]),
        (lambda: Run(batches_per_epoch=500).epoch(imports=5.0, ends=False), ["epoch-start"]),  # cut by --steps
        (lambda: Run(batches_per_epoch=500_000).epoch(imports=5.0, ends=False), []),
    ],
)
def test_the_true_cause_comes_first(run, kinds):
    assert run().kinds() == kinds


def test_the_wait_share_leaves_out_pauses_and_the_time_between_epochs():
    run = Run(0).epochs(3, between=50.0, cpu=0.01, step=0.03, handover=0.0, pause={40: 20.0})
    assert run.report().wait_share == pytest.approx(0.25)


def test_a_loader_that_gives_one_batch_for_each_iter():
    run = Run().epochs(40, batches=1, step=0.02, ends=False)
    assert run.report().wait_share == pytest.approx(0.5, abs=0.01)
    assert run.kinds() == ["epoch-start"]


def test_a_boundary_is_split_into_its_parts():
    finding = Run(4).epochs(3, batches=3, step=0.02, start=0.1, imports=2.0, blocked=0.05).first()
    assert "100 ms starting workers, 2.0 s imports, 50 ms refilling, 10 ms stopping workers" in finding.evidence
    assert finding.predicted_rate == pytest.approx(50)
    assert finding.advice.startswith("Use unstall.DataLoader")


def test_a_restart_of_unstalls_workers_comes_with_its_reason():
    run = Run(kind="unstall", persistent=None).epochs(30, batches=2)
    run.stats.decisions[Decision("workers-started", "the dataset changed")] = 29
    assert "the dataset changed" in run.first().advice
    assert run.report().to_dict()["decisions"] == [
        {"kind": "workers-started", "reason": "the dataset changed", "count": 29}
    ]


def test_supply_is_set_beside_demand():
    finding = Run(4).epoch(blocked=0.199, cpu=0.001).first()
    for words in ("20 batches/s from 4 workers", "use 100", "every 4 steps", "200 ms, with 1 ms on a core"):
        assert words in finding.evidence
    assert "data.py:7 in __getitem__ (100%). By transform: Decode (100%)" in finding.evidence


@pytest.mark.parametrize(
    ("run", "words", "rate"),
    [
        (lambda: Run().epoch(blocked=0.064), "unstall.DataLoader with threads_per_worker=8", 100),
        (lambda: Run(0).epoch(blocked=0.064), "num_workers=2, threads_per_worker=8", 100),
        (lambda: Run(kind="unstall").epoch(blocked=0.064), "Set threads_per_worker=8", 100),
        (lambda: Run(**STREAM, shards=64).epoch(blocked=0.064), "Set num_workers=10.", 100),
        (lambda: Run(**STREAM, shards=4).epoch(blocked=0.064), "Set num_workers=4.", 62.5),
        (lambda: Run(**STREAM).epoch(blocked=0.064), "Set num_workers=10, if the stream has a shard for each", None),
        (lambda: Run(**STREAM, shards=1).epoch(blocked=0.064), "only 1 shard", None),
        (lambda: Run(suits_threads=False).epoch(blocked=0.064), "unstall.DataLoader with num_workers=10.", 100),
        (lambda: Run(kind="unstall", installed=True).epoch(blocked=0.064), "install(threads_per_worker=8)", 100),
        (lambda: Run(2, cores=4).epoch(cpu=0.064), "num_workers=4", None),  # which fills the cores
        (lambda: Run(32, cores=128, has_image_transforms=True).epoch(4000, cpu=1.0), "num_workers=64", None),
        (lambda: Run().epoch(500, cpu=0.024), "num_workers=4", 100),
        (lambda: Run(32, cores=128).epoch(4000, cpu=1.0), "num_workers=64", 64),
        (lambda: Run(32, **STREAM, shards=99).epoch(4000, blocked=1.0), "num_workers=64", 64),
        (lambda: Run(2, cores=2).epoch(cpu=0.064), "unstall.cache(dataset", None),
        (lambda: Run(8, cores=2).epoch(cpu=0.064, queued=0.192), "Set num_workers=2", 31.25),
        (lambda: Run(2, cores=2, collate_fn="pad").epoch(collate=0.04), "Make pad cheaper", 100),
        (lambda: Run().epoch(sampler=0.02), "Shuffler.__iter__", 100),
        (lambda: Run(iterable=True).epochs(30, batches=2), "persistent_workers=True", 100),
    ],
)
def test_advice_names_the_change_and_the_rate(run, words, rate):
    finding = run().first()
    assert words in finding.advice
    assert finding.predicted_rate == (rate and pytest.approx(rate, rel=0.03))


@pytest.mark.parametrize(("cpu", "kind", "words"), [(0.002, "io-bound", "=16"), (0.05, "cpu-bound", "num_workers=8")])
def test_threads_that_wait_for_the_gil_are_not_waiting_for_storage(cpu, kind, words):
    run = Run(8).epoch(cpu=cpu, blocked=0.2 - cpu)
    run.setup = dataclasses.replace(run.setup, workers=2, threads=4)
    assert (run.kinds(), words in run.first().advice) == ([kind], True)
    assert "40 batches/s from 2 workers of 4 threads" in run.first().evidence


RAY = {"kind": "unstall", "remote": True, "cores": 1024}


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: Run(2, cores=2).epoch(cpu=0.064), "no free core"),
        (lambda: Run(2, cores=2).epoch(2000, cpu=0.001, step=0.0), "no free core"),
        (lambda: Run(4, cores=8).epoch(500, cpu=0.02, queued=0.06), "no free core"),
        (lambda: Run(2, cores=64).epoch(2000, cpu=0.001, step=0.0), "a larger batch_size"),
        (lambda: Run(2, **RAY).epoch(2000, cpu=0.001, step=0.0), 'leave out backend="ray"'),
        (lambda: Run(2, **RAY).epoch(2000, cpu=0.0006, queued=0.0025, step=0.0), 'leave out backend="ray"'),
        (lambda: Run(4, **RAY).epoch(500, cpu=0.02, queued=0.06), "num_cpus in ray_options"),
    ],
)
def test_the_cores_are_blamed_only_if_they_are_taken(run, words):
    advice = run().first().advice
    assert words in advice
    assert ("no free core" in advice) == (words == "no free core")


def test_a_cache_is_not_advised_twice():
    assert "unstall.cache" not in Run(2, cores=2, cached=True).epoch(cpu=0.064).first().advice
    assert "unstall.cache" not in Run(cached=True).epoch(blocked=0.064).first().advice


def test_stragglers_are_named_slowest_first():
    finding = Run().epoch(slow={99: 0.5, 299: 0.9, 499: 0.7}).first()
    assert "299 (900 ms), 499 (700 ms), 99 (500 ms)." in finding.evidence


def test_memory_needs_both_a_measurement_and_a_cause():
    heavy = PythonObjects("dataset.boxes", 3_000_000, 300_000_000)
    assert "dataset.boxes" in Run(python_objects=heavy).epoch().memory(20e6, 200e6).first().evidence
    assert Run(python_objects=heavy).epoch().memory(20e6, 25e6).kinds() == []
    assert Run(python_objects=PythonObjects("dataset.paths", 5000, 400_000)).epoch().memory(200e6, 200e6).kinds() == []
    assert Run().epoch().memory(*[100e6, 900e6] * 8).kinds() == []
    assert "unstall.cache" in Run().epoch().memory(*range(10**8, 10**9, 10**8)).first().advice


@pytest.mark.parametrize(
    ("one", "other", "is_duplicate"),
    [
        ([1, 2, 3, 4], [1, 2, 3, 4, 5], True),
        (list(range(20)), list(range(20))[::-1], True),
        ([0, 2, 4, 6], [1, 3, 5, 7], False),
        ([7] * 50, [7] * 50, False),
        ([0, 1, 2] * 50, [0, 1, 2] * 50, False),
        ([1, 2, None, 4], [1, 2, None, 4], False),
    ],
)
def test_streams_are_duplicates_only_if_their_samples_show_it(one, other, is_duplicate):
    assert is_same_stream(one, other) == is_duplicate


def test_wrong_data_comes_before_lost_time():
    run = Run().epochs(3, blocked=0.064)
    run.stats.faults["same-shuffle"] = DataFault("same-shuffle", "It repeats.", "Call set_epoch.")
    assert run.kinds() == ["same-shuffle", "io-bound"]


def test_outliers_are_judged_against_the_median():
    durations = DurationHistogram()
    for seconds in (0.3, 0.3, 5.0):
        durations.add(seconds)
    assert durations.outliers(100, 5.6 + 97 * 0.001, 10) == (3, pytest.approx(5.6))
    assert durations.outliers(3, 5.6, 10) == (1, 5.0)


seconds = st.sampled_from([0.0, 1e-6, 0.003, 0.07, 2.0])


@given(
    workers=st.sampled_from([0, 1, 5]),
    setup=st.fixed_dictionaries(
        {
            "kind": st.sampled_from(["torch", "unstall", "prefetch"]),
            "cores": st.sampled_from([0.5, 2, 64]),
            "threads": st.sampled_from([1, 64]),
            **dict.fromkeys(
                ["iterable", "by_sample", "torch_mode", "persistent", "has_prefetch_factor", "remote"], st.booleans()
            ),
        }
    ),
    epochs=st.integers(0, 3),
    batches=st.sampled_from([0, 1, 2, 40]),
    costs=st.fixed_dictionaries(
        dict.fromkeys(["step", "start", "cpu", "blocked", "queued", "collate", "sampler", "handover"], seconds)
    ),
    slow=st.sampled_from([{}, {99: 30.0}]),
)
def test_any_record_gives_a_sound_report(workers, setup, epochs, batches, costs, slow):
    report = Run(workers, **setup).epochs(epochs, batches=batches, slow=slow, **costs).report()
    assert 0 <= report.wait_share <= 1
    lost = [finding.seconds_lost for finding in report.findings]
    assert lost == sorted(lost, reverse=True)
    assert sum(lost) <= report.to_dict()["wait_seconds"] + 1e-6
    assert all(finding.evidence and finding.advice for finding in report.findings)
    assert json.dumps(report.to_dict(), allow_nan=False)
    assert all(finding.kind in str(report) and finding.kind in report._repr_html_() for finding in report.findings)
