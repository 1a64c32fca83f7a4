"""The supervisor, on a pool without processes and a clock that only the test moves."""

import types

import pytest

from unstall._pool import supervisor as supervisor_module
from unstall._pool.supervisor import Supervisor
from unstall._pool.waits import Awaited, TimedOutError, Wait
from unstall._rng.seeds import PassInfo
from unstall._transport.failure import Failure
from unstall._transport.messages import BatchSpec, Exited, LoadBatches, Retry, Started, TaskHeader
from unstall._transport.status import COLLATING

from fakes import FIRST_PID, KILLED, FakeClock, FakeEvents, FakePool, Submission, finish

pytestmark = pytest.mark.filterwarnings("ignore:DataLoader worker .* has been replaced")

HEADER = TaskHeader(PassInfo(0, 0, False, 0), 1, False, False)
FIRST = LoadBatches(1, None, HEADER, [BatchSpec(0, 0, [10, 11, 12, 13])])
SECOND = LoadBatches(2, None, HEADER, [BatchSpec(1, 4, [20, 21, 22, 23])])
EXITED_WITH_3 = "exited with status 3"


@pytest.fixture(autouse=True)
def no_limit_is_near(monkeypatch):
    monkeypatch.setattr(supervisor_module, "suspected_limits", lambda: "")


class Rig:
    """A supervisor of two fake workers, whose `Started` messages it has not collected yet."""

    def __init__(self, forked=True, replaces_dead_workers=True):
        config = types.SimpleNamespace(threads=1, workers=2, base_seed=0, worker_states=(), batched=True)
        self.clock = FakeClock()
        self.events = FakeEvents()
        self.pool = FakePool(config, self.clock)
        self.supervisor = Supervisor(
            self.pool, config, self.events, forked=forked, replaces_dead_workers=replaces_dead_workers
        )

    def start(self, *tasks):
        self.supervisor.collect()
        for task in tasks:
            self.supervisor.submit(task)
        return self

    def crash(self, task, position, worker=0):
        """Kill a worker at this position, and let its replacement start."""
        self.pool.work_on(worker, task, position)
        self.pool.kill(worker, code=3)
        self.supervisor.collect()
        self.supervisor.collect()

    def poisoned(self, task):
        return self.pool.queued[task.id].task.header.poisoned

    def wait_for(self, task, timeout):
        return Wait(timeout, lambda: Awaited("the first batch", {task.id}), self.clock)

    def wait_past_deadline(self, wait):
        self.supervisor.collect(wait)  # the clock reaches the deadline
        self.supervisor.collect(wait)


# Starts and answers


def test_only_answers_to_tasks_are_returned():
    rig = Rig()
    rig.supervisor.submit(FIRST)
    rig.supervisor.submit(SECOND)
    rig.pool.answer(Retry(SECOND.id, "changed"))
    rig.pool.answer(finish(FIRST))
    assert rig.supervisor.starting == {0, 1}
    assert rig.supervisor.collect() == [Retry(SECOND.id, "changed"), finish(FIRST)]
    assert rig.supervisor.starting == set()
    assert rig.supervisor.pids == {0: 1000, 1: 1001}


def test_growing_starts_only_the_new_workers():
    rig = Rig().start()
    rig.supervisor.grow(4)
    assert rig.pool.started == [0, 1, 2, 3]
    assert (rig.supervisor.workers, rig.supervisor.starting) == (4, {2, 3})


def test_an_exception_at_the_start_is_raised_with_its_type():
    rig = Rig()
    rig.pool.replies = [Started(0, 1000, Failure.capture(KeyError("no such shard"), "starting", 0))]
    with pytest.raises(KeyError, match="no such shard"):
        rig.supervisor.collect()


def test_a_warning_that_every_worker_gives_is_shown_once():
    rig = Rig()
    rig.pool.replies = [Started(worker, 1000 + worker, None, "a file is shared") for worker in range(2)]
    with pytest.warns(UserWarning, match="a file is shared") as caught:
        rig.supervisor.collect()
    assert len(caught) == 1


# Deaths


