"""Checks that a sampler which was replayed from a saved state gave the same order as before.

The digests are saved, so the values that go into them are a stored format.
"""

from unstall._config.settings import Settings
from unstall._errors import warn_user
from unstall._rng.seeds import mix
from unstall._sampling import samplers
from unstall._sampling.adapters import adapter_for
from unstall._sampling.position import OrderDigest, Position
from unstall._sampling.reader import SamplerReader


def digest_order(settings: Settings, reader: SamplerReader) -> OrderDigest | None:
    """Return a digest of the order so far, or None if it needs no check or cannot be given one."""
    adapter = adapter_for(settings.index_sampler, settings.batched)
    if adapter is not None:
        shared_digest = adapter.shared_order_digest()
        if shared_digest is not None:
            return 0, shared_digest  # every rank says 0, so that each can check a state that another has saved
        if adapter.replays_exactly:
            return None
    if not reader.count:
        return None
    keys_text = repr((reader.first_keys, reader.last_keys))
    if " at 0x" in keys_text:  # an address would differ in the next process
        return None
    return rank_in_digests(settings), mix(keys_text)


def rank_in_digests(settings: Settings) -> int:
    return settings.topology.rank or samplers.rank_of(settings.index_sampler)


def does_order_differ(saved: OrderDigest | None, replayed: OrderDigest | None) -> bool:
    """Compare two digests of one rank. Those of different ranks are not compared, since each rank has its own order."""
    if saved is None or replayed is None:
        return False
    saved_rank, saved_hash = saved
    replayed_rank, replayed_hash = replayed
    return saved_rank == replayed_rank and saved_hash != replayed_hash


def warn_if_order_differs(saved: Position, replayed: OrderDigest | None) -> None:
    """Warn if a replay gave another order than the saved one, or if another rank's state gave that rank's order."""
    if does_order_differ(saved.order_digest, replayed):
        warn_user(
            "The sampler did not give the saved pass again when it was replayed, so the rest of this epoch may "
            "repeat or miss samples. To resume exactly, it must have the same arguments, and its order must follow "
            "from its state_dict, or from its epoch and from the state of its generators at the start of the pass."
        )
    elif saved.sampler_state is not None and saved.order_digest is not None and replayed is not None:
        saved_rank, saved_hash = saved.order_digest
        rank, replayed_hash = replayed
        if rank != saved_rank and replayed_hash == saved_hash:
            warn_user(
                f"Rank {rank} has loaded the sampler's state of rank {saved_rank}, and now reads the same samples as "
                "that rank. Save a state for each rank."
            )
