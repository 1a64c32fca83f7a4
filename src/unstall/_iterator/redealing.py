"""Lets a ``DistributedSampler``'s saved pass go on with another number of ranks, or another batch size."""

import math

from unstall._config.settings import Settings
from unstall._iterator.state_format import LoaderShape, SavedState
from unstall._sampling import distributed
from unstall._sampling.position import Position

_SAMPLER = "DistributedSampler"


def replicas_of(settings: Settings) -> int | None:
    """Return between how many ranks the loader's ``DistributedSampler`` divides the data, if it has one."""
    sampler = distributed.distributed_sampler_of(settings)
    return None if sampler is None else int(sampler.num_replicas)


def why_not_redealt(saved: SavedState, shape: LoaderShape, settings: Settings) -> str | None:
    """Return None if the rest of the saved pass can be dealt out anew. Otherwise return a sentence to add, or ""."""
    position = saved.position
    assert position is not None
    if saved.shape.sampler == _SAMPLER != shape.sampler and shape.world_size == 1:
        return " To go on in one process, keep a DistributedSampler of one replica, as Lightning's 'ddp' strategy does."
    if shape.iterable or saved.shape.dataset_length != shape.dataset_length or saved.shape.sampler != shape.sampler:
        return ""
    if shape.sampler != _SAMPLER:
        return " Only torch's own DistributedSampler, not a subclass, can go on with other ranks or another batch size."
    has_gaps = position.waiting != tuple(range(position.delivered, position.read))
    if has_gaps or not settings.in_order:
        return " With in_order=False the ranks have not had the same batches, so the rest cannot be dealt out anew."
    if _saved_replicas(saved) is None:
        return " The state does not say between how many ranks its sampler divided the data."
    return None


def redealt_position(saved: SavedState, settings: Settings) -> Position | None:
    """Return the position at which this loader is to read the rest of the pass, or None if nothing is left."""
    position = saved.position
    replicas = _saved_replicas(saved)
    assert position is not None
    assert replicas is not None
    dealt = position.dealt + position.delivered * (saved.shape.batch_size or 1) * replicas
    if dealt >= (saved.shape.dataset_length or 0):
        return None
    if settings.uneven != "allow" and not distributed.batches_in_rest(settings, dealt):
        return None
    return position._replace(dealt=dealt, delivered=0, read=0, ended=False, waiting=())


def _saved_replicas(saved: SavedState) -> int | None:
    """Before version 3 there is only the world size, which is too large if ranks share data. The batches show that."""
    if saved.replicas is not None:
        return saved.replicas
    shape = saved.shape
    share = (shape.dataset_length or 0) / shape.world_size
    batches = [samples / (shape.batch_size or 1) for samples in (math.floor(share), math.ceil(share))]
    fits = math.floor(batches[0]) <= (shape.batches or 0) <= math.ceil(batches[1])
    return shape.world_size if fits else None