def test_a_dead_worker_is_replaced_and_only_its_task_is_sent_again():
    rig = Rig().start(FIRST, SECOND)
    death = f"DataLoader worker 1 (pid 1001) exited unexpectedly while loading dataset index 12: it {EXITED_WITH_3}."
    with pytest.warns(UserWarning, match="has been replaced") as caught:
        rig.crash(FIRST, position=2, worker=1)
    assert [str(warning.message) for warning in caught] == [
        f"{death} It has been replaced, and its work is done again."
    ]
    assert rig.events.reasons("worker-replaced") == [death]
    assert rig.pool.started == [0, 1, 1]
    sent_again = FIRST._replace(header=HEADER._replace(poisoned={}))
    assert rig.pool.submissions[2:] == [Submission(sent_again, worker=1, urgent=False)]


def test_a_renewed_worker_that_dies_is_replaced_with_its_own_seed():
    rig = Rig().start()
    rig.supervisor.renew(0, base_seed=7, may_share=False)
    rig.pool.replies.append(Exited(0, FIRST_PID, 0))
    rig.supervisor.collect()
    rig.pool.kill(0)
    with pytest.warns(UserWarning, match="has been replaced"):
        rig.supervisor.collect()
    assert (rig.pool.started, rig.pool.base_seeds) == ([0, 1, 0, 0], {0: 7, 1: 0})


def test_a_task_that_was_answered_just_before_the_death_is_not_sent_again():
    rig = Rig().start(FIRST)
    rig.pool.answer(finish(FIRST))
    rig.pool.work_on(0, FIRST)
    rig.pool.kill(0)
    assert rig.supervisor.collect() == [finish(FIRST)]
    assert rig.pool.queued == {}


def test_a_task_in_the_queue_of_a_replacement_that_dies_is_sent_a_third_time():
    rig = Rig().start(FIRST)
    rig.crash(FIRST, position=0)
    rig.pool.kill(0)
    rig.supervisor.collect()
    assert [(task.id, worker) for task, worker, _ in rig.pool.submissions] == [(1, None), (1, 0), (1, 0)]


def test_a_death_is_an_error_if_the_policy_replaces_no_worker():
    rig = Rig(replaces_dead_workers=False).start(FIRST)
    with pytest.raises(RuntimeError, match=f"worker 0 .* while loading dataset index 11: it {EXITED_WITH_3}.$"):
        rig.crash(FIRST, position=1)
    assert rig.pool.started == [0, 1]


@pytest.mark.parametrize(("code", "names_the_limit"), [(-6, True), (KILLED, False)])
def test_a_limit_that_is_near_is_named_unless_the_worker_was_killed(monkeypatch, code, names_the_limit):
    monkeypatch.setattr(supervisor_module, "suspected_limits", lambda: " A limit may be the cause.")
    rig = Rig().start()
    rig.pool.kill(0, code)
    rig.supervisor.collect()
    (reason,) = rig.events.reasons("worker-replaced")
    assert reason.endswith(" A limit may be the cause.") == names_the_limit


def test_a_sample_that_kills_twice_is_poisoned():
    rig = Rig().start(FIRST)
    rig.crash(FIRST, position=2)
    assert rig.poisoned(FIRST) == {}
    rig.crash(FIRST, position=2)
    error = f"A DataLoader worker died 2 times while loading dataset index 12. The last time, it {EXITED_WITH_3}."
    assert rig.poisoned(FIRST) == {(0, 2): error}


def test_a_task_keeps_all_its_poisoned_samples():
    rig = Rig().start(FIRST)
    for position in (1, 1, 3, 3):
        rig.crash(FIRST, position)
    assert sorted(rig.poisoned(FIRST)) == [(0, 1), (0, 3)]


def test_four_deaths_at_different_samples_poison_the_whole_batch():
    rig = Rig().start(FIRST)
    for position in range(3):
        rig.crash(FIRST, position)
    assert rig.poisoned(FIRST) == {}
    rig.crash(FIRST, position=3)
    assert list(rig.poisoned(FIRST)) == [(0, COLLATING)]
    error = rig.poisoned(FIRST)[0, COLLATING]
    assert "died 4 times while making the batch of dataset indices [10, 11, 12, 13]" in error


def test_three_failed_starts_in_a_row_are_an_error():
    rig = Rig().start()
    rig.pool.exit_code_at_start = 3
    rig.pool.kill(1)
    for _ in range(3):  # the first death, and two failed starts
        rig.supervisor.collect()
    with pytest.raises(RuntimeError, match=r"worker 1 .* while starting: .* That has happened 3 times in a row\."):
        rig.supervisor.collect()
    assert rig.pool.started == [0, 1, 1, 1, 1]


