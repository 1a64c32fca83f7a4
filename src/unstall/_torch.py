"""Every use of a private name of torch. ``tests/unit/test_torch.py`` pins each."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterDataPipe, MapDataPipe, dataloader, graph_settings
from torch.utils.data._utils import collate, pin_memory, worker

ITERATOR_HOOK = "_get_iterator"  # the method with which a loader's ``__iter__`` makes an iterator
ITERATOR_BASE = dataloader._BaseDataLoaderIter  # its constructor takes the loader
KEPT_ITERATOR = "_iterator"  # where it keeps a persistent one. Trainers clear it to release the workers

# The function with which ``default_collate`` collates each type. Users and libraries may add to this dict.
_COLLATORS: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
_DEFAULT_COLLATORS = {
    kind: collator for kind, collator in _COLLATORS.items() if collator.__module__ == collate.__name__
}


class _WatchedWorkerInfo(worker.WorkerInfo):
    """Calls `on_identity_read` whenever the worker's id or seed is read."""

    on_identity_read: Callable[[], None]

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "seed"):
            _WatchedWorkerInfo.on_identity_read()
        return super().__getattribute__(name)


def publish_worker_info(
    worker_id: int, workers: int, seed: int, dataset: Any, on_identity_read: Callable[[], None] | None = None
) -> None:
    """Set what ``get_worker_info()`` returns in this process. The callback is told when its id or seed is read."""
    info_class = worker.WorkerInfo
    if on_identity_read is not None:
        _WatchedWorkerInfo.on_identity_read = on_identity_read
        info_class = _WatchedWorkerInfo
    worker._worker_info = info_class(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)


def swap_worker_info(info: Any) -> Any:
    """Set what ``get_worker_info()`` returns in this process, and return what it did before."""
    earlier = worker._worker_info
    worker._worker_info = info
    return earlier


def store_of_group(group: Any) -> Any:
    """Return the key-value store through which the ranks of a process group found each other."""
    return dist.distributed_c10d._get_process_group_store(group)


def numpy_worker_seed(base_seed: int, worker_id: int) -> list[int]:
    """Return what torch's worker would seed NumPy's global generator with."""
    return list(worker._generate_state(base_seed, worker_id))


def is_default_collation(collate_fn: Any) -> bool:
    """Whether this is ``default_collate``, and nobody has registered a collator of their own with it."""
    return collate_fn is collate.default_collate and _COLLATORS == _DEFAULT_COLLATORS


def collates_pairs_as_usual(collate_fn: Any) -> bool:
    """Whether this is ``default_collate``, and no registered collator applies to a tuple or a tensor.

    Importing DALI, for one, registers a collator for a class of its own.
    """
    if collate_fn is not collate.default_collate or not _COLLATORS.keys() >= _DEFAULT_COLLATORS.keys():
        return False
    return not any(
        not isinstance(kind, type)
        or issubclass(tuple, kind)
        or issubclass(torch.Tensor, kind)
        or issubclass(kind, torch.Tensor)
        for kind in added_collators()
    )


def added_collators() -> dict[Any, Any]:
    """Return the collators that the user has registered with ``default_collate``, by type."""
    return {kind: collator for kind, collator in _COLLATORS.items() if collator is not _DEFAULT_COLLATORS.get(kind)}


def print_options() -> dict[str, Any]:
    """Return the settings of ``torch.set_printoptions``."""
    return dict(vars(torch._tensor_str.PRINT_OPTS))


def global_forward_hooks() -> list[int]:
    """Return the id of each hook that runs around every module's ``forward``."""
    registry = torch.nn.modules.module
    return [*registry._global_forward_pre_hooks, *registry._global_forward_hooks]


def replace_tensor_collation(stack: Callable[[Any], Any]) -> None:
    """Make ``default_collate`` call `stack` for dense tensors, where it would allocate in /dev/shm.

    It holds for the whole process. A collator that the user has registered for tensors is left in place.
    """
    if _COLLATORS[torch.Tensor] is collate.collate_tensor_fn:
        _COLLATORS[torch.Tensor] = functools.partial(_collate_tensors, stack)


def collate_with(stack: Callable[[Any], Any], samples: list[Any]) -> Any:
    """Collate as ``default_collate`` does with no added collators, but call `stack` for dense tensors."""
    collators: Any = {**_DEFAULT_COLLATORS, torch.Tensor: functools.partial(_collate_tensors, stack)}
    return collate.collate(samples, collate_fn_map=collators)


def _collate_tensors(stack: Callable[[Any], Any], batch: Any, *, collate_fn_map: Any = None) -> Any:
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    return stack(batch)


def pinner(device: str) -> Callable[[Any], Any] | None:
    """Return the function that pins a batch. Where torch would not pin, it warns and returns None."""
    if not torch.accelerator.is_available():
        warnings.warn("pin_memory is set, but no accelerator is found: batches are not pinned.", stacklevel=2)
        return None
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "mps":
        warnings.warn("pin_memory is set, but MPS has no pinned memory: batches are not pinned.", stacklevel=2)
        return None
    if device and torch.device(device).type != accelerator.type:
        warnings.warn(f"pin_memory_device={device!r} is ignored: batches are pinned for {accelerator}.", stacklevel=2)
    return pin_memory.pin_memory


