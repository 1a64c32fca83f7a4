"""Carries out a worker's tasks."""

import contextlib
import operator
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

from unstall import _torch
from unstall._errors import Raised, UserCodeError, name_indices
from unstall._inspect.copies import CopyCheck, NotCopyableError
from unstall._inspect.fingerprint import fingerprint_worker, scan_contents
from unstall._inspect.unpicklable import path_to_unpicklable
from unstall._transport.encoding import BatchWriter, EncodedBatch, Region
from unstall._transport.failure import CapturedError, Failure
from unstall._transport.memory import Mappings
from unstall._transport.messages import (
    BatchSpec,
    Collate,
    Cost,
    Done,
    LoadBatches,
    LoadSamples,
    ReadStream,
    Retry,
    Task,
    TaskHeader,
    UserObjects,
    WorkerConfig,
    WorkerState,
)
from unstall._transport.pickling import ByteSource, dumps
from unstall._transport.status import AT_ONCE, BATCH, COLLATING, IDLE, POSITION, TASK
from unstall._worker.change_check import ChangeCheck
from unstall._worker.collation.sample_writer import SampleWriter
from unstall._worker.collation.small_fields import FieldWriter
from unstall._worker.collation.stacking import SMALLEST_ROW, Stacker, as_rows, bytes_at
from unstall._worker.fetching import fetch
from unstall._worker.fetching.fast import fast_fetcher_for
from unstall._worker.fetching.fetcher import Bad, Fetcher, Purpose
from unstall._worker.fetching.normalising import shorten_transforms
from unstall._worker.fetching.threads import Preload
from unstall._worker.heap import Heap
from unstall._worker.initialise import initialise
from unstall._worker.profiler import Profiler
from unstall._worker.saved_state import GeneratorSaver
from unstall._worker.seeding.seeder import Seeder, seed_as_torch
from unstall._worker.streams import StreamReader

_PAUSE_EVERY_SECONDS = 1e-3

Outcomes = list[EncodedBatch | Failure]


