"""The dispatcher, serving real samplers from a pool without processes, on a clock that only the test moves."""

import gc
import weakref

import pytest
import torch
from torch.utils import data

from unstall._executor import worker_factory
from unstall._executor.delivery import Delivery
from unstall._executor.shared import SharedExecutor
from unstall._executor.worker_manager import WorkerManager
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.history import PassHistory
from unstall._sampling.predictor import PassOrigin
from unstall._transport.failure import Failure
from unstall._transport.messages import Collate, CopyFacts, LoadBatches, LoadSamples, Retry

from fakes import UNCHANGED, FakeClock, FakeEvents, FakeLauncher, finish, keys_loaded_by, make_settings

SIZE = 16
ALL_KEYS = list(range(SIZE))
IN_ORDER = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]
CHEAP = 1e-5  # seconds for a sample, at which batches are loaded whole
EXPENSIVE = 5e-3  # and at which they are split
CHANGED = CopyFacts(changed="dataset.last")
UNCHECKED = CopyFacts(unread=((1, "dataset.records"),))


class Rig:
    """Serves passes as a loader does. `intercept` sees each task first, and returns True if it has dealt with it."""

    def __init__(self, sampler, sample_seconds, step_seconds, **settings):
        self.settings = make_settings(
            dataset=ALL_KEYS, index_sampler=data.BatchSampler(sampler, 4, drop_last=False), **settings
        )
        self.sample_seconds = sample_seconds
        self.step_seconds = step_seconds
        self.intercept = lambda pool, task: False
        self.facts = UNCHANGED
        self.clock = FakeClock()
        self.events = FakeEvents()
        self.history = PassHistory()
        self.launcher = FakeLauncher(self.clock, self._respond)
        self.manager = WorkerManager(self.events, self.clock)

    def _respond(self, pool, task):
        if not self.intercept(pool, task):
            pool.answer(finish(task, self.sample_seconds, self.facts))

    def begin_pass(self):
        cursor = SamplerCursor(self.settings, self.history, self.events, None)
        origin = PassOrigin(cursor, self.history)
        factory = self.manager.factory(self.settings)
        executor = SharedExecutor(self.settings, cursor, origin, self.manager, factory, Delivery(None))
        cursor.start()
        origin.settle(cursor)
        executor.begin()
        return executor

    def take_all(self, executor):
        batches = []
        for batch in iter(executor.take, None):
            batches.append(batch)
            self.clock.now += self.step_seconds
        return batches

    def run_pass(self):
        return self.take_all(self.begin_pass())

    def refuse_once(self, reason, condition):
        def intercept(pool, task):
            if not condition(task):
                return False
            self.intercept = lambda pool, task: False
            pool.answer(Retry(task.id, reason, CHANGED if reason == "changed" else None))
            return True

        self.intercept = intercept

    def tasks(self, pass_number):
        """All that were submitted for a pass. One that was withdrawn and put back counts once."""
        tasks = []
        for pool in self.launcher.pools:
            tasks += {task.id: task for task, _, _ in pool.submissions}.values()
        return [task for task in tasks if task.header.pass_info.number == pass_number]

    def loaded(self, pass_number):
        return [key for task in self.tasks(pass_number) for key in keys_loaded_by(task)]

    def forget_tasks(self):
        """For when a wrong prediction has run several passes ahead."""
        for pool in self.launcher.pools:
            pool.submissions.clear()

    def starts(self):
        return self.events.reasons("workers-started")


@pytest.fixture
def make_rig(monkeypatch):
    rigs = []

    def make(sampler=range(SIZE), sample_seconds=CHEAP, step_seconds=0.1, **settings):
        torch.manual_seed(0)
        rig = Rig(sampler, sample_seconds, step_seconds, **settings)
        monkeypatch.setattr(worker_factory, "_local_launcher", lambda *_: rig.launcher)
        rigs.append(rig)
        return rig

    yield make
    for rig in rigs:
        rig.manager.close()