def reported_length(loader: Any) -> int | None:
    """Return the length that an iterable dataset gave when ``len(loader)`` was last called."""
    length: int | None = loader._IterableDataset_len_called
    return length


@functools.cache
def loader_attributes() -> tuple[str, ...]:
    """Return the names of the attributes that torch's constructor stores, but for the iterator."""
    return tuple(name for name in vars(dataloader.DataLoader(Dataset())) if name != KEPT_ITERATOR)


def samples_as_torch(kind: type[dataloader.DataLoader[Any]]) -> bool:
    """Whether a class of loader takes its indices from ``sampler`` and ``batch_sampler``, as torch's does."""
    base = dataloader.DataLoader
    return kind._index_sampler is base._index_sampler and kind._auto_collation is base._auto_collation


def makes_iterator_as_torch(kind: type[dataloader.DataLoader[Any]]) -> bool:
    """Whether a class of loader has torch's own method for making an iterator."""
    return kind._get_iterator is dataloader.DataLoader._get_iterator


@functools.cache
def private_names_of_iterators() -> frozenset[str]:
    """Return the private methods of torch's iterators, and the private names that their constructors use."""
    iterator_types = (
        dataloader._BaseDataLoaderIter,
        dataloader._SingleProcessDataLoaderIter,
        dataloader._MultiProcessingDataLoaderIter,
    )
    names: set[str] = set()
    for iterator_type in iterator_types:
        names.update(vars(iterator_type))
        names.update(inspect.unwrap(iterator_type.__init__).__code__.co_names)
    names.update(inspect.unwrap(dataloader._MultiProcessingDataLoaderIter._reset).__code__.co_names)
    return frozenset(name for name in names if name.startswith("_") and not name.endswith("__"))


def has_own_length(sampler: Any) -> bool:
    """Whether a RandomSampler was given ``num_samples``."""
    return sampler._num_samples is not None


def has_default_device() -> bool:
    """Whether ``torch.set_default_device``, or some other function mode, may be in force."""
    return torch._C._len_torch_function_stack() > 0


def as_plain_tensors() -> Any:
    """Return a context in which subclasses of ``Tensor`` are not told of the calls made on them, which is quicker."""
    return torch._C.DisableTorchFunctionSubclass()


def is_hooked(module: Any) -> bool:
    """Whether calling a module runs anything but the ``forward`` of its class."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    registry = torch.nn.modules.module
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        return True
    return "forward" in vars(module)


def graph_nodes_made() -> int:
    """Return how many nodes of autograd's graphs this thread has made. It grows with each step of training."""
    return int(torch._C._autograd._get_sequence_nr())


def is_profiling() -> bool:
    """Whether torch's profiler is recording."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def ignoring_tensor_subclasses() -> AbstractContextManager[None]:
    """Within this, no subclass's ``__torch_function__`` runs. MONAI's makes even reading a shape slow."""
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def tensor_version(tensor: torch.Tensor) -> int:
    """Return how often torch has edited the tensor in place. It does not count that for an inference tensor."""
    with ignoring_tensor_subclasses():
        return 0 if tensor.is_inference() else tensor._version


def sparse_parts(tensor: torch.Tensor) -> tuple[str, tuple[torch.Tensor, ...], tuple[int, ...], bool] | None:
    """Return the layout, the dense tensors and the shape of a sparse tensor, and whether it is coalesced.

    It returns None for a tensor that is not sparse, or that requires a gradient.
    """
    layout = str(tensor.layout).removeprefix("torch.")
    if tensor.requires_grad or not layout.startswith("sparse"):
        return None
    if layout == "sparse_coo":
        return layout, (tensor._indices(), tensor._values()), tuple(tensor.shape), tensor.is_coalesced()
    if layout in ("sparse_csr", "sparse_bsr"):
        indices = tensor.crow_indices(), tensor.col_indices()
    else:
        indices = tensor.ccol_indices(), tensor.row_indices()
    return layout, (*indices, tensor.values()), tuple(tensor.shape), False


def is_on_cpu(storage: torch.TypedStorage) -> bool:
    """Whether a storage is on the CPU. Its public ``device`` would warn that ``TypedStorage`` is deprecated."""
    return bool(storage._untyped_storage.device.type == "cpu")


def is_on_cuda(storage: torch.TypedStorage) -> bool:
    """Like `is_on_cpu`, for a CUDA device."""
    return bool(storage._untyped_storage.device.type == "cuda")


def reduce_typed_storage(storage: torch.TypedStorage) -> tuple[Any, ...]:
    """Tell pickle to rebuild a typed storage from its untyped one and its dtype."""
    return _typed_storage, (storage._untyped_storage, storage.dtype)


# Users' pickles and cache files name this function. Keep its module, its name and the order of its arguments.
def _typed_storage(untyped: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


class CudaShare(NamedTuple):
    """What another process needs to open a CUDA storage. torch keeps the memory in use until the counter is zero."""

    gpu: int
    memory: bytes | None  # None for an empty storage, which has no counter either
    size: int
    offset: int
    counter_file: bytes | None
    counter_offset: int
    event: bytes | None
    waits_for_event: bool


def share_cuda_storage(storage: torch.UntypedStorage) -> CudaShare:
    """Lend a CUDA storage to another process. Its memory stays in use until `release_cuda_share` is called."""
    return CudaShare(*storage._share_cuda_())


def open_cuda_storage(share: CudaShare) -> torch.UntypedStorage:
    """Open a shared storage in another process. Dropping the result leaves the share's counter as it is."""
    if share.memory is None:
        return torch.UntypedStorage(0, device=torch.device("cuda", share.gpu))
    torch.cuda.init()
    # torch passes over a counter whose file is missing, as it is when the sender has ended.
    uncounted = share._replace(counter_file=b"/unstall-no-counter")
    storage: torch.UntypedStorage = torch.UntypedStorage._new_shared_cuda(*uncounted)
    return storage