class Runner:
    def __init__(
        self,
        user_objects: UserObjects,
        config: WorkerConfig,
        worker_id: int,
        memfd: int | None,
        thread_status: memoryview,
        give_way: Callable[[], None],
    ) -> None:
        """`give_way` is called between slow samples, to run any urgent task that is waiting."""
        self._give_way, self._thread_status = give_way, thread_status
        self._user_objects, self._config, self._id = user_objects, config, worker_id
        dataset = self._dataset = user_objects.dataset
        self._heap = Heap(config.spare_bytes)
        seed_as_torch(config.base_seed, worker_id)
        self._publish(config.base_seed)
        _torch.seed_pipe(dataset, config.pipe_seed)
        _torch.shard_pipe(dataset, worker_id * config.ranks + config.rank, config.workers * config.ranks)
        self._profiler = Profiler(worker_id)
        effects = initialise(user_objects, config, worker_id)
        shorten_transforms()

        self._fast_fetcher = fast_fetcher_for(dataset, user_objects.collate_fn) if config.batched else None
        self._default_collation = _torch.is_default_collation(user_objects.collate_fn)
        self._stacker, self._fields = Stacker(), FieldWriter(user_objects.collate_fn)
        _torch.replace_tensor_collation(self._stacker.stack)
        batched = config.batched and not config.iterable
        self._loader = Fetcher(
            dataset, batched, config.on_error, thread_status, self._prepare if config.shared else None
        )
        self.takes_batches = self._loader.takes_batches
        self._plain = batched and not self.takes_batches and config.on_error == "raise"
        self._map = Mappings(memfd).open
        self._header: TaskHeader | None = None
        self._outcome = 0, 0  # the task, and the position in its reply, that is being worked on
        self._warm = self._slow = False
        self._loading = self._collating = self._last_pause = self._paused = 0.0
        self._bad: dict[int, list[tuple[Any, Failure]]] = {}
        roots = [dataset, user_objects.collate_fn]
        if config.shared:
            self.fingerprint = fingerprint_worker(roots, config.inspection_budget, config.verify)
            self._seeder = Seeder(self.fingerprint, config.own_seeds or {}, effects.untouched, config.threads > 1)
        else:
            self.fingerprint = scan_contents(roots)
            self._generator_saver = GeneratorSaver(self.fingerprint.generators, in_worker=True)
            resumed = config.worker_states[worker_id] if config.worker_states else None
            if resumed is not None:
                self._generator_saver.restore_generators(resumed)
            self._puller = StreamReader(user_objects, config, self._generator_saver, resumed, self._profiler)
        self._copy_check = (
            None if self._default_collation else CopyCheck(user_objects.collate_fn, self.fingerprint.objects)
        )
        self.change_check = ChangeCheck(roots, config, self.fingerprint, effects.may_differ)
        self._cpu = process_time()

    def run(self, task: Task) -> Done | Retry:
        return self.perform(task) if self.change_check.admit(task) else Retry(task.id, "changed")

    def run_between_samples(self, task: Task) -> Done | Retry:
        state = self.change_check.attempt, self._collating, self._bad, self._loader.poisoned, self._thread_status[TASK]
        header, loading, paused, start = self._header, self._loading, self._paused, perf_counter()
        outcome = self._outcome
        reply = self.run(task)
        self._outcome = outcome
        assert header is not None
        self._adopt(header)
        spent = perf_counter() - start
        self.change_check.attempt, self._collating, self._bad, self._loader.poisoned, self._thread_status[TASK] = state
        self._loading, self._paused = loading - spent, paused + spent
        return reply

    def _adopt(self, header: TaskHeader) -> None:
        if header != self._header:
            self._header = header
            self._publish(header.pass_info.worker_seed)
            self._seeder.adopt(header)

    def _publish(self, base_seed: int) -> None:
        _torch.publish_worker_info(self._id, self._config.most_workers, base_seed + self._id, self._dataset)

    def begin_preload(self, task: LoadBatches | LoadSamples | Collate) -> list[Any] | None:
        """The keys of each batch that threads are to load for a task, if they can help with it."""
        if isinstance(task, Collate) or (self._fast_fetcher is not None and isinstance(task, LoadBatches)):
            return None
        assert task.header is not None
        self._adopt(task.header)
        # Threads share the generators, so this only keeps different workers, ranks and epochs apart.
        self._seeder.seed("spare", ~task.id, (task.id, 0))
        if isinstance(task, LoadSamples):
            return [task.keys]
        return [wanted.keys if self._config.batched else [wanted.keys] for wanted in task.batches]

    def perform(self, task: Task, preload: Preload | None = None) -> Done | Retry:
        self._profiler.begin()
        self._thread_status[TASK], self._thread_status[BATCH], self._thread_status[POSITION] = task.id, 0, COLLATING
        reply = self._perform(task, preload)
        self._thread_status[POSITION] = IDLE
        trace = self._profiler.end()
        return reply if trace is None or isinstance(reply, Retry) else reply._replace(trace=trace)

    def _perform(self, task: Task, preload: Preload | None) -> Done | Retry:
        header, start = None if isinstance(task, ReadStream) else task.header, perf_counter()
        self._loading = threaded = 0.0 if preload is None else sum(preload.seconds)
        self._collating, self._last_pause, self._paused, self._bad = 0.0, start, 0.0, {}
        if header is not None:
            self._adopt(header)
            self._loader.poisoned = header.poisoned or {}
        self._outcome, tie_uses = (task.id, 0), None
        surprises = self._seeder.surprises if header is not None else 0
        try:
            outcomes, cost = self._outcomes(task, None if preload is None else preload.results)
        except NotCopyableError:
            return Retry(task.id, "unshippable")
        if not isinstance(task, LoadSamples):
            self._heap.observe(0 if isinstance(task, Collate) and self._default_collation else cost.largest)
        if header is not None:
            tie_uses = self._seeder.end_task(task.id)
            if self._seeder.surprises != surprises:
                return Retry(task.id, "unseeded")
            worker_state = None
        else:
            worker_state = (
                self._puller.worker_state()
                if self._config.iterable
                else WorkerState(self._generator_saver.generators())
            )
        total, cpu = perf_counter() - start - self._paused + threaded, process_time()
        cost = cost._replace(
            loading=self._loading, total=total, warm=self._warm, collating=self._collating, cpu=cpu - self._cpu
        )
        self._warm, self._cpu = True, cpu
        self._slow = self._loading > _PAUSE_EVERY_SECONDS / 10 * cost.samples if cost.samples else self._slow
        return Done(task.id, outcomes, cost, None, worker_state, self._bad or None, tie_uses)

    def _outcomes(self, task: Task, given: list[list[Any]] | None) -> tuple[Outcomes, Cost]:
        try:
            if isinstance(task, LoadBatches):
                return self._load_batches(task, given)
            if isinstance(task, LoadSamples):
                return self._load_samples(task, given and given[0])
            return self._collate(task) if isinstance(task, Collate) else self._pull(task)
        except MemoryError as error:
            failure = Failure.capture(error, "making room for a batch", self._id)
        except UserCodeError as caught:
            failure = self._failure(caught)._replace(fatal=True)
        parts = task.batches if isinstance(task, LoadBatches) else task.keys if isinstance(task, LoadSamples) else [0]
        return [failure] * len(parts), Cost()

    def _prepare(self, purpose: Purpose, place: int, key: Any) -> None:
        # A collation that had to wait for the end of a long task would hold up a batch that is all but ready.
        if (now := perf_counter()) - self._last_pause > _PAUSE_EVERY_SECONDS:
            self._give_way()
            self._last_pause = now
        assert self._header is not None
        if purpose == "sample" and self._header.pass_info.by_index:
            place = operator.index(key)
        self._seeder.seed(purpose, place, self._outcome)

    def _load_batches(self, task: LoadBatches, given: list[list[Any]] | None) -> tuple[Outcomes, Cost]:
        region = Region(self._map(task.block), 0, task.block.size)
        packer, outcomes, largest, samples = BatchWriter(region), Outcomes(), 0, 0
        for batch, wanted in enumerate(task.batches):
            self._outcome = task.id, batch
            outcomes.append(self._batch(wanted, batch, given and given[batch], packer, region))
            largest = max(largest, packer.packed_bytes)
            samples += len(wanted.keys) if self._config.batched else 1
        return outcomes, Cost(samples, largest=largest)

    def _batch(
        self,
        wanted: BatchSpec,
        batch: int,
        given: list[Any] | None,
        packer: BatchWriter,
        region: Region,
        shipped: bool = False,
    ) -> EncodedBatch | Failure:
        bad: Bad = []
        try:
            self._loader.visit(batch, COLLATING, name_indices, wanted.keys)
            value = None if given else self._gathered(wanted, region)
            if value is None:
                start = perf_counter()
                if self._plain and given is None and self._needs_no_care():
                    samples, keys = (
                        fetch.load_samples_in_view(self._dataset, wanted.keys, self._thread_status),
                        wanted.keys,
                    )
                else:
                    samples, keys = self._loader.load(wanted, batch, given, bad, singly=shipped)
                self._loading += perf_counter() - start
                self._thread_status[POSITION] = COLLATING
                value = self._collated(samples, keys, wanted.number, region, shipped)
            return self._pack(packer, value, wanted.keys)
        except UserCodeError as caught:
            return self._failure(caught)
        finally:
            if bad:
                self._bad[batch] = [(key, self._failure(caught)) for key, caught in bad]

    def _needs_no_care(self) -> bool:
        return not self._config.shared or (self._seeder.idle and not self._slow and not self._loader.poisoned)

    def _gathered(self, wanted: BatchSpec, region: Region) -> Any:
        if self._fast_fetcher is None:
            return None
        self._stacker.write_to(region)
        batch = self._fast_fetcher.fetch(wanted.keys, self._stacker.allocate)
        self._stacker.write_to(None)
        return batch

    def _collated(self, samples: Any, keys: Any, number: int, region: Region, shipped: bool) -> Any:
        if self._config.shared and not self._default_collation:
            self._seeder.seed("collate", number, self._outcome)
        self._stacker.write_to(region if self._default_collation else None)
        start = perf_counter()
        try:
            if self._default_collation and not shipped and type(samples) is list:  # shipped ones lie in place already
                with contextlib.suppress(Exception):  # the stock collation will say what is wrong
                    return self._fields.write(samples, region)
            return fetch.collate(self._user_objects.collate_fn, samples, keys)
        finally:
            self._collating += perf_counter() - start
            self._stacker.write_to(None)

    def _load_samples(self, task: LoadSamples, given: list[Any] | None) -> tuple[Outcomes, Cost]:
        region = Region(self._map(task.block), task.start, task.stop)
        packer = SampleWriter(region, task.rows, self.fingerprint.objects, self._copy_check)
        outcomes, largest, outside_rows, shipping = Outcomes(), 0, 0, float("inf")
        wanted, loader = BatchSpec(0, task.offset, task.keys), self._loader
        loader.visit(0, COLLATING, name_indices, task.keys)
        if self.takes_batches:
            start = perf_counter()
            given = loader.at_once(wanted, 0, AT_ONCE, task.keys, given)
            self._loading += perf_counter() - start
        for place, key in enumerate(task.keys):
            self._outcome = task.id, place
            start = perf_counter()
            try:
                sample = loader.sample(wanted, 0, place, key, given)
            except UserCodeError as caught:
                outcomes.append(self._failure(caught))
                continue
            middle = perf_counter()
            outcomes.append(packer.pack_sample(as_rows(sample) if self._default_collation else sample, place))
            del sample  # its memory serves the next one
            self._loading += middle - start
            shipping = min(shipping, perf_counter() - middle)  # the others include page faults
            largest = max(largest, packer.packed_bytes)
            outside_rows = max(outside_rows, packer.packed_bytes - packer.bytes_in_rows)
        row_sizes = tuple(packer.row_sizes) if self._default_collation else ()
        shipping = shipping * len(task.keys) if largest else 0.0
        return outcomes, Cost(len(task.keys), 0.0, shipping, 0.0, largest, outside_rows, row_sizes)

    def _collate(self, task: Collate) -> tuple[Outcomes, Cost]:
        mappings = {block: self._map(block) for block in {task.block, *task.blocks}}
        try:
            samples = [
                Raised(CapturedError(sample))
                if isinstance(sample, Failure)
                else sample.open(mappings[block].address, self._fetcher(mappings[block].address))
                for block, sample in zip(task.blocks, task.samples, strict=True)
            ]
        except Exception as error:
            raise NotCopyableError from error
        if self._copy_check is not None:
            samples = self._copy_check.unwrap(samples)
        region = Region(mappings[task.block], task.start, task.block.size)
        packer = BatchWriter(region)
        return [self._batch(task.batch, 0, samples, packer, region, shipped=True)], Cost(largest=packer.packed_bytes)

    def _fetcher(self, address: int) -> Callable[[int, int], ByteSource]:
        """The stock collation reads samples where they lie. The user's gets copies, since it might keep them."""
        if self._default_collation:
            return lambda start, size: bytes_at(address + start, size) if size >= SMALLEST_ROW else address + start
        return lambda start, size: address + start

    def _pull(self, task: ReadStream) -> tuple[Outcomes, Cost]:
        packer, outcomes, start = (
            BatchWriter(Region(self._map(task.block), 0, task.block.size)),
            Outcomes(),
            perf_counter(),
        )
        try:
            outcomes.append(self._pack(packer, self._puller.pull(task), None))
        except StopIteration:
            pass
        except UserCodeError as caught:
            outcomes.append(self._failure(caught))
        except Exception as error:
            outcomes.append(Failure.capture(error, "reading the iterable dataset", self._id))
        self._loading = perf_counter() - start
        return outcomes, Cost(largest=packer.packed_bytes)

    def _pack(self, packer: BatchWriter, batch: Any, keys: Any) -> EncodedBatch:
        try:
            return packer.pack(batch)
        except Exception as error:
            part = path_to_unpicklable({"batch": batch}, dumps) or "a batch"
            origin = "" if keys is None else f" from {name_indices(keys)}"
            raise UserCodeError(error, f"pickling {part}{origin}, to send it to the trainer") from None

    def _failure(self, caught: UserCodeError) -> Failure:
        if isinstance(caught, CapturedError):
            return caught.failure
        return Failure.capture(caught.error, caught.doing, self._id)