def shuffle():
    return data.RandomSampler(ALL_KEYS)


def flat(batches):
    return [key for batch in batches for key in batch]


def torch_passes(draws_after_each_pass):
    """The batches of torch's own loader, if the user draws so many numbers after each pass."""
    torch.manual_seed(0)
    loader = data.DataLoader(ALL_KEYS, 4, shuffle=True, collate_fn=list)
    passes = []
    for draws in draws_after_each_pass:
        passes.append(list(loader))
        torch.rand(draws)
    return passes


def run_passes(rig, draws_after_each_pass):
    passes = []
    for draws in draws_after_each_pass:
        passes.append(rig.run_pass())
        torch.rand(draws)
    return passes


# Predictions


def test_a_right_prediction_loads_the_next_pass_early_and_only_once(make_rig):
    expected = torch_passes([0, 0])
    rig = make_rig(shuffle())
    assert rig.run_pass() == expected[0]
    assert rig.loaded(1) == flat(expected[1])
    assert all(task.header.early for task in rig.tasks(1))
    assert rig.run_pass() == expected[1]
    assert rig.loaded(1) == flat(expected[1])
    assert rig.events.reasons("forecast-missed") == []
    assert rig.starts() == ["the first epoch"]


def test_a_wrong_prediction_is_dropped_and_changes_no_batch(make_rig):
    expected = torch_passes([1, 0])
    rig = make_rig(shuffle())
    run_passes(rig, [1])
    early_attempts = {task.header.attempt for task in rig.tasks(1)}
    assert rig.run_pass() == expected[1]
    assert len(rig.events.reasons("forecast-missed")) == 1
    # A new attempt makes workers check their copy of the dataset before they load a sample again.
    reloads = [task for task in rig.tasks(1) if task.header.attempt not in early_attempts]
    assert flat(map(keys_loaded_by, reloads)) == flat(expected[1])
    assert rig.starts() == ["the first epoch"]


def test_the_tasks_of_a_wrong_prediction_are_withdrawn(make_rig):
    rig = make_rig(shuffle())
    rig.intercept = lambda pool, task: task.header.early  # no worker gets to them
    run_passes(rig, [1])
    (pool,) = rig.launcher.pools
    early_ids = set(pool.queued)
    assert early_ids
    rig.begin_pass()
    assert early_ids.isdisjoint(pool.queued)


def test_after_a_miss_no_pass_is_predicted_until_a_prediction_would_have_been_right(make_rig):
    rig = make_rig(shuffle())
    run_passes(rig, [1])
    rig.forget_tasks()
    rig.run_pass()
    assert rig.loaded(2) == []
    rig.run_pass()
    assert sorted(rig.loaded(3)) == ALL_KEYS


def test_equal_draws_between_passes_are_predicted_too(make_rig):
    expected = torch_passes([5] * 5)
    rig = make_rig(shuffle())
    assert run_passes(rig, [5]) == expected[:1]
    rig.forget_tasks()
    assert run_passes(rig, [5] * 3) == expected[1:4]
    assert rig.loaded(4) == flat(expected[4])
    assert len(rig.events.reasons("forecast-missed")) == 1


def test_an_unknown_sampler_is_never_predicted(make_rig):
    rig = make_rig(sampler=list(ALL_KEYS), read_ahead=2)
    executor = rig.begin_pass()
    assert rig.loaded(0) == flat(IN_ORDER[:2])
    assert rig.take_all(executor) == IN_ORDER
    assert rig.loaded(1) == []


def test_workers_that_will_not_stay_load_only_their_own_pass(make_rig):
    rig = make_rig(persistent=False, read_ahead=2)
    executor = rig.begin_pass()
    assert executor.take() == IN_ORDER[0]
    assert rig.loaded(0) == ALL_KEYS
    assert rig.take_all(executor) == IN_ORDER[1:]
    assert rig.loaded(1) == []


