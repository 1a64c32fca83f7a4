"""Loading in the trainer itself."""

from time import perf_counter, thread_time
from typing import Any

from unstall import _torch
from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.base import lacks_replacements
from unstall._inspect.fingerprint import scan_contents
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import WorkerStates
from unstall._sampling.reader import BatchRequest
from unstall._transport.device.transfer import Transfer
from unstall._transport.messages import Cost, WorkerState
from unstall._worker.fetching import fetch
from unstall._worker.fetching.fast import FastFetcher, fast_fetcher_for
from unstall._worker.fetching.fetcher import Bad, Fetcher
from unstall._worker.fetching.threads import Preload
from unstall._worker.saved_state import GeneratorSaver, InProcessStream, resume_stream, save_stream

# Up to these sizes, indexing in the trainer is quicker than hearing from a worker, and a copy quicker than a fork.
_LARGEST_BATCH = 512 << 10
_LARGEST_DATASET = 32 << 20


def is_small(settings: Settings, fast_fetcher: FastFetcher) -> bool:
    """Whether the trainer should stand in for the workers."""
    if settings.batch_size is None or settings.worker_init_fn is not None or settings.ray is not None:
        return False
    return fast_fetcher.fits(_LARGEST_DATASET, _LARGEST_BATCH // settings.batch_size)


def freeze_if_small(settings: Settings) -> FastFetcher | None:
    fast_fetcher = fast_fetcher_for(settings.dataset, settings.collate_fn)
    return fast_fetcher.frozen() if fast_fetcher is not None and is_small(settings, fast_fetcher) else None


def load_here(settings: Settings, frozen: FastFetcher | None, keys: Any, events: Events) -> Any:
    dataset = settings.dataset if frozen is None else frozen.dataset()
    start, cpu = perf_counter(), thread_time()
    samples = fetch.in_main_process(fetch.load_batch, dataset, keys, settings.batched)
    return _collate_here(settings, samples, keys, events, start, cpu)


def _collate_here(settings: Settings, samples: Any, keys: Any, events: Events, start: float, cpu: float) -> Any:
    loaded = perf_counter()
    batch = fetch.in_main_process(fetch.collate, settings.collate_fn, samples, keys)
    end, count = perf_counter(), len(keys) if settings.batched else 1
    events.worked(Cost(count, loaded - start, 0.0, end - start, collating=end - loaded, cpu=thread_time() - cpu), None)
    return batch


def _generator_saver(settings: Settings) -> GeneratorSaver:
    return GeneratorSaver(scan_contents([settings.dataset, settings.collate_fn]).generators, in_worker=False)


class InProcessState:
    """The bookmark of the trainer's own dataset, taken only when it is asked for."""

    def __init__(
        self,
        settings: Settings,
        own: InProcessStream,
        stream: fetch.StreamBatches | None = None,
        resumed: WorkerState | None = None,
    ) -> None:
        self._settings, self._own, self._stream, self._resumed = settings, own, stream, resumed
        self._generator_saver: GeneratorSaver | None = None
        self.pulled = 0  # the number of batches that the stream has given or is giving, counted as the order counts

    def worker_states(self, delivered: int = 0) -> WorkerStates:
        settings, stream = self._settings, self._stream
        mark: WorkerState | None
        if not settings.iterable:
            self._generator_saver = self._generator_saver or _generator_saver(settings)
            mark = WorkerState(self._generator_saver.generators())
        elif stream is None or not stream.begun:
            mark = self._resumed or self._own.state_before_pass(settings.dataset)
        elif stream.in_mid_batch or self.pulled > delivered:
            mark = WorkerState(problem="its state was taken while a batch was being read")
        else:
            mark = save_stream(settings.dataset, stream.spent, None)
        return WorkerStates(settings.topology.rank, 0, 0, 0, (mark,))


class InProcessExecutor:
    def __init__(
        self,
        settings: Settings,
        cursor: SamplerCursor,
        events: Events,
        transfer: Transfer | None,
        frozen: FastFetcher | None = None,
        saved: WorkerStates | None = None,
        own: InProcessStream | None = None,
    ) -> None:
        self.closed, self._events, self._own = False, events, own or InProcessStream()
        self._settings, self._cursor, self._transfer, self._frozen = settings, cursor, transfer, frozen
        self._stream: fetch.StreamBatches | None = None
        self._has_fast_fetcher = frozen is not None or (
            settings.batched and fast_fetcher_for(settings.dataset, settings.collate_fn) is not None
        )
        if frozen is None:
            _torch.seed_pipe(settings.dataset, cursor.pipe_seed)
            _torch.shard_pipe(settings.dataset, *settings.topology)
        mark = None if saved is None else self._own.applicable(saved.states[0])
        if mark is not None and mark.generators is not None:
            _generator_saver(settings).restore_generators(mark)
        if settings.iterable:
            items = resume_stream(settings.dataset, mark)
            self._stream = fetch.StreamBatches(items, settings.collate_fn, settings.batch_size, settings.drop_last)
        self._place = InProcessState(settings, self._own, self._stream, mark)
        if frozen is None:
            cursor.worker_states = self._place.worker_states

    def begin(self) -> None:
        pass

    def take(self) -> Any:
        """A batch counts as delivered only once it is loaded, so that Ctrl-C costs none."""
        cursor, request = self._cursor, None
        if self._stream is None:
            if len(cursor.window) <= self._settings.lead:
                cursor.advance()
            if not cursor.window:
                raise StopIteration
            request = cursor.window[0]
        try:
            batch = self._pull() if request is None else self._load(request)
        except StopIteration:
            raise
        except Exception:
            cursor.deliver(request)
            raise
        cursor.deliver(request)
        return batch if self._transfer is None else self._transfer.move(batch)

    def _pull(self) -> Any:
        assert self._stream is not None
        start, cpu = perf_counter(), thread_time()
        self._place.pulled = self._cursor.delivered + 1
        try:
            batch = next(self._stream)
        except StopIteration:
            self._place.pulled -= 1
            raise
        finally:
            self._own.stage = "spent" if self._stream.spent else "going"
        seconds = perf_counter() - start
        self._events.worked(Cost(loading=seconds, total=seconds, cpu=thread_time() - cpu), None)
        return batch

    def _load(self, request: BatchRequest) -> Any:
        settings = self._settings
        if request.error is not None:
            raise request.error
        if self._has_fast_fetcher:
            fast_fetcher = self._frozen or fast_fetcher_for(settings.dataset, settings.collate_fn)
            if fast_fetcher is not None and (batch := fast_fetcher.fetch(request.keys)) is not None:
                return batch
        if settings.on_error == "raise" and settings.threads == 1:
            return load_here(settings, self._frozen, request.keys, self._events)
        return self._load_with_care(request)

    def _load_with_care(self, request: BatchRequest) -> Any:
        cursor, settings, preload = self._cursor, self._settings, self._preload(request)
        start, cpu = perf_counter() - (0.0 if preload is None else sum(preload.seconds)), thread_time()
        dataset = settings.dataset if self._frozen is None else self._frozen.dataset()
        loader, given = Fetcher(dataset, settings.batched, settings.on_error), preload.results[0] if preload else None
        while True:
            bad: Bad = []
            try:
                samples, keys = fetch.in_main_process(loader.load, cursor.wanted(request), 0, given, bad)
                break
            except Exception as error:
                if not lacks_replacements(request, error, bad, cursor):
                    cursor.bad += [(key, caught.annotated()) for key, caught in bad]
                    raise
        cursor.bad += [(key, caught.annotated()) for key, caught in bad]
        return _collate_here(settings, samples, keys, self._events, start, cpu)

    def _preload(self, request: BatchRequest) -> Preload | None:
        """The batch's samples, if other threads have loaded them."""
        return None

    def begin_epoch(self, settings: Settings) -> None:
        self.close()

    def abort(self) -> None:
        self.close()
        self.closed = True
        if self._stream is not None:
            self._stream.in_mid_batch = True

    def close(self) -> None:
        self.closed = self._stream is None  # a stream holds no worker, and its place could not be found again
