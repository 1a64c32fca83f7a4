"""A clock, a pool and a launcher that need no time and no processes, for unit tests of the executors."""

import pickle
from typing import Any, NamedTuple

from unstall._config.settings import Settings
from unstall._transport.encoding import EncodedBatch
from unstall._transport.messages import Collate, CopyFacts, Cost, Done, Exited, LoadBatches, Retire, Started
from unstall._transport.status import Activity, TaskPosition

KILLED = -9  # the exit code after SIGKILL
FIRST_PID = 1000
UNCHANGED = CopyFacts()


def make_settings(**changes):
    """The settings of a loader with two workers and the default arguments."""
    defaults = Settings(
        dataset=[],
        iterable=False,
        index_sampler=[],
        batched=True,
        batch_size=4,
        drop_last=False,
        collate_fn=list,
        workers=2,
        auto_workers=False,
        threads=1,
        prefetch_factor=None,
        read_ahead=4,
        persistent=None,
        torch_mode=False,
        in_order=True,
        timeout=0,
        worker_init_fn=None,
        context=None,
        generator=None,
        max_buffer_bytes=None,
        on_error="raise",
        max_errors=None,
        ray_options=None,
        fuse=True,
        image_cache_bytes=0,
    )
    return defaults._replace(**changes)


class FakeClock:
    """Moves only when a test or a fake pool moves it."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class FakeEvents:
    """Keeps the decisions, and ignores the timings."""

    def __init__(self):
        self.sampler_seconds = 0.0
        self.wants_indices = False
        self._decisions = []

    def note_changed_dataset(self):
        pass

    def decide(self, kind, reason):
        self._decisions.append((kind, reason))

    def reasons(self, kind):
        return [reason for decided, reason in self._decisions if decided == kind]

    def worked(self, cost, trace):
        pass

    def worker_ready(self, worker):
        pass


def keys_loaded_by(task):
    """The dataset indices that a task loads. A collation loads none."""
    if isinstance(task, Collate):
        return []
    if isinstance(task, LoadBatches):
        return [key for batch in task.batches for key in batch.keys]
    return task.keys


def finish(task, sample_seconds=0.0, facts=UNCHANGED):
    """A worker's answer, if each sample is its own index and a batch is a list of them."""
    if isinstance(task, Collate):
        return Done(task.id, [_encode(task.batch.keys)], Cost(largest=100), facts=facts)
    outcomes = [batch.keys for batch in task.batches] if isinstance(task, LoadBatches) else task.keys
    samples = len(keys_loaded_by(task))
    seconds = samples * sample_seconds
    return Done(task.id, list(map(_encode, outcomes)), Cost(samples, seconds, 0.0, seconds, 100), facts=facts)


def _encode(value):
    return EncodedBatch(pickle.dumps(value), [])


class Submission(NamedTuple):
    task: Any
    worker: int | None
    urgent: bool


class FakePool:
    """A pool whose workers start at once, and otherwise do only what the test says.

    `respond` is given the pool and each queued task whenever replies are collected. It may call `answer` or `kill`,
    or leave the task queued. Waiting for a reply that does not come moves the clock by the whole timeout.
    """

    def __init__(self, config, clock, respond=lambda pool, task: None):
        self.config = config
        self.submissions = []  # all that there have been
        self.queued = {}  # by the id of the task
        self.replies = []
        self.started = []  # the workers, each as often as it was started
        self.base_seeds = {}  # by worker, of its latest start
        self.exit_code_at_start = None  # if set, a new worker dies before it says `Started`
        self.closed = False
        self.retiring = set()
        self.stop_seconds = None
        self._clock = clock
        self._respond = respond
        self._activities = {}
        for worker in range(config.workers):
            self.start_worker(worker, config.base_seed)

    # What the test does

    def answer(self, reply):
        del self.queued[reply.id]
        self._activities = {
            worker: activity for worker, activity in self._activities.items() if reply.id not in activity.tasks
        }
        self.replies.append(reply)

    def work_on(self, worker, task, position=0):
        """Show a worker as being at this position in the task's first batch."""
        self._activities[worker] = Activity([task.id], [TaskPosition(task.id, 0, position)])

    def kill(self, worker, code=KILLED):
        """The worker dies, and with it go the task that it is working on and those in its own queue."""
        taken = self.activity(worker).tasks
        for task_id, submission in list(self.queued.items()):
            if task_id in taken or submission.worker == worker:
                del self.queued[task_id]
        self.replies.append(Exited(worker, FIRST_PID + worker, code))

    # The interface of a pool

    def start_worker(self, worker, base_seed):
        self.started.append(worker)
        self.base_seeds[worker] = base_seed
        self._activities.pop(worker, None)
        self.retiring.discard(worker)
        if self.exit_code_at_start is None:
            self.replies.append(Started(worker, FIRST_PID + worker, None))
        else:
            self.kill(worker, self.exit_code_at_start)

    def activity(self, worker):
        return self._activities.get(worker, Activity([], []))

    def stack(self, worker):
        return f"  the stack of worker {worker}\n"

    def submit(self, task, worker=None, urgent=False):
        assert not self.closed
        if isinstance(task, Retire):
            self.retiring.add(worker)
            return
        submission = Submission(task, worker, urgent)
        self.submissions.append(submission)
        self.queued[task.id] = submission

    def withdraw(self):
        tasks = [task for task, worker, urgent in self.queued.values() if worker is None and not urgent]
        for task in tasks:
            del self.queued[task.id]
        return tasks

    def collect(self, timeout):
        for submission in list(self.queued.values()):
            if submission.task.id in self.queued:
                self._respond(self, submission.task)
        for worker in self.retiring - {submission.worker for submission in self.queued.values()}:
            self.retiring.remove(worker)
            self.replies.append(Exited(worker, FIRST_PID + worker, 0))
        replies = self.replies
        self.replies = []
        if not replies:
            self._clock.now += timeout
        return replies

    def stop_after(self, seconds):
        self.stop_seconds = seconds

    def close(self):
        self.closed = True


class FakeLauncher:
    """Starts fake pools, and keeps them for the test to look at."""

    renews_workers = True

    def __init__(self, clock, respond):
        self.pools = []
        self._clock = clock
        self._respond = respond

    def start(self, config):
        self.pools.append(FakePool(config, self._clock, self._respond))
        return self.pools[-1]

    def is_alive(self):
        return True

    def reusable_part(self):
        return None