def test_a_failed_batch_drops_what_was_loaded_for_the_next_pass(make_rig):
    def fail_the_last_batch(pool, task):
        if task.header.early or 15 not in keys_loaded_by(task):
            return False
        done = finish(task)
        done.outcomes[-1] = Failure.capture(ValueError("corrupt"), "loading", 0)
        pool.answer(done)
        return True

    rig = make_rig(persistent=True)
    rig.intercept = fail_the_last_batch
    with pytest.raises(ValueError, match="corrupt"):
        rig.run_pass()
    loaded_early = rig.loaded(1)
    assert loaded_early
    rig.intercept = lambda pool, task: False
    assert rig.run_pass() == IN_ORDER
    assert rig.loaded(1) == loaded_early + ALL_KEYS


# Sample prefetch


@pytest.mark.parametrize("read_ahead", [2, 8], ids=["with a predictor", "without one"])
def test_the_samples_of_an_unpredictable_shuffle_are_loaded_early_and_only_once(make_rig, read_ahead):
    expected = torch_passes([1, 2, 3])
    rig = make_rig(shuffle(), EXPENSIVE, read_ahead=read_ahead)
    assert run_passes(rig, [1]) == expected[:1]
    rig.forget_tasks()
    assert run_passes(rig, [2]) == expected[1:2]
    assert {type(task) for task in rig.tasks(2)} == {LoadSamples}
    assert rig.loaded(2) == ALL_KEYS
    assert rig.run_pass() == expected[2]
    assert rig.loaded(2) == ALL_KEYS
    assert [task.batch.keys for task in rig.tasks(2) if isinstance(task, Collate)] == expected[2]


def test_workers_that_never_rest_prefetch_no_samples(make_rig):
    rig = make_rig(shuffle(), EXPENSIVE, step_seconds=0)
    run_passes(rig, [1])
    rig.forget_tasks()
    rig.run_pass()
    assert rig.loaded(2) == []


# The assignment


def turns(pool):
    """The worker that each task was meant for."""
    return [worker for _, worker, _ in pool.submissions]


def test_each_worker_gets_one_whole_batch_before_any_is_shared(make_rig):
    rig = make_rig(sample_seconds=EXPENSIVE)
    executor = rig.begin_pass()
    (pool,) = rig.launcher.pools
    assert (turns(pool), rig.loaded(0)) == ([0, 1], flat(IN_ORDER[:2]))
    assert rig.take_all(executor) == IN_ORDER
    assert set(turns(pool)[2:]) == {None}
    assert rig.events.reasons("assignment") == ["loading changes nothing, so any worker loads any sample"]


def test_workers_that_loading_changes_go_on_in_turn_and_are_renewed_ahead(make_rig):
    rig = make_rig(sample_seconds=EXPENSIVE)
    rig.facts = CHANGED
    assert [rig.run_pass(), rig.run_pass()] == [IN_ORDER, IN_ORDER]
    (pool,) = rig.launcher.pools
    for number in (0, 1):
        whose = [(task.batches[0].number, worker) for task, worker, _ in pool.submissions if task in rig.tasks(number)]
        assert sorted(whose) == [(0, 0), (1, 1), (2, 0), (3, 1)]
    assert sorted(pool.started) == [0, 0, 0, 1, 1, 1]
    assert rig.loaded(3) == []


def test_a_late_change_loads_all_undelivered_batches_again_in_turn(make_rig):
    def change(pool, task):
        if 13 in keys_loaded_by(task):
            rig.facts = CHANGED
        return False

    rig = make_rig(persistent=False)
    rig.intercept = change
    assert rig.run_pass() == IN_ORDER
    _, second = rig.launcher.pools
    assert [(task.batches[0].number, worker) for task, worker, _ in second.submissions][-2:] == [(2, 0), (3, 1)]


