"""Each loader in the configuration that suits a job best. A maker returns something to iterate once for each epoch.

All get the same Dataset and the same number of workers, shuffle each epoch, and give torch tensors in their sampler's
order. Nothing is closed here: each loader lives in a process of its own, which is ended.
"""

import functools
import itertools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch.utils import data

import unstall

# How far thread pools may read past a slow sample. It is Grain's default, and SPDL gets the same.
SAMPLES_AHEAD = 500
BATCHES_AHEAD = 2  # for each worker, as in torch
# Grain makes a shared-memory file for each array of at least this size. Smaller ones are quicker through its pipe.
GRAIN_SHARED_BYTES = 1 << 20


@dataclass(frozen=True)
class Job:
    batch_size: int
    workers: int
    # What a sample's time goes to. In "python", more threads would only contend for the GIL.
    bound: Literal["python", "native", "waiting"] = "python"
    threads: int = 1  # reads at once in each worker
    by_sample: bool = False  # the peers' threads take single samples: that flows more evenly, but costs more CPU time
    collate: Callable = data.default_collate
    start_method: str = "fork"

    @property
    def reads(self):
        return self.workers * self.threads

    @property
    def pool_threads(self):
        return 1 if self.bound == "python" else self.reads

    def batches_ahead(self, pool_size):
        return BATCHES_AHEAD * pool_size + (SAMPLES_AHEAD // self.batch_size if self.bound == "waiting" else 0)


class Contender(NamedTuple):
    make: Callable  # (dataset, job) -> loader
    modules: tuple[str, ...] = ()  # imported before any clock starts


def _arguments(job):
    return {
        "batch_size": job.batch_size,
        "shuffle": True,
        "num_workers": job.workers,
        "collate_fn": job.collate,
        "multiprocessing_context": job.start_method if job.workers else None,
    }


def _batches_of_indices(dataset, job):
    return data.BatchSampler(data.RandomSampler(dataset), job.batch_size, drop_last=False)


def _load_batch(dataset, collate, indices):
    whole = getattr(dataset, "__getitems__", None)
    return collate(whole(indices) if whole else [dataset[index] for index in indices])


class _Epochs:
    """Calls `begin` for each epoch's iterator."""

    def __init__(self, begin):
        self.begin = begin

    def __iter__(self):
        return iter(self.begin())


def unstall_loader(dataset, job, **options):
    return unstall.DataLoader(dataset, threads_per_worker=job.threads, **_arguments(job), **options)


def torch_loader(dataset, job, **options):
    """torch has no threads, so it gets a process for each read at once."""
    return data.DataLoader(dataset, **_arguments(replace(job, workers=job.reads)), **options)


def torchdata_processes(dataset, job):
    from torchdata.stateful_dataloader import StatefulDataLoader

    # Its docstring advises snapshots only as often as checkpoints.
    return StatefulDataLoader(dataset, persistent_workers=True, snapshot_every_n_steps=10_000, **_arguments(job))


def torchdata_threads(dataset, job):
    from torchdata import nodes

    parallel = functools.partial(nodes.ParallelMapper, num_workers=job.pool_threads, snapshot_frequency=0)
    if job.by_sample:
        indices = nodes.SamplerWrapper(data.RandomSampler(dataset))
        samples = parallel(indices, dataset.__getitem__)
        batches = nodes.Mapper(nodes.Batcher(samples, job.batch_size, drop_last=False), job.collate)
    else:
        indices = nodes.SamplerWrapper(_batches_of_indices(dataset, job))
        batches = parallel(indices, functools.partial(_load_batch, dataset, job.collate))
    return nodes.Loader(nodes.Prefetcher(batches, job.batches_ahead(0), 0) if job.bound == "waiting" else batches)


def _spdl_stage(source, load, executor, ahead):
    """A continuous source keeps SPDL's pipeline full between epochs, which its DataLoader classes do not."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(source, continuous=True)
    return builder.pipe(load, concurrency=ahead, executor=executor, output_order="input")


def _spdl_epochs(builder):
    pipeline = builder.add_sink(3).build(num_threads=1, max_failures=0, use_thread_output_queue=True)
    pipeline.start()
    return _Epochs(pipeline.get_iterator)


def spdl_threads(dataset, job):
    pool = ThreadPoolExecutor(job.pool_threads)
    if job.by_sample:
        samples = _spdl_stage(data.RandomSampler(dataset), dataset.__getitem__, pool, SAMPLES_AHEAD)
        return _spdl_epochs(samples.aggregate(job.batch_size).pipe(job.collate))
    load = functools.partial(_load_batch, dataset, job.collate)
    return _spdl_epochs(_spdl_stage(_batches_of_indices(dataset, job), load, pool, job.batches_ahead(job.pool_threads)))


_in_worker = {}


def _keep_in_worker(load):
    _in_worker["load"] = load


def _load_in_worker(indices):
    return _in_worker["load"](indices)


def spdl_processes(dataset, job):
    """As in SPDL's `get_pytorch_dataloader`, each worker gets the dataset once. Here they also outlast the epoch."""
    load = functools.partial(_load_batch, dataset, job.collate)
    pool = ProcessPoolExecutor(job.workers, multiprocessing.get_context(job.start_method), _keep_in_worker, (load,))
    pool.submit(int).result()  # forks the workers before the pipeline has threads
    indices = _batches_of_indices(dataset, job)
    return _spdl_epochs(_spdl_stage(indices, _load_in_worker, pool, job.batches_ahead(job.workers)))


def _grain_stream(dataset, job, collate, threads):
    """Endless, as Grain is meant to be used, so that it has no boundary between epochs.

    Its shuffle takes far longer for each sample on a tiny dataset, which is most of its time on one.
    """
    import grain

    samples = grain.MapDataset.source(dataset).shuffle(seed=0)
    if job.by_sample:
        reading = grain.ReadOptions(threads, SAMPLES_AHEAD)
        return samples.repeat().to_iter_dataset(reading).batch(job.batch_size, batch_fn=collate)
    reading = grain.ReadOptions(threads, job.batches_ahead(threads))
    return samples.batch(job.batch_size, batch_fn=collate).repeat().to_iter_dataset(reading)


def _cut_into_epochs(stream, dataset, job):
    return _Epochs(functools.partial(itertools.islice, iter(stream), len(_batches_of_indices(dataset, job))))


def grain_threads(dataset, job):
    """`ReadOptions` advises no threads for data that is in memory."""
    threads = 0 if job.bound == "python" else job.reads
    return _cut_into_epochs(_grain_stream(dataset, job, job.collate, threads), dataset, job)


def _convert(function, batch):
    if isinstance(batch, dict):
        return {key: _convert(function, value) for key, value in batch.items()}
    return [_convert(function, value) for value in batch] if isinstance(batch, list | tuple) else function(batch)


def grain_processes(dataset, job):
    """Only NumPy arrays go through Grain's shared memory, so batches travel as those. Neither conversion copies."""
    import grain

    stream = _grain_stream(dataset, job, lambda samples: _convert(torch.Tensor.numpy, job.collate(samples)), threads=0)
    stream = grain.experimental.WithOptionsIterDataset(
        stream, grain.experimental.DatasetOptions(min_shm_size=GRAIN_SHARED_BYTES)
    )
    stream = stream.mp_prefetch(
        grain.MultiprocessingOptions(job.workers, per_worker_buffer_size=BATCHES_AHEAD),
        worker_init_fn=lambda *_: torch.set_num_threads(1),
    )
    return _cut_into_epochs(map(functools.partial(_convert, torch.from_numpy), stream), dataset, job)


def ready_made(dataset, job):
    """The limit: a batch is always there."""
    first_two = itertools.islice(_batches_of_indices(dataset, job), 2)
    return [_load_batch(dataset, job.collate, indices) for indices in first_two] * 500


def with_workers(make, workers):
    return Contender(lambda dataset, job: make(dataset, replace(job, workers=workers)))


LOADERS = {
    "unstall": Contender(unstall_loader),
    "torch": Contender(torch_loader),
    "torch, persistent": Contender(functools.partial(torch_loader, persistent_workers=True)),
    "torch, no workers": with_workers(torch_loader, 0),
    "torchdata, processes": Contender(torchdata_processes, ("torchdata.stateful_dataloader",)),
    "torchdata, threads": Contender(torchdata_threads, ("torchdata.nodes",)),
    "SPDL, processes": Contender(spdl_processes, ("spdl.pipeline",)),
    "SPDL, threads": Contender(spdl_threads, ("spdl.pipeline",)),
    "Grain, processes": Contender(grain_processes, ("grain",)),
    "Grain, one process": Contender(grain_threads, ("grain",)),
}
