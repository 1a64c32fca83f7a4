"""Carries out a worker's tasks."""

import operator
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

from unstall import _fetch, _torch
from unstall._bookmarks import Bookmark, Bookmarker, mark_stream, resume_stream
from unstall._errors import Failure, UserCodeError, name_indices
from unstall._gather import Gatherer
from unstall._messages import (
    Brief,
    Collate,
    Cost,
    Done,
    Job,
    LoadBatches,
    LoadSamples,
    Pull,
    Retry,
    Stamp,
    Task,
    Wanted,
)
from unstall._transport.memory import Block, Mapping, open_block
from unstall._transport.parcel import Packer, Parcel, Region
from unstall._transport.pickling import Source
from unstall._watch.survey import survey_worker
from unstall._worker.initialise import initialise
from unstall._worker.profiler import Profiler
from unstall._worker.samples import SamplePacker, UnshippableError
from unstall._worker.seeding import Seeder, seed_as_torch
from unstall._worker.stacking import SMALLEST_ROW, Stacker, bytes_at

_MAPPINGS_KEPT = 256
_PAUSE_EVERY_SECONDS = 1e-3


class Runner:
    def __init__(self, job: Job, brief: Brief, worker_id: int, memfd: int | None, give_way: Callable[[], None]) -> None:
        """`give_way` is called between slow samples, to run any urgent task that is waiting."""
        self._give_way = give_way
        self._job, self._brief, self._id, self._memfd = job, brief, worker_id, memfd
        dataset = self._dataset = job.dataset
        seed_as_torch(brief.base_seed, worker_id)
        self._publish(brief.base_seed)
        _torch.seed_pipe(dataset, brief.pipe_seed)
        _torch.shard_pipe(dataset, worker_id * brief.ranks + brief.rank, brief.workers * brief.ranks)
        self._profiler = Profiler(worker_id)
        self._changed = initialise(job, brief, worker_id)

        self._gatherer = Gatherer.of(dataset, job.collate_fn) if brief.batched else None
        self._stock_collation = _torch.is_stock_collation(job.collate_fn)
        self._stacker = Stacker()
        _torch.replace_tensor_collation(self._stacker.stack)
        self._takes_batches = brief.batched and not brief.iterable and _fetch.takes_batches(dataset)
        self._mappings: dict[int | str, Mapping] = {}
        self._stream: _fetch.StreamBatches | None = None
        self._stream_lap: int | None = None
        self._stamp: Stamp | None = None
        self._attempt: int | None = None
        self._warm = self._slow = False
        self._loading = self._collating = self._last_pause = self._paused = 0.0
        if brief.shared:
            self._baseline = survey_worker([dataset, job.collate_fn], brief.survey_budget, brief.verify)
            self._seeder = Seeder(self._baseline.generators, self._baseline.names)
        else:
            self._bookmarker = Bookmarker(dataset, job.collate_fn, in_worker=True)
            self._bookmark = brief.bookmarks[worker_id] if brief.bookmarks else None
            if self._bookmark is not None:
                self._bookmarker.restore_generators(self._bookmark)

    def run(self, task: Task) -> Done | Retry:
        self._profiler.begin()
        reply = self._run(task)
        trace = self._profiler.end()
        return reply._replace(trace=trace) if isinstance(reply, Done) else reply

    def _run(self, task: Task) -> Done | Retry:
        if isinstance(task, Pull):
            return self._pull(task)
        stamp = task.stamp
        if stamp is not None and not self._enter(stamp, loads=not isinstance(task, Collate)):
            return Retry(task.id, "changed")
        self._loading, self._collating, start, cpu = 0.0, 0.0, perf_counter(), process_time()
        self._last_pause, self._paused = start, 0.0
        surprises = self._seeder.surprises if stamp is not None else 0
        try:
            if isinstance(task, LoadBatches):
                outcomes, cost = self._load_batches(task)
            elif isinstance(task, LoadSamples):
                outcomes, cost = self._load_samples(task)
            else:
                outcomes, cost = self._collate(task)
        except UnshippableError:
            return Retry(task.id, "unshippable")
        if stamp is not None:
            self._seeder.end_task(self._loading / (cost.samples or 1))
            if self._seeder.surprises != surprises:
                return Retry(task.id, "unseeded")
        cost = cost._replace(
            loading=self._loading,
            total=perf_counter() - start - self._paused,
            warm=self._warm,
            collating=self._collating,
            cpu=process_time() - cpu,
        )
        self._warm = True
        self._slow = self._loading > _PAUSE_EVERY_SECONDS / 10 * cost.samples if cost.samples else self._slow
        return Done(task.id, outcomes, cost, None, None if stamp else Bookmark(self._bookmarker.generators()))

    def run_between_samples(self, task: Task) -> Done | Retry:
        stamp, attempt, loading, paused = self._stamp, self._attempt, self._loading, self._paused
        start = perf_counter()
        reply = self.run(task)
        assert stamp is not None
        self._adopt(stamp)
        spent = perf_counter() - start
        self._attempt, self._loading, self._paused = attempt, loading - spent, paused + spent
        return reply

    def _pause(self) -> None:
        """A collation that had to wait for the end of a long task would hold up a batch that is all but ready."""
        if (now := perf_counter()) - self._last_pause > _PAUSE_EVERY_SECONDS:
            self._give_way()
            self._last_pause = now

    def _publish(self, base_seed: int) -> None:
        _torch.publish_worker_info(self._id, self._brief.workers, base_seed + self._id, self._dataset)

    def _enter(self, stamp: Stamp, loads: bool) -> bool:
        """Get ready for a task of this lap. Returns False if the dataset is no longer as a new worker's would be."""
        if stamp == self._stamp and (stamp.attempt == self._attempt or not loads):
            return True
        if self._attempt is None:
            self._attempt = stamp.attempt
        elif stamp.attempt > self._attempt or (loads and stamp.attempt != self._attempt):
            if self._brief.verify and (stamp.early or not self._brief.keeps_state) and self._has_changed():
                return False
            self._attempt = stamp.attempt
        self._adopt(stamp)
        return True

    def _adopt(self, stamp: Stamp) -> None:
        if stamp != self._stamp:
            self._stamp = stamp
            self._publish(stamp.lap.worker_seed)
            self._seeder.begin_task(stamp.lap.seed, stamp.seed_all)

    def _has_changed(self) -> bool:
        if not self._changed:
            now = survey_worker([self._dataset, self._job.collate_fn], self._brief.survey_budget, True, self._baseline)
            doubtful = now.doubt is not None and not self._brief.keeps_state
            self._changed = doubtful or now.digest != self._baseline.digest
        return self._changed

    def _map(self, block: Block) -> Mapping:
        mapping = self._mappings.pop(block.name, None) or open_block(block, self._memfd)
        self._mappings[block.name] = mapping
        if len(self._mappings) > _MAPPINGS_KEPT:
            del self._mappings[next(iter(self._mappings))]
        return mapping

    def _load_batches(self, task: LoadBatches) -> tuple[list[Parcel | Failure], Cost]:
        region = Region(self._map(task.block), 0, task.block.size)
        packer, outcomes, largest, samples = Packer(region), list[Parcel | Failure](), 0, 0
        for wanted in task.batches:
            try:
                outcomes.append(self._pack(packer, self._whole(wanted, task.stamp, region), wanted.keys))
                largest = max(largest, packer.packed_bytes)
            except UserCodeError as caught:
                outcomes.append(self._failure(caught))
            samples += len(wanted.keys) if self._brief.batched else 1
        return outcomes, Cost(samples, largest=largest)

    def _whole(self, wanted: Wanted, stamp: Stamp | None, region: Region) -> Any:
        if self._gatherer is not None:
            self._stacker.write_to(region)
            batch = self._gatherer.gather(wanted.keys, self._stacker.allocate)
            self._stacker.write_to(None)
            if batch is not None:
                return batch
        start, keys = perf_counter(), wanted.keys
        if stamp is None or (self._seeder.idle and not self._slow):
            samples = _fetch.load_batch(self._dataset, keys, self._brief.batched)
        elif self._takes_batches:
            self._seeder.seed("batch", wanted.number)
            samples = _fetch.load_at_once(self._dataset, keys)
        elif self._brief.batched:
            samples = [self._seeded_sample(key, place, stamp) for place, key in enumerate(keys, wanted.offset)]
        else:
            samples = self._seeded_sample(keys, wanted.offset, stamp)
        self._loading += perf_counter() - start
        return self._collated(samples, wanted, region)

    def _seeded_sample(self, key: Any, place: int, stamp: Stamp) -> Any:
        self._pause()
        self._seeder.seed("sample", operator.index(key) if stamp.lap.by_index else place)
        return _fetch.load_sample(self._dataset, key)

    def _collated(self, samples: Any, wanted: Wanted, region: Region) -> Any:
        if self._brief.shared and not self._stock_collation:
            self._seeder.seed("collate", wanted.number)
        self._stacker.write_to(region if self._stock_collation else None)
        start = perf_counter()
        try:
            return _fetch.collate(self._job.collate_fn, samples, wanted.keys)
        finally:
            self._collating += perf_counter() - start
            self._stacker.write_to(None)

    def _load_samples(self, task: LoadSamples) -> tuple[list[Parcel | Failure], Cost]:
        packer = SamplePacker(Region(self._map(task.block), task.start, task.stop), task.rows, self._baseline.objects)
        outcomes, largest, outside_rows, shipping = list[Parcel | Failure](), 0, 0, float("inf")
        loaded = None
        for place, key in enumerate(task.keys):
            start = perf_counter()
            try:
                if not self._takes_batches:
                    sample = self._seeded_sample(key, task.offset + place, task.stamp)
                else:
                    loaded = loaded or _fetch.load_at_once(self._dataset, task.keys)
                    sample = loaded[place]
            except UserCodeError as caught:
                outcomes += [self._failure(caught)] * (len(task.keys) if self._takes_batches else 1)
                if self._takes_batches:
                    break
                continue
            middle = perf_counter()
            outcomes.append(packer.pack_sample(sample, place))
            del sample  # its memory serves the next one
            self._loading += middle - start
            shipping = min(shipping, perf_counter() - middle)  # the others include page faults
            largest = max(largest, packer.packed_bytes)
            outside_rows = max(outside_rows, packer.packed_bytes - packer.bytes_in_rows)
        row_sizes = tuple(packer.row_sizes) if self._stock_collation else ()
        shipping = shipping * len(task.keys) if largest else 0.0
        return outcomes, Cost(len(task.keys), 0.0, shipping, 0.0, largest, outside_rows, row_sizes)

    def _collate(self, task: Collate) -> tuple[list[Parcel | Failure], Cost]:
        mappings = {block: self._map(block) for block in {task.block, *task.blocks}}
        try:
            samples = [
                parcel.open(mappings[block].address, self._fetcher(mappings[block].address))
                for block, parcel in zip(task.blocks, task.samples, strict=True)
            ]
        except Exception as error:
            raise UnshippableError from error
        region = Region(mappings[task.block], task.start, task.block.size)
        packer = Packer(region)
        try:
            parcel = self._pack(packer, self._collated(samples, task.batch, region), task.batch.keys)
        except UserCodeError as caught:
            return [self._failure(caught)], Cost()
        return [parcel], Cost(largest=packer.packed_bytes)

    def _fetcher(self, address: int) -> Callable[[int, int], Source]:
        """The stock collation reads samples where they lie. The user's gets copies, since it might keep them."""
        if self._stock_collation:
            return lambda start, size: bytes_at(address + start, size) if size >= SMALLEST_ROW else address + start
        return lambda start, size: address + start

    def _pull(self, task: Pull) -> Done:
        packer, outcomes = Packer(Region(self._map(task.block), 0, task.block.size)), list[Parcel | Failure]()
        generators, start, cpu = None, perf_counter(), process_time()
        try:
            if task.lap != self._stream_lap:
                generators = self._bookmarker.generators()
                self._begin_stream(task)
            if self._stream is not None:
                outcomes.append(self._pack(packer, next(self._stream), None))
        except StopIteration:
            pass
        except UserCodeError as caught:
            outcomes.append(self._failure(caught))
        except Exception as error:
            outcomes.append(Failure.capture(error, "reading the iterable dataset", self._id))
        seconds, spent = perf_counter() - start, self._stream is None or self._stream.spent
        if not outcomes and self._brief.keeps_state:  # for the next pass
            generators = self._bookmarker.generators()
        cost = Cost(loading=seconds, total=seconds, largest=packer.packed_bytes, cpu=process_time() - cpu)
        return Done(task.id, outcomes, cost, None, mark_stream(self._dataset, spent, generators))

    def _begin_stream(self, task: Pull) -> None:
        if self._stream_lap is not None:
            _torch.seed_pipe(self._dataset, task.pipe_seed)
        bookmark, self._bookmark, self._stream_lap, self._stream = self._bookmark, None, task.lap, None
        items, brief = resume_stream(self._dataset, bookmark), self._brief
        self._stream = _fetch.StreamBatches(items, self._job.collate_fn, brief.batch_size, brief.drop_last)

    def _pack(self, packer: Packer, batch: Any, keys: Any) -> Parcel:
        try:
            return packer.pack(batch)
        except Exception as error:
            which = "a batch" if keys is None else f"the batch of {name_indices(keys)}"
            raise UserCodeError(error, f"pickling {which} to send it to the trainer") from None

    def _failure(self, caught: UserCodeError) -> Failure:
        return Failure.capture(caught.error, caught.doing, self._id)
