"""What ``uneven=`` and ``process_group=`` mean for a loader's length, and which samplers do not suit them."""

from unstall._config.settings import Settings
from unstall._errors import warn_user
from unstall._sampling import distributed, samplers


def batches_in_epoch(settings: Settings) -> int:
    """Return how many batches the sampler gives. Raises TypeError if that is not known, as ``len()`` does."""
    if settings.ends_with_other_ranks and not _are_ranks_even(settings):
        raise TypeError(
            f"With uneven={settings.uneven!r} the loader has no length, since that depends on the other ranks' data. "
            "For epochs of a known length, use steps_per_epoch."
        )
    return distributed.batches_in_pass(settings)


def _are_ranks_even(settings: Settings) -> bool:
    """Whether the sampler is one that gives all ranks as many batches: torch's, or Accelerate's."""
    if getattr(settings.index_sampler, "even_batches", False) is True:
        return True
    sampler = distributed.distributed_sampler_of(settings)
    return sampler is not None and distributed.pads_as_torch(sampler)


def warn_of_unsuited_sampler(settings: Settings) -> None:
    """Warn if a sampler divides the data in a way that works against the arguments."""
    for layer in samplers.layers(settings.index_sampler):
        replicas = getattr(layer, "num_replicas", None)
        if type(replicas) is not int:
            continue
        if settings.process_group is not None and replicas != settings.topology.world_size:
            warn_user(
                f"The sampler divides the data between {replicas} ranks, but process_group has "
                f"{settings.topology.world_size}. Give the sampler that group's size and rank."
            )
        sampler = distributed.distributed_sampler_of(settings)
        is_understood = sampler is not None and (sampler.drop_last or distributed.pads_as_torch(sampler))
        if settings.uneven == "allow" and replicas > 1 and not is_understood:
            warn_user(
                f"uneven='allow' cannot tell which samples this {type(layer).__name__} adds as padding, so they stay. "
                "It needs a DistributedSampler, batched by the loader's batch_size."
            )
        return
