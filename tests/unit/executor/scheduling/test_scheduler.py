"""The scheduler, driving simulated workers on a simulated clock."""

import heapq
import itertools
import random
import types

import pytest

from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.scheduler import Scheduler
from unstall._executor.scheduling.sizing import Limits
from unstall._rng.seeds import PassInfo
from unstall._sampling.reader import BatchRequest
from unstall._transport.encoding import EncodedBatch
from unstall._transport.messages import Collate, Cost, Done, LoadBatches, LoadSamples

PASS = PassInfo(0, 0, False, 0)
SIZE = 32
ENCODED = EncodedBatch(b"", [])
UNLIMITED = 1 << 40


class Simulation:
    """A scheduler, its workers and a training loop. `seconds` gives the time that each dataset index takes."""

    def __init__(self, workers, seconds, sample_bytes=100, max_bytes=UNLIMITED, max_batches=None):
        limits = Limits(
            workers=workers,
            threads=1,
            tolerates_bad_samples=False,
            splits_batches=True,
            has_default_collation=False,
            max_bytes=max_bytes,
            is_max_bytes_strict=max_bytes < UNLIMITED,
            max_batches=max_batches,
        )
        self.cost_model = CostModel()
        self.scheduler = Scheduler(self.cost_model, limits, lambda size, _: types.SimpleNamespace(block=size))
        self.seconds = seconds
        self.sample_bytes = sample_bytes
        self.now = 0.0
        self.free_at = [0.0] * workers
        self.replies = []  # a heap of the time of arrival, the task's id and the answer
        self.numbers = itertools.count()
        self.tasks = []
        self.deepest = 0
        self.delivered = 0

    def refill(self):
        scheduler = self.scheduler
        while scheduler.room() > 0:
            number = next(self.numbers)
            keys = list(range(number * SIZE, (number + 1) * SIZE))
            scheduler.add_request(BatchRequest(number, number * SIZE, keys, SIZE), PASS)
        scheduler.send_batches()
        self.deepest = max(self.deepest, sum(batch.sent for batch in scheduler.requested))
        for task in scheduler.tasks.outbox:
            self.tasks.append(task)
            heapq.heappush(self.replies, self.perform(task))
        scheduler.tasks.outbox.clear()

    def perform(self, task):
        if isinstance(task, Collate):
            return self.now + 1e-4, task.id, Done(task.id, [ENCODED], Cost(largest=SIZE * self.sample_bytes))
        whole = isinstance(task, LoadBatches)
        keys = [key for batch in task.batches for key in batch.keys] if whole else task.keys
        seconds = sum(map(self.seconds, keys))
        end = max(self.now, heapq.heappop(self.free_at)) + seconds
        heapq.heappush(self.free_at, end)
        cost = Cost(len(keys), seconds, 0.0, seconds, self.sample_bytes * (SIZE if whole else 1))
        return end, task.id, Done(task.id, [ENCODED] * len(task.batches if whole else keys), cost)

    def train(self, steps, step_seconds):
        """The time between each batch and the next."""
        times = []
        for _ in range(steps):
            while True:
                while self.replies and self.replies[0][0] <= self.now:
                    self.scheduler.on_done(heapq.heappop(self.replies)[2])
                self.scheduler.sizing.update()
                self.refill()
                if batch := self.scheduler.next_ready(in_order=True):
                    break
                self.now = self.replies[0][0]
            assert batch.request.number == self.delivered
            self.delivered += 1
            self.scheduler.deliver(batch, self.now)
            self.refill()
            times.append(self.now)
            self.now += step_seconds
        return [later - earlier for earlier, later in itertools.pairwise(times)]


def test_too_little_supply_comes_as_an_even_flow():
    simulation = Simulation(8, lambda _: 0.004)
    gaps = simulation.train(200, 0.005)[20:]
    assert max(gaps) == pytest.approx(SIZE * 0.004 / 8, rel=0.1)