def test_no_shared_task_of_the_next_pass_can_reach_a_worker_that_was_not_checked(make_rig):
    def expect_clean(pool, task):
        if task.header.early:
            assert len(pool.started) + len(pool.retiring) == 2 * (task.header.pass_info.number + 1)
        return False

    rig = make_rig(sample_seconds=EXPENSIVE)
    rig.facts = UNCHECKED
    rig.intercept = expect_clean
    assert [rig.run_pass(), rig.run_pass()] == [IN_ORDER, IN_ORDER]
    assert len(rig.launcher.pools) == 1
    assert all(task.header.early and not task.header.in_turn for task in rig.tasks(2))
    assert "dataset.records is too large" in rig.events.reasons("assignment")[0]


@pytest.mark.parametrize(("can_renew", "step_seconds"), [(False, 0.1), (True, 0)])
def test_workers_restart_as_the_pass_begins_if_renewing_cannot_help(make_rig, can_renew, step_seconds):
    rig = make_rig(step_seconds=step_seconds)
    rig.launcher.renews_workers = can_renew
    rig.facts = CHANGED
    assert (rig.run_pass(), rig.loaded(1)) == (IN_ORDER, [])
    assert rig.run_pass() == IN_ORDER
    assert [pool.closed for pool in rig.launcher.pools] == [True, False]


# Age


@pytest.mark.parametrize(("persistent", "pause", "pools"), [(None, 9, 1), (None, 10, 2), (True, 1000, 1)])
def test_workers_a_hundred_times_older_than_a_restart_are_not_kept(make_rig, persistent, pause, pools):
    rig = make_rig(persistent=persistent)
    rig.run_pass()
    rig.clock.now += pause
    assert rig.run_pass() == IN_ORDER
    assert len(rig.launcher.pools) == pools


def test_nothing_is_loaded_ahead_by_workers_that_are_too_old_to_be_kept(make_rig):
    rig = make_rig(sampler=range(400), step_seconds=1)
    rig.run_pass()
    assert rig.loaded(1) == []


def test_idle_workers_stop_once_they_are_too_old_and_never_within_an_epoch(make_rig):
    rig = make_rig()
    rig.run_pass()
    (pool,) = rig.launcher.pools
    assert 10 < rig.clock.now + pool.stop_seconds < 15
    executor = rig.begin_pass()
    assert pool.stop_seconds is None
    del executor  # as after a `break`
    assert pool.stop_seconds is not None


# Refused tasks


def loads(key, pass_number=0):
    return lambda task: task.header.pass_info.number == pass_number and key in keys_loaded_by(task)


def test_an_unseeded_draw_reloads_with_every_generator_seeded(make_rig):
    rig = make_rig()
    rig.refuse_once("unseeded", loads(5))
    assert rig.run_pass() == IN_ORDER
    assert [task.header.seed_all for task in rig.tasks(0) if 5 in keys_loaded_by(task)] == [False, True]
    assert rig.events.reasons("reloaded") == ["the dataset drew from a generator that it had not used before"]
    assert rig.starts() == ["the first epoch"]


def test_workers_that_do_not_check_their_copy_are_restarted_for_a_reload(make_rig):
    rig = make_rig(persistent=False)
    rig.refuse_once("unseeded", loads(5))
    assert rig.run_pass() == IN_ORDER
    assert rig.starts()[1:] == ["some samples must be loaded again, from a dataset that loading may have changed"]
    assert [pool.closed for pool in rig.launcher.pools] == [True, False]


def test_samples_that_cannot_be_copied_are_loaded_in_whole_batches(make_rig):
    rig = make_rig(sample_seconds=EXPENSIVE)
    rig.refuse_once("uncopyable", loads(9))
    assert [rig.run_pass(), rig.run_pass()] == [IN_ORDER, IN_ORDER]
    assert [type(task) for task in rig.tasks(0) if 9 in keys_loaded_by(task)] == [LoadSamples, LoadBatches]
    assert {type(task) for task in rig.tasks(2)} == {LoadBatches}
    assert rig.events.reasons("whole-batches") == ["samples cannot be copied from one worker to another"]


