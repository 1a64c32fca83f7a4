"""Finds the wrappers with which Accelerate and Lightning split a loader's data between ranks. It imports neither.

``tests/integration/test_libraries.py`` and ``tests/integration/test_lightning.py`` pin the names that it uses.
"""

import sys
import traceback
from typing import Any, NamedTuple

from unstall._doctor.recording import probes
from unstall._inspect.sources import ranks_that_share
from unstall._sampling import samplers


class TrainerSplit(NamedTuple):
    """A trainer's split of the data between ranks, and what lies beneath it."""

    trainer: str
    outer_ranks: int
    inner: str  # the name of the sampler or the stream
    inner_ranks: int  # between which that splits the data itself


def accelerate_wrapper_of(loader: Any) -> Any | None:
    """Return the wrapper of Accelerate's that is beginning an epoch of this loader on this thread, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper = frame.f_locals.get("self")
            if getattr(wrapper, "__dict__", {}).get("base_dataloader") is loader:
                return wrapper
    return None


def is_dispatched(loader: Any) -> bool:
    """Whether the epoch that is beginning is one that Accelerate has one process read for all."""
    wrapper_class = type(accelerate_wrapper_of(loader))
    return any(base.__name__ == "DataLoaderDispatcher" for base in wrapper_class.__mro__)


def is_refilling() -> bool:
    """Whether Lightning is beginning a loader again, within an epoch of a longer loader."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__next__" and frame.f_code.co_filename.endswith("combined_loader.py"):
            return True
    return False


def split_by_trainer(loader: Any, world_size: int) -> TrainerSplit | None:
    """Call it while an epoch of the loader is beginning."""
    if probes.is_stream(loader):
        if accelerate_wrapper_of(probes.outer_loader_of(loader)) is None:
            return None
        stream = loader.dataset
        if type(stream).__name__ == "IterableDatasetShard":
            stream = stream.dataset
        return TrainerSplit("Accelerate", world_size, type(stream).__name__, ranks_that_share(stream, world_size))
    for layer in samplers.layers(probes.index_sampler_of(loader)):
        if type(layer).__name__ == "BatchSamplerShard":
            return _over_sampler("Accelerate", layer.num_processes, layer.batch_sampler)
        if type(layer).__name__ == "DistributedSamplerWrapper":
            return _over_sampler("Lightning", layer.num_replicas, getattr(layer.dataset, "_sampler", None))
    return None


def _over_sampler(trainer: str, ranks: int, sampler: Any) -> TrainerSplit:
    name = probes.sampler_name(list(samplers.layers(sampler)))
    return TrainerSplit(trainer, ranks, name, probes.replicas_of(sampler) or 1)
