"""How the scheduler adapts to workers that are a round trip away, on a simulated clock."""

import pytest

from unstall._pool.round_trips import MAX_EXTRA_TASKS, RoundTripEstimator
from unstall._transport.messages import Collate, LoadBatches, LoadSamples

from unit.executor.scheduling.test_scheduler import SIZE, Simulation


class Remote(Simulation):
    def __init__(self, trip, *args, **options):
        super().__init__(*args, **options)
        self.trip = trip
        self.cost_model.round_trips.observe(trip, None)

    def perform(self, task):
        end, *rest = super().perform(task)
        return end + self.trip, *rest


@pytest.mark.parametrize("trip", [0.001, 0.02, 0.2])
@pytest.mark.parametrize("seconds", [0.0005, 0.02])
def test_a_long_trip_does_not_slow_the_flow(trip, seconds):
    gaps = Remote(trip, 4, lambda _: seconds).train(1200, 0)[400:]
    assert sum(gaps) / len(gaps) == pytest.approx(SIZE * seconds / 4, rel=0.05)


def test_tasks_grow_with_the_trip():
    def samples_in_a_task(trip):
        simulation = Remote(trip, 8, lambda _: 0.001)
        simulation.train(600, 0)
        task = next(task for task in reversed(simulation.tasks) if not isinstance(task, Collate))
        return len(task.keys) if isinstance(task, LoadSamples) else SIZE * len(task.batches)

    assert samples_in_a_task(1e-5) < samples_in_a_task(3e-4) < SIZE < samples_in_a_task(0.05)


def test_large_batches_cross_the_network_once_and_keep_within_the_bytes():
    simulation = Remote(0.2, 8, lambda _: 0.005, sample_bytes=150_000, max_bytes=10 * SIZE * 150_000)
    simulation.train(100, 0)
    assert all(isinstance(task, LoadBatches) for task in simulation.tasks[-50:])
    assert simulation.deepest == 10


@pytest.mark.parametrize(
    ("trip", "service", "at_once", "window"),
    [
        (0.001, 2.0, 1, 1),
        (0.001, 0.02, 1, 2),
        (0.001, 0.02, 4, 5),
        (0.05, 0.021, 1, 6),
        (1.0, 1e-4, 1, 1 + MAX_EXTRA_TASKS),
    ],
)
def test_a_worker_holds_enough_tasks_to_cover_the_trip(trip, service, at_once, window):
    round_trips = RoundTripEstimator()
    assert round_trips.tasks_to_hold(at_once) == at_once
    round_trips.observe(trip, service)
    assert round_trips.tasks_to_hold(at_once) == window


def test_few_large_results_are_on_the_way_at_once():
    round_trips = RoundTripEstimator()
    round_trips.observe(0.2, 0.01, 40 << 20)
    assert round_trips.tasks_to_hold(1) == 2
