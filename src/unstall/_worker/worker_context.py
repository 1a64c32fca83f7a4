"""Sets a worker up, and holds what its tasks share."""

from unstall import _torch
from unstall._inspect.batching import takes_batches
from unstall._inspect.copies import CopyCheck
from unstall._inspect.fingerprint import scan_contents
from unstall._inspect.shallow import WalkLimits, fingerprint_shallow
from unstall._inspect.walk import Fingerprint
from unstall._inspect.worker_init import InitEffects
from unstall._system.thread_counters import ThreadCounter
from unstall._transport.memory import Mappings
from unstall._transport.messages import UserObjects, WorkerConfig
from unstall._transport.worker_state import WorkerState
from unstall._util.own_state import has_state
from unstall._worker.change_check import ChangeCheck
from unstall._worker.collation.small_fields import FieldWriter
from unstall._worker.collation.stacking import Stacker
from unstall._worker.copy_state import CopyStateKeeper
from unstall._worker.draw_watch import DrawWatch
from unstall._worker.fetching.fast import fast_fetcher_for
from unstall._worker.fetching.fetcher import Fetcher
from unstall._worker.fetching.thread_guard import ThreadGuard
from unstall._worker.fused.rows import RowAt, RowFiller, transforms_that_end_samples
from unstall._worker.fused.switch import ImageSwitch
from unstall._worker.generator_saver import GeneratorSaver
from unstall._worker.heap import Heap
from unstall._worker.initialise import run_worker_init_fn, with_all_generators
from unstall._worker.profiler import Profiler
from unstall._worker.sample_warnings import name_samples_in_warnings
from unstall._worker.seeding.seeder import Seeder, seed_as_torch
from unstall._worker.streams.copy import StreamCopy
from unstall._worker.streams.in_worker import StreamReader
from unstall._worker.tasks.context import TaskContext