def test_a_good_start_clears_the_count_of_failed_ones():
    rig = Rig().start()
    for _ in range(2):
        rig.pool.exit_code_at_start = 3
        rig.pool.kill(1)
        rig.supervisor.collect()
        rig.supervisor.collect()  # the first failed start
        rig.pool.exit_code_at_start = None
        rig.supervisor.collect()  # the second
        rig.supervisor.collect()
    assert len(rig.events.reasons("worker-replaced")) == 6
    assert rig.supervisor.starting == set()


def test_a_spawned_worker_that_fails_to_start_is_not_tried_again():
    rig = Rig(forked=False)
    rig.pool.replies.clear()
    rig.pool.kill(0, code=1)
    with pytest.raises(RuntimeError, match=r"while starting: it exited with status 1\. Its own error is printed above"):
        rig.supervisor.collect()


def kill_idle_workers(rig, times):
    for _ in range(times):
        rig.pool.kill(0)
        rig.supervisor.collect()


def test_deaths_without_end_are_an_error_unless_work_is_done_between():
    rig = Rig().start(FIRST)
    kill_idle_workers(rig, 12)
    rig.pool.answer(finish(FIRST))
    kill_idle_workers(rig, 12)
    with pytest.raises(RuntimeError, match="Workers have died 13 times with no work done between"):
        kill_idle_workers(rig, 1)


# Long waits


def test_a_timeout_shows_only_the_worker_that_holds_up_the_batch():
    rig = Rig().start(FIRST, SECOND)
    rig.pool.work_on(0, SECOND)
    rig.pool.work_on(1, FIRST, position=3)
    with pytest.raises(TimedOutError) as caught:
        rig.wait_past_deadline(rig.wait_for(FIRST, timeout=5))
    assert rig.clock.now == 5
    assert str(caught.value) == (
        "DataLoader timed out after 5 seconds, waiting for the first batch.\n\n"
        "Worker 1 is loading dataset index 13:\n  the stack of worker 1"
    )


def test_a_timeout_shows_the_busy_workers_if_none_has_begun_the_batch():
    rig = Rig().start(FIRST, SECOND)
    rig.pool.work_on(0, SECOND, position=COLLATING)
    with pytest.raises(TimedOutError, match=r"Worker 0 is making the batch of dataset indices \[20, 21, 22, 23\]:"):
        rig.wait_past_deadline(rig.wait_for(FIRST, timeout=5))


def test_a_timeout_shows_the_workers_that_are_still_starting():
    rig = Rig()
    del rig.pool.replies[1]
    rig.start(FIRST)
    with pytest.raises(TimedOutError, match=r"batch\.\n\nWorker 1 is starting:\n  the stack of worker 1$"):
        rig.wait_past_deadline(rig.wait_for(FIRST, timeout=5))


def test_an_answer_that_is_there_at_the_deadline_is_no_timeout():
    rig = Rig().start(FIRST)
    wait = rig.wait_for(FIRST, timeout=5)
    rig.clock.now = 9
    rig.pool.answer(finish(FIRST))
    assert rig.supervisor.collect(wait) == [finish(FIRST)]


def test_without_a_timeout_a_wait_of_60_seconds_is_logged_once(caplog):
    rig = Rig().start(FIRST)
    rig.pool.work_on(0, FIRST)
    wait = rig.wait_for(FIRST, timeout=0)
    rig.supervisor.collect(wait)
    assert (rig.clock.now, caplog.messages) == (60, [])
    rig.supervisor.collect(wait)
    rig.supervisor.collect(wait)
    assert caplog.messages == [
        "DataLoader has waited 60 seconds for the first batch, and goes on waiting.\n\n"
        "Worker 0 is loading dataset index 10:\n  the stack of worker 0"
    ]


def test_waiting_while_every_worker_is_idle_is_an_error():
    rig = Rig().start(FIRST)
    assert rig.supervisor.withdraw() == [FIRST]
    with pytest.raises(RuntimeError, match="every worker is idle while it waits for the first batch"):
        rig.supervisor.collect(rig.wait_for(FIRST, timeout=0))