def test_a_changed_copy_in_the_current_pass_restarts_the_workers_at_once(make_rig):
    rig = make_rig()
    rig.refuse_once("changed", loads(5))
    assert rig.run_pass() == IN_ORDER
    assert rig.starts() == ["the first epoch", "loading changed a worker's copy of the dataset"]
    assert [pool.closed for pool in rig.launcher.pools] == [True, False]
    assert rig.loaded(1) == []


def test_a_changed_copy_in_an_early_task_restarts_the_workers_at_each_later_pass(make_rig):
    rig = make_rig()
    rig.refuse_once("changed", loads(0, pass_number=1))
    assert rig.run_pass() == IN_ORDER
    assert rig.starts() == ["the first epoch"]
    assert [rig.run_pass(), rig.run_pass()] == [IN_ORDER, IN_ORDER]
    assert rig.starts()[1:] == [
        "loading changes dataset.last, so each epoch starts with clean workers",
        *["loading changes dataset.last, so clean workers are started ahead of each epoch"] * 2,
    ]


def test_persistent_workers_get_an_early_task_again_once_its_pass_has_begun(make_rig):
    rig = make_rig(persistent=True)
    rig.intercept = lambda pool, task: task.header.early  # no worker gets to them
    rig.run_pass()
    is_refused = loads(0, pass_number=1)
    rig.refuse_once("changed", is_refused)
    assert rig.run_pass() == IN_ORDER
    (pool,) = rig.launcher.pools
    first, second = [task for task, _, _ in pool.submissions if is_refused(task)]
    assert first.header.early
    assert second == first._replace(header=first.header._replace(early=False, seed_all=True, in_turn=True))


# Deaths, timeouts and lifetimes


@pytest.mark.parametrize("sample_seconds", [CHEAP, EXPENSIVE])
def test_a_dead_worker_costs_only_its_own_task(make_rig, sample_seconds):
    def die_once(pool, task):
        if not loads(9)(task) or len(pool.started) > 2:
            return False
        pool.work_on(1, task)
        pool.kill(1)
        return True

    rig = make_rig(sample_seconds=sample_seconds)
    rig.intercept = die_once
    with pytest.warns(UserWarning, match="worker 1 .* has been replaced"):
        assert rig.run_pass() == IN_ORDER
    (pool,) = rig.launcher.pools
    assert [keys_loaded_by(task)[0] for task, worker, _ in pool.submissions if worker == 1] == [4, 8]
    assert rig.loaded(0) == ALL_KEYS


def test_a_timeout_names_the_batch_and_the_next_pass_gets_new_workers(make_rig):
    def hang(pool, task):
        if 5 not in keys_loaded_by(task):
            return False
        pool.work_on(1, task, keys_loaded_by(task).index(5))
        return True

    rig = make_rig(sample_seconds=EXPENSIVE, timeout=1e-9)
    rig.intercept = hang
    expected = r"waiting for dataset indices \[4, 5, 6, 7\]\.\n\nWorker 1 is loading dataset index 5:"
    with pytest.raises(RuntimeError, match=expected):
        rig.run_pass()
    rig.intercept = lambda pool, task: False
    assert rig.run_pass() == IN_ORDER
    assert rig.starts() == ["the first epoch", "the workers were stopped after an error"]


def test_an_overtaken_iterator_goes_on_with_workers_of_its_own(make_rig):
    rig = make_rig()
    earlier = rig.begin_pass()
    assert earlier.take() == IN_ORDER[0]
    later = rig.begin_pass()
    assert rig.take_all(earlier) == IN_ORDER[1:]
    assert rig.take_all(later) == IN_ORDER
    assert rig.starts() == ["the first epoch", "two iterators are in use at once"]


def test_a_dispatcher_ends_without_the_help_of_the_collector(make_rig):
    rig = make_rig(shuffle())
    rig.run_pass()
    dispatcher = weakref.ref(rig.manager._dispatcher)
    supervisor = weakref.ref(rig.manager._dispatcher.supervisor)
    gc.disable()
    try:
        rig.manager.release_workers("the test is over")
        assert (dispatcher(), supervisor()) == (None, None)
    finally:
        gc.enable()