@pytest.mark.parametrize(("sample_bytes", "split_batches"), [(100, 6), (1 << 20, 1)])
def test_large_batches_stay_whole_until_one_split_has_shown_their_rows(sample_bytes, split_batches):
    simulation = Simulation(2, lambda _: 0.004, sample_bytes)
    simulation.cost_model.observe_batches(Cost(SIZE, 0.128, 0.0, 0.128, SIZE * sample_bytes))
    simulation.refill()
    assert sum(isinstance(task, LoadSamples) for task in simulation.tasks) == 2 * split_batches


def test_cheap_batches_are_bundled_whole():
    simulation = Simulation(2, lambda _: 2e-6)
    simulation.train(500, 1e-5)
    recent = simulation.tasks[-10:]
    assert all(isinstance(task, LoadBatches) for task in recent)


def test_a_full_buffer_makes_parts_coarser():
    simulation = Simulation(4, lambda _: 0.001)
    simulation.train(100, 0.05)
    assert isinstance(simulation.tasks[0], LoadSamples)
    assert all(isinstance(task, LoadBatches) for task in simulation.tasks[-10:])


def stragglers():
    draw = random.Random(0)
    return [0.2 if draw.random() < 0.005 else 0.002 for _ in range(60_000)].__getitem__


def test_the_buffer_deepens_to_ride_out_stragglers():
    calm = Simulation(8, lambda _: 0.002)
    rough = Simulation(8, stragglers())
    calm.train(1000, 0.016)
    assert sum(rough.train(1000, 0.016)[200:]) == pytest.approx(799 * 0.016, rel=0.01)
    assert rough.deepest > 2 * calm.deepest


@pytest.mark.parametrize(
    ("limit", "deepest"), [({"max_bytes": 16_000}, 5), ({"max_bytes": 1}, 1), ({"max_batches": 6}, 6)]
)
def test_stragglers_never_push_the_buffer_past_its_limits(limit, deepest):
    simulation = Simulation(8, stragglers(), **limit)
    simulation.train(300, 0.016)
    assert simulation.deepest == deepest


def test_the_buffer_does_not_grow_with_the_workers_when_batches_are_large():
    simulation = Simulation(48, lambda _: 0.01, sample_bytes=2_000_000)
    simulation.train(200, 0.05)
    assert simulation.deepest <= 8


@pytest.mark.parametrize(("step", "saturated"), [(0.001, True), (0.02, False)])
def test_workers_that_never_rest_are_told_from_those_that_do(step, saturated):
    cost_model = CostModel()
    cost_model.observe_batches(Cost(samples=32, loading=0.064, total=0.064))
    for number in range(10):
        cost_model.observe_delivery(number)
        cost_model.observe_request(number + step)
    assert cost_model.are_workers_saturated(32, workers=4) == saturated


def model_with_step(seconds):
    cost_model = CostModel()
    for number in range(10):
        cost_model.observe_delivery(number * seconds)
        cost_model.observe_request((number + 1) * seconds)
    return cost_model


@pytest.mark.parametrize(
    ("step", "cost", "is_slower"),
    [
        pytest.param(0.01, {}, True, id="behind"),
        pytest.param(0.05, {}, False, id="keeping up"),
        pytest.param(0.01, {"cpu": 0.002}, False, id="waiting on storage"),
        pytest.param(0.01, {"encoding": 1e-4}, False, id="cheap copies"),
        pytest.param(0.01, {"largest": 1 << 20}, False, id="rows"),
    ],
)
def test_samples_are_not_copied_at_the_cost_of_workers_that_compute_and_are_behind(step, cost, is_slower):
    cost_model = model_with_step(step)
    usual = Cost(32, loading=0.032, encoding=0.003, total=0.035, largest=100, outside_rows=100, cpu=0.032)
    cost_model.observe_samples(usual._replace(**cost))
    assert cost_model.would_splitting_slow_training(32, workers=2) == is_slower


def test_a_task_that_waited_for_a_core_does_not_deepen_the_buffer():
    def depth_after(**times):
        cost_model = model_with_step(0.005)
        for cost in ({"loading": 0.01}, times):
            cost_model.observe_batches(Cost(32, total=cost["loading"], largest=1 << 20, **cost))
        return cost_model.depth(32, workers=8, is_split=False)

    assert depth_after(loading=0.01) == depth_after(loading=0.2, queued=0.19) < depth_after(loading=0.2)