def release_cuda_share(share: CudaShare) -> None:
    """End a loan. Call it in the process that made the share, once no other process uses the storage."""
    if share.memory is not None:
        torch.UntypedStorage._release_ipc_counter_cuda(share.counter_file, share.counter_offset)


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw one seed, and so move the generator just as torch's loader and samplers do. None is the global one."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def draw_pipe_seed(dataset: Any, generator: torch.Generator | None) -> int | None:
    """Draw the seed that a DataPipe is shuffled with. For any other dataset, draw nothing and return None."""
    return draw_seed(generator) if isinstance(dataset, IterDataPipe) else None


def seed_pipe(dataset: Any, seed: int | None) -> None:
    """Seed the shuffling of a DataPipe with the result of `draw_pipe_seed`. With None it does nothing."""
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def shard_pipe(dataset: Any, shard: int, shards: int) -> None:
    """Make a DataPipe give only one of several shards. It does nothing to any other dataset."""
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, shards, shard)


def wrap_torch_iterators(
    opening: Callable[[Any, Any, Callable[[], None]], None],
    stepping: Callable[[Any, Callable[[Any], Any]], Any],
    indexing: Callable[[Any, Callable[[Any], Any]], Any],
) -> None:
    """Route the work of torch's own iterators, and of their subclasses, through these. Each must make the call.

    ``opening(iterator, loader, call)`` makes or rewinds an iterator, and such calls nest.
    ``stepping(iterator, call)`` gives a batch, and ``indexing(iterator, call)`` reads the sampler.
    """
    base: Any = dataloader._BaseDataLoaderIter

    def wrap_opening(method: Any) -> Any:
        @functools.wraps(method)
        def opened(self: Any, *args: Any, **kwargs: Any) -> None:
            loader = args[0] if args else kwargs.get("loader")
            opening(self, loader, functools.partial(method, self, *args, **kwargs))

        return opened

    def wrap_class(cls: Any) -> None:
        for name in {"__init__", "_reset"} & vars(cls).keys():
            setattr(cls, name, wrap_opening(vars(cls)[name]))
        for subclass in cls.__subclasses__():
            wrap_class(subclass)

    next_batch = base.__next__
    next_index = base._next_index
    wrap_class(base)
    base.__init_subclass__ = classmethod(wrap_class)  # for the subclasses that are defined later
    base.__next__ = functools.wraps(next_batch)(lambda self: stepping(self, next_batch))
    base._next_index = functools.wraps(next_index)(lambda self: indexing(self, next_index))


def torch_worker_pids(iterator: Any) -> list[int]:
    """Return the process ids of the workers of one of torch's iterators. It may have none."""
    return [process.pid for process in getattr(iterator, "_workers", ())]


def wrap_worker_fetchers(wrap: Callable[[Any], Any]) -> None:
    """Make each of torch's own workers use ``wrap(fetcher)`` in place of its fetcher.

    A fetcher has ``dataset``, ``collate_fn``, ``auto_collation`` and ``fetch(keys)``.
    """
    dataset_kind: Any = dataloader._DatasetKind
    original = dataset_kind.create_fetcher

    def create_fetcher(*args: Any, **kwargs: Any) -> Any:
        fetcher = original(*args, **kwargs)
        is_called_by_worker = sys._getframe(1).f_globals is vars(worker)
        return wrap(fetcher) if is_called_by_worker else fetcher

    dataset_kind.create_fetcher = staticmethod(create_fetcher)


def wrap_main_fetcher(iterator: Any, wrap: Callable[[Any], Any]) -> None:
    """Like `wrap_worker_fetchers`, for one new iterator, if it is torch's own and has no workers."""
    if type(iterator) is dataloader._SingleProcessDataLoaderIter:
        iterator._dataset_fetcher = wrap(iterator._dataset_fetcher)