class WorkerContext:
    """The user's objects in one worker, and the tools that load from them.

    The worker's loop makes it, and it lasts as long as the worker. Making it changes the whole process: it seeds the
    global generators, runs ``worker_init_fn``, and patches ``default_collate``, Pillow and torchvision.

    Outside torch's mode a worker has a `seeder`, which seeds each sample, and a `change_check`. In that mode it is
    seeded once, as torch's workers are, and has a `stream_reader` if the dataset is iterable.
    """

    def __init__(
        self,
        user_objects: UserObjects,
        config: WorkerConfig,
        worker_id: int,
        memfd: int | None,
        thread_status: memoryview,
    ) -> None:
        """`thread_status` is where the thread that runs the tasks shows what it is doing."""
        self.id = worker_id
        self.config = config
        self.dataset = user_objects.dataset
        self.collate_fn = user_objects.collate_fn
        self.thread_status = thread_status
        self.has_slow_samples = False  # whether it is worth pausing between them; the runner keeps this up to date
        self.change_check: ChangeCheck | None = None

        self.heap = Heap(config.max_kept_heap_bytes)
        self._seed_and_shard()
        self.profiler = Profiler(worker_id)
        init_effects = run_worker_init_fn(user_objects, config, worker_id)
        name_samples_in_warnings()

        # All that follows must see the user's objects as ``worker_init_fn`` has left them.
        self.fast_fetcher = fast_fetcher_for(self.dataset, self.collate_fn) if config.batched else None
        self.has_default_collation = _torch.is_default_collation(self.collate_fn)
        stacks_images = _torch.collates_pairs_as_usual(self.collate_fn)
        self.stacker = Stacker()
        self.field_writer = FieldWriter(self.collate_fn)
        _torch.replace_tensor_collation(self.stacker.stack)  # after which the collation no longer counts as default

        self._batches_by_index = config.batched and not config.iterable
        self.takes_batches = self._batches_by_index and takes_batches(self.dataset)
        # Whether a batch may be loaded by a bare loop over its keys, which is quicker than a `Fetcher`.
        self.allows_plain_loop = self._batches_by_index and not self.takes_batches and config.on_error == "raise"
        self.mappings = Mappings(memfd)

        self.images = ImageSwitch(config.fuse, user_objects.image_cache, has_threads=config.threads > 1)
        self.images.update()
        self.small_images = None
        self._row_transform_ids: frozenset[int] = frozenset()
        if config.fuse and self._batches_by_index and stacks_images and config.threads == 1:
            self.small_images = self.images.small_images(self.dataset)
        if config.fuse and self._batches_by_index and self.has_default_collation and config.threads == 1:
            self._row_transform_ids = frozenset(map(id, transforms_that_end_samples(self.dataset)))

        self.seeder: Seeder | None = None
        self.thread_guard: ThreadGuard | None = None
        self.stream_reader: StreamReader | None = None
        self._generator_saver: GeneratorSaver | None = None
        self.fingerprint: Fingerprint
        self.read_counter = ThreadCounter("io")
        self.queued_counter = ThreadCounter("schedstat")
        if config.seeds_each_sample:
            self._set_up_seeding(init_effects)
        else:
            self.fingerprint = scan_contents([self.dataset, self.collate_fn])
            self._set_up_saved_state()
            self.profiler.draw_watch = DrawWatch(self.dataset, self.collate_fn, self.fingerprint.generators)

        self.copy_state: CopyStateKeeper | None = None
        is_saved = config.stream_options.resume != "never" and not config.iterable and config.threads == 1
        if is_saved and has_state(self.dataset):
            self.copy_state = CopyStateKeeper(self.dataset, config, worker_id)

        self.copy_check: CopyCheck | None = None
        if not self.has_default_collation:
            self.copy_check = CopyCheck(self.collate_fn, self.fingerprint.objects)

    def publish_worker_info(self, base_seed: int) -> None:
        """Set what ``get_worker_info()`` returns in this process."""
        on_read = None if self.change_check is None else self.change_check.note_use_of_identity
        _torch.publish_worker_info(self.id, self.config.max_workers, base_seed + self.id, self.dataset, on_read)

    @property
    def fills_rows(self) -> bool:
        """Whether the samples' images can be written straight to the batch's rows."""
        return bool(self._row_transform_ids)

    def row_filler(self, row_at: RowAt) -> RowFiller:
        """Make what loads samples in place of the dataset, if the worker `fills_rows`."""
        return RowFiller(self.dataset, self._row_transform_ids, row_at)

    def fetcher_for(self, context: TaskContext, row_filler: RowFiller | None = None) -> Fetcher:
        """Make a fetcher that seeds the samples of one task, and avoids that task's poisoned positions."""
        return Fetcher(
            row_filler or self.dataset,
            self._batches_by_index,
            self.config.on_error,
            thread_status=self.thread_status,
            prepare_call=None if self.seeder is None else context.prepare_call,
            poisoned=context.poisoned,
            takes_batches=self.takes_batches,
        )

    def worker_state(self) -> WorkerState:
        """Return the state from which a new worker could go on, for a map-style dataset in torch's mode."""
        assert self._generator_saver is not None
        return WorkerState(self._generator_saver.save())

    def _seed_and_shard(self) -> None:
        """Do what torch's worker does before it calls ``worker_init_fn``."""
        config = self.config
        seed_as_torch(config.base_seed, self.id)
        self.publish_worker_info(config.base_seed)
        _torch.seed_pipe(self.dataset, config.pipe_seed)
        _torch.shard_pipe(
            self.dataset, shard=self.id * config.world_size + config.rank, shards=config.workers * config.world_size
        )

    def _set_up_seeding(self, init_effects: InitEffects) -> None:
        """Make the seeder and the change check, and the guard of any threads."""
        config = self.config
        if config.threads > 1:
            self.thread_guard = ThreadGuard(self.dataset, config.threads, in_worker=True)
        roots = [self.dataset, self.collate_fn]
        baseline = fingerprint_shallow(roots, WalkLimits(*config.walk_limits), hashing=True)
        self.fingerprint = with_all_generators(baseline, roots, config)
        named_roots = {"dataset": self.dataset, "collate_fn": self.collate_fn}
        self.change_check = ChangeCheck(named_roots, config, baseline, init_effects.may_differ)
        self.seeder = Seeder(
            self.fingerprint,
            config.own_seeds or {},
            init_effects.unused_generators,
            config.threads > 1,
            first_draws=config.first_draws,
            has_dataset_changed=self.change_check.has_changed,
        )

    def _set_up_saved_state(self) -> None:
        """Make the stream reader, or else go on from the state that the config holds for this worker, if any."""
        config = self.config
        generators = self.fingerprint.generators
        if config.iterable:
            copy = StreamCopy(
                self.dataset,
                self.collate_fn,
                config.stream_options,
                generators,
                in_worker=True,
                lives_on=config.keeps_state,
            )
            self.stream_reader = StreamReader(copy, config, self.profiler, self.thread_status)
            return
        self._generator_saver = GeneratorSaver(generators, with_globals=True)
        resumed = config.worker_states[self.id] if config.worker_states else None
        if resumed is not None:
            self._generator_saver.restore(resumed.generators)
