"""Runs one task in a worker: checks that it may run, has its work done, and makes the reply with its cost."""

import functools
from time import perf_counter, process_time
from typing import Any

from unstall._errors import UserCodeError
from unstall._inspect.copies import NotCopyableError
from unstall._transport.failure import Failure
from unstall._transport.messages import (
    Collate,
    Cost,
    Done,
    LoadBatches,
    LoadSamples,
    LoadTask,
    ReadStream,
    Retry,
    Task,
    TaskHeader,
)
from unstall._transport.status import BATCH, COLLATING, IDLE, POSITION, TASK
from unstall._worker.change_check import ChangeCheck
from unstall._worker.fetching.threads import Preload
from unstall._worker.first_draws import find_first_draws, load_first_sample
from unstall._worker.tasks.collate import collate
from unstall._worker.tasks.context import PAUSE_EVERY_SECONDS, RunUrgentTasks, TaskContext
from unstall._worker.tasks.load_batches import load_batches
from unstall._worker.tasks.load_samples import load_samples
from unstall._worker.tasks.outcomes import Outcomes, failure_of
from unstall._worker.tasks.read_stream import read_stream
from unstall._worker.worker_context import WorkerContext

# Quicker samples than this may be loaded without looking for urgent tasks between them.
_SLOW_SAMPLE_SECONDS = PAUSE_EVERY_SECONDS / 10


