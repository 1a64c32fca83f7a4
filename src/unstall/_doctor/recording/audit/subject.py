"""What the checks know of a loader, and of its current epoch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils import data

from unstall import _torch
from unstall._doctor.recording import probes
from unstall._doctor.recording.records import DrawNotes
from unstall._sampling import samplers
from unstall._sampling.shuffle_signature import shuffles_by_epoch
from unstall._system.topology import current_topology

MAX_INDICES = 32  # so many of an epoch's first stand for its order
MIN_DISTINCT_INDICES = 8  # fewer could repeat by chance
DIGESTED_BATCHES = 3  # so many of an epoch's first stand for its contents

_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class AuditedLoader(NamedTuple):
    """A loader's arguments. The defaults are those of ``unstall.prefetch``. It holds no loader alive."""

    dataset_name: str
    certain_length: int | None  # the batches in an epoch, where the loader cannot be wrong about them
    claimed_length: Callable[[], int | None]  # asks ``len()``
    leeway: probes.Leeway
    is_prefetch: bool = True
    is_stream: bool = False
    sampler_name: str = ""
    workers: int = 0
    batch_size: int | None = None
    drop_last: bool = False
    reshuffles: bool = False  # each epoch is meant to have a new order
    has_set_epoch: bool = False  # and that needs ``set_epoch``
    has_fixed_steps: bool = False
    ends_with_other_ranks: bool = False
    may_be_empty: bool = False  # it leaves out padding, or the batches before a resume
    torch_seeding: bool = False  # it is torch's loader, or has ``mode="torch"``

    @property
    def iter_method(self) -> str:
        """Names the user's method that begins each pass, as in "Shuffler.__iter__"."""
        return f"{self.dataset_name if self.is_stream else self.sampler_name}.__iter__"


def read_loader(loader: Any, is_ours: bool) -> AuditedLoader:
    """`is_ours` says that it is not torch's loader."""
    certain_length = probes.certain_length(loader)
    common = (certain_length, probes.claimed_length(loader), probes.leeway_of(loader))
    if not isinstance(loader, data.DataLoader):
        return AuditedLoader(type(probes.source_of(loader)).__name__, *common)
    options = vars(loader) if is_ours else {}
    is_stream = probes.is_stream(loader)
    layers = list(samplers.layers(probes.index_sampler_of(loader)))
    has_fixed_steps = options.get("steps_per_epoch") is not None  # the loader then calls set_epoch itself
    if is_stream:
        has_set_epoch = shuffles_by_epoch(loader.dataset) and getattr(loader.dataset, "shuffle", None) is not False
    else:
        has_set_epoch = any(hasattr(layer, "set_epoch") for layer in layers) and not samplers.is_unshuffled(layers[0])
    is_random = isinstance(layers[-1], _RANDOM_SAMPLERS) or getattr(layers[-1], "shuffle", None) is True
    has_other_ranks = current_topology(options.get("process_group")).world_size > 1
    return AuditedLoader(
        type(loader.dataset).__name__,
        *common,
        is_prefetch=False,
        is_stream=is_stream,
        sampler_name=probes.sampler_name(layers),
        workers=int(vars(loader).get("num_workers", 0)),
        batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        drop_last=bool(loader.drop_last or getattr(loader.batch_sampler, "drop_last", False)),
        reshuffles=has_set_epoch or is_random,
        has_set_epoch=has_set_epoch and (is_stream or hasattr(layers[-1], "set_epoch") or not is_random),
        has_fixed_steps=has_fixed_steps,
        ends_with_other_ranks=has_other_ranks and options.get("uneven") in ("stop", "repeat"),
        may_be_empty=options.get("uneven") == "allow" or any(hasattr(layer, "skip_batches") for layer in layers),
        torch_seeding=not is_ours or options.get("mode") == "torch",
    )


@dataclass
class AuditedEpoch:
    """What has been seen of one epoch. A `DataAudit` keeps it until the next has begun."""

    number: int  # counted from 1, by calls of ``iter()``
    is_resumed: bool = False  # it starts part-way
    is_refill: bool = False  # a trainer reads the loader again, to fill an epoch of a longer one
    batches: int = 0
    has_ended: bool = False  # by itself
    indices: list[Any] = field(default_factory=list)  # the first ones
    batch_digests: list[int | None] = field(default_factory=list)  # of the first ones, if a check needs them
    draws: dict[int, DrawNotes] = field(default_factory=dict)  # by worker

    # Evaluation may repeat itself, and may be the same on all ranks. These tell it from training.
    has_gradients: bool = False  # they were enabled at the first batch
    builds_graph: bool = False  # the loop has also computed something that needs them
    trains_elsewhere: bool = False  # the program has done that outside this loader's epochs
    _graph_nodes: int = 0

    def look_at_loop(self) -> None:
        """Look for signs of training. Call it on the loop's thread, from the first batch on."""
        if not self._graph_nodes:
            self.has_gradients = torch.is_grad_enabled()
            self._graph_nodes = 1 + _torch.graph_nodes_made()
        elif self.has_gradients and not self.builds_graph:
            self.builds_graph = 1 + _torch.graph_nodes_made() != self._graph_nodes

    def may_be_training(self, is_likely: bool) -> bool:
        """`is_likely` says that the loader is of a kind that counts as training unless something speaks against it."""
        return self.builds_graph or (is_likely and self.has_gradients and not self.trains_elsewhere)

    def order(self) -> tuple[int, ...] | None:
        """The first indices, if they are plainly shuffled and enough to stand for the order."""
        indices = self.indices[:MAX_INDICES]
        if any(type(index) is not int for index in indices) or len(set(indices)) < MIN_DISTINCT_INDICES:
            return None
        if indices in (sorted(indices), sorted(indices, reverse=True)):
            return None
        return tuple(indices)

    def contents(self) -> tuple[int | None, ...] | None:
        """The digests of the first batches, if all could be read and they are not all alike."""
        digests = self.batch_digests
        if None in digests or len(set(digests)) < 2:
            return None
        return tuple(digests)
