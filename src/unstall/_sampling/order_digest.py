"""Checks that a sampler which was replayed from a saved state gave the same order as before.

The digests are saved, so the values that go into them are a stored format.
"""

import warnings

from unstall._config.settings import Settings
from unstall._rng.seeds import mix
from unstall._sampling import samplers
from unstall._sampling.adapters import adapter_for
from unstall._sampling.position import OrderDigest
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
    rank = settings.topology.rank or samplers.rank_of(settings.index_sampler)
    return rank, mix(keys_text)


def warn_if_order_differs(saved: OrderDigest | None, replayed: OrderDigest | None) -> None:
    """Warn if the digests differ. Those of different ranks are not compared, since each rank has its own order."""
    if saved is None or replayed is None:
        return
    saved_rank, saved_hash = saved
    replayed_rank, replayed_hash = replayed
    if saved_rank == replayed_rank and saved_hash != replayed_hash:
        warnings.warn(
            "The sampler did not give the saved pass again when it was replayed, so the rest of this epoch may "
            "repeat or miss samples. To resume exactly, it must have the same arguments, and its order must follow "
            "from its epoch and from the state of its generators at the start of the pass.",
            stacklevel=2,
        )