class Runner:
    """Turns tasks into replies. The worker's loop owns it, and it lasts as long as the worker.

    It holds nothing of the task that is running, which is all in a `TaskContext`. So tasks can nest.
    """

    def __init__(self, worker: WorkerContext, run_urgent_tasks: RunUrgentTasks) -> None:
        """`run_urgent_tasks` is called between slow samples. It passes each waiting task to `run_between_samples`."""
        self._worker = worker
        self._run_urgent_tasks = run_urgent_tasks
        self._applied_header: TaskHeader | None = None  # what the seeder and ``get_worker_info()`` are set up for
        self._is_warm = False
        self._needs_warm_up = worker.config.first_draws.warms_up
        self._was_unchanged = True  # the dataset, as of the end of the last task
        self._cpu_at_last_reply = process_time()
        self._queued_at_last_reply = worker.queued_counter.read()

    def run(self, task: Task) -> Done | Retry:
        """Run a task, unless the worker's copy of the dataset has changed."""
        change_check = self._worker.change_check
        if change_check is not None and not isinstance(task, ReadStream) and not change_check.admit(task):
            return Retry(task.id, "changed", change_check.facts)
        return self.run_admitted(task)

    def run_between_samples(self, task: Task, paused: TaskContext) -> Done | Retry:
        """Run an urgent task in the middle of another, then set the worker up for the paused one again."""
        worker = self._worker
        assert worker.change_check is not None
        attempt = worker.change_check.attempt
        start = perf_counter()
        reply = self.run(task)
        assert paused.header is not None
        self._apply_header(paused.header)
        paused.record_pause(perf_counter() - start)
        worker.change_check.attempt = attempt
        worker.thread_status[TASK] = paused.task_id
        return reply

    def begin_preload(self, task: LoadTask) -> list[Any] | None:
        """Seed the generators for the worker's threads, and return the keys that they are to load for each batch.

        It returns None, and seeds nothing, if threads cannot help with the task.
        """
        worker = self._worker
        if isinstance(task, Collate):
            return None
        if isinstance(task, LoadBatches) and worker.fast_fetcher is not None:
            return None
        assert task.header is not None
        assert worker.seeder is not None
        self._warm_up_once(task)
        self._apply_header(task.header)
        # Threads share the generators, so this only keeps different workers, ranks and epochs apart.
        worker.seeder.seed("spare", ~task.id, (task.id, 0))
        if isinstance(task, LoadSamples):
            return [task.keys]
        if worker.config.batched:
            return [spec.keys for spec in task.batches]
        return [[spec.keys] for spec in task.batches]

    def run_admitted(self, task: Task, preload: Preload | None = None) -> Done | Retry:
        """Run a task that the change check has admitted. `preload` holds its samples, if threads have loaded them."""
        profiler = self._worker.profiler
        thread_status = self._worker.thread_status
        profiler.begin()
        thread_status[TASK] = task.id
        thread_status[BATCH] = 0
        thread_status[POSITION] = COLLATING
        if self._worker.change_check is None or isinstance(task, ReadStream):
            reply = self._make_reply(task, preload)
        else:
            reply = self._make_checked_reply(task, preload, self._worker.change_check)
        thread_status[POSITION] = IDLE
        trace = profiler.end()
        if trace is None or isinstance(reply, Retry):
            return reply
        return reply._replace(trace=trace)

    def _apply_header(self, header: TaskHeader) -> None:
        """Set up ``get_worker_info()`` and the seeder for a task's pass, unless they are set up for it already."""
        if header == self._applied_header:
            return
        assert self._worker.seeder is not None
        self._applied_header = header
        self._worker.publish_worker_info(header.pass_info.worker_seed)
        self._worker.seeder.adopt(header)

    def _make_checked_reply(self, task: LoadTask, preload: Preload | None, change_check: ChangeCheck) -> Done | Retry:
        """Make the reply, and add what the task has shown about the worker's copy of the dataset."""
        worker = self._worker
        assert task.header is not None
        assert worker.seeder is not None
        self._warm_up_once(task)
        reply = self._make_reply(task, preload)
        used_generators = worker.seeder.take_used()
        facts = change_check.end_task()
        if facts is None:
            return reply

        reply = reply._replace(facts=facts)
        is_first_change = self._was_unchanged and facts.changed is not None
        self._was_unchanged = facts.changed is None
        if is_first_change or (used_generators and facts.changed is not None):
            new_changes = change_check.new_changes()
            if used_generators and (is_first_change or new_changes) and isinstance(reply, Done):
                run_again = functools.partial(self._make_reply, task, None)
                found = find_first_draws(worker, task, used_generators, new_changes, run_again)
                return reply._replace(first_draws=found)
        return reply

    def _warm_up_once(self, task: LoadTask) -> None:
        if self._needs_warm_up:
            self._needs_warm_up = False
            load_first_sample(self._worker, task)

    def _make_reply(self, task: Task, preload: Preload | None) -> Done | Retry:
        worker = self._worker
        worker.images.update()
        seeder = worker.seeder
        header = None if isinstance(task, ReadStream) else task.header
        context = TaskContext(task.id, header, seeder, self._run_urgent_tasks, worker.read_counter)
        if not self._is_warm and worker.change_check is not None:
            context.before_later_sample = worker.change_check.trace_files
        preloaded = None
        thread_seconds = 0.0
        if preload is not None:
            preloaded = preload.results
            thread_seconds = sum(preload.seconds)
            context.loading_seconds = thread_seconds
        if header is not None:
            self._apply_header(header)
        surprises_before = 0 if seeder is None else seeder.surprises

        try:
            outcomes, cost = self._do_work(task, context, preloaded)
        except NotCopyableError:
            return Retry(task.id, "uncopyable")
        if isinstance(task, Collate) and worker.has_default_collation:
            worker.heap.record_batch(0)  # it was collated within shared memory
        elif not isinstance(task, LoadSamples):
            worker.heap.record_batch(cost.largest)

        tie_uses = None
        worker_state = None
        stream_news = None
        if worker.stream_reader is not None:
            stream_news = worker.stream_reader.take_news()
        elif seeder is None:
            worker_state = worker.worker_state()
        else:
            tie_uses = seeder.end_task(task.id)
            if seeder.surprises != surprises_before:  # a generator was drawn from that had not been seeded
                return Retry(task.id, "unseeded")
        cost = self._record_times(cost, context, thread_seconds)
        return Done(
            task.id,
            outcomes,
            cost,
            worker_state=worker_state,
            bad=context.bad or None,
            tie_uses=tie_uses,
            stream_news=stream_news,
            copy_states=context.copy_states,
        )

    def _do_work(self, task: Task, context: TaskContext, preloaded: list[list[Any]] | None) -> tuple[Outcomes, Cost]:
        """Call the function for this kind of task. An error that it lets through becomes every outcome of the task."""
        worker = self._worker
        try:
            if isinstance(task, LoadBatches):
                return load_batches(worker, context, task, preloaded)
            if isinstance(task, LoadSamples):
                return load_samples(worker, context, task, preloaded)
            if isinstance(task, Collate):
                return collate(worker, context, task)
            return read_stream(worker, context, task)
        except MemoryError as error:
            failure = Failure.capture(error, "making room for a batch", worker.id)
        except UserCodeError as caught:
            failure = failure_of(caught, worker.id)._replace(fatal=True)
        return [failure] * _outcome_count(task), Cost()

    def _record_times(self, cost: Cost, context: TaskContext, thread_seconds: float) -> Cost:
        """Return a finished task's cost with its times filled in, and note what they mean for the next task."""
        total_seconds = perf_counter() - context.started - context.paused_seconds + thread_seconds
        cpu = process_time()
        queued = self._worker.queued_counter.read()
        cost = cost._replace(
            loading=context.loading_seconds,
            collating=context.collating_seconds,
            total=total_seconds,
            cpu=cpu - self._cpu_at_last_reply,
            queued=(queued - self._queued_at_last_reply) / 1e9,
            warm=self._is_warm,
        )
        first = context.first_sample
        if first is not None and first.seconds is not None:
            excess = first.excess(cost.samples, context.loading_seconds)
            cost = cost._replace(first_seconds=first.seconds, first_excess=excess)
        self._is_warm = True
        self._cpu_at_last_reply = cpu
        self._queued_at_last_reply = queued
        if cost.samples:
            self._worker.has_slow_samples = context.loading_seconds > _SLOW_SAMPLE_SECONDS * cost.samples
        return cost


def _outcome_count(task: Task) -> int:
    if isinstance(task, LoadBatches):
        return len(task.batches)
    if isinstance(task, LoadSamples):
        return len(task.keys)
    return 1
