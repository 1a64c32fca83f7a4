"""Loads batches by index in the main process: without workers, or from a dataset too small to be worth them."""

from time import perf_counter, thread_time
from typing import Any

from unstall import _torch
from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.base import try_wider_replacements
from unstall._inspect.fingerprint import scan_contents
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import WorkerStates
from unstall._sampling.reader import BatchRequest
from unstall._transport.device.transfer import Transfer
from unstall._transport.messages import Cost
from unstall._transport.worker_state import WorkerState
from unstall._worker.fetching import fetch
from unstall._worker.fetching.fast import FastFetcher, fast_fetcher_for
from unstall._worker.fetching.fetcher import Bad, Fetcher
from unstall._worker.fetching.threads import Preload
from unstall._worker.generator_saver import GeneratorSaver

# Up to these sizes, indexing in the main process is quicker than a worker's reply, and a copy is quicker than a fork.
_MAX_SMALL_BATCH_BYTES = 512 << 10
_MAX_SMALL_DATASET_BYTES = 32 << 20


def is_small(settings: Settings, fast_fetcher: FastFetcher) -> bool:
    """Return whether the main process should load this dataset itself, although the user asked for workers."""
    if settings.batch_size is None or settings.worker_init_fn is not None or settings.ray_options is not None:
        return False
    return fast_fetcher.fits(_MAX_SMALL_DATASET_BYTES, _MAX_SMALL_BATCH_BYTES // settings.batch_size)


def freeze_if_small(settings: Settings) -> FastFetcher | None:
    """Return a copy of a small dataset, or None. Like a worker's copy, it does not see the user's later edits."""
    fast_fetcher = fast_fetcher_for(settings.dataset, settings.collate_fn)
    if fast_fetcher is None or not is_small(settings, fast_fetcher):
        return None
    return fast_fetcher.frozen()


def load_in_process(settings: Settings, frozen: FastFetcher | None, keys: Any, events: Events) -> Any:
    """Load and collate one batch on this thread, from the frozen copy if there is one. A bad sample raises."""
    dataset = settings.dataset if frozen is None else frozen.dataset()
    start = perf_counter()
    cpu_start = thread_time()
    samples = fetch.in_main_process(fetch.load_batch, dataset, keys, settings.batched)
    return _collate_and_record(settings, samples, keys, events, start, cpu_start)


def _collate_and_record(
    settings: Settings, samples: Any, keys: Any, events: Events, start: float, cpu_start: float
) -> Any:
    """Collate a batch whose loading began at the given times, and record what it cost in all."""
    loaded = perf_counter()
    batch = fetch.in_main_process(fetch.collate, settings.collate_fn, samples, keys, settings.dataset)
    end = perf_counter()
    count = len(keys) if settings.batched else 1
    cost = Cost(count, loading=loaded - start, total=end - start, collating=end - loaded, cpu=thread_time() - cpu_start)
    events.worked(cost, None)
    return batch


def _make_generator_saver(settings: Settings) -> GeneratorSaver:
    generators = scan_contents([settings.dataset, settings.collate_fn]).generators
    return GeneratorSaver(generators, with_globals=False)


class InProcessState:
    """Takes the states of the generators that the main process's own dataset stores, only when they are asked for.

    During a pass the cursor keeps one, for ``state_dict``. Between passes, one is made for the occasion.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._generator_saver: GeneratorSaver | None = None

    def worker_states(self, delivered: int = 0) -> WorkerStates:
        """Return them in the form that is saved for workers."""
        if self._generator_saver is None:
            self._generator_saver = _make_generator_saver(self._settings)
        state = WorkerState(self._generator_saver.save())
        return WorkerStates(self._settings.topology.rank, workers=0, base_seed=0, turn=0, states=(state,))


class InProcessExecutor:
    """An `Executor` that loads each batch on the calling thread, when it is asked for."""

    def __init__(
        self,
        settings: Settings,
        cursor: SamplerCursor,
        events: Events,
        transfer: Transfer | None,
        frozen: FastFetcher | None = None,
        saved: WorkerStates | None = None,
    ) -> None:
        """With `frozen`, it stands in for workers, and loads from that copy of the dataset.

        `saved` is a state to resume from.
        """
        self.closed = False
        self._settings = settings
        self._cursor = cursor
        self._events = events
        self._transfer = transfer
        self._frozen = frozen
        self._has_fast_fetcher = frozen is not None
        if frozen is None:
            if settings.batched:
                self._has_fast_fetcher = fast_fetcher_for(settings.dataset, settings.collate_fn) is not None
            _torch.shard_pipe(settings.dataset, *settings.topology)

        resumed = None if saved is None else saved.states[0]
        if resumed is not None and resumed.generators is not None:
            _make_generator_saver(settings).restore(resumed.generators)
        if frozen is None:
            cursor.worker_states = InProcessState(settings).worker_states

    def begin(self) -> None:
        """Do nothing, since no batch is loaded ahead."""

    def take(self) -> Any:
        cursor = self._cursor
        if len(cursor.window) <= self._settings.read_ahead:
            cursor.advance()
        if not cursor.window:
            raise StopIteration
        request = cursor.window[0]

        # A batch counts as delivered only once it is loaded, so that Ctrl-C costs none.
        try:
            batch = self._load(request)
        except StopIteration:
            raise
        except Exception:
            cursor.deliver(request)
            raise
        cursor.deliver(request)
        if self._transfer is None:
            return batch
        return self._transfer.move(batch)

    def _load(self, request: BatchRequest) -> Any:
        settings = self._settings
        if request.error is not None:
            raise request.error
        if self._has_fast_fetcher:
            # Without a frozen copy it is looked up for each batch, since the user may have edited the dataset.
            fast_fetcher = self._frozen or fast_fetcher_for(settings.dataset, settings.collate_fn)
            batch = None if fast_fetcher is None else fast_fetcher.fetch(request.keys)
            if batch is not None:
                return batch
        if settings.on_error == "raise" and settings.threads == 1:
            return load_in_process(settings, self._frozen, request.keys, self._events)
        return self._load_with_fetcher(request)

    def _load_with_fetcher(self, request: BatchRequest) -> Any:
        """Load a batch whose bad samples are skipped or replaced, or whose samples other threads load."""
        cursor = self._cursor
        settings = self._settings
        preload = self._preload(request)
        start = perf_counter()
        preloaded_samples = None
        if preload is not None:
            start -= sum(preload.seconds)  # the threads' time counts as loading
            preloaded_samples = preload.results[0]
        cpu_start = thread_time()

        dataset = settings.dataset if self._frozen is None else self._frozen.dataset()
        fetcher = Fetcher(dataset, settings.batched, settings.on_error)
        while True:
            bad: Bad = []
            try:
                samples, keys = fetch.in_main_process(
                    fetcher.load, cursor.batch_spec(request), 0, preloaded_samples, bad
                )
                break
            except Exception as error:
                if not try_wider_replacements(request, error, bad, cursor):
                    cursor.bad += [(key, caught.annotated()) for key, caught in bad]
                    raise
        cursor.bad += [(key, caught.annotated()) for key, caught in bad]
        return _collate_and_record(settings, samples, keys, self._events, start, cpu_start)

    def _preload(self, request: BatchRequest) -> Preload | None:
        """Return the batch's samples, if other threads load them. `ThreadedExecutor` overrides this."""
        return None

    def begin_epoch(self, settings: Settings) -> None:
        self.close()

    def abort(self) -> None:
        self.close()

    def close(self) -> None:
        self.closed = True
